"""Variable-length attention kernels, and the private name of torch's."""

from importlib.util import find_spec

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mnlaunch.compat.targets import Target

Target("torch:ops.aten._flash_attention_forward")
Target("transformers.configuration_utils:PreTrainedConfig._attn_implementation")


def implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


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
    sequences = (bounds, bounds, longest, longest)
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, *sequences, dropout, True, False, scale=scale, **reach)[0]


def has_flash_attn() -> bool:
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
    from flash_attn import flash_attn_varlen_func

    reach = (-1, -1) if window is None else (window - 1, 0)
    sequences = (bounds, bounds, longest, longest)
    options = {"dropout_p": dropout, "softmax_scale": scale, "causal": True, "window_size": reach}
    return flash_attn_varlen_func(query, key, value, *sequences, **options)
