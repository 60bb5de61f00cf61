"""A run's use of its output_dir, on storage that may pause or hang. No call here waits for it without a limit."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from mnlaunch.findings import Failure, Finding
from mnlaunch.runtime.blocking import bounded
from mnlaunch.supervision.lease import DISPLACED
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.output_dir import OutputDir
from mnlaunch.supervision.recorded_console import RecordedConsole
from mnlaunch.supervision.status import StatusFile, write_verdict
from mnlaunch.supervision.verdict import Verdict

T = TypeVar("T")

_BRIEF_SECONDS = 5  # for what a run can do without
_PAUSE_SECONDS = 60  # the least that a pause of the storage may last, however short the stall time-out


class RunStorage:
    """Claims output_dir for a run, and keeps run.json, status.json and verdict.json through all its attempts.

    Attributes:
        claimed: Whether the nodes have agreed that output_dir is this job's. Until then it may be another run's.
        displacement: Why this run was ended, if it was because it lost its lease on output_dir.
    """

    def __init__(self, output: OutputDir, console: RecordedConsole, host: str) -> None:
        self.output = output
        self.claimed = False
        self.displacement: Finding | None = None
        output.lease.on_loss = self._give_way
        self._console = console
        self._host = host
        self._began = time.monotonic()
        self._status: StatusFile | None = None  # node 0 alone writes one

    @property
    def logs(self) -> Logs:
        return self.output.logs

    async def call(self, function: Callable[[], T]) -> T:
        """Calls `function` in a thread, so that heartbeats and signals go on while the storage pauses.

        Raises Failure if the pause does not end.
        """
        job = self.output.job
        seconds = max(job.supervise.stall_timeout, _PAUSE_SECONDS)
        message = f"The file system has not answered for {seconds:.0f} s."
        fix = "check that node's mounts. If they are only slow, raise supervise.stall_timeout."
        hung = Failure(Finding("storage-hung", message, fix, nodes=(self._host,), file=job.output_dir))
        result = await bounded(function, seconds, hung)
        if isinstance(result, Failure):
            raise result
        return result

    def refuse_if_running(self) -> None:
        """Raises Failure if this node of the job is running on this machine already."""
        if finding := asyncio.run(bounded(self.output.running_here, _BRIEF_SECONDS, None)):
            raise Failure(finding)

    def _give_way(self) -> None:
        """Ends the run at once, as Ctrl-C does, and writes nothing more to a folder that is now another run's."""
        self.displacement = replace(DISPLACED, nodes=(self._host,), file=self.output.job.output_dir)
        self.claimed = False
        if self._status:
            self._status.abandon()
        os.kill(os.getpid(), signal.SIGINT)

    def join_started_run(self) -> None:
        """For a spare or restarted node: the others have acted on --overwrite, and the results there are this run's."""
        if not self.claimed and self.output.mode == "overwrite":
            self.output.mode = "safe"

    def claim(self, stamp: str) -> None:
        """Makes output_dir this job's, at the start of each attempt. It blocks, so run it through `call`."""
        afresh = self.output.mode == "overwrite"
        if moved_to := self.output.claim(stamp):
            self._console.announce(f"--overwrite: the earlier results are now in {moved_to}")
        if self.output.node == 0 and not self.claimed:
            self._start_status(afresh)
        self.claimed = True

    def end_attempt(self, verdict: Verdict, restarts: int) -> None:
        """Records an attempt's verdict, if the storage allows: a full or dead disk may be the very cause."""

        def write() -> None:
            self.output.end_attempt(trained=verdict.outcome == "finished" or verdict.step is not None)
            write_verdict(self.output.own, verdict, restarts)

        if self.claimed:
            _try_for(_PAUSE_SECONDS, write)

    def count_restart(self) -> None:
        """Adds one to the restarts that `mnlaunch status` shows."""
        if self._status:
            self._status.record.restarts += 1

    def end_run(self, verdict: Verdict, restarts: int) -> None:
        """Records how the run ended. Raises Failure if a finished run cannot be marked as one."""
        try:
            if not self.displacement:
                self._record_end(verdict, restarts)
        finally:
            _try_for(_BRIEF_SECONDS, self.output.lease.release)

    def _record_end(self, verdict: Verdict, restarts: int) -> None:
        if self.output.node == 0 and not self.claimed and verdict.outcome == "failed":
            _try_for(_BRIEF_SECONDS, partial(self._record_failed_start, verdict, restarts))
        if self._status:
            self._status.end(verdict.outcome, _PAUSE_SECONDS)
        if self.claimed and verdict.outcome == "finished":
            asyncio.run(self.call(partial(self.output.record, finished=True)))

    def _record_failed_start(self, verdict: Verdict, restarts: int) -> None:
        """Without this, `mnlaunch status` would go on showing the last run, or waiting for the first."""
        if not self.output.refusals("safe"):  # it holds no other run's verdict
            write_verdict(self.output.own, verdict, restarts)
            self._start_status(afresh=False)

    def _start_status(self, afresh: bool) -> None:
        name = self.output.job.name
        self._status = StatusFile(self.output.own, name, self._began, afresh, lambda: self._console.position)
        self._console.record_in(self.logs.console)


def _try_for(seconds: float, write: Callable[[], None]) -> None:
    with contextlib.suppress(Failure):
        asyncio.run(bounded(write, seconds, None))
