"""The regions between a layer's matrix products, each as one kernel forward and one backward. All compute in fp32."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from mnlaunch.training.model.kernels.compiler import kernel


def rms_norm(hidden: Tensor, weight: Tensor, offset: int, eps: float) -> Tensor:
    """Scales by `offset + weight`."""
    return _Norm.apply(hidden, None, _scale(weight, offset), eps)


def add_and_norm(hidden: Tensor, residual: Tensor, weight: Tensor, offset: int, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    return _Norm.apply(hidden, residual, _scale(weight, offset), eps)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation` is "silu", or "gelu" in its tanh form."""
    return _Gated.apply(gate, up, activation)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For [rows, heads, length, head size], and angles [rows or 1, length, head size]."""
    cos, sin = (each.expand(len(query), -1, -1).flatten(0, 1) for each in (cos, sin))
    return _Rotary.apply(query, key, cos, sin)


def _scale(weight: Tensor, offset: int) -> Tensor:
    """A copy: a parameter that ZeRO has gathered may lie anywhere in a buffer, and kernels assume alignment."""
    scale = weight.to(torch.float32, copy=True)
    return scale + offset if offset else scale


def _by_token(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, -2)


def _shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.view(like.shape).detach()  # autograd would forbid changing a view in place


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)


@kernel(1, 1)
def _norm(hidden: Tensor, residual: Tensor | None, scale: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
    total = hidden if residual is None else hidden + residual
    values = total.float()
    normed = (values * _inverse_rms(values, eps) * scale).to(total.dtype)
    return normed, None if residual is None else total


@kernel(1, 1, 1)
def _norm_gradients(
    total: Tensor, d_normed: Tensor, d_total: Tensor | None, scale: Tensor, eps: float, trains_scale: bool
) -> tuple[Tensor, Tensor | None]:
    inverse = _inverse_rms(total.float(), eps)
    unit, d_unit = total * inverse, d_normed * scale
    d_values = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * inverse
    d_values = d_values if d_total is None else d_values + d_total
    return d_values.to(total.dtype), (d_normed * unit).sum(0) if trains_scale else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, hidden: Tensor, residual: Tensor | None, scale: Tensor, eps: float
    ) -> Tensor | tuple[Tensor, Tensor]:
        normed, total = _norm(_by_token(hidden), _by_token(residual), scale, eps)
        total = hidden if residual is None else _shaped(total, hidden)
        ctx.save_for_backward(total, scale)
        ctx.eps = eps
        return _shaped(normed, hidden) if residual is None else (_shaped(normed, hidden), total)

    @staticmethod
    def backward(ctx: FunctionCtx, d_normed: Tensor, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        total, scale = ctx.saved_tensors
        by_token = map(_by_token, (total, d_normed, d_total))
        d_sum, d_scale = _norm_gradients(*by_token, scale, ctx.eps, ctx.needs_input_grad[2])
        d_sum = d_sum.view(total.shape)
        return d_sum, None if d_total is None else d_sum, d_scale, None


def _activated(gate: Tensor, activation: str) -> Tensor:
    functional = torch.nn.functional
    return functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")


@kernel(1, 1)
def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (_activated(gate.float(), activation) * up).to(up.dtype)


@kernel(1, 1, 1)
def _gate_gradients(gate: Tensor, up: Tensor, d_product: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    values, d_activated = gate.float(), d_product.float() * up
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(d_activated, values)
    else:
        d_gate = torch.ops.aten.gelu_backward(d_activated, values, approximate="tanh")
    return d_gate.to(gate.dtype), (d_product * _activated(values, activation)).to(up.dtype)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _shaped(_gate(_by_token(gate), _by_token(up), activation), up)

    @staticmethod
    def backward(ctx: FunctionCtx, d_product: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = _gate_gradients(*map(_by_token, (gate, up, d_product)), ctx.activation)
        return d_gate.view(gate.shape), d_up.view(up.shape), None


@kernel(1, 1, 1, 1)
def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> list[Tensor]:
    """[tokens, heads, head size]. Entry i of a head's first half turns with entry i of its second."""
    cos, sin = (each.float().unflatten(-1, (2, -1))[:, None] for each in (cos, sin))
    signs = torch.arange(-1, 2, 2, device=sin.device)[:, None]
    sin = (sin * signs).flip(-2) if backward else sin * signs
    halves = [each.unflatten(-1, (2, -1)) for each in (query, key)]
    return [(each * cos + each.flip(-2) * sin).to(each.dtype).flatten(-2) for each in halves]


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> tuple[Tensor, ...]:
    rows, _, length, _ = query.shape
    by_token = (each.transpose(1, 2).flatten(0, 1) for each in (query, key))
    turned = _rotate(*by_token, cos, sin, backward)
    return tuple(each.unflatten(0, (rows, length)).transpose(1, 2).detach() for each in turned)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(query, key, cos, sin)

    @staticmethod
    def backward(ctx: FunctionCtx, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotated(d_query, d_key, cos, sin, backward=True), None, None
