"""Finds the modules that a fused kernel can replace, and gives them a `forward` that uses it.

A module is known by what it computes, not by its family. It gets a subclass of its own class, under the same name, so
hooks and checkpointing go on working, and a kernel that someone sets on the module itself has the last word.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.compat.transformers import layers as stock
from mnlaunch.training.model.kernels import fused
from mnlaunch.training.model.kernels.check import KernelCheck, tokens_for
from mnlaunch.training.model.tensor_parallel import hooks, marks
from mnlaunch.training.model.tensor_parallel.plan import base_layers

# The activations that `fused.gated` has, by the name of their module's class.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "NewGELUActivation": "gelu"}


@dataclass(frozen=True)
class Fusion:
    """A fused kernel that one module could use.

    Attributes:
        comparison: Checks the kernel at this module's sizes. Modules of equal sizes have comparisons of equal names.
        apply: Makes the module use it.
    """

    comparison: KernelCheck
    apply: Callable[[], None]


def fusions(model: nn.Module, device: torch.device) -> Iterator[Fusion]:
    """The fusions that a model allows. It changes nothing yet.

    Call it while kernels are not compiled: it tries their formulas on a few numbers, to see what a module computes.
    """
    for module in model.modules():
        is_fused = isinstance(module, _FusedNorm | _FusedMLP | _FusedLayer)
        if is_fused or not hooks.has_class_forward(module):
            continue
        for find in (_norm_fusion, _residual_fusion, _mlp_fusion, _rotary_fusion):
            if fusion := find(module, device):
                yield fusion


def _become(module: nn.Module, mixin: type, **settings: object) -> None:
    """Puts one of the classes below in front of the module's own, and gives the module that class's `settings`."""
    vars(module).pop("forward", None)  # hub kernels bind the class's own there, where they have no other
    vars(module).update(settings)
    own: type = type(module)
    module.__class__ = _subclass(mixin, own)


@cache
def _subclass(mixin: type, own: type) -> type:
    return type(own.__name__, (mixin, own), {"__module__": own.__module__})


def _agree(ours: Callable, eager: Callable, shapes: list[tuple], device: torch.device, constants: int = 0) -> bool:
    """Whether two functions compute the same in fp32."""
    return KernelCheck("", ours, eager, shapes, constants).problem(device, torch.float32) is None


# RMSNorm, and the residual before it.


class _FusedNorm(nn.Module):
    """An RMSNorm. Given a `residual`, it returns the norm of the sum, and the sum."""

    weight: Tensor
    formula: tuple[int, float]  # the offset of its weight, and its epsilon

    def forward(self, hidden_states: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return fused.rms_norm(hidden_states, self.weight, *self.formula)
        return fused.add_and_norm(hidden_states, residual, self.weight, *self.formula)


class _FusedLayer(nn.Module):
    """A decoder layer like Llama's, in which the second norm also adds the attention's residual."""

    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        norm = self.post_attention_layernorm
        if args or not hooks.has_class_forward(norm):
            return super().forward(hidden_states, *args, **kwargs)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        normed, residual = norm(attended, hidden_states)
        return residual + self.mlp(normed)


def _norm_fusion(module: Any, device: torch.device, adds_residual: bool = False) -> Fusion | None:
    eps = stock.rms_norm_epsilon(module)
    if eps is None or not hooks.has_class_forward(module):
        return None
    kind: type = type(module)
    offset = _norm_offset(kind, eps)
    if offset is None:
        return None

    (width,) = getattr(module.weight, "ds_shape", module.weight.shape)  # ZeRO-3 may have sharded it
    hidden_shape = (tokens_for(device), width)
    name = f"{kind.__name__} of {width}"
    constants = 0
    if not module.weight.requires_grad:  # as under LoRA. Its backward pass is then another kernel
        name = f"frozen {name}"
        constants = 1
    eager = partial(_eager_norm, kind, eps)
    if adds_residual:
        comparison = KernelCheck(
            f"fused residual and {name}",
            partial(fused.add_and_norm, offset=offset, eps=eps),
            partial(_eager_add_and_norm, eager),
            [hidden_shape, hidden_shape, (width,)],
            constants,
        )
    else:
        ours = partial(fused.rms_norm, offset=offset, eps=eps)
        comparison = KernelCheck(f"fused {name}", ours, eager, [hidden_shape, (width,)], constants)
    return Fusion(comparison, partial(_become, module, _FusedNorm, formula=(offset, eps)))


def _residual_fusion(module: Any, device: torch.device) -> Fusion | None:
    if not stock.is_pre_norm_layer(module):
        return None
    norm = _norm_fusion(module.post_attention_layernorm, device, adds_residual=True)
    if norm is None:
        return None
    return Fusion(norm.comparison, partial(_become, module, _FusedLayer))


def _eager_norm(kind: type, eps: float, hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.func.functional_call(kind(len(weight), eps=eps), {"weight": weight}, hidden)


def _eager_add_and_norm(norm: Callable[..., Tensor], hidden: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
    return [norm(hidden + residual, weight), hidden + residual]


@cache
def _norm_offset(kind: type, eps: float) -> int | None:
    """What a class of norm adds to its weight: 0 in Llama's, and 1 in Gemma's. None if it computes something else."""
    for offset in (0, 1):
        ours = partial(fused.rms_norm, offset=offset, eps=eps)
        if _agree(ours, partial(_eager_norm, kind, eps), [(3, 24), (24,)], torch.device("cpu")):
            return offset
    return None


# The gated activation of an MLP.


class _FusedMLP(nn.Module):
    """An MLP like Llama's."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    activation: str

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(fused.gated(self.gate_proj(x), self.up_proj(x), self.activation))


