"""Whether a model keeps packed rows apart, as `make generated` found by running a tiny model of each type."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from mnlaunch.families.config import ModelConfig

APART = "apart"
MIXED = "mixed"  # a row's logits depend on the rows that it is packed with, or the model fails on a pack
NEEDS_KERNELS = "needs kernels"  # its recurrent or convolutional layers refuse packed rows without GPU kernels
UNKNOWN = "unknown"

# Other kinds of layer, such as sparse or chunked attention, differ from these only on rows too long for the test.
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def packed_rows_in(config: ModelConfig) -> str:
    """What becomes of packed rows in this model: APART, MIXED, NEEDS_KERNELS or UNKNOWN."""
    entry = recorded_packing().get(config.model_type)
    if entry is None:
        return UNKNOWN
    if entry["rows"] != APART:
        return str(entry["rows"])
    # A multimodal type can hold any language model.
    text_entry = recorded_packing().get(config.text_type, entry)
    if text_entry["rows"] != APART:
        return str(text_entry["rows"])
    for switch, value in (entry.get("mixed_with", {}) | text_entry.get("mixed_with", {})).items():
        if config.is_on(switch, not value) == value:
            return MIXED
    layers = config.value("layer_types")
    if isinstance(layers, list) and not ATTENTION_LAYERS.issuperset(map(str, layers)):
        return UNKNOWN
    return APART


@cache
def recorded_packing() -> dict[str, dict[str, Any]]:
    """The entries of packing.json, by model type."""
    return dict(json.loads(files("mnlaunch.families").joinpath("packing.json").read_text())["model_types"])
