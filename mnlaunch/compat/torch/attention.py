"""Kernels for causal attention over sequences of variable length, and the private name of torch's.

`one_by_one`, in training/model/kernels/attention.py, describes the arguments that they share.
"""

from importlib.util import find_spec

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mnlaunch.compat.targets import Target

Target("torch:ops.aten._flash_attention_forward")
Target("transformers.configuration_utils:PreTrainedConfig._attn_implementation")


def implementation(config: PreTrainedConfig) -> str | None:
    """The name of the attention function that a model uses, such as "sdpa"."""
    return config._attn_implementation


def _sequences(bounds: Tensor, longest: int, earlier_keys: int) -> tuple[Tensor, Tensor, int, int]:
    """The bounds of the queries and of the keys, and the longest of each. Both kernels align their last tokens."""
    key_bounds = torch.cat([bounds[:1], bounds[1:] + earlier_keys]) if earlier_keys else bounds
    return bounds, key_bounds, longest, longest + earlier_keys


def torch_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """The kernel under `torch.nn.attention.varlen`, which torch 2.8 lacks, and which has no dropout."""
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    sequences = _sequences(bounds, longest, len(key) - len(query))
    attended, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, dropout, is_causal=True, return_debug_mask=False, scale=scale, **reach
    )
    return attended


def has_flash_attn() -> bool:
    """Whether the flash-attn package is installed."""
    return find_spec("flash_attn") is not None


def flash_attn_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """The kernel of the flash-attn package."""
    from flash_attn import flash_attn_varlen_func

    reach = (-1, -1) if window is None else (window - 1, 0)
    sequences = _sequences(bounds, longest, len(key) - len(query))
    return flash_attn_varlen_func(
        query, key, value, *sequences, dropout_p=dropout, softmax_scale=scale, causal=True, window_size=reach
    )
