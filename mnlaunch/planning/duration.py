"""How long a run takes: its steps, and their hours."""

import math
from typing import NamedTuple

from mnlaunch.job.document import as_number
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.planning.search import Estimate
from mnlaunch.planning.setup import TrainingSetup

USUAL_STEPS = 1000  # of a run whose rows have not been counted
_DEFAULT_EPOCHS = 3


class Duration(NamedTuple):
    """The time in a run's steps, without loading, evaluation and saving.

    Attributes:
        steps: The run's, or USUAL_STEPS where `is_whole_run` is false.
        is_whole_run: Whether the run's steps are known.
        step_seconds: The time of one.
        devices: The GPUs, or the ranks on CPUs.
    """

    steps: int
    is_whole_run: bool
    step_seconds: float
    devices: int

    @property
    def hours(self) -> float:
        return self.steps * self.step_seconds / 3600

    @property
    def device_hours(self) -> float:
        return self.hours * self.devices


def duration_of(setup: TrainingSetup, estimate: Estimate) -> Duration:
    """The job's duration with the estimate's layout."""
    steps = steps_of(setup)
    return Duration(steps or USUAL_STEPS, steps is not None, estimate.seconds.total, estimate.layout.world_size)


def steps_of(setup: TrainingSetup) -> int | None:
    """The run's optimizer steps. None if they depend on rows that have not been counted."""
    train = setup.job.train
    max_steps = as_number(train.get("max_steps")) or 0
    if 0 < max_steps < math.inf:
        return math.ceil(max_steps)
    epochs = as_number(train.get("num_train_epochs")) or _DEFAULT_EPOCHS
    if not setup.lengths.rows or not 0 < epochs < math.inf:
        return None
    return math.ceil(epochs * steps_per_epoch(setup.job, setup.lengths.rows, setup.layout.global_batch))


def steps_per_epoch(job: Job, sequences: int, global_batch: int) -> int:
    if as_bool(job.train.get("dataloader_drop_last")):
        return sequences // global_batch
    return math.ceil(sequences / global_batch)
