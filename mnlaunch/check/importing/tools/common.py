"""What the tools have in common: batch arithmetic, sharding, quantization, and the job's list of data sets."""

import json
from collections.abc import Mapping
from typing import Any

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.launcher import world_size
from mnlaunch.check.importing.tools.config import ToolConfig
from mnlaunch.check.importing.zero import carry_parallel
from mnlaunch.check.launches import basename
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import Setting
from mnlaunch.job.secrets import holds_secret

Entry = dict[str, Any]  # of the job's `datasets`

OTHER_METHODS = "the built-in trainers do SFT and DPO"
OTHER_METHODS_FIX = "start from `mnlaunch init`, with `script` set to TRL's script for it, or to your own."


def same_names(names: str) -> dict[str, str]:
    """A table for options that `train` has under the same name."""
    return {name: f"train.{name}" for name in names.split()}


def literal(text: str) -> str:
    """A text as a part of a template of an entry's `format`."""
    return text.replace("{", "{{").replace("}", "}}")


def column(name: str) -> str:
    """The template that stands for a column."""
    return f"{{{name}}}"


def optional(name: str, default: str = "") -> list[str]:
    """The templates for a column that a row may lack."""
    return [column(name), literal(default)]


def carry_datasets(draft: Draft, entries: list[tuple[Entry, Setting]]) -> None:
    """Set `train.datasets` from each entry and the setting that it came from. One that holds a secret is left out."""
    kept = []
    for entry, at in entries:
        if holds_secret(json.dumps(entry)):
            draft.skip(at, "it holds a secret", "download the data, and name the file.")
        else:
            kept.append(entry)
    if any(not entry.get("evaluation") for entry in kept):
        draft.set("train.datasets", kept, entries[0][1])


