"""Shrinks a real model's config to a tiny one that keeps whatever makes the model hard to split."""

import copy
import math

from transformers import PreTrainedConfig

from mnlaunch.families.config import EXPERT_COUNTS
from mnlaunch.job.layout import divisors
from mnlaunch.verify.tiny import has_towers, language_config

_HEAD_SIZE = 8  # the smallest that a GPU's fused attention kernels take
_MLP_WIDTH = 64
_EXPERT_WIDTH = 32  # an expert is not split, and the stock grouped product needs rows that are a multiple of 16 bytes
_VOCABULARY = 128
_EXPERTS = 4  # in each of a router's groups
_WINDOW = 8

# The names that families give to each kind of size.
_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers")
_WIDTHS = ("intermediate_size", "n_inner", "d_ff", "moe_intermediate_size", "shared_expert_intermediate_size")
_HEAD_SIZES = ("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input")
_LOW_RANKS = ("q_lora_rank", "kv_lora_rank", "mamba_d_state", "mamba_chunk_size")
_TOWER_DEPTHS = ("num_hidden_layers", "depth", "num_blocks")
_TOWER_WIDTHS = (
    *("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size", "output_proj_dims"),
    *("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"),
)


def shrink(original: PreTrainedConfig, tp: int, *, keep_vocabulary: bool = False) -> PreTrainedConfig:
    """Returns a config of a few narrow layers, without dropout or quantization.

    Head counts, tied weights, biases and the kinds of layer stay, and so does each size's remainder by `tp`.
    With `keep_vocabulary`, the real tokenizer fits the result.
    """
    keeps_wrapper = original.is_encoder_decoder or has_towers(original)
    config = copy.deepcopy(original if keeps_wrapper else original.get_text_config())
    text = language_config(config)
    _shrink_language_model(text, tp)
    if not keep_vocabulary:
        text.vocab_size = _small_size_like(text.vocab_size, _VOCABULARY, tp)
        _replace_if_set(text, "vocab_size_per_layer_input", text.vocab_size)
    for name in config.sub_configs:
        tower = getattr(config, name)
        if tower is not None and tower is not text:
            _shrink_tower(tower)
    vars(config).pop("quantization_config", None)
    return config


def _shrink_tower(config: PreTrainedConfig) -> None:
    """Text never runs through a tower, so its sizes need only be such that it can be built."""
    heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", 1)
    sizes = {
        **dict.fromkeys(_TOWER_DEPTHS, 1),
        **dict.fromkeys(_TOWER_WIDTHS, heads * _HEAD_SIZE),
        "head_dim": _HEAD_SIZE,
    }
    for name, size in sizes.items():
        if type(vars(config).get(name)) is int:
            setattr(config, name, size)
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:1]


def _shrink_language_model(config: PreTrainedConfig, tp: int) -> None:
    sizes_by_layer_type = _take_sizes_by_layer_type(config)
    _shrink_layers(config)
    _shrink_heads(config)
    _shrink_mlps(config, tp)
    _shrink_experts(config, tp)
    _shrink_rope(config)

    _replace_if_set(config, "sliding_window", _WINDOW)
    # Large enough for a wrong sum to show, and small enough for rounding not to.
    _replace_if_set(config, "initializer_range", config.hidden_size**-0.5)

    if sizes_by_layer_type:
        layers = enumerate(config.layer_types)
        config.per_layer_config = {index: sizes_by_layer_type.get(layer_type, {}) for index, layer_type in layers}
    for name, value in vars(config).items():
        is_noise = "dropout" in name or name.endswith(("pdrop", "jitter_noise"))
        if is_noise and isinstance(value, float):
            setattr(config, name, 0.0)


def _replace_if_set(config: PreTrainedConfig, name: str, value: object) -> None:
    if getattr(config, name, None):
        setattr(config, name, value)


def _small_size_like(size: int, at_least: int, tp: int) -> int:
    """A size a little over `at_least` that leaves the same remainder by 2 x tp as `size` does."""
    unit = 2 * tp
    return math.ceil(at_least / unit) * unit + size % unit


def _take_sizes_by_layer_type(config: PreTrainedConfig) -> dict[str, dict[str, object]]:
    """Removes the sizes that some types of layer set for themselves, and returns them shrunken."""
    by_type = {}
    per_layer = config.to_dict().get("per_layer_config") or {}
    for index, sizes in per_layer.items():
        shrunken = dict(sizes)
        if "head_dim" in sizes:
            shrunken["head_dim"] = 4 * _HEAD_SIZE
        by_type[config.layer_types[int(index)]] = shrunken
    if by_type:
        config.per_layer_config = None
    return by_type


def _shrink_layers(config: PreTrainedConfig) -> None:
    """Keeps one layer of each type, and a second where the last layers reuse the keys and values of earlier ones."""
    types = list(dict.fromkeys(getattr(config, "layer_types", None) or [None]))
    sharing_layers = len(types) if getattr(config, "num_kv_shared_layers", 0) else 0
    layers = max(2, len(types) + sharing_layers)
    changes: dict[str, object] = {
        **dict.fromkeys(_LAYER_COUNTS, layers),
        "num_kv_shared_layers": sharing_layers,
        "layer_types": (types * layers)[:layers],
        "activation_sparsity_pattern": [0.0] * layers,
    }
    for name, value in changes.items():
        stored_as = config.attribute_map.get(name, name)
        if vars(config).get(stored_as):
            setattr(config, name, value)
    if hasattr(config, "attn_layer_indices"):  # Bamba's other layers are Mamba's
        config.attn_layer_indices = [1]


