"""mnlaunch/status.json: node 0's sign of life, and what any terminal can learn from an output_dir."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from mnlaunch.artifacts import results
from mnlaunch.configs.files import as_json, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.supervision.output_dir import newest_checkpoint
from mnlaunch.supervision.verdict import Verdict

WRITE_SECONDS = 5
DEAD_SECONDS = 90  # NFS clients cache a file's attributes for up to 60 s

State = Literal["running", "finished", "failed", "stopped", "dead"]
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
    """What the files in an output_dir say about its run."""

    record: Record
    lines: list[dict[str, float]]  # metrics.jsonl's numbers
    checkpoint: str | None  # the newest that can be resumed
    verdict: list[Finding] = field(default_factory=list)  # of the last attempt that ended

    @classmethod
    def of(cls, folder: Path) -> "RunStatus":
        """Reads an output_dir. Raises Failure if no run has started there."""
        own = folder / "mnlaunch"
        record = _read(Record, own / "status.json")
        verdict = _read(_Verdict, own / "verdict.json")
        lines = _metrics(folder / results.METRICS)
        if record is None and verdict is None and not (own / "run.json").exists():
            fix = "give the output_dir of a job that has started. For one in a queue, --watch waits."
            raise Failure(Finding("path-missing", "No run has started here.", fix, file=str(folder)))
        if record is None:
            record = _record_of_earlier_release(verdict, lines)
        if record.state == "running" and time.time() - record.updated > DEAD_SECONDS:
            record.state = "dead"
        checkpoint = newest_checkpoint(folder)
        status = cls(record, lines, checkpoint.name if checkpoint else None)
        if verdict:
            with contextlib.suppress(KeyError, TypeError):  # edited by hand
                status.verdict = [Finding.from_dict(finding) for finding in verdict.findings]
        return status

    def curve(self, name: str) -> dict[int, float]:
        """One metric's values, by step."""
        return {int(line["step"]): line[name] for line in self.lines if name in line}

    @property
    def goodput(self) -> float | None:
        """The share of the wall time spent on steps that were kept. A resume drops the others from the metrics."""
        times = self.curve("step_time")
        if not times or not self.record.seconds:
            return None
        steps = [0, *(int(line["step"]) for line in self.lines)]
        kept = sum((step - before) * times.get(step, 0) for before, step in pairwise(steps))
        return min(kept / self.record.seconds, 1.0)  # the metrics can be some seconds newer than the record


def _record_of_earlier_release(verdict: _Verdict | None, lines: list[dict[str, float]]) -> Record:
    """For a run that wrote no status.json."""
    if verdict:
        return Record(state=verdict.outcome, step=verdict.step, restarts=verdict.restarts)
    return Record(state="dead", step=int(lines[-1]["step"]) if lines else None)


def has_started(folder: Path) -> bool:
    """Whether a run has left its status or a verdict in this output_dir."""
    return any((folder / "mnlaunch" / name).exists() for name in ("status.json", "verdict.json"))


def _metrics(path: Path) -> list[dict[str, float]]:
    """The finite numbers of each line of metrics.jsonl that has a step."""
    lines = []
    with contextlib.suppress(OSError), path.open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError, AttributeError, RecursionError):  # such as a line being written
                line = json.loads(text, parse_constant=lambda _: None)
                numbers = {name: value for name, value in line.items() if type(value) in (int, float)}
                if isinstance(numbers.get("step"), int):
                    lines.append(numbers)
    return lines
