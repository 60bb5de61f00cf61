"""Keeps a parameter's gradient hooks, which torch 2.8 can drop in the middle of a backward pass.

Under activation checkpointing, a custom autograd function unpacks a saved parameter as an alias that shares its
gradient accumulator. When that alias is freed, torch clears the hooks of the accumulator, which are the parameter's.
ZeRO-3's linear layer and every fused kernel are such functions, and TP sums gradients in such hooks.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mnlaunch.compat.targets import Target

_BACKWARD = Target("torch.autograd.function:BackwardCFunction.apply")
Target("torch:Tensor.register_hook", "hook", uses="_backward_hooks")


class _Square(torch.autograd.Function):
    """The smallest custom function that saves its input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor * tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 2 * ctx.saved_tensors[0] * gradient


def drops_hooks() -> bool:
    """Whether torch has the fault, found by trying it."""
    calls: list[Tensor] = []
    leaf = torch.ones(1, device="cpu", requires_grad=True)
    leaf.register_hook(calls.append)
    with torch.enable_grad():
        checkpoint(_Square.apply, leaf, use_reentrant=False, preserve_rng_state=False).backward()
    return not calls


@functools.cache
def keep_gradient_hooks() -> None:
    """Where torch has the fault, restores the hooks after the backward step of each custom function."""
    if not drops_hooks():
        return
    backward = _BACKWARD.get()

    def backward_and_restore(node: Any, *gradients: Tensor) -> object:
        results = backward(node, *gradients)
        for following, _ in node.next_functions:
            leaf = getattr(following, "variable", None)
            if leaf is not None and leaf._backward_hooks:
                leaf._backward_hooks = leaf._backward_hooks  # the setter hands them to autograd again
        return results

    _BACKWARD.replace(backward_and_restore)
