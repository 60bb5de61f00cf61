"""One record for each model family that mnlaunch knows, and the questions that other packages ask of them.

To add a family, add its `Family` to `CATALOG`. A model type without one is split by its transformers TP plan, and its
size is estimated as if it had Llama's layers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from mnlaunch.families import sizes, towers
from mnlaunch.families.blocks import KV, TPBlock, Unsplittable, blocks_of_plan
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.experts import Experts, SharedExpert, after_the_first_layers, unless_listed
from mnlaunch.families.shape import Shape
from mnlaunch.findings import Finding, UsageError


@dataclass(frozen=True, kw_only=True)
class Family:
    """Everything that mnlaunch knows about one model type.

    Attributes:
        split: What TP follows. "tested": `tp_blocks`, and the tests compare the result with one process.
            "corrected-plan": `tp_blocks`, because transformers' TP plan is wrong. "tp-plan": transformers' TP plan, and
            `tp_blocks` then only serve to estimate sizes.
        tp_blocks: The TP blocks of a layer: the attention, the MLP, and then any other.
        read_shape: Reads the language model's sizes, given its config and then each of `tp_blocks`.
        sequence_parallel_layers: The decoder's attribute that lists its layers, if sequence parallelism is known to be
            right for them.
        experts: Its mixture of experts, if TP can split that.
        language_models: For a multimodal type, the tested families that it is tested with. Only that part is split.
        tower_readers: For a multimodal type, what counts each other tower's tensors, by the tower's key in config.json.
        towers_in_decoder: The decoder's children that hold such towers, in a model without a separate text config.
        splits_quantized: Whether TP can split its weights when they are quantized.
        builtin_seq2seq: Whether it is an encoder-decoder that the built-in SFT trains.
        had_other_shards: Whether checkpoints without a `shards` version hold other shards than today's split makes.
    """

    split: Literal["tested", "corrected-plan", "tp-plan"] = "tp-plan"
    tp_blocks: tuple[TPBlock, ...] = ()
    read_shape: Callable[..., Shape] | None = None
    sequence_parallel_layers: str | None = None
    experts: Experts | None = None
    language_models: tuple[str, ...] = ()
    tower_readers: Mapping[str, towers.Reader] = field(default_factory=dict)
    towers_in_decoder: tuple[str, ...] = ()
    splits_quantized: bool = True
    builtin_seq2seq: bool = False
    had_other_shards: bool = False

    @property
    def tested(self) -> bool:
        """Whether the tests compare its split with one process."""
        return self.split == "tested"


# TP blocks that the records below are made of.
_ATTENTION = TPBlock("*.self_attn", ("q_proj", *KV), "o_proj", by_head=True, kv=KV)
_NORMED_ATTENTION = replace(_ATTENTION, replicated=("q_norm", "k_norm"))
_MLP = TPBlock("*.mlp", ("gate_proj", "up_proj"), "down_proj")
_GATED_DELTA_NET = TPBlock(
    "*.linear_attn",
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "out_proj",
    by_head=True,
    qkv=("in_proj_qkv", "conv1d"),
    groups_values=True,
    convolutions=("conv1d",),
    head_vectors=("dt_bias", "A_log"),
    replicated=("norm",),
    heads_key="linear_num_value_heads",
    kv_heads_key="linear_num_key_heads",
)
_LATENT_ATTENTION = TPBlock(
    "*.self_attn",
    ("q_proj", "q_b_proj", "kv_b_proj"),  # a model has the first or the second
    "o_proj",
    by_head=True,
    replicated=("q_a_layernorm", "kv_a_layernorm"),
    compressors=("q_a_proj", "kv_a_proj_with_mqa"),
    kv_heads_key="num_attention_heads",
)

# Mixtures of experts that the records below are made of.
_EXPERTS = Experts(converted_targets=("gate", "gate_proj", "up_proj", "down_proj"))
_QWEN_EXPERTS = replace(_EXPERTS, sparse_layers=unless_listed)
_QWEN_SHARED_EXPERT = SharedExpert("shared_expert", ("shared_expert_intermediate_size",), gate="shared_expert_gate")
_DEEPSEEK_EXPERTS = replace(
    _EXPERTS,
    shared=SharedExpert("shared_experts", ("moe_intermediate_size", "n_shared_experts")),
    sparse_layers=after_the_first_layers,
)

# Records that several model types share, or differ from in a few fields.
_LLAMA = Family(split="tested", tp_blocks=(_ATTENTION, _MLP), read_shape=sizes.llama, sequence_parallel_layers="layers")
_MISTRAL = replace(_LLAMA, read_shape=partial(sizes.llama, qkv_bias=False, out_bias=False, mlp_bias=False))
_QWEN3 = replace(_LLAMA, tp_blocks=(_NORMED_ATTENTION, _MLP))
_QWEN3_5 = replace(_QWEN3, tp_blocks=(_NORMED_ATTENTION, _MLP, _GATED_DELTA_NET), read_shape=sizes.qwen3_5)
_PHI = replace(
    _MISTRAL,
    tp_blocks=(
        replace(_ATTENTION, columns=("qkv_proj",), kv=("qkv_proj",), qkv=("qkv_proj",), reads_heads_from_config=True),
        replace(_MLP, columns=("gate_up_proj",), sections=2),
    ),
    had_other_shards=True,
)
_OLMO = replace(
    _LLAMA,
    tp_blocks=(replace(_ATTENTION, norms_across_heads=(("q_proj", "q_norm"), ("k_proj", "k_norm"))), _MLP),
    had_other_shards=True,
)
_T5 = Family(
    split="tested",
    tp_blocks=(
        TPBlock("*Attention", ("q", "k", "v"), "o", by_head=True, head_tables=("relative_attention_bias",)),
        TPBlock("*.DenseReluDense", ("wi", "wi_0", "wi_1"), "wo"),
    ),
    read_shape=sizes.t5,
    splits_quantized=False,
    builtin_seq2seq=True,
)

CATALOG = {
    # Dense decoders.
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL,
    "qwen2": replace(_LLAMA, read_shape=partial(sizes.llama, qkv_bias=True, out_bias=False)),
    "qwen3": _QWEN3,
    "qwen3_5_text": _QWEN3_5,
    "gemma3_text": replace(_QWEN3, read_shape=partial(sizes.llama, post_norms=True)),
    "gemma4_text": Family(tp_blocks=_QWEN3.tp_blocks, read_shape=partial(sizes.gemma4, layer_embedding_width=256)),
    "gemma4_unified_text": Family(tp_blocks=_QWEN3.tp_blocks, read_shape=sizes.gemma4),
    "phi3": _PHI,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "gpt2": Family(
        split="tested",
        tp_blocks=(
            TPBlock("*.attn", ("c_attn",), "c_proj", by_head=True, sections=3),
            TPBlock("*.mlp", ("c_fc",), "c_proj"),
        ),
        read_shape=sizes.gpt2,
        sequence_parallel_layers="h",
        splits_quantized=False,
    ),
    # CodeGen fuses its heads in four fixed blocks, which only a tp of 2 or 4 would keep together.
    "codegen": Family(
        split="corrected-plan",
        tp_blocks=(
            TPBlock("*.attn", ("qkv_proj",), "out_proj", gathered=True),
            TPBlock("*.mlp", ("fc_in",), "fc_out"),
        ),
        had_other_shards=True,
    ),
    # Mixtures of experts.
    "qwen2_moe": replace(
        _LLAMA, read_shape=sizes.qwen2_moe, experts=replace(_QWEN_EXPERTS, shared=_QWEN_SHARED_EXPERT)
    ),
    "qwen3_moe": replace(_QWEN3, experts=_QWEN_EXPERTS),
    "qwen3_5_moe_text": replace(_QWEN3_5, experts=Experts(shared=_QWEN_SHARED_EXPERT)),
    "deepseek_v3": replace(
        _LLAMA, tp_blocks=(_LATENT_ATTENTION, _MLP), read_shape=sizes.latent_attention, experts=_DEEPSEEK_EXPERTS
    ),
    "glm4_moe": replace(_QWEN3, read_shape=sizes.glm4_moe, experts=_DEEPSEEK_EXPERTS),
    "olmoe": replace(_OLMO, experts=_EXPERTS, had_other_shards=False),
    "mixtral": replace(_MISTRAL, experts=Experts(converted_targets=("gate", "w1", "w3", "w2"))),
    "gpt_oss": replace(
        _LLAMA,
        tp_blocks=(replace(_ATTENTION, head_vectors=("sinks",)), _MLP),
        read_shape=partial(sizes.llama, mlp_bias=True),
        experts=Experts(router="router"),
    ),
    # Encoder-decoders.
    "t5": _T5,
    "mt5": replace(_T5, split="tp-plan"),
    # Multimodal models.
    "gemma3": Family(language_models=("gemma3_text",), tower_readers={"vision_config": towers.gemma3_vision}),
    "gemma4": Family(tower_readers={"vision_config": towers.gemma4_vision, "audio_config": towers.gemma4_audio}),
    "mistral3": Family(
        language_models=("mistral", "ministral3"), tower_readers={"vision_config": towers.mistral3_vision}
    ),
    "qwen3_5": Family(language_models=("qwen3_5_text",), tower_readers={"vision_config": towers.qwen3_5_vision}),
    "qwen3_5_moe": Family(
        language_models=("qwen3_5_moe_text",), tower_readers={"vision_config": towers.qwen3_5_vision}
    ),
    "phi4_multimodal": replace(
        _PHI,
        tower_readers={"vision_config": towers.phi4_vision, "audio_config": towers.phi4_audio},
        towers_in_decoder=("embed_tokens_extend",),
    ),
}
# The part of the catalog whose split is tested.
TESTED_FAMILIES = {model_type: family for model_type, family in CATALOG.items() if family.tested}
_UNKNOWN = Family()


def family_named(model_type: str) -> Family:
    """The record of a model type, or one with the defaults if it has none."""
    return CATALOG.get(model_type, _UNKNOWN)


def tested_family(model_type: str, text_type: str) -> Family | None:
    """The tested family that a model is split as, if any.

    Args:
        model_type: The type in its config.
        text_type: The type of its language model, which differs only in a multimodal model.
    """
    if text_type in family_named(model_type).language_models:
        return TESTED_FAMILIES.get(text_type)
    return TESTED_FAMILIES.get(model_type)


def family_of(model_type: str, text_type: str, tp_plan: Mapping[str, str]) -> Family:
    """The family whose `tp_blocks` TP splits a model by: a tested one, or else one that is read from `tp_plan`.

    The ranks pass the model's own plan, and a login node the recorded one.

    Raises:
        Unsplittable: If the plan is needed, and is missing or not in Megatron's pattern.
    """
    if tested := tested_family(model_type, text_type):
        return tested
    family = family_named(model_type)
    if family.split == "corrected-plan":
        return family
    return Family(tp_blocks=blocks_of_plan(tp_plan))


def had_other_shards(model_type: str) -> bool:
    """Whether the first release split this type another way, so that its checkpoints must be resharded."""
    return family_named(model_type).had_other_shards


def experts_of(model_type: str) -> Experts | None:
    """How TP splits this type's mixture of experts. None if it has none, or one that TP cannot split."""
    family = family_named(model_type)
    candidates = [family, *map(family_named, family.language_models)]
    return next((each.experts for each in candidates if each.experts), None)


