"""Asks for a checkpoint when training has gone on for long without one that a run can resume from."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.training.mesh import Mesh

# No more than 30 minutes of training is ever unsaved. The other 10 are for the save itself, and for slower steps.
SECONDS_BETWEEN_SAVES = 20 * 60
_SECONDS_BETWEEN_CHECKS = 60
_MOST_STEPS_BETWEEN_CHECKS = 100


class SaveTimer(TrainerCallback):
    """Adds saves by the clock to those that the job asks for, unless its `save_strategy` is "no".

    The ranks' clocks differ, so they compare them. They do so about once a minute, which keeps a collective and a wait
    for the device out of most steps.

    Attributes:
        is_due: Whether the present step must be saved, with its optimizer state.
        is_extra: Whether only this timer has asked for that save.
        saved_step: The step of the last save that a run can resume from.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._start(step=0)

    def _start(self, step: int) -> None:
        self.is_due = False
        self.is_extra = False
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._checked_at = time.monotonic()
        self._checked_step = step
        self._next_check = step + 1

    def note_save(self, step: int) -> None:
        """Call it as a save with optimizer state begins."""
        self.is_due = False
        self.is_extra = False
        self.saved_step = step
        self._saved_at = time.monotonic()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._start(state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step
        if args.save_strategy == "no" or step < self._next_check:
            return
        now = time.monotonic()
        step_seconds = (now - self._checked_at) / (step - self._checked_step)
        by_rank = self._mesh.exchange([now - self._saved_at, step_seconds])
        unsaved_seconds, step_seconds = map(max, zip(*by_rank, strict=True))

        steps = int(_SECONDS_BETWEEN_CHECKS / step_seconds)
        steps = min(max(steps, 1), _MOST_STEPS_BETWEEN_CHECKS)
        self._checked_at = now
        self._checked_step = step
        self._next_check = step + steps

        if unsaved_seconds + steps * step_seconds > SECONDS_BETWEEN_SAVES:  # the next check would be too late
            self.is_due = True
            self.is_extra = not control.should_save
            control.should_save = True
