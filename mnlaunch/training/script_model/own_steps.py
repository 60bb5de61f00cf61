"""Stops a script's own loss or step at a line that takes a shard for the weight."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mnlaunch.training.model.full_model import is_shard
from mnlaunch.training.script_checks import is_scripts_file, refusal
from mnlaunch.training.script_model.placeholders import is_placeholder, operation_name

_SAME_FOR_A_SHARD = ("dtype", "device", "is_cuda", "is_floating_point", "requires_grad", "__hash__")


@contextmanager
def refusing_shards(model: nn.Module) -> Iterator[None]:
    """Inside, the script's own code may not use a shard. It slows each operation, so it is for one micro-batch."""
    with _ShardWatch(model):
        yield


class _ShardWatch(TorchFunctionMode):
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
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "torch.")):
            frame = frame.f_back
        if frame and is_scripts_file(frame.f_code.co_filename):
            name = next((name for name, each in self._model.named_parameters() if each is shard), "a weight")
            message = f"This uses {name} during a step, when each rank holds only a shard of it."
            raise refusal(message, "call its module, or use the deepspeed engine at tp 1 with zero_stage 2.")
