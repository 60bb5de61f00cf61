"""The interface of a launcher, and the fan-out of those that hold one process for each node."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mnlaunch.configs.files import frozen_job
from mnlaunch.job.origin import STANDARD_INPUT, origin_comment
from mnlaunch.job.schema import Job
from mnlaunch.runtime.processes import exit_status, wait_until
from mnlaunch.runtime.signals import SAVING_SIGNALS, Signalled, Signals

STRAGGLER_SECONDS = 30  # after one node has failed, the others have this long to say why and stop
OUTAGE_SECONDS = 600  # for a scheduler that is restarting


@dataclass(frozen=True)
class NodeCommand:
    """What every node runs: `mnlaunch NAME JOB FLAGS`, with the job on its standard input."""

    name: str
    flags: Sequence[str] = ()

    def arguments(self, node: int) -> list[str]:
        """The arguments of `mnlaunch` on this node."""
        return [self.name, STANDARD_INPUT, f"--node-rank={node}", *self.flags]


def job_for_nodes(job: Job) -> str:
    """The text for a node's standard input."""
    return origin_comment(job, with_lines=True) + frozen_job(job)


class Launcher(ABC):
    """Starts one command on every node of a job."""

    def __init__(self, job: Job, command: NodeCommand, environ: Mapping[str, str]) -> None:
        self.job, self.command, self.environ = job, command, environ

    @abstractmethod
    def start(self) -> None:
        """Start the nodes, or hand the job to the scheduler that will. Raises Failure."""

    @abstractmethod
    def wait(self) -> int:
        """Show the nodes' output until they end, and return the job's exit status."""

    def run(self) -> int:
        """Starts the nodes, waits for them, and returns the job's exit status."""
        self.start()
        return self.wait()


class FanOut(Launcher):
    """A launcher that holds one process for each node. They get this process's signals, and none outlasts `run`."""

    processes: list[subprocess.Popen[bytes]]  # by node; `start` appends to it

    @abstractmethod
    def send_signal(self, signum: int) -> None:
        """Sends a signal to every node. It is called from a signal handler."""

    @abstractmethod
    def conclude(self, returncodes: Sequence[int | None], status: int) -> int:
        """Print what the nodes could not, and return the exit status. A node that had to be killed has None."""

    def close(self) -> None:
        """Kills the processes that are left."""
        for process in self.processes:
            process.kill()
            process.wait()

    def run(self) -> int:
        self.processes = []
        self._signals = Signals()
        try:
            return super().run()
        except Signalled:
            return exit_status(-self._signals.last)
        finally:
            self.close()

    def wait(self) -> int:
        self._signals.divert(self.send_signal)
        wait_until(lambda: self._has_ended() or self._failure(), float("inf"), interval=0.1)
        status = self._failure()
        wait_until(self.all_ended, STRAGGLER_SECONDS)
        returncodes = [process.poll() for process in self.processes]
        self.close()
        return self.conclude(returncodes, status)

    def all_ended(self) -> bool:
        """Whether every node's process has ended."""
        return all(process.poll() is not None for process in self.processes)

    @property
    def survives_a_node(self) -> bool:
        """Whether the job goes on after losing any node but node 0."""
        return self.command.name == "run" and self.job.supervise.survives_a_node

    @property
    def _needed(self) -> list[subprocess.Popen[bytes]]:
        """The processes without which the job cannot go on."""
        return self.processes[:1] if self.survives_a_node else self.processes

    def _has_ended(self) -> bool:
        return all(process.poll() is not None for process in self._needed)

    def _failure(self) -> int:
        """The exit status of a node that has failed, or else of a signal that ends the job at once, or else 0."""
        signum = self._signals.last
        for process in self._needed:
            if returncode := process.poll():
                return exit_status(returncode)
        if signum in SAVING_SIGNALS:
            return 0
        return exit_status(-signum)
