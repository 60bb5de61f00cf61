"""Attention over packed rows, one sequence at a time, with no mask over the entire row.

transformers builds a mask once in a forward pass, and hands it to each layer's attention. For a packed batch, the
"mask" is a `Packed`, which says where the sequences lie. Any other batch gets SDPA's own mask and function.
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
from mnlaunch.compat.transformers.masks import skip_test_for_packing
from mnlaunch.families.catalog import tested_family
from mnlaunch.training.model.kernels.check import KernelCheck
from mnlaunch.training.model.tensor_parallel import hooks

# A kernel for causal attention over sequences of variable length. `one_by_one` describes its arguments.
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor, int, int | None, float, float | None], Tensor]

_NAME = "packed_sdpa"  # among transformers' attention implementations
# With any other tensor, such as a padding mask or an image, the mask may be more than causal within each sequence.
_PLAIN_INPUTS = {"input_ids", "inputs_embeds", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
_PLAIN_INPUTS.add("num_items_in_batch")  # a model hands on what Trainer gives it for its loss


@dataclass(frozen=True)
class Packed:
    """What a layer gets in place of a mask, for a packed batch: a kernel, and these arguments for it."""

    kernel: Varlen
    bounds: Tensor
    longest: int
    window: int | None = None


_running: ContextVar[Packed | None] = ContextVar("packed", default=None)  # during a forward pass on a packed batch


def supports(model: nn.Module) -> bool:
    """Whether `use` is right for a model: a tested causal decoder on SDPA. Other families may read the mask."""
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        return False
    text = model.config.get_text_config()
    is_causal = getattr(text, "is_causal", True) and not getattr(text, "use_bidirectional_attention", False)
    is_tested = tested_family(model.config.model_type, text.model_type) is not None
    return is_tested and is_causal and libraries.implementation(text) == "sdpa"


def follows_borders(model: PreTrainedModel) -> bool:
    """Whether the model's attention takes packed rows one sequence at a time, and not under a mask over all of them."""
    name = libraries.implementation(model.config.get_text_config()) or ""
    return name == _NAME or "flash" in name


