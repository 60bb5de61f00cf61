"""Which options may change while a run goes on from its checkpoints."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.findings import Finding
from mnlaunch.methods import METHODS

_METHODS_INCIDENTAL = chain.from_iterable(method.incidental_options for method in METHODS.values())
_METHODS_RECORDED = chain.from_iterable(method.recorded_options for method in METHODS.values())

# These change how a run is watched, stored or sped up, and not what it learns.
INCIDENTAL = re.compile(
    r"(save|logging|log|eval|hub|trackio|ddp|torch_compile|gradient_checkpointing|activation)(_.*)?"
    r"|dataloader_(?!drop_last).*|output_dir|report_to|run_name|project|push_to_hub|disable_tqdm|do_eval"
    r"|per_device_(eval|train)_batch_size|gradient_accumulation_steps|bf16|fp16|resume_from_checkpoint"
    r"|(sample|early_stopping)_.*|dataset_num_proc|attn_implementation|use_liger_kernel|torch_empty_cache_steps|skip_memory_metrics"
    + "".join(f"|{name}" for name in _METHODS_INCIDENTAL)
)
SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
BEST_MODEL = ("metric_for_best_model", "greater_is_better")
# The rows keep their number and order, but not their tokens or labels.
ROW_CONTENT = ("max_length", "truncation_mode", "assistant_only_loss", "completion_only_loss")
# The options of a LoRA adapter: TRL's name for each, and PEFT's.
ADAPTER = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}

_FIXED_BY_REASON = {
    "the saved optimizer state belongs to it": ("method", "optim", "optim_args", "deepspeed.fp16", "freeze"),
    "the saved embeddings belong to it": ("special_tokens",),
    "it decides the order of the rows, and so which have been trained on": (
        "batch.global",
        "seed",
        "data_seed",
        "shuffle_dataset",
        "train_sampling_strategy",
        "dataloader_drop_last",
        "packing",
        "packing_strategy",
    ),
    "the saved adapter was trained for it": ("use_peft", *ADAPTER),
}


def _fixed_options() -> dict[str, str]:
    fixed: dict[str, str] = {}
    for reason, names in _FIXED_BY_REASON.items():
        fixed.update(dict.fromkeys(names, reason))
    for method in METHODS.values():
        fixed.update(method.fixed_options)
    return fixed


# The options that a resumed run cannot change, each with the reason.
FIXED = _fixed_options()
# What a checkpoint records of the trainer's arguments.
RECORDED = (
    *SCHEDULE,
    *BEST_MODEL,
    *ROW_CONTENT,
    *FIXED,
    *("max_steps", "num_train_epochs", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha", "loss_type"),
    *_METHODS_RECORDED,
)

START_AFRESH = "start a new run from its weights: give it as model_name_or_path, with another output_dir."

Changes = dict[str, tuple[Any, Any]]  # each changed option's value in the checkpoint, and now


def change_text(name: str, was: Any, now: Any) -> str:
    """One change for a message, as in "seed was 1, and is 2"."""
    return f"{name} was {_shown(was)}, and is {_shown(now)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)[:100]


def refusal(checkpoint: str, changes: Changes, options: Mapping[str, Any]) -> Finding | None:
    """The refusal to resume a checkpoint with changes that could not take effect, or None.

    Args:
        checkpoint: Its name, for the message.
        changes: The options that differ from those it recorded.
        options: The present options.
    """
    fixed = dict(FIXED)
    # A stored job may have an option that has no effect, and that is refused today.
    if not options.get("packing"):
        del fixed["packing_strategy"]
    if str(options.get("optim", "adamw_torch")).startswith("adamw_torch"):
        del fixed["optim_args"]
    if options.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):
        fixed |= dict.fromkeys(SCHEDULE, "this schedule's rate follows from the evaluations so far")
    lines = [f"{change_text(name, *changes[name])}: {fixed[name]}." for name in changes if name in fixed]
    if not lines:
        return None
    message = "\n  ".join([f"{checkpoint} cannot be resumed with these changes:", *lines])
    return Finding("checkpoint-mismatch", message, f"set them back, or {START_AFRESH}")


def changes_between(was: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """The options whose values differ. One that is absent counts as None."""
    changes = {}
    for name in {**was, **now}:
        if was.get(name) != now.get(name):
            changes[name] = (was.get(name), now.get(name))
    return changes


def unreadable(checkpoint: Path, manifest: Manifest, engine: str) -> Finding | None:
    """The refusal of a checkpoint that a newer mnlaunch wrote, or whose optimizer state is another engine's."""
    if manifest.is_from_newer_release:
        return Finding("checkpoint-mismatch", f"{checkpoint} was written by a newer mnlaunch.", "upgrade mnlaunch.")
    if manifest.engine == engine:
        return None
    message = f"{checkpoint} was not written by this job's engine, {engine}, which cannot read its optimizer state."
    fix = f"set parallel.engine to {manifest.engine} to resume it. To go on from its weights instead, {START_AFRESH}"
    return Finding("checkpoint-mismatch", message, fix)
