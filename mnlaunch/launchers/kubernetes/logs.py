"""Streams the log of one pod after another."""

import subprocess
import threading
from collections.abc import Sequence

import typer

from mnlaunch.configs.kubernetes.names import CONTAINER
from mnlaunch.findings import printable
from mnlaunch.launchers.kubernetes import pods
from mnlaunch.launchers.kubernetes.kubectl import Kubectl
from mnlaunch.launchers.kubernetes.objects import Object

_DRAIN_SECONDS = 10


class LogStream:
    """Prints pods' logs through `kubectl logs --follow`, one at a time.

    A stream that breaks, as proxies make long ones do, goes on after its last line.
    """

    def __init__(self, kubectl: Kubectl) -> None:
        self.pod = ""  # whose stream was opened last
        self._kubectl = kubectl
        self._stamps: dict[str, str] = {}  # of each pod's last line
        self._complete: set[str] = set()
        self._complaints: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._reader: threading.Thread | None = None

    def show_node_0(self, own: Sequence[Object], to_the_end: bool) -> None:
        """Goes on with the log of node 0 among a job's pods. It has the progress and every node's verdict."""
        if self.pod not in (pod.metadata.name for pod in own):  # a dead node never ends its stream
            self.drain()
        for pod in own:
            if pods.index(pod) == "0" and pods.has_started(pod):
                if to_the_end:
                    self.drain()
                self.show(pod.metadata.name, ended=pods.state(pod).terminated is not None)
        if to_the_end:
            self.drain()

    def show_so_far(self, pod: str) -> None:
        """Prints a pod's log as it is now. Raises KubectlError."""
        self.pod = pod
        typer.echo(printable(self._kubectl.run("logs", pod, f"--container={CONTAINER}")), nl=False)

    def show(self, pod: str, ended: bool) -> None:
        """Starts to print a pod's log, unless an earlier stream is still open. `ended` says that no more will come."""
        if pod in self._complete or (self._reader and self._reader.is_alive()):
            return
        if ended:
            self._complete.add(pod)
        since = [f"--since-time={self._stamps[pod]}"] if pod in self._stamps else []
        command = self._kubectl.command("logs", pod, f"--container={CONTAINER}", "--follow", "--timestamps", *since)
        self.pod = pod
        self._process = subprocess.Popen(
            command,
            env=self._kubectl.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._copy, args=(pod, self._process), daemon=True)
        self._reader.start()

    def _copy(self, pod: str, process: subprocess.Popen[bytes]) -> None:
        shown = self._stamps.get(pod, "")  # --since-time rounds down to a second
        with process:
            for line in process.stdout or ():
                stamp, _, text = line.decode(errors="replace").rstrip("\r\n").partition(" ")
                if not stamp[:4].isdigit():
                    self._complain(f"kubectl logs: {stamp} {text}")
                elif stamp > shown:
                    self._stamps[pod] = stamp
                    typer.echo(printable(text))

    def _complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            typer.echo(printable(text), err=True)

    def drain(self) -> None:
        """Gives the open stream a moment to reach its end, and closes it."""
        if self._reader:
            self._reader.join(_DRAIN_SECONDS)
        self.close()

    def close(self) -> None:
        """Ends the open stream, if there is one."""
        if self._process and self._reader:
            self._process.kill()
            self._reader.join(_DRAIN_SECONDS)
