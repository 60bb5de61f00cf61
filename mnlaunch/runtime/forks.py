"""Starts processes that have their imports behind them, as forks of a server that stays for the whole run."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from mnlaunch.runtime.processes import KILL_SECONDS, kill_descendants

FIRST_FORK = "-"  # among the imports: the first fork needs no more than those before this, and does not wait for more
SKIPPED_VARIABLE = "MNLAUNCH_NOT_PRELOADED"  # tells the forks why the server left out some of the imports


class Fork:
    """A process that has been asked for. It starts, in a session of its own, once the server has done its imports."""

    def __init__(self, pid_socket: socket.socket) -> None:
        self._pid_socket = pid_socket

    def cancel(self) -> int | None:
        """Returns the process's id if it has started. If not, it never will."""
        with self._pid_socket:
            self._pid_socket.shutdown(socket.SHUT_RD)
            pid = self._pid_socket.recv(32)
        return int(pid) if pid else None


class ForkServer:
    """Starts `fork_server.py`, and asks it for forks. Leaving `with` kills the server and all below it.

    Args:
        imports: What the server imports, in order, each as `module` or `module:name`.

    Attributes:
        output: A temporary file with what the server has printed.
    """

    def __init__(self, imports: Sequence[str], environ: Mapping[str, str]) -> None:
        self._imports = imports
        self._environ = environ
        # Nothing may be written into output_dir before the nodes have agreed that it is this job's.
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", "mnlaunch.runtime.fork_server", str(theirs.fileno()), *self._imports],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=subprocess.STDOUT,
                env=self._environ,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller alone
            )
        self.pid = self._process.pid

    def revive(self) -> None:
        """Start the server again if something has killed it."""
        if self._process.poll() is not None:
            self._socket.close()
            self._start()

    def fork(self, module: str, descriptors: Sequence[int], streams: Mapping[int, int], env: Mapping[str, str]) -> Fork:
        """Asks for a process that runs as `python -m MODULE DESCRIPTORS` would.

        Args:
            descriptors: Open files that it gets. Their numbers there are its arguments.
            streams: Descriptors that replace its standard streams, by the stream's number.
            env: Variables to add to the server's.
        """
        ours, theirs = socket.socketpair()
        request = json.dumps({"module": module, "streams": list(streams), "env": dict(env)})
        # If the server is dead, the caller finds the far ends of its descriptors closed.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._socket, [request.encode()], [theirs.fileno(), *streams.values(), *descriptors])
        return Fork(ours)

    def kill_forks(self) -> None:
        """Kills all forks and their descendants, which the server adopts when their parents die."""
        if self._process.poll() is None:
            kill_descendants(self.pid)

    def __enter__(self) -> "ForkServer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._socket, self.output, contextlib.suppress(subprocess.TimeoutExpired):
            self.kill_forks()
            self._process.kill()
            self._process.wait(KILL_SECONDS)
