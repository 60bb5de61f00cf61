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
    """Whether a module's `forward` is that of Llama's MLP."""
    return hasattr(module, "gate_proj") and _has_code_of(module, _MLP)


def is_pre_norm_layer(module: nn.Module) -> bool:
    """Whether a module's `forward` is that of Llama's or Mixtral's decoder layer."""
    if not hasattr(module, "input_layernorm"):
        return False
    return _has_code_of(module, _LAYER) or _has_code_of(module, _EXPERT_LAYER)


def _has_code_of(module: nn.Module, target: Target) -> bool:
    """Most families' code is generated from Llama's, and so compiles to the same instructions."""
    own = _forward_of(module).__code__
    known = inspect.unwrap(target.get()).__code__
    return own.co_code == known.co_code and own.co_names == known.co_names


def _forward_of(module: nn.Module) -> Callable[..., Any]:
    """The `forward` of the module's class, under its decorators."""
    return inspect.unwrap(type(module).forward)


def rms_norm_epsilon(module: nn.Module) -> float | None:
    """The epsilon of an RMSNorm that has a weight and no other setting. None for any other module."""
    if not type(module).__name__.endswith("RMSNorm") or list(dict(module.named_parameters())) != ["weight"]:
        return None
    usual = {*vars(nn.Module()), "variance_epsilon", "eps"}
    for name, value in vars(module).items():
        is_setting = name not in usual and not name.startswith(("_", "ds_"))  # DeepSpeed adds the latter
        if is_setting and isinstance(value, int | float):
            return None  # such as a group size, which a fresh module would not have
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def rotary_function(attention: nn.Module) -> Callable[..., Any] | None:
    """The rotary embedding that a module's `forward` calls, which is a global of its own file. None if it has none."""
    forward = _forward_of(attention)
    if _ROTARY not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(_ROTARY)


class RotarySwap:
    """Replaces `rotary_function` for one call of one module, so that other models in the process keep transformers'.

    transformers' own hook for this function, `use_kernelized_func`, cannot replace this patch. Phi-3 and OLMo lack it,
    and transformers' `kernelize`, which fills it, refuses to run when hub kernels are turned off.
    """

    def __init__(self, attention: nn.Module, replacement: Callable[..., Any]) -> None:
        self._globals = _forward_of(attention).__globals__
        self._replacement = replacement
        self._stock: Callable[..., Any] | None = None

    def enter(self) -> None:
        """Puts the replacement in place, before the call."""
        self._stock = self._globals[_ROTARY]
        self._globals[_ROTARY] = self._replacement

    def leave(self) -> None:
        """Puts transformers' function back, if `enter` was reached."""
        if self._stock is not None:
            self._globals[_ROTARY] = self._stock
            self._stock = None
