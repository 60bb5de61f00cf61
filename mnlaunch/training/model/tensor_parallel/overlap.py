"""Runs the sum of a TP block's input gradient while the device computes a weight's gradient, as Megatron does.

The projection that comes first in the forward pass takes the input from before `collectives.enter`, and hands it on to
the others. So it comes last in the backward pass, and has their gradients too when it starts the sum. Whatever else
reads the block's input still goes through `enter`, which has its own sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.training.model.autocast import compute_dtype
from mnlaunch.training.model.tensor_parallel import collectives, hooks
from mnlaunch.training.model.tensor_parallel.splits import Split


@dataclass
class _BlockInput:
    """The input of one call of a TP block.

    Attributes:
        outside: As the caller gave it.
        entered: After `collectives.enter`.
        sequence: How `outside` is split, under sequence parallelism.
        handed_on: What the first projection has left for the others.
    """

    outside: Tensor
    entered: Tensor
    sequence: Split | None
    handed_on: Tensor | None = None


class Overlap:
    """Takes over the column-parallel projections of one TP block. Each call of the block needs `begin` and `end`."""

    def __init__(self, columns: list[nn.Module], group: collectives.Group) -> None:
        self._group = group
        self._input: _BlockInput | None = None  # during a call of the block
        self._leads = False  # whether the column that is about to run has been given the input from outside
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        trained = [column for column in columns if type(column) is nn.Linear and column.weight.requires_grad]
        if len(trained) < len(columns):
            return  # adapters and frozen weights have no product that is long enough to hide a sum
        for column in trained:
            hooks.set_forward(column, torch.compiler.disable(partial(self._product, column)))
            self._forwards[column] = column.forward
            hooks.before(column, partial(self._redirect, column))

    def begin(self, block: nn.Module, outside: Tensor, entered: Tensor, sequence: Split | None) -> None:
        """Notes the input of a call, from before and after `collectives.enter`.

        A block whose `forward` was swapped gets no overlap: it may recompute parts of itself later, outside this call,
        and must then take the same steps.
        """
        if self._forwards and entered.requires_grad and hooks.has_class_forward(block):
            self._input = _BlockInput(outside, entered, sequence)

    def end(self) -> None:
        """Forgets the input."""
        self._input = None
        self._leads = False

    def _redirect(self, column: nn.Module, inputs: Tensor) -> Tensor:
        """Chooses which form of the block's input a column gets."""
        given = self._input
        # Compared by memory, since ZeRO-3's hooks hand each module another tensor object.
        if given is None or not inputs.requires_grad or not inputs.is_set_to(given.entered):
            return inputs
        if given.handed_on is not None:
            return given.handed_on
        self._leads = column.forward is self._forwards[column]
        return given.outside if self._leads else inputs

    def _product(self, column: nn.Linear, inputs: Tensor) -> Tensor:
        """The forward of each column."""
        given = self._input
        leads = self._leads
        self._leads = False
        if given is None or not leads:
            return nn.functional.linear(inputs, column.weight, column.bias)
        dtype = compute_dtype(inputs)
        full = given.entered.detach().to(dtype)
        weight = column.weight.to(dtype)
        bias = None if column.bias is None else column.bias.to(dtype)
        outputs, given.handed_on = _FirstColumn.apply(inputs, full, weight, bias, self._group, given.sequence)
        return outputs


class _FirstColumn(torch.autograd.Function):
    """A linear layer that also returns its input for the other columns, and sums that input's gradient itself."""

    @staticmethod
    def forward(
        ctx: Any,
        _outside: Tensor,
        full: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: collectives.Group,
        sequence: Split | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(full, weight)
        ctx.group = group
        ctx.sequence = sequence
        return nn.functional.linear(full, weight, bias).detach(), full.detach()

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_others: Tensor | None) -> tuple[Tensor | None, ...]:
        full, weight = ctx.saved_tensors
        d_outputs = d_outputs.flatten(0, -2)
        d_full = d_outputs @ weight if d_others is None else d_others.flatten(0, -2).addmm_(d_outputs, weight)
        wait = collectives.start_sum(d_full.view(full.shape), ctx.group, ctx.sequence)
        d_weight = d_bias = None
        if ctx.needs_input_grad[2]:
            d_weight = d_outputs.t() @ full.flatten(0, -2)
        if ctx.needs_input_grad[3]:
            d_bias = d_outputs.sum(0)
        return wait(), None, d_weight, d_bias, None, None
