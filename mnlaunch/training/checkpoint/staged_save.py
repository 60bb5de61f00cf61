"""Runs a save in stages, in a thread if need be. No rank begins a stage before all have finished the one before."""

import errno
import os
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh

# Yields this rank's work for each stage, which must make no collective call. It is sent every rank's result of that.
Stages = Generator[Callable[[], object], list[Any], None]

_QUICK_SECONDS = 0.05  # training waits this long for a stage that only renames, rather than leave it to the next step


class StagedSave:
    """One save that is under way.

    All ranks must make it and call `advance` together, from the training thread. Only that thread makes collective
    calls, and the save's own thread only touches storage.

    Args:
        stages: What `CheckpointStore.commit` returns.
        mesh: All its ranks take part.
        step: The step that is saved, for messages.
        folder: The output folder, for messages.
        background: Whether each stage runs in a thread.

    Attributes:
        seconds: What the stages took on their slowest ranks, without the time between them.
    """

    def __init__(self, stages: Stages, mesh: Mesh, step: int, folder: Path, *, background: bool) -> None:
        self.seconds = 0.0
        self._stages = stages
        self._mesh = mesh
        self._step = step
        self._folder = folder
        self._background = background
        self._start(next(stages))

    def _start(self, work: Callable[[], object]) -> None:
        self._outcome: Future[dict[str, Any]] = Future()
        if self._background:
            threading.Thread(target=self._run, args=(work, self._outcome), name="mnlaunch_save", daemon=True).start()
        else:
            self._run(work, self._outcome)

    def _run(self, work: Callable[[], object], outcome: Future[dict[str, Any]]) -> None:
        began = time.monotonic()
        try:
            outcome.set_result({"result": work(), "seconds": time.monotonic() - began})
        except Exception as problem:
            outcome.set_result({"failure": write_failure(problem, self._step, self._folder).to_dict()})

    def advance(self, *, to_the_end: bool) -> bool:
        """Goes through the stages that every rank has finished, or waits for all of them `to_the_end`.

        Returns:
            Whether the save is complete.
        """
        patience = 0.0
        while True:
            wait([self._outcome], None if to_the_end else patience)
            if not all(done for (done,) in self._mesh.exchange([self._outcome.done()])):
                return False
            outcomes = self._mesh.gather(self._outcome.result())
            for outcome in outcomes:
                if "failure" in outcome:
                    raise Failure(Finding.from_dict(outcome["failure"]))
            self.seconds += max(outcome["seconds"] for outcome in outcomes)
            try:
                self._start(self._stages.send([outcome["result"] for outcome in outcomes]))
            except StopIteration:
                return True
            patience = _QUICK_SECONDS


def is_full(problem: Exception, folder: Path) -> bool:
    """Whether a write failed for lack of space. torch and safetensors report that with no error number."""
    if getattr(problem, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(problem):
        return True
    try:
        space = os.statvfs(folder)
    except OSError:
        return False
    return space.f_blocks > 0 and space.f_bavail <= 16


def write_failure(problem: Exception, step: int, folder: Path) -> Finding:
    """The finding for a save that raised `problem`."""
    if is_full(problem, folder):
        message = f"The disk filled up during the save of step {step}. Older checkpoints are intact."
        return Finding("disk-full", message, f"free space in {folder}, and run again.")
    message = f"The save of step {step} failed: {problem}\nOlder checkpoints are intact."
    fix = f"check the storage of {folder} on that node, and run again."
    return Finding("save-failed", message, fix, nodes=(os.uname().nodename,))
