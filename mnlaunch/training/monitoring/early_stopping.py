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
        self._decide(args, state, control)

    def _decide(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        metric = _metric(args)
        sign = -1 if args.greater_is_better else 1
        # An evaluation before the first step is no candidate: it has no checkpoint.
        by_step = {entry["step"]: sign * entry[metric] for entry in state.log_history if metric in entry}
        by_step.pop(0, None)
        if evaluations_without_gain(list(by_step.values()), self._threshold) < self._patience:
            return
        control.should_training_stop = True
        best = min(by_step, key=by_step.__getitem__)
        self._mesh.say(
            f"Stopping early at step {state.global_step}: {metric} has not improved in {self._patience} evaluations. "
            f"It was best at step {best}."
        )


def _metric(args: TrainingArguments) -> str:
    return "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
