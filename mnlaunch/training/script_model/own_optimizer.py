"""A script makes its optimizer from its own parameters, and the engine trains others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer

from mnlaunch.compat.transformers.loop import own_method
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_checks import refusal, running_line
from mnlaunch.training.script_model.elementwise import is_elementwise
from mnlaunch.training.script_model.held_model import HeldModel

# They choose parameter groups, often by a weight's number of dimensions, which a shard does not show.
_METHODS = ("create_optimizer", "get_decay_parameter_names", "get_optimizer_cls_and_kwargs")


@contextmanager
def making_it_unsharded(trainer: Trainer, held: HeldModel) -> Iterator[None]:
    """Inside, `create_optimizer` sees the ordinary form of the model, if the script's code takes part in it."""
    if not any(name in vars(trainer) or own_method(type(trainer), name) for name in _METHODS):
        yield
        return
    _check_config(trainer)
    scripts_method = trainer.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Optimizer | None:
        with held.views.showing(sharded=False):
            scripts_method(*args, **kwargs)
        held.forget_values()
        point_at_engine(trainer, held)
        return trainer.optimizer

    vars(trainer)["create_optimizer"] = create_optimizer
    try:
        yield
    finally:
        vars(trainer)["create_optimizer"] = scripts_method


def check(trainer: Trainer, held: HeldModel) -> None:
    """Refuses an optimizer that the script has given the Trainer, if the engine would lose any of it."""
    optimizer = trainer.optimizer
    if not _is_scripts(optimizer):
        return
    _check_config(trainer)
    own = {parameter for weight in held.weights for parameter in (weight.own, weight.working)}
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if own.isdisjoint(stepped):
        message = "This Trainer's optimizer has none of its model's parameters: it may have an earlier Trainer's."
        raise refusal(message, "make a new optimizer for each Trainer.")
    if any(each.requires_grad and each not in own for each in stepped):
        message = "This Trainer's optimizer has a parameter that is not in its model, so no engine would train it."
        raise refusal(message, "make it a part of the model, with model.register_parameter.")
    if any(state and state.get("step", 1) != 0 for state in optimizer.state.values()):
        message = "This Trainer's optimizer has a state from earlier steps, which cannot be sharded."
        raise refusal(message, "give it a new optimizer, or resume from a checkpoint.")


def _check_config(trainer: Trainer) -> None:
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.args.deepspeed_plugin.deepspeed_config:
        message = "The optimizer in the job's DeepSpeed config would replace the script's own."
        raise refusal(message, "remove one of the two.")


def check_steps(optimizer: Optimizer, engine: ShardingEngine) -> None:
    """Refuses an optimizer of the script's own class if it would take other steps on this engine's shards."""
    has_shards = engine.mesh.tp.size > 1 or engine.zero_stage > 0
    if has_shards and not is_elementwise(optimizer, engine.mesh.device):
        message = f"The {type(optimizer).__name__} optimizer takes other steps on shards than on full weights."
        fix = "use an elementwise one, such as AdamW; or tp 1 with ZeRO stage 0."
        raise Failure(Finding("optimizer-unsupported", message, fix, file=this_rank.script, line=running_line()))


def point_at_engine(trainer: Trainer, held: HeldModel) -> None:
    """Gives a script's optimizer the engine's parameters. The model must be in its sharded form."""
    optimizer: Any = trainer.optimizer
    _replace(optimizer, {weight.own: weight.working for weight in held.weights})
    if _is_scripts(optimizer):
        held.engine.adapt_optimizer(optimizer, trainer.lr_scheduler)


def point_at_script(optimizer: Any, held: HeldModel) -> None:
    """The reverse, for one that was made of parameters that ZeRO-3 had sharded as they were loaded."""
    _replace(optimizer, {weight.working: weight.own for weight in held.weights})


def _replace(optimizer: Any, replacements: Mapping[Tensor, Tensor]) -> None:
    if _is_scripts(optimizer):
        for group in optimizer.param_groups:
            group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]


def _is_scripts(optimizer: Any) -> bool:
    """One that an earlier training has used is wrapped, and has the engine's tensors."""
    return isinstance(optimizer, Optimizer) and not isinstance(optimizer, AcceleratedOptimizer)
