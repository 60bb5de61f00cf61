"""What a trainer has left in its output_dir, however it was launched: its metrics and its best checkpoint."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import checkpoints_in

TRAINER_STATE = "trainer_state.json"
_LARGEST = 1e100  # a greater number is no metric, and sums of such overflow

Line = dict[str, float]  # one step's metrics


class TrainerState(BaseModel):
    """What is read of transformers' trainer_state.json."""

    global_step: int
    max_steps: int = 0
    log_history: list[Any] = []
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None


class BestCheckpoint(NamedTuple):
    """A checkpoint that is still there, with the metric by which it is the best, as far as that is known."""

    name: str
    metric: str | None
    value: float | None


@dataclass
class History:
    """A run's logged steps.

    Attributes:
        lines: From metrics.jsonl, or else from `state`. Every value is finite, but for a loss that was not.
        state: The newest that Trainer has saved, in the folder or in a checkpoint.
        written: When the newer of those two files was written, as Unix time.
    """

    lines: list[Line]
    state: TrainerState | None
    written: float

    @classmethod
    def of(cls, folder: Path) -> "History":
        state, written = _newest_state(folder)
        lines = []
        with contextlib.suppress(OSError):
            lines = _metrics_file(folder / results.METRICS)
            written = max(written, (folder / results.METRICS).stat().st_mtime)
        if not lines and state:
            lines = _joined_by_step(state.log_history)
        return cls(lines, state, written)

    @property
    def step(self) -> int:
        """The last one that was logged or saved."""
        logged = int(self.lines[-1]["step"]) if self.lines else 0
        return max(logged, self.state.global_step if self.state else 0)

    @property
    def latest(self) -> Line:
        """The last value of each metric."""
        return {name: value for line in self.lines for name, value in line.items()}

    def curve(self, name: str) -> dict[int, float]:
        """One metric's finite values, by step."""
        return {int(line["step"]): line[name] for line in self.lines if math.isfinite(line.get(name, math.nan))}

    def best_checkpoint(self, folder: Path) -> BestCheckpoint | None:
        """Trainer's choice under metric_for_best_model, or else the checkpoint with the lowest eval_loss."""
        checkpoints = checkpoints_in(folder)
        state = self.state
        if state and state.best_model_checkpoint:
            name = Path(state.best_model_checkpoint).name  # the folder may have moved
            for step, path in checkpoints.items():
                if path.name == name:
                    return BestCheckpoint(name, *self._best_metric(state, step))
            return None
        losses = {step: loss for step, loss in self.curve("eval_loss").items() if step in checkpoints}
        if not losses:
            return None
        step = min(losses, key=losses.__getitem__)
        return BestCheckpoint(checkpoints[step].name, "eval_loss", losses[step])

    def _best_metric(self, state: TrainerState, step: int) -> tuple[str | None, float | None]:
        """Trainer saves the best value, but not its name: that is found among the step's metrics."""
        for line in _joined_by_step(state.log_history):
            names = [name for name, value in line.items() if value == state.best_metric and name.startswith("eval_")]
            if line["step"] == step and len(names) == 1:
                return names[0], state.best_metric
        return None, None


def _newest_state(folder: Path) -> tuple[TrainerState | None, float]:
    """The state with the most steps, and when it was written. One that is being written is passed over."""
    found = []
    for candidates in ([folder], checkpoints_in(folder).values()):
        for candidate in candidates:
            path = candidate / TRAINER_STATE
            with contextlib.suppress(OSError, ValidationError):
                found.append((TrainerState.model_validate_json(path.read_bytes()), path.stat().st_mtime))
                break
    return max(found, key=lambda pair: pair[0].global_step, default=(None, 0))


def _metrics_file(path: Path) -> list[Line]:
    entries = []
    with path.open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError, RecursionError):  # such as a line that is being written
                entries.append(json.loads(text))
    return _joined_by_step(entries)


def _joined_by_step(entries: list[Any]) -> list[Line]:
    """The numbers of the entries that have a step. Trainer logs an evaluation apart from its step."""
    lines: dict[int, Line] = {}
    for entry in entries:
        if not isinstance(entry, dict) or type(entry.get("step")) is not int or not 0 <= entry["step"] < _LARGEST:
            continue
        line = lines.setdefault(entry["step"], {})
        for name, value in entry.items():
            if type(value) in (int, float) and abs(value) < _LARGEST:
                line[name] = value
            elif name in ("loss", "eval_loss"):  # metrics.jsonl has null for a NaN
                line[name] = math.nan
    return [lines[step] for step in sorted(lines)]