def carry_batch(config: ToolConfig, setup: LaunchSetup, micro: Setting, accumulation: int, dp: int = 0) -> None:
    """Set `batch.global`, which these tools leave to the number of GPUs that they are started on.

    Args:
        config: The tool's job. The draft has `batch.micro` and `parallel` already.
        setup: How it was started.
        micro: The setting of the micro-batch's size, with that size as its value.
        accumulation: The micro-batches of a step.
        dp: The number of data-parallel ranks, if the tool's job states it.
    """
    draft = config.draft
    world = world_size(draft, setup)
    if world:
        ranks_per_row = draft.values.get(("parallel", "tp"), 1) * draft.values.get(("parallel", "cp"), 1)
        dp = max(world // ranks_per_row, 1)
    per_rank = micro.value * accumulation
    arithmetic = f"micro {micro.value} x accumulation {accumulation}"
    if dp:
        draft.set("batch.global", per_rank * dp, micro, f"{arithmetic} x dp {dp}")
    elif accumulation > 1:  # without it, the job's default is one micro-batch for each rank, as in the tool
        draft.set("batch.global", per_rank, micro, f"{arithmetic}, for one GPU: multiply it by the old run's GPUs")
        message = f"batch.global is {per_rank}, the batch of one GPU: the files do not tell how many {config.tool} had."
        fix = f"set it to {per_rank} x the old run's data-parallel ranks, or give the old launch script too."
        draft.note(message, fix, micro, "warning")


def carry_sharding(config: ToolConfig, setup: LaunchSetup, presets: Mapping[str, tuple[int, str]]) -> None:
    """Set `parallel` from the DeepSpeed or accelerate config. Without one, these tools replicate the model.

    Args:
        config: The tool's job.
        setup: The files around it.
        presets: The ZeRO stage and offload of each DeepSpeed config that the tool ships, by its file's name.
    """
    draft = config.draft
    at = config.take("deepspeed")
    preset = presets.get(basename(str(at.value)))
    if preset and not setup.deepspeed:
        stage, offload = preset
        draft.set("parallel.zero_stage", stage, at)
        if offload != "none":
            draft.set("parallel.offload", offload, at)
        draft.note(f"The ZeRO stage and offload are those of {config.tool}'s own file of that name.", "", at)
    elif setup.deepspeed or setup.fsdp or setup.uses_deepspeed:
        carry_parallel(draft, setup)
    elif at or setup.unread:
        draft.assume("parallel.zero_stage", 3, "the files that were found do not state it")
    else:
        draft.set("parallel.zero_stage", 0, comment="plain data parallelism")


def carry_fsdp_options(config: ToolConfig) -> bool:
    """Set `parallel` from transformers' `fsdp` and `fsdp_config`. Returns whether they turn FSDP on."""
    draft = config.draft
    switch = config.take("fsdp")
    if isinstance(config.take("fsdp_config").value, str):
        draft.skip(config.take("fsdp_config"), "it names another file", "set `parallel` in the job file.")
        section = config.section("")
    else:
        section = config.section("fsdp_config")
    if not section.set_keys() and (not switch or switch.switch is False):
        return False

    def setting(name: str) -> Setting:
        return section.take(name, f"fsdp_{name}")

    at = switch or section.at
    words = f"{switch.value} {setting('sharding_strategy').value} {setting('reshard_after_forward').value}".lower()
    if "no_shard" in words:
        draft.set("parallel.zero_stage", 0, at, "NO_SHARD is plain data parallelism")
        return True
    offloads = "offload" in words or setting("offload_params").switch
    keeps_weights = "shard_grad_op" in words or "zero2" in words or setting("reshard_after_forward").switch is False
    draft.set("parallel.engine", "fsdp2", at)
    draft.set("parallel.zero_stage", 2 if keeps_weights and not offloads else 3, at)
    if offloads:
        draft.set("parallel.offload", "all", setting("offload_params") or at)
    if "hybrid" in words:
        draft.set("parallel.shard_nodes", 1, at)
    if setting("activation_checkpointing").switch:
        draft.set("train.activation_checkpointing", True, setting("activation_checkpointing"))
    for name in _LEFT_TO_THE_ENGINE:
        setting(name)
    section.list_unread()
    return True


_LEFT_TO_THE_ENGINE = (
    *("version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "min_num_params", "use_orig_params"),
    *("cpu_ram_efficient_loading", "sync_module_states", "limit_all_gathers", "backward_prefetch"),
    *("forward_prefetch", "state_dict_type", "final_state_dict_type", "cpu_offload_pin_memory"),
    "offload_params",
)


def shard_quantized_with_deepspeed(draft: Draft) -> None:
    """FSDP2 cannot shard quantized weights. ZeRO shards them in the same way."""
    is_quantized = draft.get("train.load_in_4bit") or draft.get("train.load_in_8bit")
    if not is_quantized or draft.get("parallel.engine") != "fsdp2" or draft.get("parallel.tp", 1) > 1:
        return
    at = draft.origins["parallel", "engine"]
    draft.set("parallel.engine", "deepspeed", at)
    draft.note("The job shards with DeepSpeed's ZeRO in place of FSDP, which cannot shard quantized weights.", "", at)


def carry_4bit_storage(draft: Draft, at: Setting) -> None:
    """ZeRO-3 can shard 4-bit weights only if they are stored in the type of the other weights."""
    if draft.get("parallel.zero_stage") == 3 and draft.get("parallel.tp", 1) == 1:
        storage = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[draft.get("precision")]
        draft.set("train.bnb_4bit_quant_storage", storage, at)


def carry_training_on_prompts(config: ToolConfig, name: str) -> bool:
    """Turn the job's masks off if the tool's switch of this name trains on prompts too. Returns whether it does."""
    if not config.is_on(name):
        return False
    config.draft.set("train.completion_only_loss", False, config.take(name))
    config.draft.set("train.assistant_only_loss", False, config.take(name))
    return True


def carry_held_out(config: ToolConfig, name: str) -> bool:
    """Set `test_split_size` from a share or a number of rows. Returns whether any are held out."""
    size = config.number(name)
    if size:
        config.draft.set("train.test_split_size", size, config.take(name))
    return bool(size)


def evaluate_at_least_each_epoch(draft: Draft, at: Setting) -> None:
    """For a job with evaluation rows and no schedule. A job that never evaluates would train on held-out rows."""
    if draft.get("train.eval_strategy") in (None, False, "no"):
        draft.set("train.eval_strategy", "epoch", at)
        draft.note("The job evaluates after each epoch: the old one had evaluation rows, and no schedule.", "", at)


def carry_adapter_to_continue(draft: Draft, at: Setting, folder: str) -> None:
    """A job trains on from an adapter by naming it as its model. The adapter's own config then decides the rest."""
    for key in [key for key in draft.values if key[0] == "train" and key[1] in _OF_A_NEW_ADAPTER]:
        del draft.values[key]
    draft.set("train.model_name_or_path", folder, at)
    draft.note("The job trains on from this adapter, on the base model that its adapter_config.json names.", "", at)


_OF_A_NEW_ADAPTER = (
    *("use_peft", "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_parameters"),
    *("lora_modules_to_save", "use_rslora", "use_dora", "model_revision"),
)


def carry_lora_targets(draft: Draft, targets: list[str], at: Setting) -> None:
    """Set the modules that LoRA adapts. TRL's loss cannot take an adapter on the head."""
    if "lm_head" in targets:
        fix = "to train the head, add it to lora_modules_to_save."
        draft.skip(Setting(f"lm_head in {at.name}", None, at.file, at.line), "TRL refuses an adapter on the head", fix)
    draft.set("train.lora_target_modules", [name for name in targets if name != "lm_head"] or None, at)


def add_special_tokens(draft: Draft, tokens: list[str], at: Setting) -> None:
    """Append to `train.special_tokens`."""
    if tokens:
        known = draft.get("train.special_tokens", [])
        draft.set("train.special_tokens", list(dict.fromkeys([*known, *tokens])), at)