def use(model: PreTrainedModel, kernel: Varlen) -> None:
    """Has the language model attend with `kernel` whenever it gets a packed batch."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    skip_test_for_packing(_running.get)
    is_text_only = model.config.get_text_config() is model.config
    language_model = model if is_text_only else model.get_decoder()
    language_model.set_attn_implementation(_NAME)
    hooks.before_call(model.base_model, partial(_note_sequences, kernel))
    hooks.on_exit(model.base_model, partial(_running.set, None))


def note_packed(packed: Packed) -> None:
    """Has the next forward pass of a model that `use` has prepared attend in this way."""
    _running.set(packed)


def device_kernels(device: torch.device, dtype: torch.dtype) -> dict[str, Varlen]:
    """The kernels to try, in order, by the name of their library. They need a GPU and 16 bits."""
    kernels: dict[str, Varlen] = {}
    if device.type == "cuda" and dtype != torch.float32:
        if libraries.has_flash_attn():
            kernels["flash-attn"] = libraries.flash_attn_varlen
        kernels["torch"] = libraries.torch_varlen
    return kernels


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
    """The kernel for any device, which calls SDPA once for each sequence.

    Args:
        query: [tokens, heads, head size], with the rows laid end to end. So is the result.
        key: [tokens, KV heads, head size]. So is `value`. Any tokens beyond the queries' number come first: they are
            the earlier part of the first sequence.
        bounds: Where each sequence's queries start, and where the last one ends.
        _longest: The length of the longest sequence, which other kernels need.
        window: How many tokens each token sees, itself included. None for all before it.
        dropout: The probability of dropping an attention weight.
        scale: The factor on the scores. None for the usual one.
    """
    lengths = [end - start for start, end in pairwise(bounds.tolist()) if end > start]
    key_lengths = [lengths[0] + len(key) - len(query), *lengths[1:]]
    outputs = []
    for sequence in zip(query.split(lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        outputs.append(_causal_sdpa(*sequence, window, dropout_p=dropout, scale=scale))
    return torch.cat(outputs)


def _causal_sdpa(query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
    """Attention within one sequence, whose last tokens are the queries."""
    queries, keys = len(query), len(key)
    window = window or keys
    if queries == keys <= window:
        return _sdpa(query, key, value, is_causal=True, **options)

    # With the queries reversed, each line of the mask is the one before it, moved by one. So it is a view of a vector.
    line = query.new_full((queries + keys,), -torch.inf)
    line[max(0, keys - window) : keys] = 0
    mask = line.as_strided((queries, keys), (1, 1))
    if query.is_cuda:  # its kernels need aligned lines
        mask = mask.contiguous()
    return _sdpa(query.flip(0), key, value, attn_mask=mask, **options).flip(0)


def comparison(name: str, kernel: Varlen, model: PreTrainedModel, device: torch.device) -> KernelCheck:
    """A check of the kernel of the library `name` against a dense mask.

    It has grouped heads, an empty sequence, the model's head size, and a sliding window if the model has one. It is
    run again on the last queries alone, as under context parallelism.
    """
    text = model.config.get_text_config()
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    head_size = getattr(text, "qk_head_dim", head_size)  # in latent attention, `head_dim` is only the rotated part
    windows = (None, 50) if getattr(text, "sliding_window", None) else (None,)
    tokens = 200
    longest = 160
    late = 70
    late_bounds = torch.tensor([0, late], dtype=torch.int32, device=device)
    scale = 0.1
    bounds = torch.tensor([0, 1, tokens - longest, tokens, tokens], dtype=torch.int32, device=device)
    sequence_of = torch.bucketize(torch.arange(tokens, dtype=torch.int32, device=device), bounds, right=True)
    same_sequence = sequence_of == sequence_of[:, None]

    def fused(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        last = (query[-late:], key[-longest:], value[-longest:], late_bounds, late)
        calls = [(query, key, value, bounds, longest), last]
        return [kernel(*call, window, 0.0, scale) for call in calls for window in windows]

    def eager(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        masks = [_causal_mask(tokens, window, device) & same_sequence for window in windows]
        attended = [_sdpa(query, key, value, attn_mask=mask, scale=scale) for mask in masks]
        return [*attended, *(each[-late:] for each in attended)]

    shapes = [(tokens, 4, head_size), (tokens, 2, head_size), (tokens, 2, head_size)]
    return KernelCheck(f"variable-length attention of {name}", fused, eager, shapes)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """SDPA for tensors of [tokens, heads, head size]."""
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)[0].transpose(0, 1)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    seen = window or length
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - seen)


def _note_sequences(kernel: Varlen, args: tuple, kwargs: hooks.Keywords) -> None:
    """Before a forward pass, notes where the sequences lie, if TRL's collator says so and nothing else needs a mask."""
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
    if "cu_seq_lens_q" not in tensors or not tensors <= _PLAIN_INPUTS:
        return
    others = [*args[1:], kwargs.get("cache"), kwargs.get("past_key_values"), kwargs.get("attention_mask")]
    if any(other is not None for other in others):
        return
    bounds = kwargs["cu_seq_lens_q"]
    reads_on_host = kernel is one_by_one and bounds.is_cuda
    bounds = bounds.cpu() if reads_on_host else bounds.int()  # once, and not in each layer
    _running.set(Packed(kernel, bounds, int(kwargs["max_length_q"])))


def _mask(*args: Any, **kwargs: Any) -> Packed | Tensor | None:
    """Our entry among transformers' mask functions."""
    packed = _running.get()
    if packed is None or kwargs.get("use_vmap"):  # with that, the model has added a rule of its own
        return sdpa_mask(*args, **kwargs)
    return replace(packed, window=kwargs.get("local_size"))


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Packed | Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Our entry among transformers' attention functions.

    It takes [rows, heads, length, head size], and returns [rows, length, heads, head size] and no weights.
    """
    packed = attention_mask
    if not isinstance(packed, Packed) or options.get("softcap") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    rows, _, length, _ = query.shape
    # Under autocast, the norms and the rotary embedding may have left the queries and keys in fp32.
    query, key, value = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    dropout = options.get("dropout", 0.0)
    scale = options.get("scaling")
    value_size = value.shape[-1]
    if value_size < key.shape[-1]:  # as in latent attention. The kernels take one size, and zeros change no result
        value = nn.functional.pad(value, (0, key.shape[-1] - value_size))
    attended = packed.kernel(query, key, value, packed.bounds, packed.longest, packed.window, dropout, scale)
    if attended.shape[-1] > value_size:
        attended = attended[..., :value_size]
    return attended.unflatten(0, (rows, length)), None
