"""What transformers and PEFT know of each model type, as `make generated` recorded it for login nodes."""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Recorded:
    """One model type's entry in recorded.json.

    Attributes:
        text_type: The type of a multimodal model's language model, for a config.json that names none.
        defaults: The values of the keys that a config.json leaves out.
        aliases: The type's own names for the usual keys.
        lora_targets: The modules that PEFT adapts by default.
        tp_plan: transformers' TP plan.
        refusal: Why the ranks cannot split it, if they cannot.
        refused_with: Switches in its config, each with the refusal that follows once it leaves its default.
        row_biases: The row-parallel layers that can have a bias, each with the switch for that bias if there is one.
    """

    text_type: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    lora_targets: list[str] = field(default_factory=list)
    tp_plan: dict[str, str] = field(default_factory=dict)
    refusal: str = ""
    refused_with: dict[str, str] = field(default_factory=dict)
    row_biases: dict[str, str] = field(default_factory=dict)


def recorded(model_type: str) -> Recorded | None:
    """The entry of a model type, or None if the recorded release of transformers does not have that type."""
    entry = _record()["model_types"].get(model_type)
    if entry is None:
        return None
    tp_plan = _record()["tp_plans"].get(entry.get("tp_plan"), {})  # types share plans, so the entry only names one
    return Recorded(**{**entry, "tp_plan": tp_plan})


def recorded_version() -> str:
    """The release of transformers that was recorded."""
    return str(_record()["versions"]["transformers"])


@cache
def _record() -> dict[str, Any]:
    return dict(json.loads(files("mnlaunch.families").joinpath("recorded.json").read_text()))
