"""Runs the sum of a region's input gradient while the device computes a weight's gradient, as Megatron does.

The projection that comes first in the forward pass takes the input from before `collectives.enter`, and hands it on to
the others. So it comes last in the backward pass, and has their gradients too when it starts the sum. Whatever else
reads the region's input still goes through `enter`, which has its own sum.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed import ProcessGroup

from mnlaunch.training.model.tensor_parallel import collectives, hooks
from mnlaunch.training.model.tensor_parallel.splits import Split


@dataclass
class _Input:
    outside: Tensor
    entered: Tensor
    sequence: Split | None
    handed_on: Tensor | None = None


class Overlap:
    def __init__(self, columns: list[nn.Module], group: ProcessGroup) -> None:
        self._group = group
        self._input: _Input | None = None  # during a call of the region
        self._leads = False  # the column that is about to run has been given the input from outside
        # Adapters and frozen weights have no product that is worth it.
        if all(type(column) is nn.Linear and column.weight.requires_grad for column in columns):
            self._forwards = {column: torch.compiler.disable(partial(self._product, column)) for column in columns}
        else:
            self._forwards = {}
        for column, forward in self._forwards.items():
            column.forward = forward
            hooks.before(column, partial(self._redirect, column))

    def begin(self, region: nn.Module, outside: Tensor, entered: Tensor, sequence: Split | None) -> None:
        """A forward that was swapped in may recompute parts of itself later, and must then take the same steps."""
        if self._forwards and entered.requires_grad and hooks.has_class_forward(region):
            self._input = _Input(outside, entered, sequence)

    def end(self) -> None:
        self._input, self._leads = None, False

    def _redirect(self, column: nn.Module, inputs: Tensor) -> Tensor:
        given = self._input
        # By its memory, since ZeRO-3's hooks hand each module another tensor object.
        if given is None or not inputs.requires_grad or not inputs.is_set_to(given.entered):
            return inputs
        if given.handed_on is not None:
            return given.handed_on
        self._leads = column.forward is self._forwards[column]
        return given.outside if self._leads else inputs

    def _product(self, column: nn.Module, inputs: Tensor) -> Tensor:
        given, leads, self._leads = self._input, self._leads, False
        if given is None or not leads:
            return nn.functional.linear(inputs, column.weight, column.bias)
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        whole, weight = given.entered.detach().to(dtype), column.weight.to(dtype)
        bias = None if column.bias is None else column.bias.to(dtype)
        outputs, given.handed_on = _FirstColumn.apply(inputs, whole, weight, bias, self._group, given.sequence)
        return outputs


class _FirstColumn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        _outside: Tensor,
        whole: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: ProcessGroup,
        sequence: Split | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(whole, weight)
        ctx.peers = group, sequence
        return nn.functional.linear(whole, weight, bias).detach(), whole.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, d_outputs: Tensor, d_others: Tensor | None) -> tuple[Tensor | None, ...]:
        whole, weight = ctx.saved_tensors
        d_outputs = d_outputs.flatten(0, -2)
        d_whole = d_outputs @ weight if d_others is None else d_others.flatten(0, -2).addmm_(d_outputs, weight)
        wait = collectives.start_sum(d_whole.view(whole.shape), *ctx.peers)
        d_weight = d_outputs.t() @ whole.flatten(0, -2) if ctx.needs_input_grad[2] else None
        d_bias = d_outputs.sum(0) if ctx.needs_input_grad[3] else None
        return wait(), None, d_weight, d_bias, None, None
