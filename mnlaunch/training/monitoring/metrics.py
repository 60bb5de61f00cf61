"""Keeps metrics.jsonl: one line for each logged step, also across restarts."""

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.configs.files import write_file


def lines_of(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The file's lines for Trainer's log history.

    An evaluation joins the line of its step. One before any step joins the first line, as initial_eval_*.
    """
    lines: list[dict[str, Any]] = []
    initial: dict[str, Any] = {}
    for entry in history:
        evaluation = {key: value for key, value in entry.items() if key.startswith("eval_")}
        if "loss" in entry:
            lines.append({"step": entry["step"], "loss": None, "grad_norm": None, **entry, **initial})
            initial = {}
        elif lines and lines[-1]["step"] == entry["step"]:
            lines[-1].update(evaluation)
        else:
            initial |= {f"initial_{key}": value for key, value in evaluation.items()}
    return lines


def _text(line: dict[str, Any]) -> str:
    """One line of the file. JSON has no NaN or infinity, so those become null."""
    values = dict(line)
    for key, value in line.items():
        if isinstance(value, float) and not math.isfinite(value):
            values[key] = None
    return json.dumps(values, default=str) + "\n"


class MetricsFile(TrainerCallback):
    """Writes metrics.jsonl from Trainer's log history. A resume restores that history, and so drops later steps."""

    def __init__(self, path: Path | None) -> None:
        self.path = path  # None on the ranks that do not write

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._rewrite(state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """An evaluation and the last step need a line, even between two logged steps."""
        if args.logging_strategy != "no" and (control.should_evaluate or control.should_training_stop):
            control.should_log = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.on_step_end(args, state, control)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        # A step adds a line. The first step and an evaluation may change earlier ones.
        if self.path and "loss" in logs and self.path.exists() and self.path.stat().st_size:
            with self.path.open("a") as file:
                file.write(_text(lines_of(state.log_history[-1:])[0]))
        elif state.log_history:
            self._rewrite(state)

    def _rewrite(self, state: TrainerState) -> None:
        if self.path:
            write_file(self.path, "".join(map(_text, lines_of(state.log_history))))
