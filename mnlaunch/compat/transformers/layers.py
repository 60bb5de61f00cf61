"""What transformers' layers compute, as far as their code shows it, and the patch of their rotary embedding."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from mnlaunch.compat.targets import Target

_ROTARY = "apply_rotary_pos_emb"
_LAYER_PARTS = "input_layernorm self_attn post_attention_layernorm mlp"
_LLAMA = "transformers.models.llama.modeling_llama"
_MLP = Target(f"{_LLAMA}:LlamaMLP.forward", "x", uses="gate_proj up_proj down_proj act_fn")
_LAYER = Target(f"{_LLAMA}:LlamaDecoderLayer.forward", uses=_LAYER_PARTS)
_EXPERT_LAYER = Target("transformers.models.mixtral.modeling_mixtral:MixtralDecoderLayer.forward", uses=_LAYER_PARTS)


def is_gated_mlp(module: nn.Module) -> bool:
    """Most families' code is generated from Llama's, and so compiles to the same instructions."""
    return hasattr(module, "gate_proj") and _runs(module, _MLP)


def is_pre_norm_layer(module: nn.Module) -> bool:
    return hasattr(module, "input_layernorm") and (_runs(module, _LAYER) or _runs(module, _EXPERT_LAYER))


def _runs(module: nn.Module, target: Target) -> bool:
    own, known = (inspect.unwrap(forward).__code__ for forward in (type(module).forward, target.get()))
    return own.co_code == known.co_code and own.co_names == known.co_names


def rms_norm_epsilon(module: nn.Module) -> float | None:
    """None unless the module is an RMSNorm with a weight and nothing else."""
    if not type(module).__name__.endswith("RMSNorm") or list(dict(module.named_parameters())) != ["weight"]:
        return None
    settings = set(vars(module)) - set(vars(nn.Module())) - {"forward", "variance_epsilon", "eps"}
    if any(isinstance(vars(module)[name], int | float) and not name.startswith(("_", "ds_")) for name in settings):
        return None  # such as a group size, which a fresh module would not have
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def rotary_function(attention: nn.Module) -> Callable[..., Any] | None:
    """The function of its own file that the module's `forward` calls."""
    forward = inspect.unwrap(type(attention).forward)
    return forward.__globals__.get(_ROTARY) if _ROTARY in forward.__code__.co_names else None


class RotarySwap:
    """It lasts for one call of one module, so that other models in the process keep transformers' function."""

    def __init__(self, attention: nn.Module, replacement: Callable[..., Any]) -> None:
        self._names = inspect.unwrap(type(attention).forward).__globals__
        self._replacement, self._stock = replacement, None

    def enter(self) -> None:
        self._stock, self._names[_ROTARY] = self._names[_ROTARY], self._replacement

    def leave(self) -> None:
        if self._stock is not None:
            self._names[_ROTARY], self._stock = self._stock, None
