"""Runs a script's callbacks with the model in its ordinary form."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

EVENTS = tuple(name for name in vars(TrainerCallback) if name.startswith("on_"))
# Those that only some ranks may get, where the others cannot be waited for.
_ON_SOME_RANKS = ("on_push_begin",)
_METHODS_OF_A_BATCH = ("training_step", "prediction_step", "compute_loss")

# Is given an event and a callback's method for it, and lends the model to the script for the time of a block.
Lend = Callable[[str, Callable[..., Any] | None], AbstractContextManager[None]]


class LendingHandler(CallbackHandler):
    """Calls the script's callbacks and transformers' first, and then those that are written for the shards.

    Attributes:
        shared_events: Those for which any rank has a callback of the script's. A script may add one on rank 0 alone.
    """

    lend: Lend
    shared_events: frozenset[str] = frozenset()

    def scripts_method(self, event: str) -> Callable[..., Any] | None:
        """The first of the script's methods for an event."""
        for callback in self.callbacks:
            method = getattr(callback, event, None)
            is_inherited = getattr(method, "__func__", None) is getattr(TrainerCallback, event, None)
            is_transformers = getattr(method, "__module__", "").startswith("transformers.")
            if method and not is_inherited and not is_transformers and not _expects_shards(callback):
                return method
        return None

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        method = self.scripts_method(event)
        if method is None and event not in self.shared_events:
            return super().call_event(event, args, state, control, **kwargs)
        first, then = copy.copy(self), copy.copy(self)
        first.callbacks = [callback for callback in self.callbacks if not _expects_shards(callback)]
        then.callbacks = [callback for callback in self.callbacks if _expects_shards(callback)]
        with self.lend(event, method):
            control = CallbackHandler.call_event(first, event, args, state, control, **kwargs)
        return CallbackHandler.call_event(then, event, args, state, control, **kwargs)

    def is_on_all_ranks(self, event: str) -> bool:
        """Whether every rank is at this event now. A script's loss may log on rank 0 alone."""
        if event not in self.shared_events or event in _ON_SOME_RANKS:
            return False
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name not in _METHODS_OF_A_BATCH:
            frame = frame.f_back
        return frame is None


def _expects_shards(callback: object) -> bool:
    """TRL's callbacks gather for themselves, except the one that averages weights."""
    kind = type(callback)
    return kind.__module__.startswith(("mnlaunch.", "trl.")) and "BEMA" not in kind.__name__