def _shrink_heads(config: PreTrainedConfig) -> None:
    """Keeps the number of heads, and whether they add up to the hidden size."""
    heads = config.num_attention_heads
    real_head_size = getattr(config, "d_kv", None) or getattr(config, "head_dim", None)
    adds_up = real_head_size is None or real_head_size * heads == config.hidden_size
    head_size = _HEAD_SIZE if adds_up else 2 * _HEAD_SIZE
    config.hidden_size = heads * _HEAD_SIZE

    if hasattr(config, "qk_rope_head_dim"):
        _shrink_latent_heads(config)
    else:
        for name in ("d_kv", "head_dim"):
            if name in vars(config):
                _replace_if_set(config, name, head_size)
    if hasattr(config, "mamba_n_heads"):
        config.mamba_n_heads = heads
        config.mamba_d_head = config.mamba_expand * config.hidden_size // heads
    for name in _HEAD_SIZES:
        _replace_if_set(config, name, _HEAD_SIZE)
    for name in _LOW_RANKS:
        _replace_if_set(config, name, 2 * _HEAD_SIZE)
    _replace_if_set(config, "rotary_dim", _HEAD_SIZE // 2)


def _shrink_latent_heads(config: PreTrainedConfig) -> None:
    """Narrows the heads of latent attention. Its values stay narrower than its keys."""
    if not getattr(config, "qk_nope_head_dim", None) or not getattr(config, "qk_rope_head_dim", None):
        return
    if vars(config).get("head_dim") == config.qk_rope_head_dim:  # the rotary embedding is sized by it
        config.head_dim = _HEAD_SIZE
        config.qk_rope_head_dim = _HEAD_SIZE
    config.qk_nope_head_dim = _HEAD_SIZE
    config.v_head_dim = _HEAD_SIZE
    if "qk_head_dim" in vars(config):
        config.qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim


def _shrink_mlps(config: PreTrainedConfig, tp: int) -> None:
    for name in _WIDTHS:
        width = getattr(config, name, None)
        if not width:
            continue
        if isinstance(width, list):  # one for each layer
            kept_layers = width[: config.num_hidden_layers]
            setattr(config, name, [_small_size_like(each, _MLP_WIDTH, tp) for each in kept_layers])
        else:
            setattr(config, name, _small_size_like(width, _MLP_WIDTH, tp))


def _shrink_experts(config: PreTrainedConfig, tp: int) -> None:
    """Keeps few experts and few choices, since rounding decides a near tie, and the two runs then part ways."""
    counts = {}
    for name in EXPERT_COUNTS:
        count = getattr(config, name, None)
        if type(count) is int and count > 1:
            counts[name] = count
    if not counts:
        return

    width = math.ceil(tp / _EXPERT_WIDTH) * _EXPERT_WIDTH  # a shared expert of this width is split
    if hasattr(config, "moe_intermediate_size"):
        config.moe_intermediate_size = width
    else:
        config.intermediate_size = width

    # The first layer stays dense, and the second has experts.
    _replace_if_set(config, "first_k_dense_replace", 1)
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1:
        config.mlp_only_layers = [0]
        config.decoder_sparse_step = 1

    if getattr(config, "num_experts_per_tok", None):
        config.num_experts_per_tok = min(config.num_experts_per_tok, 2)
        groups = _shrink_expert_groups(config)
        for name, count in counts.items():
            setattr(config, name, _few_experts(count, groups, tp))


def _shrink_expert_groups(config: PreTrainedConfig) -> int:
    """Leaves a router that chooses by group the fewest groups that its experts divide into. Returns their number."""
    real_groups = getattr(config, "n_group", None) or 1
    if real_groups == 1:
        return 1
    groups = divisors(real_groups)[1]
    leaves_out_groups = (getattr(config, "topk_group", None) or real_groups) < real_groups
    config.n_group = groups
    config.topk_group = groups - 1 if leaves_out_groups else groups
    return groups


def _few_experts(count: int, groups: int, tp: int) -> int:
    """A small number of experts that divides into the groups, and leaves the remainder by `tp` that `count` does."""
    candidates = range(_small_size_like(count, _EXPERTS * groups, tp), count, 2 * tp)
    return next((few for few in candidates if few % groups == 0), count)


def _shrink_rope(config: PreTrainedConfig) -> None:
    """Replaces RoPE's lists, which have a factor, or an axis of the image, for each dimension of the real heads."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in rope:
        head_size = getattr(config, "head_dim", None) or _HEAD_SIZE
        rotated = int(head_size * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [rotated // 2, 0, 0]
    elif any(isinstance(value, list) for value in rope.values()):
        config.rope_parameters = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
