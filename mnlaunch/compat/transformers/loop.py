"""The Trainer methods that a script must take care in overriding. Imports no library."""

from collections.abc import Callable, Iterator
from typing import Any

# A subclass that replaces one of these runs the steps its own way.
LOOP_METHODS = ("train", "_inner_training_loop", "_run_epoch", "_maybe_log_save_evaluate")
# One that replaces one of these makes, counts or scores the batches its own way.
STEP_METHODS = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "prediction_step",
    "get_train_dataloader",
    "get_batch_samples",
    "_inner_training_loop",
    "_run_epoch",
)
# One that replaces one of these looks at each batch, and expects it in its collator's form.
BATCH_METHODS = ("_prepare_inputs", "_prepare_input", "_get_num_items_in_batch")
# One that replaces one of these may multiply by the head's weight itself.
LOSS_METHODS = ("compute_loss", "_compute_loss", "training_step", "prediction_step")
# One that replaces one of these goes around the guard, which keeps TP peers on the same rows.
NOT_UNDER_TP = ("get_batch_samples", "_inner_training_loop")


def own_method(trainer_class: type, name: str) -> Callable[..., Any] | None:
    """The method `name` as a script, or a trainer that mnlaunch has no subclass of, defines it. None if none does."""
    return next(own_methods(trainer_class, name), None)


def own_methods(trainer_class: type, name: str) -> Iterator[Callable[..., Any]]:
    """Every such definition of `name`, from the most derived class to the least."""
    known_modules = {"trl.trainer.base_trainer"}
    for base in trainer_class.__mro__:
        if base.__module__.startswith("mnlaunch.training.trainers."):
            known_modules |= {ancestor.__module__ for ancestor in base.__mro__}
    for base in trainer_class.__mro__:
        if name not in vars(base):
            continue
        method = getattr(base, name)
        if method.__module__ not in known_modules and not method.__module__.startswith("transformers."):
            yield method


def trl_bases(trainer_class: type) -> dict[str, type]:
    """TRL's stable trainers that a class derives from, by name, with the nearest first."""
    return {base.__name__: base for base in trainer_class.__mro__ if base.__module__.startswith("trl.trainer.")}
