"""Records, for each of transformers' language models, what a login node must know to say whether TP can split it.

The verdicts are those of the ranks' own check, on models without weights.
"""

import copy
import json
import warnings
from importlib.metadata import version
from unittest import mock

import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
from transformers.models.auto import modeling_auto

from mnlaunch.families.catalog import check_weights, family_of
from mnlaunch.families.config import EXPERT_COUNTS
from mnlaunch.families.regions import Unsplittable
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
)
LAYERS = 4
# Some configs, and some models' modules on import, would ask the hub.
OFFLINE = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def default_configs():
    """Each model type's default config. A few have none: they must be given their parts."""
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


def weightless(config, **switches):
    """The model in a few layers, of every kind. None where its config's defaults are not enough to build one."""
    kinds = list(getattr(config.get_text_config(), "layer_types", None) or ())
    for layers in (max([LAYERS, *(kinds.index(kind) + 1 for kind in kinds)]), None):
        small = copy.deepcopy(config)
        small.get_text_config().update(switches)
        parts = [small, *filter(None, (getattr(small, name) for name in small.sub_configs))]
        for part, key in ((part, key) for part in parts for key in ("num_hidden_layers", "depth")):
            if layers and type(vars(part).get(key)) is int:
                setattr(part, key, min(getattr(part, key), layers))
        try:
            with OFFLINE, torch.device("meta"), warnings.catch_warnings(action="ignore"):
                return getattr(transformers, config.architectures[0])(small)
        except Exception:
            continue
    return None


def verdict(model):
    """Why no tp splits it, and its row layers that have a bias."""
    try:
        _, modules = plan_modules(model, tp=1)
    except Unsplittable as reason:
        return str(reason), set()
    dense = [plan for plan in modules if isinstance(plan, BlockPlan)]
    biased = [plan.block for plan in dense if plan.row.bias is not None]
    return "", {block.name_of(block.row) for block in biased}


def switches_of(text):
    common = {*vars(transformers.PreTrainedConfig()), "use_cache", "tie_word_embeddings"}
    return {key: value for key, value in vars(text).items() if type(value) is bool and key not in common}


def entry_of(model_type, config, has_own_entry):
    text = config.get_text_config()
    aliases = {key: text.attribute_map[key] for key in KEYS if key in text.attribute_map}
    defaults = {name: getattr(type(text), name, None) for name in (aliases.get(key, key) for key in KEYS)}
    # Qwen3-MoE declares its count of experts under the alias.
    defaults |= {name: getattr(type(text), key, None) for key, name in aliases.items() if defaults[name] is None}
    defaults |= {"is_encoder_decoder": config.is_encoder_decoder}
    entry = {
        "text_type": text.model_type if text is not config else "",
        "defaults": {key: value for key, value in defaults.items() if type(value) in (int, bool) and value},
        "aliases": aliases,
        "lora_targets": sorted(LORA_TARGETS.get(model_type, ())),
    }
    experts = max((count for key in EXPERT_COUNTS if type(count := getattr(text, key, None)) is int), default=0)
    parts = [text, *(getattr(config, name) for name in config.sub_configs)]
    try:  # most verdicts need no model
        check_weights(model_type, experts)
        tp_plans = (getattr(part, "base_model_tp_plan", None) for part in parts)
        family_of(model_type, text.model_type, next(filter(None, tp_plans), {}))
    except Unsplittable as reason:
        return entry | {"refusal": str(reason)}
    if not hasattr(text, "num_attention_heads") or (model := weightless(config)) is None:
        return None
    refusal, biased = verdict(model)
    if refusal:
        return entry | {"refusal": refusal}
    if text is not config and has_own_entry(text.model_type):
        return entry | {"defaults": {"is_encoder_decoder": True} if config.is_encoder_decoder else {}}

    refused_with, row_biases = {}, dict.fromkeys(sorted(biased), "")
    for switch, default in switches_of(text).items():
        flipped = weightless(config, **{switch: not default})
        reason, now_biased = verdict(flipped) if flipped is not None else ("", biased)
        if reason:
            refused_with[switch] = reason
        else:
            row_biases |= dict.fromkeys(sorted(biased ^ now_biased), switch)
        if reason or now_biased != biased:
            entry["defaults"][switch] = default
    tp_plan = {path: style for path, style in model.tp_plan.items() if "*" in path}
    return entry | {"tp_plan": tp_plan, "refused_with": refused_with, "row_biases": row_biases}


def record():
    """JSON with a line for each model type. Types that share a TP plan name the first that has it."""
    configs = dict(default_configs())
    entries, tp_plans = {}, {}
    for model_type, config in configs.items():
        if (entry := entry_of(model_type, config, configs.__contains__)) is None:
            continue
        if tp_plan := entry.get("tp_plan"):
            entry["tp_plan"] = next((name for name, other in tp_plans.items() if other == tp_plan), model_type)
            tp_plans.setdefault(entry["tp_plan"], tp_plan)
        entries[model_type] = {key: value for key, value in entry.items() if value}
    versions = {name: version(name) for name in ("transformers", "peft")}
    sections = []
    for title, section in (("versions", versions), ("tp_plans", tp_plans), ("model_types", entries)):
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        sections.append(f'"{title}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(sections) + "\n}\n"
