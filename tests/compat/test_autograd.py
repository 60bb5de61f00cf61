"""Gradient hooks survive a checkpointed custom function. `make test-versions` runs this where torch drops them."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mnlaunch.compat.torch import autograd


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs * weight

    @staticmethod
    def backward(ctx, gradient):
        inputs, weight = ctx.saved_tensors
        return gradient * weight, gradient * inputs


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_runs_once_in_each_backward_pass(reentrant):
    autograd.keep_gradient_hooks()
    weight, inputs = torch.nn.Parameter(torch.ones(2)), torch.tensor([1.0, 2.0], requires_grad=True)
    weight.register_hook(lambda gradient: 10 * gradient)
    for _ in range(3):
        checkpoint(Scale.apply, inputs, weight, use_reentrant=reentrant).sum().backward()
    assert weight.grad.tolist() == [30, 60]
    assert not autograd.drops_hooks()
