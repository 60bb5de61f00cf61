"""Replaces a function that TRL's trainers have imported by name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mnlaunch.compat.targets import Target
from mnlaunch.compat.transformers.loop import trl_bases

_PREPARE_DEEPSPEED = Target("trl.models.utils:prepare_deepspeed", "model accelerator")


@contextmanager
def replacing(trainer_class: type, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Inside, the TRL trainer that `trainer_class` derives from calls `function` in place of its global `name`."""
    nearest = next(iter(trl_bases(trainer_class).values()))
    module = sys.modules[nearest.__module__]
    stock = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        setattr(module, name, stock)


def prepare_second_models_by_accelerator() -> None:
    """From now on, TRL gives a teacher or a reward model to `accelerator.prepare_model` under DeepSpeed too."""
    stock = _PREPARE_DEEPSPEED.get()

    def prepare(model: Any, accelerator: Any) -> Any:
        if accelerator.is_second_model(model):
            return accelerator.prepare_model(model, evaluation_mode=True)
        return stock(model, accelerator)

    for name, module in list(sys.modules.items()):
        is_a_user = name.startswith("trl.") and name != "trl.models.utils"
        if is_a_user and vars(module).get("prepare_deepspeed") is stock:
            vars(module)["prepare_deepspeed"] = prepare