def check_weights(model_type: str, experts: int) -> None:
    """Raises Unsplittable for a model with this many `experts` whose family does not say how to split them."""
    if experts > 1 and not experts_of(model_type):
        known = sorted(filter(experts_of, CATALOG))
        raise Unsplittable(f"it is a mixture of experts, and of those TP splits {', '.join(known)}")


def has_known_sizes(config: ModelConfig) -> bool:
    """Whether `shape_of` counts the language model exactly, and not as if it had Llama's layers."""
    return family_named(config.text_type).read_shape is not None


def has_known_towers(config: ModelConfig) -> bool:
    """Whether `shape_of` counts each of the other towers exactly."""
    readers = family_named(config.model_type).tower_readers
    return all(key in readers for key in config.towers())


def shape_of(config: ModelConfig) -> Shape:
    """The sizes of the model that a config.json describes. Raises UsageError if they contradict each other."""
    family = family_named(config.text_type) if has_known_sizes(config) else _LLAMA
    assert family.read_shape
    shape = family.read_shape(config, *family.tp_blocks)
    if family.experts:
        shape = sizes.with_experts(shape, family.experts)
    for kind in (shape, *shape.kinds):
        if kind.heads % kind.kv_heads or not kind.head_dim:
            message = f"{kind.heads} heads do not go with {kind.kv_heads} KV heads and a width of {kind.hidden}."
            raise UsageError(Finding("invalid-value", message, "use the model's own config.json.", file=config.file))
    tower_readers = family_named(config.model_type).tower_readers
    return replace(shape, towers=towers.tensors_of(config, tower_readers))
