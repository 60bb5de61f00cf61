"""Ends a training whose evaluations have stopped improving."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.training.mesh import Mesh


def evaluations_without_gain(values: Sequence[float], threshold: float) -> int:
    """How many of the last values have not beaten the lowest before them by more than `threshold`."""
    lowest = math.inf
    count = 0
    for value in values:
        count = 0 if lowest - value > threshold else count + 1
        lowest = min(lowest, value)
    return count


class EarlyStopping(TrainerCallback):
    """Stops where transformers' EarlyStoppingCallback would.

    That one forgets its count on a resume. This one has no state: it reads the log history, which a resume restores.
    """

    def __init__(self, patience: int, threshold: float, mesh: Mesh) -> None:
        self._patience = patience
        self._threshold = threshold
        self._mesh = mesh

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._decide(args, state, control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        # Of several evaluation sets, each has a call, and metrics with its own name in them.
        may_be_another_sets = args.metric_for_best_model and "eval_loss" not in metrics
        if _metric(args) not in metrics and not may_be_another_sets:
            message = f"Early stopping watches {_metric(args)}, and the evaluation gives {listed(list(metrics))}."
            raise Failure(Finding("invalid-value", message, "set metric_for_best_model to one of those."))
        by_step = _values_by_step(args, state)
        if args.load_best_model_at_end and by_step and _best_step(by_step) == state.global_step:
            control.should_save = True  # or the run could end with no checkpoint of its best step
        self._decide(args, state, control)

    def _decide(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        by_step = _values_by_step(args, state)
        if evaluations_without_gain(list(by_step.values()), self._threshold) < self._patience:
            return
        control.should_training_stop = True
        gain = f" by more than {self._threshold:g}" if self._threshold else ""
        evaluations = f"{self._patience} evaluations" if self._patience > 1 else "the last evaluation"
        self._mesh.say(
            f"Stopping early at step {state.global_step}: {_metric(args)} has not improved{gain} in {evaluations}. "
            f"It was best at step {_best_step(by_step)}."
        )


def _values_by_step(args: TrainingArguments, state: TrainerState) -> dict[int, float]:
    """The metric at each evaluation, signed so that lower is better. One before the first step has no checkpoint."""
    metric = _metric(args)
    sign = -1 if args.greater_is_better else 1
    return {entry["step"]: sign * entry[metric] for entry in state.log_history if metric in entry and entry["step"]}


def _best_step(by_step: dict[int, float]) -> int:
    return min(by_step, key=by_step.__getitem__)


def _metric(args: TrainingArguments) -> str:
    return "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
