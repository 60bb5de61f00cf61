"""Records, for each of transformers' language models, what a login node must know to say whether TP can split it.

The verdicts are those of the ranks' own check, on models without weights.
"""

import copy
import json
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from unittest import mock

import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
from transformers.models.auto import modeling_auto

from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.catalog import check_weights, family_of
from mnlaunch.families.config import EXPERT_COUNTS
from mnlaunch.training.model.tensor_parallel.plan import BlockPlan, plan_modules

# Checkpoints of a multimodal type name its multimodal class, so that comes first.
MAPPINGS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "vocab_size", "tie_word_embeddings", *EXPERT_COUNTS),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("moe_intermediate_size", "num_experts_per_tok", "router_aux_loss_coef", "first_k_dense_replace"),
    *("n_shared_experts", "shared_expert_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
)
LAYERS = 4
# Some configs, and some models' modules on import, would ask the hub.
OFFLINE = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def default_configs():
    """Yields each model type with its default config. A few have none: they must be given their parts."""
    for model_type in sorted({name for mapping in MAPPINGS for name in mapping}):
        try:
            with OFFLINE:
                config = transformers.AutoConfig.for_model(model_type)
            text = config.get_text_config()
        except Exception:
            continue
        if config.model_type != model_type:  # only another name for that type
            continue
        config.architectures = [next(mapping[model_type] for mapping in MAPPINGS if model_type in mapping)]
        # Their models need these, and every checkpoint has them.
        if vars(text).get("num_key_value_heads", 0) is None:
            text.num_key_value_heads = text.num_attention_heads
        if vars(text).get("head_dim", 0) is None:
            text.head_dim = text.hidden_size // text.num_attention_heads
        yield model_type, config


def with_layers(config, layers):
    """A copy of the config in which no part has more than this many layers."""
    small = copy.deepcopy(config)
    for part in (small, *sub_configs(small)):
        for key in ("num_hidden_layers", "depth"):
            if type(vars(part).get(key)) is int:
                setattr(part, key, min(getattr(part, key), layers))
    return small


def sub_configs(config):
    """The configs of a model's parts, such as its language model and its vision tower."""
    parts = [getattr(config, name) for name in config.sub_configs]
    return [part for part in parts if part is not None]


def weightless(config, **switches):
    """The model on the meta device, in a few layers that include one of every kind, or else in all its layers.

    Returns None where the config's defaults are not enough to build it. `switches` change its text config.
    """
    config = copy.deepcopy(config)
    config.get_text_config().update(switches)
    kinds = list(getattr(config.get_text_config(), "layer_types", None) or ())
    layers = max([LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    for attempt in (with_layers(config, layers), config):
        try:
            with OFFLINE, torch.device("meta"), warnings.catch_warnings(action="ignore"):
                return getattr(transformers, config.architectures[0])(attempt)
        except Exception:
            continue
    return None


@dataclass(frozen=True)
class Verdict:
    """Why no tp splits a model, or else "" and the names of its row-parallel layers that have a bias."""

    refusal: str
    biased_rows: set[str]


def verdict_on(model):
    """What the ranks' own check says of a model."""
    try:
        _, modules = plan_modules(model, tp=1)
    except Unsplittable as reason:
        return Verdict(str(reason), set())
    dense = [plan for plan in modules if isinstance(plan, BlockPlan)]
    biased = [plan.block for plan in dense if plan.row.bias is not None]
    return Verdict("", {block.name_of(block.row) for block in biased})


def switches_of(text):
    """The true-or-false options of this model type's own, with their defaults."""
    common = {*vars(transformers.PreTrainedConfig()), "use_cache", "tie_word_embeddings"}
    return {key: value for key, value in vars(text).items() if type(value) is bool and key not in common}


def basic_entry(model_type, config):
    """What the config's class says by itself: its defaults, its other names for KEYS, and PEFT's LoRA targets."""
    text = config.get_text_config()
    aliases = {key: text.attribute_map[key] for key in KEYS if key in text.attribute_map}
    defaults = {}
    for key in KEYS:
        name = aliases.get(key, key)
        defaults[name] = getattr(type(text), name, None)
    for key, name in aliases.items():
        if defaults[name] is None:  # Qwen3-MoE declares its count of experts under the alias
            defaults[name] = getattr(type(text), key, None)
    defaults["is_encoder_decoder"] = config.is_encoder_decoder
    return {
        "text_type": text.model_type if text is not config else "",
        "defaults": {key: value for key, value in defaults.items() if type(value) in (int, float, bool) and value},
        "aliases": aliases,
        "lora_targets": sorted(LORA_TARGETS.get(model_type, ())),
    }


def refusal_by_config(model_type, config):
    """Why TP cannot split this type, where no model has to be built to see it. Otherwise it is empty."""
    text = config.get_text_config()
    counts = [getattr(text, key, None) for key in EXPERT_COUNTS]
    experts = max((count for count in counts if type(count) is int), default=0)
    tp_plans = [getattr(part, "base_model_tp_plan", None) for part in (text, *sub_configs(config))]
    try:
        check_weights(model_type, experts)
        family_of(model_type, text.model_type, next(filter(None, tp_plans), {}))
    except Unsplittable as reason:
        return str(reason)
    return ""


def add_switch_effects(entry, config, biased_rows):
    """Flips each switch in turn, and notes in the entry those that make TP refuse the model or change a bias."""
    entry["refused_with"] = {}
    entry["row_biases"] = dict.fromkeys(sorted(biased_rows), "")
    for switch, default in switches_of(config.get_text_config()).items():
        flipped = weightless(config, **{switch: not default})
        if flipped is None:
            continue
        verdict = verdict_on(flipped)
        if verdict.refusal:
            entry["refused_with"][switch] = verdict.refusal
        elif verdict.biased_rows != biased_rows:
            entry["row_biases"] |= dict.fromkeys(sorted(biased_rows ^ verdict.biased_rows), switch)
        else:
            continue
        entry["defaults"][switch] = default


def entry_of(model_type, config, known_types):
    """One model type's record, or None if nothing can be said of it."""
    text = config.get_text_config()
    entry = basic_entry(model_type, config)
    refusal = refusal_by_config(model_type, config)
    if refusal:
        return entry | {"refusal": refusal}
    if not hasattr(text, "num_attention_heads"):
        return None
    model = weightless(config)
    if model is None:
        return None
    verdict = verdict_on(model)
    if verdict.refusal:
        return entry | {"refusal": verdict.refusal}
    if text is not config and text.model_type in known_types:  # the language model's own entry has the rest
        entry["defaults"] = {"is_encoder_decoder": True} if config.is_encoder_decoder else {}
        return entry
    entry["tp_plan"] = {path: style for path, style in model.tp_plan.items() if "*" in path}
    add_switch_effects(entry, config, verdict.biased_rows)
    return entry


def record():
    """JSON with a line for each model type. Types that share a TP plan name the first that has it."""
    configs = dict(default_configs())
    entries = {}
    tp_plans = {}
    for model_type, config in configs.items():
        entry = entry_of(model_type, config, configs)
        if entry is None:
            continue
        tp_plan = entry.get("tp_plan")
        if tp_plan:
            owner = next((name for name, other in tp_plans.items() if other == tp_plan), model_type)
            tp_plans.setdefault(owner, tp_plan)
            entry["tp_plan"] = owner
        entries[model_type] = {key: value for key, value in entry.items() if value}
    versions = {name: version(name) for name in ("transformers", "peft")}
    sections = []
    for title, section in (("versions", versions), ("tp_plans", tp_plans), ("model_types", entries)):
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        sections.append(f'"{title}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(sections) + "\n}\n"
