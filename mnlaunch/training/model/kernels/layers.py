"""Finds the modules that the fused regions can stand for, and gives them a `forward` that uses those.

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
from mnlaunch.training.model.kernels import regions
from mnlaunch.training.model.kernels.check import Comparison, tokens_for
from mnlaunch.training.model.tensor_parallel import hooks
from mnlaunch.training.model.tensor_parallel.plan import base_layers

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "NewGELUActivation": "gelu"}


@dataclass(frozen=True)
class Fusion:
    comparison: Comparison  # modules of equal sizes have equal names there
    apply: Callable[[], None]


def fusions(model: nn.Module, device: torch.device) -> Iterator[Fusion]:
    """Changes nothing yet. Call it with the compiler off: it tries the regions' formulas on a few numbers."""
    for module in model.modules():
        if hooks.has_class_forward(module) and not isinstance(module, _FusedNorm | _FusedMLP | _FusedLayer):
            for find in (_norm, _residual, _mlp, _rotary):
                if fusion := find(module, device):
                    yield fusion


class _FusedNorm(nn.Module):
    formula: tuple[int, float]

    def forward(self, hidden_states: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return regions.rms_norm(hidden_states, self.weight, *self.formula)
        return regions.add_and_norm(hidden_states, residual, self.weight, *self.formula)


class _FusedMLP(nn.Module):
    activation: str

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(regions.gated(self.gate_proj(x), self.up_proj(x), self.activation))


class _FusedLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        norm = self.post_attention_layernorm
        if args or not hooks.has_class_forward(norm):
            return super().forward(hidden_states, *args, **kwargs)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        normed, residual = norm(attended, hidden_states)
        return residual + self.mlp(normed)


@cache
def _subclass(fused: type[nn.Module], own: type[nn.Module]) -> type[nn.Module]:
    return type(own.__name__, (fused, own), {"__module__": own.__module__})


def _become(module: nn.Module, fused: type[nn.Module], **settings: object) -> None:
    vars(module).pop("forward", None)  # hub kernels bind the class's own there, where they have no other
    vars(module).update(settings)
    module.__class__ = _subclass(fused, type(module))  # type: ignore[arg-type]


def _shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def _norm(module: nn.Module, device: torch.device, adds: bool = False) -> Fusion | None:
    eps = stock.rms_norm_epsilon(module)
    offset = None if eps is None else _norm_offset(type(module), eps)  # type: ignore[arg-type]
    if eps is None or offset is None or not hooks.has_class_forward(module):
        return None
    (width,) = _shape(module.weight)
    hidden, eager = (tokens_for(device), width), _eager_norm(type(module), width, eps)
    shapes = [hidden, hidden, (width,)] if adds else [hidden, (width,)]
    fused = partial(regions.add_and_norm if adds else regions.rms_norm, offset=offset, eps=eps)
    if adds:
        eager = partial(_eager_add_and_norm, eager)
    frozen = not module.weight.requires_grad  # as under LoRA. Its backward pass is another kernel.
    name = f"fused {'residual and ' * adds}{'frozen ' * frozen}{type(module).__name__} of {width}"
    comparison = Comparison(name, fused, eager, shapes, constants=int(frozen))
    return Fusion(comparison, partial(_become, module, _FusedNorm, formula=(offset, eps)))


def _eager_norm(kind: type[nn.Module], width: int, eps: float) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda hidden, weight: torch.func.functional_call(kind(width, eps=eps), {"weight": weight}, hidden)


def _eager_add_and_norm(norm: Callable[..., Tensor], hidden: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
    return [norm(hidden + residual, weight), hidden + residual]


@cache
def _norm_offset(kind: type[nn.Module], eps: float) -> int | None:
    """Llama's norm scales by its weight, and Gemma's by one more."""
    for offset in (0, 1):
        fused = partial(regions.rms_norm, offset=offset, eps=eps)
        if _agree(fused, _eager_norm(kind, 24, eps), [(3, 24), (24,)], torch.device("cpu")):
            return offset
    return None


def _agree(fused: Callable, eager: Callable, shapes: list[tuple], device: torch.device, constants: int = 0) -> bool:
    return Comparison("", fused, eager, shapes, constants).problem(device, torch.float32) is None


def _residual(module: nn.Module, device: torch.device) -> Fusion | None:
    norm = _norm(module.post_attention_layernorm, device, adds=True) if stock.is_pre_norm_layer(module) else None
    return norm and Fusion(norm.comparison, partial(_become, module, _FusedLayer))


def _mlp(module: nn.Module, device: torch.device) -> Fusion | None:
    activation = _ACTIVATIONS.get(type(module.act_fn).__name__) if stock.is_gated_mlp(module) else None
    if activation is None:
        return None
    row = base_layers(module.down_proj)[0]
    is_shard = hasattr(module, "tp_parallelizer")
    width = row.weight.shape[1] if is_shard else row.in_features

    def eager(gate: Tensor, up: Tensor) -> Tensor:
        return type(module.act_fn).forward(module.act_fn, gate) * up

    fused, shapes = partial(regions.gated, activation=activation), [(tokens_for(device), width)] * 2
    comparison = Comparison(f"fused {activation} gate of {width}", fused, eager, shapes)
    return Fusion(comparison, partial(_become, module, _FusedMLP, activation=activation))


def _rotary(module: nn.Module, device: torch.device) -> Fusion | None:
    eager = stock.rotary_function(module)
    sized = all(hasattr(module, name) for name in ("head_dim", "num_key_value_groups", "config"))
    if eager is None or not sized or not _turns_halves(eager, device):
        return None
    heads = getattr(module, "tp_heads", module.config.num_attention_heads)
    kv_heads, size, tokens = heads // module.num_key_value_groups, module.head_dim, tokens_for(device)
    shapes = [(1, heads, tokens, size), (1, kv_heads, tokens, size), (1, tokens, size), (1, tokens, size)]
    name = f"fused rotary embedding of {heads} and {kv_heads} heads of {size}"
    return Fusion(Comparison(name, regions.rotary, eager, shapes, constants=2), partial(_use_rotary, module, eager))


@cache
def _turns_halves(eager: Callable, device: torch.device) -> bool:
    return _agree(regions.rotary, eager, [(2, 3, 5, 8), (2, 1, 5, 8), (1, 5, 8), (1, 5, 8)], device, constants=2)


def _use_rotary(attention: nn.Module, eager: Callable[..., tuple[Tensor, Tensor]]) -> None:
    def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> tuple[Tensor, ...]:
        turns_all = query.ndim == 4 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
        if more or options or not turns_all or cos.requires_grad:
            return eager(query, key, cos, sin, *more, **options)
        return regions.rotary(query, key, cos, sin)

    swap = stock.RotarySwap(attention, rotary)
    hooks.on_entry(attention, swap.enter)
    hooks.on_exit(attention, swap.leave)
