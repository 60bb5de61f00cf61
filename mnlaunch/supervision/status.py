"""mnlaunch/status.json: node 0's sign of life, and what any terminal can learn from an output_dir."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import checkpoints_in
from mnlaunch.configs.files import as_json, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.supervision.history import BestCheckpoint, History, Line
from mnlaunch.supervision.lease import Beat
from mnlaunch.supervision.output_dir import newest_checkpoint
from mnlaunch.supervision.verdict import Verdict

WRITE_SECONDS = 5
DEAD_SECONDS = 90  # NFS clients cache a file's attributes for up to 60 s

# "unfinished" is a stock Trainer's run, which gives no sign of life: it may be going on or not.
# "queued" is a job that Slurm holds or is starting, which no file shows.
State = Literal["queued", "running", "finished", "failed", "stopped", "dead", "unfinished"]
Model = TypeVar("Model", bound=BaseModel)


class Record(BaseModel):
    """The contents of status.json.

    The counts go on through every `mnlaunch run` of one job. Time between two of them, in a queue, is left out.
    """

    format: Literal[1] = 1
    name: str = ""
    state: State = "running"
    host: str = ""
    updated: float = 0  # Unix time
    seconds: float = 0
    restarts: int = 0
    step: int | None = None
    total_steps: int | None = None


class _Verdict(BaseModel):
    """What `mnlaunch status` reads of verdict.json."""

    outcome: Literal["finished", "failed", "stopped"]
    step: int | None = None
    restarts: int = 0
    findings: list[dict[str, Any]] = []


class _RunRecord(BaseModel):
    """What `mnlaunch status` reads of run.json."""

    finished: bool = False
    job: dict[str, Any] = {}


def write_verdict(own: Path, verdict: Verdict, restarts: int) -> None:
    """Writes verdict.json into `own`, which is output_dir/mnlaunch."""
    contents = {
        "format": 1,
        "ok": verdict.outcome == "finished",
        "outcome": verdict.outcome,
        "step": verdict.step,
        "restarts": restarts,
        "findings": [finding.to_dict() for finding in verdict.findings],
    }
    write_file(own / "verdict.json", as_json(contents))


def _read(model: type[Model], path: Path) -> Model | None:
    try:
        return model.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


class StatusFile:
    """Rewrites status.json every few seconds, from a thread of its own, so that storage that pauses holds up nothing.

    Args:
        own: output_dir/mnlaunch.
        began: When this `mnlaunch run` began, on the monotonic clock.
        afresh: Whether to drop the counts of earlier runs.
        position: Gives the last step and the number of steps, or zeros before training.
    """

    def __init__(self, own: Path, name: str, began: float, afresh: bool, position: Callable[[], tuple[int, int]]):
        self._path = own / "status.json"
        self._began = began
        self._position = position
        earlier = None if afresh else _read(Record, self._path)
        self._earlier = earlier or Record()
        restarts = earlier.restarts + 1 if earlier else 0
        self.record = Record(name=name, host=socket.gethostname(), restarts=restarts)
        self._ended = threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def end(self, state: State, timeout: float) -> None:
        """Writes the final state, and waits up to `timeout` seconds for the storage to take it."""
        self.record.state = state
        self._ended.set()
        self._thread.join(timeout)

    def abandon(self) -> None:
        """Writes no more, since the file is now another run's."""
        self._is_abandoned = True
        self._ended.set()

    def _keep_writing(self) -> None:
        self._write()
        while not self._ended.wait(WRITE_SECONDS):
            self._write()
        if not self._is_abandoned:
            self._write()

    def _write(self) -> None:
        record = self.record
        step, total = self._position()
        if total:
            record.step = step
            record.total_steps = total
        else:
            record.step = self._earlier.step
            record.total_steps = self._earlier.total_steps
        record.updated = time.time()
        record.seconds = self._earlier.seconds + time.monotonic() - self._began
        with contextlib.suppress(Failure):  # a full disk is the run's to report
            write_file(self._path, as_json(record.model_dump()))


