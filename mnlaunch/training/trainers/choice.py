"""Chooses the class that is made in place of the Trainer class that a script names."""

import pkgutil
from functools import cache

from mnlaunch.compat.transformers.loop import STEP_METHODS, own_method, trl_bases
from mnlaunch.methods import METHODS
from mnlaunch.training.trainers.mixin import ParallelTrainer
from mnlaunch.training.trainers.own_loss import WeighsOwnLoss, can_weigh
from mnlaunch.training.trainers.own_steps import WatchesOwnSteps

# Our subclass of each of TRL's trainers, by that one's name.
_SUBCLASSES = {method.stock_trainer.partition(":")[2]: method.trainer for method in METHODS.values()} | {
    "GRPOTrainer": "mnlaunch.training.trainers.online:GRPOTrainer",
    "RLOOTrainer": "mnlaunch.training.trainers.online:RLOOTrainer",
    "DistillationTrainer": "mnlaunch.training.trainers.online:DistillationTrainer",
    "KTOTrainer": "mnlaunch.training.trainers.kto_and_reward:KTOTrainer",
    "RewardTrainer": "mnlaunch.training.trainers.kto_and_reward:RewardTrainer",
}


@cache
def with_mixin(scripts_class: type) -> type:
    """A class that has the script's methods first, then ours, then the library's. It keeps the script's name for it."""
    ours = _our_class_for(scripts_class)
    if issubclass(scripts_class, ours):
        return scripts_class
    is_stock_class = issubclass(ours, scripts_class)
    combined = _named_like(scripts_class, (ours,) if is_stock_class else (scripts_class, ours))
    if can_weigh(combined):
        return _named_like(scripts_class, (WeighsOwnLoss, WatchesOwnSteps, combined))
    makes_own_inputs = hasattr(combined, "sampling_axes") or own_method(combined, "_prepare_inputs")
    if makes_own_inputs or any(own_method(combined, name) for name in STEP_METHODS):
        return _named_like(scripts_class, (WatchesOwnSteps, combined))
    return combined


def _named_like(scripts_class: type, bases: tuple[type, ...]) -> type:
    return type(scripts_class.__name__, bases, {"__module__": scripts_class.__module__})


def _our_class_for(scripts_class: type) -> type:
    """Our subclass of the TRL trainer that the script's class derives from, or else the bare mixin."""
    for name in trl_bases(scripts_class):
        if name in _SUBCLASSES:
            return pkgutil.resolve_name(_SUBCLASSES[name])
    return ParallelTrainer
