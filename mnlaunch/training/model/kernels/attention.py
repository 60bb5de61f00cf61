"""Attention over packed rows, one sequence at a time, with no mask over the whole row.

transformers builds a mask once a pass and hands it to each layer's attention. For a packed batch, the "mask" is a
`Packed`, which says where the sequences lie. Any other batch gets SDPA's own mask and function.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mnlaunch.compat.torch import attention as libraries
from mnlaunch.families.catalog import tested_family
from mnlaunch.training.model.kernels.check import Comparison
from mnlaunch.training.model.tensor_parallel import hooks

# query, key and value as [tokens, heads, head size]; then bounds, longest, window, dropout and scale
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor, int, int | None, float, float | None], Tensor]

_NAME = "packed_sdpa"
# With any other tensor, such as a padding mask or an image, the mask may be more than causal within each sequence.
_PLAIN_INPUTS = {"input_ids", "inputs_embeds", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}


@dataclass(frozen=True)
class Packed:
    kernel: Varlen
    bounds: Tensor  # where each sequence starts in the rows laid end to end, and where the last ends
    longest: int
    window: int | None = None  # a token sees this many, itself included


_running: ContextVar[Packed | None] = ContextVar("packed", default=None)


def supports(model: nn.Module) -> bool:
    """Other families may read the mask themselves."""
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        return False
    text = model.config.get_text_config()
    is_causal = getattr(text, "is_causal", True) and not getattr(text, "use_bidirectional_attention", False)
    is_tested = tested_family(model.config.model_type, text.model_type) is not None
    return is_tested and is_causal and libraries.implementation(text) == "sdpa"


def use(model: PreTrainedModel, kernel: Varlen) -> None:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    is_text_only = model.config.get_text_config() is model.config
    (model if is_text_only else model.get_decoder()).set_attn_implementation(_NAME)
    hooks.before_call(model.base_model, partial(_note_sequences, kernel))
    hooks.on_exit(model.base_model, partial(_running.set, None))


def device_kernels(device: torch.device, dtype: torch.dtype) -> dict[str, Varlen]:
    """Those to try, in order. They take 16 bits only."""
    if device.type != "cuda" or dtype == torch.float32:
        return {}
    installed = {"flash-attn": libraries.flash_attn_varlen} if libraries.has_flash_attn() else {}
    return {**installed, "torch": libraries.torch_varlen}


def one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    _longest: int,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """On any device: one call of SDPA for each sequence."""
    lengths = [end - start for start, end in pairwise(bounds.tolist()) if end > start]
    outputs = []
    for own in zip(*(each.split(lengths) for each in (query, key, value)), strict=True):
        length = len(own[0])
        mask = _causal_mask(length, window, query.device) if window and length > window else None
        options = {"dropout_p": dropout, "is_causal": mask is None, "scale": scale, "enable_gqa": True}
        attended = scaled_dot_product_attention(*(each.transpose(0, 1)[None] for each in own), mask, **options)
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)


def comparison(name: str, kernel: Varlen, model: PreTrainedModel, device: torch.device) -> Comparison:
    """Against a dense mask, with grouped heads, an empty sequence, and the model's head size and use of windows."""
    text = model.config.get_text_config()
    size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    windows = (None, 50) if getattr(text, "sliding_window", None) else (None,)
    bounds = torch.tensor([0, 1, 40, 200, 200], dtype=torch.int32, device=device)
    sequence_of = torch.bucketize(torch.arange(200, dtype=torch.int32, device=device), bounds, right=True)

    def fused(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [kernel(query, key, value, bounds, 160, window, 0.0, 0.1) for window in windows]

    def eager(*tensors: Tensor) -> list[Tensor]:
        by_head = [each.transpose(0, 1)[None] for each in tensors]
        masks = [_causal_mask(200, window, device) & (sequence_of == sequence_of[:, None]) for window in windows]
        attend = partial(scaled_dot_product_attention, *by_head, scale=0.1, enable_gqa=True)
        return [attend(attn_mask=mask)[0].transpose(0, 1) for mask in masks]

    shapes = [(200, 4, size), (200, 2, size), (200, 2, size)]
    return Comparison(f"variable-length attention of {name}", fused, eager, shapes)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))


def _note_sequences(kernel: Varlen, args: tuple, kwargs: hooks.Keywords) -> None:
    """TRL's collator gives the bounds."""
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
    others = [*args[1:], kwargs.get("cache"), kwargs.get("past_key_values"), kwargs.get("attention_mask")]
    if "cu_seq_lens_q" in tensors and tensors <= _PLAIN_INPUTS and all(other is None for other in others):
        bounds = kwargs["cu_seq_lens_q"]
        bounds = bounds.cpu() if kernel is one_by_one and bounds.is_cuda else bounds.int()  # once, not in each layer
        _running.set(Packed(kernel, bounds, int(kwargs["max_length_q"])))


def _mask(*args: Any, **kwargs: Any) -> Packed | Tensor | None:
    packed = _running.get()
    if packed is None or kwargs.get("use_vmap"):  # the model has added a rule of its own
        return sdpa_mask(*args, **kwargs)
    return replace(packed, window=kwargs.get("local_size"))


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Packed | Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """[rows, heads, length, head size] -> [rows, length, heads, head size]"""
    packed = attention_mask
    if not isinstance(packed, Packed) or options.get("softcap") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    rows, _, length, _ = query.shape
    # Under autocast, the norms and the rotary embedding may have left the queries and keys in fp32.
    query, key, value = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    settings = (packed.window, options.get("dropout", 0.0), options.get("scaling"))
    attended = packed.kernel(query, key, value, packed.bounds, packed.longest, *settings)
    return attended.unflatten(0, (rows, length)), None
