"""Stops a script's own loss, step or hook at a line that takes a shard for the weight, or for the activations."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from mnlaunch.compat.torch.modules import call_hooks, input_hooks
from mnlaunch.compat.transformers.loop import LOSS_METHODS, own_methods
from mnlaunch.training.model.full_model import is_shard
from mnlaunch.training.model.tensor_parallel import marks
from mnlaunch.training.script_checks import callers, is_scripts_file, refusal, scripts_function
from mnlaunch.training.script_model.placeholders import is_placeholder, operation_name

_SAME_FOR_A_SHARD = ("dtype", "device", "is_cuda", "is_floating_point", "requires_grad", "__hash__")


def check_module_hooks(model: nn.Module) -> None:
    """Refuses a script's hook where TP has split the activations. The model must be in its sharded form."""
    split_outputs = {inner for module in model.modules() for inner in marks.sharded_outputs(module)}
    blocks = [module for module in model.modules() if marks.sequence_state(module)]
    split_inputs = {inner for block in blocks for inner in block.modules() if inner is not block}
    for name, module in model.named_modules():
        hooks = []
        if module in split_outputs:
            hooks = call_hooks(module)
        elif module in split_inputs:
            hooks = input_hooks(module)
        for hook in hooks:
            if function := scripts_function(hook):
                message = f"The hook on {name} would get only this rank's part of the activations."
                fix = "hook a whole layer, without sequence_parallel; or set parallel.tp to 1."
                raise refusal(message, fix, function)


def runs_scripts_code(trainer: Trainer) -> bool:
    """Whether a micro-batch calls any of the script's functions."""
    return any(scripts_function(each) for each in _functions_of_a_step(trainer))


def _functions_of_a_step(trainer: Trainer) -> Iterator[object]:
    yield trainer.compute_loss_func
    yield from getattr(trainer, "reward_funcs", ())
    for name in LOSS_METHODS:
        yield vars(trainer).get(name)
        yield from own_methods(type(trainer), name)
    for module in trainer.model.modules():
        yield module.forward
        yield from (vars(base).get("forward") for base in type(module).__mro__)
        yield from call_hooks(module)


class ShardWatch(TorchFunctionMode):
    """Inside, the script's own code may not use a shard. It slows each operation, so it is for one micro-batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            self._check(function, [*args, *kwargs.values()])
        return function(*args, **kwargs)

    def _check(self, function: Any, arguments: list[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._check(function, list(argument))
            is_weight = isinstance(argument, nn.Parameter) and not is_placeholder(argument)
            if is_weight and is_shard(argument) and operation_name(function) not in _SAME_FOR_A_SHARD:
                self._refuse_if_scripts(argument)

    def _refuse_if_scripts(self, shard: nn.Parameter) -> None:
        if is_scripts_file(callers(__name__)[-1].co_filename):
            name = next((name for name, each in self._model.named_parameters() if each is shard), "a weight")
            message = f"This uses {name} during a step, when each rank holds only a shard of it."
            raise refusal(message, "call its module, or use the deepspeed engine at tp 1 with zero_stage 2.")