def _mlp_fusion(module: Any, device: torch.device) -> Fusion | None:
    if not stock.is_gated_mlp(module):
        return None
    activation = _ACTIVATIONS.get(type(module.act_fn).__name__)
    if activation is None:
        return None
    row = base_layers(module.down_proj)[0]
    is_split = marks.sequence_state(module) is not None
    width = row.weight.shape[1] if is_split else row.in_features

    def eager(gate: Tensor, up: Tensor) -> Tensor:
        return type(module.act_fn).forward(module.act_fn, gate) * up

    shape = (tokens_for(device), width)
    ours = partial(fused.gated, activation=activation)
    comparison = KernelCheck(f"fused {activation} gate of {width}", ours, eager, [shape, shape])
    return Fusion(comparison, partial(_become, module, _FusedMLP, activation=activation))


# The rotary embedding.


def _rotary_fusion(module: Any, device: torch.device) -> Fusion | None:
    eager = stock.rotary_function(module)
    knows_sizes = all(hasattr(module, name) for name in ("head_dim", "num_key_value_groups", "config"))
    if eager is None or not knows_sizes or not _turns_halves(eager, device):
        return None
    heads = marks.own_heads(module) or module.config.num_attention_heads
    kv_heads = heads // module.num_key_value_groups
    size = module.head_dim
    tokens = tokens_for(device)
    shapes = [(1, heads, tokens, size), (1, kv_heads, tokens, size), (1, tokens, size), (1, tokens, size)]
    name = f"fused rotary embedding of {heads} and {kv_heads} heads of {size}"
    return Fusion(KernelCheck(name, fused.rotary, eager, shapes, constants=2), partial(_use_rotary, module, eager))


@cache
def _turns_halves(eager: Callable, device: torch.device) -> bool:
    """Whether a rotary embedding pairs the two halves of a head, as ours does. Some pair neighbours."""
    return _agree(fused.rotary, eager, [(2, 3, 5, 8), (2, 1, 5, 8), (1, 5, 8), (1, 5, 8)], device, constants=2)


def _use_rotary(attention: nn.Module, eager: Callable[..., tuple[Tensor, Tensor]]) -> None:
    def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> tuple[Tensor, ...]:
        turns_entire_heads = query.ndim == 4 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
        if more or options or not turns_entire_heads or cos.requires_grad:
            return eager(query, key, cos, sin, *more, **options)
        return fused.rotary(query, key, cos, sin)

    swap = stock.RotarySwap(attention, rotary)
    hooks.on_entry(attention, swap.enter)
    hooks.on_exit(attention, swap.leave)
