"""The callback that reports any Trainer's progress to the agent, and saves and stops when asked."""

import math
import sys
import threading
from typing import Any

from transformers.trainer_callback import (
    CallbackHandler,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from mnlaunch.supervision.messages import Metrics, Saved, Step
from mnlaunch.supervision.rank.heartbeat import Heartbeat
from mnlaunch.supervision.rank.layer_timer import LayerTimer


class SupervisedCallback(TrainerCallback):
    """Tells the heartbeat what a Trainer is doing, and makes it save, and perhaps stop, at the agreed step."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self.stops_run = False
        self._saves_on_request = False
        self._timer: LayerTimer | None = None

    @property
    def must_save(self) -> bool:
        """Whether this step is to be saved with its optimizer state, and not in the background. The trainer asks."""
        return self.stops_run or self._saves_on_request

    def _remove_timer(self) -> None:
        if self._timer:
            self._timer.remove()
            self._timer = None

    def move_to_end(self, handler: CallbackHandler) -> None:
        """Makes this a Trainer's last callback, in place of its progress bar.

        It then sees what the other callbacks decided, and they all see a checkpoint before it stops the run.
        """
        replaced = (SupervisedCallback, ProgressCallback, PrinterCallback)
        others = [callback for callback in handler.callbacks if type(callback) not in replaced]
        handler.callbacks = [*others, self]

    def _enter(self, phase: str | None = None) -> None:
        """Counts a sign of life, and moves to `phase` if one is given."""
        self._heartbeat.events += 1
        if phase:
            self._heartbeat.phase = phase

    def _report_step(self, state: TrainerState) -> None:
        self._heartbeat.send(Step(state.global_step, state.max_steps, self._heartbeat.phase))

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._remove_timer()  # an earlier train() may have ended with an exception
        self._heartbeat.step = state.global_step
        self._enter("starting")  # skipping the data that a resumed run has seen can take long
        self._report_step(state)

    def on_step_begin(
        self, args: object, state: TrainerState, control: TrainerControl, model: Any = None, **_: Any
    ) -> None:
        self._enter("training")
        if self._timer is None and model is not None:
            self._timer = LayerTimer(model)

    def on_substep_end(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._enter()

    on_prediction_step = on_substep_end

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._timer:
            self._heartbeat.layers = self._timer.end_step(self._heartbeat.layers)
        # At the last step there is nothing to gain by stopping.
        self.stops_run = self._heartbeat.must_stop_after(state.global_step) and not control.should_training_stop
        self._saves_on_request = self._heartbeat.must_save_after(state.global_step)
        control.should_save |= self.must_save
        self.on_epoch_end(args, state, control)
        self._report_step(state)

    def on_epoch_end(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_evaluate:
            self._enter("evaluating")
        elif control.should_save:
            self._enter("saving")
        else:
            self._enter()

    def on_evaluate(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._enter("saving" if control.should_save else None)

    def on_save(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A save gets more patience than the wait for the next batch. At the end, a background save may go on.
        is_last = self.stops_run or control.should_training_stop
        self._enter(None if is_last else "training")
        if self._saves_on_request:
            self._saves_on_request = False
            self._heartbeat.report_save(state.global_step)
        if self.stops_run:
            sys.stdout.flush()
            self._heartbeat.send(Saved(self._heartbeat.rank, state.global_step))
            # Returning, or raising through a `finally`, would let the script save a final model.
            threading.Event().wait()

    def on_train_end(self, args: object, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._remove_timer()
        self._enter("finishing")
        if self._heartbeat.must_save_after(math.inf):  # of a step that never came
            self._saves_on_request = False
            self._heartbeat.report_save(None)

    def on_log(
        self, args: object, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if self._heartbeat.rank == 0:
            print({"step": state.global_step, **logs}, file=sys.__stdout__, flush=True)
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            self._heartbeat.send(Metrics(state.global_step, numbers))
