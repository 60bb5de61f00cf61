"""Turns a script's model into a held one while it is prepared for this rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from transformers import TrainingArguments

from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.script_checks import refusal
from mnlaunch.training.script_model import empty_parameters
from mnlaunch.training.script_model.calls import outer_modules, restore_class, with_own_calls
from mnlaunch.training.script_model.held_model import HeldModel, Owner, held_models


def hold(model: nn.Module, engine: ShardingEngine, owner: Owner, prepare: Callable[[], nn.Module]) -> HeldModel:
    """A collective that shards a model, and keeps its ordinary form. The model is left in the sharded one.

    Args:
        model: An earlier Trainer may have had it, or a part of it.
        prepare: Splits and shards it in place, and returns the module to call for a forward pass.
    """
    empty_parameters.stop_watching(model)
    held_models.take_back(model, engine.mesh)
    for module in model.modules():
        restore_class(module)
    classes: dict[nn.Module, type] = {module: type(module) for module in outer_modules(model)}

    held = HeldModel(model, engine, owner)
    with held_models.at_collectives(False), held.recording():
        prepared = prepare()
    for module, kind in classes.items():
        held.views.set_ordinary_class(module, with_own_calls(kind))
    run_on_shards(prepared, held)
    return held


def hold_frozen(
    model: nn.Module, engine: ShardingEngine, args: TrainingArguments, prepare: Callable[[], nn.Module]
) -> nn.Module:
    """`hold` for a reference, a teacher or a reward model. Returns the module to call for a forward pass."""
    held = held_models.holder_of(model)
    if held is None or held.engine is not engine:
        is_trainers_turn = any(other.views.is_sharded for other in held_models.of_engine(engine))
        model.requires_grad_(False)
        held = hold(model, engine, FrozenOwner(args), prepare)
        held.views.show(is_trainers_turn)
    return held.wrapper


def run_on_shards(wrapper: nn.Module, held: HeldModel) -> None:
    """Makes the engine's wrapper around a model, such as `trainer.model_wrapped`, always find the sharded form."""
    for name in held.engine.wrapper_methods:
        if wrapper is not held.model and hasattr(wrapper, name):
            vars(wrapper)[name] = partial(_call_wrapper, held, name, getattr(wrapper, name))
    held.wrapper = wrapper


def _call_wrapper(held: HeldModel, name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if held.views.is_sharded:
        return stock(*args, **kwargs)
    held_models.wait_for_all(f"the engine's {name}")
    if held.is_released or held.is_changed():
        raise refusal(f"The engine's {name} would miss what has changed in the model.", "use the model itself.")
    with held.sharded():
        return stock(*args, **kwargs)


class FrozenOwner:
    """The owner of a second model, which can always run forward."""

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args

    def running_forward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def forget_engine(self) -> None:
        """Its Trainer's next call of it is refused."""
