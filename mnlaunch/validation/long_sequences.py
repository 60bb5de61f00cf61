"""The settings that save memory on long sequences: which layers are checkpointed, and the tiled MLP."""

import json
from typing import Any

from mnlaunch.families.catalog import TESTED_FAMILIES, tested_family
from mnlaunch.families.config import ModelConfig
from mnlaunch.findings import Finding
from mnlaunch.job.document import as_number
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.validation.options import placed

EVERY = "every_n_layers"  # transformers' name, among the checkpointing options
OFFLOAD = "offload"  # likewise: it keeps the checkpointed layers' inputs in host memory


def key_in_use(job: Job, new: str, old: str) -> str:
    """Which of an option's two names counts under `train`: the old one only where the new one is not set."""
    if job.train.get(new) is None and job.train.get(old) is not None:
        return old
    return new


def checkpointing_options_key(job: Job) -> str:
    """The option under `train` that holds the settings of activation checkpointing."""
    return key_in_use(job, new="activation_checkpointing_kwargs", old="gradient_checkpointing_kwargs")


def checkpointing_options(job: Job) -> dict[str, Any]:
    """The settings of activation checkpointing, which the job gives as a mapping or as JSON text."""
    given = job.train.get(checkpointing_options_key(job))
    try:
        options = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return {}
    return options if isinstance(options, dict) else {}


def checkpoint_interval(job: Job) -> int | None:
    """The job's `every_n_layers`, or None if that is not a whole number above 0."""
    number = as_number(str(checkpointing_options(job).get(EVERY, 1)))
    if number and 1 <= number < 1 << 31 and number == int(number):
        return int(number)
    return None


def offloads_activations(job: Job) -> bool:
    """Whether what checkpointing saves is kept in host memory: by transformers' option, or by TRL's for all of it."""
    return bool(checkpointing_options(job).get(OFFLOAD) or as_bool(job.train.get("activation_offloading")))


def tiling_refusal(model_type: str, text_type: str) -> Finding | None:
    """The refusal of `parallel.mlp_tiles` for this model, or None.

    A router's balancing loss, and an MLP that is not known, may look at more than one token.
    """
    family = tested_family(model_type, text_type)
    if family and not family.experts:
        return None
    dense = sorted(name for name, known in TESTED_FAMILIES.items() if not known.experts)
    message = f"The MLP of a {model_type[:60]} model cannot be tiled. That of {', '.join(dense)} can."
    return Finding("invalid-value", message, "set parallel.mlp_tiles to 1.")


def findings(job: Job, config: ModelConfig | None) -> list[Finding]:
    """What is wrong with those settings. Tiling is checked only where the model's config is at hand."""
    found = []
    if checkpoint_interval(job) is None:
        key = checkpointing_options_key(job)
        message = f"train.{key}.{EVERY} is {checkpointing_options(job)[EVERY]!r:.80}."
        found.append(job.finding("invalid-value", ("train", key), message, "give a whole number, 1 or more."))
    offload = checkpointing_options(job).get(OFFLOAD, False)
    if not isinstance(offload, bool):
        key = checkpointing_options_key(job)
        message = f"train.{key}.{OFFLOAD} is {offload!r:.80}."
        found.append(job.finding("invalid-value", ("train", key), message, "give true or false."))
    if job.parallel.mlp_tiles > 1 and config:
        refusal = tiling_refusal(config.model_type, config.text_type)
        if refusal:
            found.append(placed(job, "parallel.mlp_tiles", refusal))
    return found