@dataclass
class RunStatus:
    """What the files in an output_dir say about its run.

    Attributes:
        is_supervised: Whether `mnlaunch run` ran it. The record of a plain launch is worked out from its files.
        checkpoint: The newest that can be resumed.
        verdict: Of the last attempt that ended.
    """

    folder: Path
    record: Record
    history: History
    is_supervised: bool
    checkpoint: str | None
    best: BestCheckpoint | None
    verdict: list[Finding] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> "RunStatus":
        """Reads an output_dir. Raises Failure if no run has started there."""
        own = folder / "mnlaunch"
        record = _read(Record, own / "status.json")
        verdict = _read(_Verdict, own / "verdict.json")
        history = History.of(folder)
        if record and _is_outdated(record, history):
            record = verdict = None
        if record is None and verdict:  # of a release that wrote no status.json
            record = Record(state=verdict.outcome, step=verdict.step, restarts=verdict.restarts)
        if record and record.state == "running" and time.time() - record.updated > DEAD_SECONDS:
            record.state = "dead"
        status = cls(
            folder,
            record or _record_of_plain_launch(folder, history),
            history,
            is_supervised=record is not None,
            checkpoint=_newest_checkpoint(folder),
            best=history.best_checkpoint(folder),
        )
        if verdict:
            with contextlib.suppress(KeyError, TypeError):  # edited by hand
                status.verdict = [Finding.from_dict(finding) for finding in verdict.findings]
        return status

    def as_queued(self) -> "RunStatus":
        """The run while its next start waits in a queue. How the last one ended no longer counts."""
        return replace(self, record=self.record.model_copy(update={"state": "queued"}), verdict=[])

    @classmethod
    def before_first_start(cls, folder: Path, name: str) -> "RunStatus":
        return cls(folder, Record(name=name, state="queued"), History([], None, 0), True, checkpoint=None, best=None)

    @property
    def lines(self) -> list[Line]:
        """The metrics of each logged step."""
        return self.history.lines

    def settings(self) -> dict[str, Any]:
        """The job's keys that decide what is learnt, by their dotted names. Empty if they are not on record."""
        record = _read(_RunRecord, self.folder / "mnlaunch" / "run.json")
        return record.job if record else {}

    @property
    def goodput(self) -> float | None:
        """The share of the wall time spent on steps that were kept. A resume drops the others from the metrics."""
        times = self.history.curve("step_time")
        if not times or not self.record.seconds or not self.is_supervised:
            return None
        steps = [0, *(int(line["step"]) for line in self.lines)]
        kept = sum((step - before) * times.get(step, 0) for before, step in pairwise(steps))
        return min(kept / self.record.seconds, 1.0)  # the metrics can be some seconds newer than the record


def _is_outdated(record: Record, history: History) -> bool:
    """Whether a plain launch has trained on since `mnlaunch run` wrote the record."""
    return history.step > (record.step or 0) and history.written > record.updated + DEAD_SECONDS


def _record_of_plain_launch(folder: Path, history: History) -> Record:
    """For a run without a supervisor. mnlaunch's trainer holds a lease while it trains; a stock Trainer holds none."""
    own = folder / "mnlaunch"
    beat = _last_beat(own)
    if not history.lines and not history.state and not beat and not (own / "run.json").exists():
        fix = "give the output_dir of a job that has started. For one in a queue, --watch waits."
        raise Failure(Finding("path-missing", "No run has started here.", fix, file=str(folder)))

    record = Record(step=history.step or None, updated=history.written)
    if history.state and history.step <= history.state.max_steps:
        record.total_steps = history.state.max_steps
    if beat:
        record.host = beat.host
        record.updated = max(beat.time, history.written)
    if beat and beat.age <= DEAD_SECONDS:
        record.state = "running"
    elif _has_finished(folder, history):
        record.state = "finished"
    elif history.state and not (folder / results.METRICS).exists():
        record.state = "unfinished"
    else:
        # The lease ends with the last step, and the final model comes a little later.
        record.state = "dead" if time.time() - record.updated > DEAD_SECONDS else "running"
    return record


def _last_beat(own: Path) -> Beat | None:
    beats = []
    with contextlib.suppress(OSError):
        beats = [Beat.read(path) for path in own.glob(".node-*-lease-*")]
    return max(filter(None, beats), key=lambda beat: beat.time, default=None)


def _has_finished(folder: Path, history: History) -> bool:
    """Whether training reached its last step, or stopped early and saved its model."""
    if history.state and 0 < history.state.max_steps == history.step:
        return True
    last = history.lines[-1] if history.lines else {}
    if "train_runtime" in last:
        return True
    with contextlib.suppress(OSError):
        # A model that is much older than the last step is an earlier run's.
        return any(
            path.stat().st_mtime > history.written - DEAD_SECONDS for path in results.entries(folder, results.MODEL)
        )
    return False


def _newest_checkpoint(folder: Path) -> str | None:
    """The newest that a run can resume from: one of mnlaunch's or DeepSpeed's, or one with Trainer's own state."""
    own = newest_checkpoint(folder)
    for path in checkpoints_in(folder).values():
        if path == own or any(path.glob("optimizer*")):
            return path.name
    return None


def has_started(folder: Path) -> bool:
    """Whether a run has left its status, a verdict or a logged step in this output_dir."""
    if any((folder / "mnlaunch" / name).exists() for name in ("status.json", "verdict.json")):
        return True
    return History.of(folder).step > 0
