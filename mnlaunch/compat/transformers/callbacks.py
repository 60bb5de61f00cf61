"""Adds a callback to Trainers that mnlaunch does not make."""

from typing import Any

from transformers.trainer_callback import CallbackHandler, PrinterCallback, ProgressCallback, TrainerCallback

from mnlaunch.compat.targets import Target

_CALL_EVENT = Target("transformers.trainer_callback:CallbackHandler.call_event", "event args state control")
Target("transformers.trainer_callback:CallbackHandler.on_step_end", uses="call_event")


def report_progress_to(callback: TrainerCallback) -> None:
    """It takes the place of every Trainer's progress bar, and is called last."""
    call_event = _CALL_EVENT.get()
    replaced = (type(callback), ProgressCallback, PrinterCallback)

    def call_ours_last(handler: CallbackHandler, *args: Any, **details: Any) -> Any:
        if not handler.callbacks or handler.callbacks[-1] is not callback:
            handler.callbacks = [*(other for other in handler.callbacks if type(other) not in replaced), callback]
        return call_event(handler, *args, **details)

    _CALL_EVENT.replace(call_ours_last)
