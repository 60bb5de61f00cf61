"""Records which of transformers' language models keep packed rows apart, by running a tiny model of each type.

Each is given rows as TRL's collator packs them, and must give every row the logits that it gives that row alone.
"""

import copy
import inspect
import json
import re
import warnings
from importlib.metadata import version

import torch
import transformers
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from mnlaunch.families.packing import APART, ATTENTION_LAYERS, MIXED, NEEDS_KERNELS
from mnlaunch.verify.shrinking import shrink
from scripts.record_families import OFFLINE, default_configs, sub_configs, switches_of

PACKS = [[5, 12], [11, 3, 3]]  # the lengths of each pack's rows; some exceed the tiny models' sliding window
MOST_PARAMETERS = 30e6
TOLERANCE = 1e-4  # of the largest logit
# The switches that can bear on what a token sees, and the kinds of layer that a default config may lack.
SWITCHES = re.compile(r"(?!.*bias).*(alibi|pos|rope|rotary|window|causal|bidirection|conv|mamba|decoder)")
OTHER_LAYERS = ("conv", "linear_attention", "mamba")
SMALL_SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
SMALL_SIZES |= {"intermediate_size": 64, "ffn_dim": 64, "vocab_size": 128}


def narrowed(config):
    """A cruder `shrink`, for the types that name their sizes in other ways or have no attention."""
    small = copy.deepcopy(config)
    for part in (small, *sub_configs(small)):
        for name, size in SMALL_SIZES.items():
            if type(getattr(part, name, None)) is int:
                setattr(part, name, size)
    return small


def tiny_model(config):
    """A model with random weights, none of them zero. Raises an exception if it cannot be built, or is not tiny."""
    for part in (config, *sub_configs(config)):
        if getattr(part, "pad_token_id", None):
            part.pad_token_id = 0
    model_class = getattr(transformers, config.architectures[0])
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def verdict_on(model):
    """Whether the model keeps packed rows apart. Raises an exception if it cannot run a row alone."""
    torch.manual_seed(0)
    packs = [[torch.randint(5, 100, (length,)) for length in lengths] for lengths in PACKS]
    alone = torch.cat([model(input_ids=row[None], use_cache=False).logits[0] for pack in packs for row in pack])
    if not alone.isfinite().all():
        raise ValueError("its logits are not finite")
    examples = [{"input_ids": torch.cat(pack).tolist(), "seq_lengths": list(map(len, pack))} for pack in packs]
    # TRL flattens the batch under padding_free, and always for a model with other kinds of layer.
    for flattens in (True,) if layer_kinds(model.config) else (False, True):
        batch = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=flattens)(examples)
        del batch["labels"]
        try:
            packed = model(**batch, use_cache=False).logits.flatten(0, 1)
        except Exception as problem:
            return NEEDS_KERNELS if "keep packed sequences apart" in str(problem) else MIXED
        if not (packed - alone).abs().max() <= TOLERANCE * alone.abs().max():
            return MIXED
    return APART


def layer_kinds(config):
    """The model's kinds of layer, other than plain attention."""
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - ATTENTION_LAYERS)


def tried(config, **changes):
    """The verdict on a tiny model with these changes to its text config, or None if none can be run."""
    for make_small in (lambda: shrink(config, tp=1), lambda: narrowed(config)):
        try:
            with OFFLINE, warnings.catch_warnings(action="ignore"):
                small = make_small()
                small.architectures = config.architectures
                small.get_text_config().update(changes)
                return verdict_on(tiny_model(small))
        except Exception:
            continue
    return None


def source_of(config):
    return inspect.getsource(inspect.getmodule(getattr(transformers, config.architectures[0])))


def completed(config):
    """A copy of a default config, with the values that its model needs and that every checkpoint has."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in (("num_experts_per_tok", 2), ("n_routed_experts", 4), ("n_shared_experts", 1)):
        if vars(text).get(name, 0) is None:
            setattr(text, name, value)
    if '"mrope_section"' in source_of(config) and getattr(text, "rope_parameters", None):
        text.rope_parameters.setdefault("mrope_section", [])  # `shrink` fills it in
    return config


def entry_of(config):
    """One model type's record, or None if the test cannot tell."""
    if config.is_encoder_decoder:
        return None
    config = completed(config)
    text = config.get_text_config()
    verdict = tried(config)
    if verdict in (MIXED, NEEDS_KERNELS):
        return {"rows": verdict}
    for kind in OTHER_LAYERS:
        if hasattr(text, "layer_types") and f'"{kind}"' in source_of(config):
            as_hybrid = tried(config, layer_types=[kind, "full_attention"], num_hidden_layers=2)
            if as_hybrid in (MIXED, NEEDS_KERNELS):
                return {"rows": as_hybrid}
    if verdict is None or layer_kinds(config):
        return None

    mixed_with = {}
    for switch, default in switches_of(text).items():
        if SWITCHES.match(switch) and tried(config, **{switch: not default}) in (MIXED, NEEDS_KERNELS):
            mixed_with[switch] = not default
    entry = {"rows": APART, "mixed_with": mixed_with}
    return {key: value for key, value in entry.items() if value}


def record():
    """JSON with a line for each model type."""
    entries = {model_type: entry_of(config) for model_type, config in default_configs()}
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items() if entry)
    return f'{{\n"transformers": "{version("transformers")}",\n"model_types": {{\n{lines}\n}}\n}}\n'
