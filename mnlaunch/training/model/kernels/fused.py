"""The steps between a layer's matrix products, each as one kernel forward and one backward. All compute in fp32.

Each step has a function for modules to call, the kernels, and an autograd function that joins the two. The kernels
take a batch's rows end to end, so that the number of tokens is the only size that varies.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mnlaunch.training.model.kernels.compiler import kernel

_ROWS_IN_A_SUM = 8


def rms_norm(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> Tensor:
    """An RMSNorm that scales by `offset + weight`."""
    return _Norm.apply(hidden, None, _scale(weight, offset), eps)


def add_and_norm(hidden: Tensor, residual: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the `rms_norm` of `hidden + residual`, and that sum."""
    return _Norm.apply(hidden, residual, _scale(weight, offset), eps)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, where `activation` is "silu", or "gelu" in its tanh form."""
    return _Gated.apply(gate, up, activation)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary embedding of [rows, heads, length, head size], by angles [rows or 1, length, head size]."""
    rows = len(query)
    cos = cos.expand(rows, -1, -1).flatten(0, 1)
    sin = sin.expand(rows, -1, -1).flatten(0, 1)
    return _Rotary.apply(query, key, cos, sin)


def _by_token(tensor: Tensor | None) -> Tensor | None:
    """[..., features] as [tokens, features]."""
    return None if tensor is None else tensor.flatten(0, -2)


def _shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.view(like.shape).detach()  # autograd would forbid changing a view in place


# RMSNorm, with or without a residual.


def _scale(weight: Tensor, offset: int) -> Tensor:
    """Always a copy: a parameter that ZeRO has gathered may lie anywhere in a buffer, and kernels assume alignment."""
    scale = weight.to(torch.float32, copy=True)
    return scale + offset if offset else scale


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)


@kernel(1, 1)
def norm_forward(hidden: Tensor, residual: Tensor | None, scale: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
    """Returns the norm, and with a `residual` also the sum that was normalized."""
    total = hidden if residual is None else hidden + residual
    values = total.float()
    normed = (values * _inverse_rms(values, eps) * scale).to(total.dtype)
    if residual is None:
        return normed, None
    return normed, total


@kernel(1, 1, 1)
def norm_backward(
    total: Tensor, d_normed: Tensor, d_total: Tensor | None, scale: Tensor, eps: float, trains_scale: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of the norm's input `total`, and rows that add up to that of `scale`."""
    inverse = _inverse_rms(total.float(), eps)
    unit = total * inverse
    d_unit = d_normed * scale
    d_values = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * inverse
    if d_total is not None:
        d_values = d_values + d_total
    d_input = d_values.to(total.dtype)
    if not trains_scale:
        return d_input, None
    return d_input, _partial_sums(d_normed * unit)


def _partial_sums(rows: Tensor) -> Tensor:
    """The sums of each few rows, which compile to an elementwise kernel with wide loads.

    Whether a compiled sum over all rows is split, or is one long loop for each column, is up to the compiler's release.
    """
    groups = rows.shape[0] // _ROWS_IN_A_SUM + 2  # never 1, for which torch would compile again
    padded = torch.nn.functional.pad(rows, (0, 0, 0, groups * _ROWS_IN_A_SUM - rows.shape[0]))
    return reduce(torch.add, padded.view(groups, _ROWS_IN_A_SUM, -1).unbind(1))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, residual: Tensor | None, scale: Tensor, eps: float
    ) -> Tensor | tuple[Tensor, Tensor]:
        normed, total = norm_forward(_by_token(hidden), _by_token(residual), scale, eps)
        normed = _shaped(normed, hidden)
        ctx.eps = eps
        if residual is None:
            ctx.save_for_backward(hidden, scale)
            return normed
        total = _shaped(total, hidden)
        ctx.save_for_backward(total, scale)
        return normed, total

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        total, scale = ctx.saved_tensors
        trains_scale = ctx.needs_input_grad[2]
        d_input, partial_sums = norm_backward(
            _by_token(total), _by_token(d_normed), _by_token(d_total), scale, ctx.eps, trains_scale
        )
        d_input = d_input.view(total.shape)
        d_residual = None if d_total is None else d_input
        d_scale = partial_sums.sum(0) if trains_scale else None
        return d_input, d_residual, d_scale, None


# The gated activation of an MLP.


def _activated(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(gate)
    return torch.nn.functional.gelu(gate, approximate="tanh")


@kernel(1, 1)
def gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Returns `activation(gate) * up`."""
    return (_activated(gate.float(), activation) * up).to(up.dtype)


@kernel(1, 1, 1)
def gate_backward(gate: Tensor, up: Tensor, d_product: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate` and `up`. The activation is computed again, so it need not be kept."""
    values = gate.float()
    d_activated = d_product.float() * up
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(d_activated, values)
    else:
        d_gate = torch.ops.aten.gelu_backward(d_activated, values, approximate="tanh")
    return d_gate.to(gate.dtype), (d_product * _activated(values, activation)).to(up.dtype)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _shaped(gate_forward(_by_token(gate), _by_token(up), activation), up)

    @staticmethod
    def backward(ctx: Any, d_product: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate_backward(_by_token(gate), _by_token(up), _by_token(d_product), ctx.activation)
        return d_gate.view(gate.shape), d_up.view(up.shape), None


# The rotary embedding.


@kernel(1, 1, 1, 1)
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> list[Tensor]:
    """Rotates two tensors of [tokens, heads, head size], or with `backward` their gradients.

    Entry i of a head's first half turns with entry i of its second.
    """
    cos = _halves(cos.float())[:, None]  # the same for every head
    sin = _halves(sin.float())[:, None]
    signs = torch.arange(-1, 2, 2, device=sin.device)[:, None]  # -1 for the first half, and 1 for the second
    sin = sin * signs
    if backward:
        sin = sin.flip(-2)
    rotated = []
    for halves in (_halves(query), _halves(key)):
        turned = halves * cos + halves.flip(-2) * sin
        rotated.append(turned.to(halves.dtype).flatten(-2))
    return rotated


def _halves(tensor: Tensor) -> Tensor:
    """[..., head size] as [..., 2, half of it]."""
    return tensor.unflatten(-1, (2, -1))


def _rotate_rows(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, ...]:
    """`rotate` for transformers' layout, [rows, heads, length, head size]."""
    rows, _, length, _ = query.shape
    query = query.transpose(1, 2).flatten(0, 1)
    key = key.transpose(1, 2).flatten(0, 1)
    rotated = rotate(query, key, cos, sin, backward)
    return tuple(each.unflatten(0, (rows, length)).transpose(1, 2).detach() for each in rotated)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotate_rows(query, key, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotate_rows(d_query, d_key, cos, sin, backward=True), None, None
