"""Keeps padding samples out of a script's own `compute_loss`, and evaluates that loss as one process does."""

import dis
import inspect
import linecache
import re
from collections.abc import Callable
from typing import Any

from mnlaunch.compat.transformers.loop import STEP_METHODS, own_method, own_methods

# These get one batch and return its result, so they work on a batch of any size unless they talk to other ranks.
_BATCH_METHODS = ("compute_loss", "prediction_step")
# A gather between ranks, or a count of ranks that does not come from the Trainer.
_USES_OTHER_RANKS = re.compile(r"accelerator\.gather|all_gather|gather_(for_metrics|object)|get_world_size|WORLD_SIZE")


class WeighsOwnLoss:
    """Goes first among a class's bases, so that it wraps the script's own methods. See `can_weigh` for which classes.

    The trainer then gets the batches of one process, and a micro-batch that is only padding has a weight of 0.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_stock_steps = True
        self._is_mean_loss = _ignores_label_count(own_method(type(self), "compute_loss"))

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        batches, label_count = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        if self._is_mean_loss and label_count is not None:  # without a count, they have been weighted already
            weights = self.mean_loss_weights(batches)
            if weights:
                self.real_rows.weigh_means(weights)
        return batches, label_count

    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.real_rows.weighing_later():
            result = super().compute_loss(*args, **kwargs)  # type: ignore[misc]
        return self.real_rows.weighted(result)

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.real_rows.is_evaluating:  # the script has a loader of its own
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        with self.accelerator.gathering("alone"):
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]


def can_weigh(trainer_class: type) -> bool:
    """Whether the class has a loss of its own, and nothing that may need all ranks' batches to be of one size."""
    own = [(name, method) for name in STEP_METHODS for method in own_methods(trainer_class, name)]
    return bool(own) and all(name in _BATCH_METHODS and not _may_use_other_ranks(method) for name, method in own)


def _may_use_other_ranks(method: Callable[..., Any]) -> bool:
    """The method's whole file is read, since a helper may do it."""
    source = "".join(linecache.getlines(inspect.unwrap(method).__code__.co_filename))
    return not source or _USES_OTHER_RANKS.search(source) is not None


def _ignores_label_count(compute_loss: Callable[..., Any] | None) -> bool:
    """Whether it never reads `num_items_in_batch`. It then knows only its own micro-batch, and is taken for a mean."""
    if compute_loss is None:
        return False
    code = inspect.unwrap(compute_loss).__code__
    carriers = {"num_items_in_batch", inspect.getargs(code).varkw}
    if carriers.intersection(code.co_cellvars):  # a function inside it reads one
        return False
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            # From Python 3.13 on, one instruction may load two variables.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if carriers.intersection(names):
                return False
    return True
