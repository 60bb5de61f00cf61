"""Do the files agree on how to train, and will the result be the model that was meant?"""

import re
from collections.abc import Iterator
from dataclasses import replace

from mnlaunch.check.fsdp_rules import fsdp_findings
from mnlaunch.check.setups import ACCUMULATION, GATHER, INLINE, MICRO, STAGE, TOTAL, TP, LaunchSetup
from mnlaunch.check.sources import Settings
from mnlaunch.findings import Finding, Severity
from mnlaunch.job.layout import nearest_divisors

# DeepSpeed settings that transformers compares with its own options.
_TRAINER_OPTIONS = {
    MICRO: "per_device_train_batch_size",
    ACCUMULATION: ACCUMULATION,
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.eps": "adam_epsilon",
    "scheduler.params.warmup_max_lr": "learning_rate",
}


def training_findings(setup: LaunchSetup, size_is_right: bool) -> Iterator[Finding]:
    """Arithmetic on a number that has its own finding would only repeat that."""
    yield from fsdp_findings(setup, size_is_right)
    if setup.fsdp:
        yield from (*_both_files(setup), *_precision(setup))
        return
    conflicts = list(_trainer_options(setup))
    yield from conflicts
    if not any(finding.code == "batch-mismatch" for finding in conflicts):
        yield from _batch(setup, setup.world if size_is_right else None)
    if size_is_right:
        yield from _tp_size(setup)
    for rule in (_both_files, _precision, _gathering, _stock_tp):
        yield from rule(setup)


def _both_files(setup: LaunchSetup) -> Iterator[Finding]:
    reference = setup.flags["deepspeed_config_file"]
    if reference and setup.accelerate and not setup.uses_deepspeed:
        message = f"distributed_type is not DEEPSPEED, so accelerate ignores {reference.name}."
        yield reference.finding("setting-ignored", message, "set `distributed_type: DEEPSPEED`.", "warning")
    if not (setup.uses_deepspeed and (setup.deepspeed or "deepspeed" in setup.unread)):
        return
    if setup.deepspeed and "zero_optimization" not in setup.deepspeed.data:
        message, fix = "accelerate rejects a DeepSpeed file with no zero_optimization.", 'add one; {"stage": 0} is off.'
        yield Finding("missing-key", message, fix, file=setup.deepspeed.file, line=1)
    if not setup.accelerate:
        return
    section = setup.accelerate.data.get("deepspeed_config")
    keys = [key for key in INLINE if isinstance(section, dict) and key in section]
    paths: list[tuple[str, ...]] = [("deepspeed_config", key) for key in keys]
    mixed = setup.flags["mixed_precision"]
    paths += [("mixed_precision",)] if mixed.file == setup.accelerate.file else []
    if paths:
        names = ", ".join(path[-1] for path in paths)
        homes = ", ".join(INLINE.get(path[-1], "bf16.enabled or fp16.enabled") for path in paths)
        message = f"accelerate refuses to start with {names} beside a DeepSpeed config file."
        if setup.guessed:
            message = f"If this config is used with {setup.deepspeed and setup.deepspeed.file}: {message}"
        fix = f"remove that here, and set {homes} in the DeepSpeed file."
        severity: Severity = "warning" if setup.guessed else "error"
        yield setup.accelerate.setting(paths[0]).finding("set-in-both", message, fix, severity)


def _precision(setup: LaunchSetup) -> Iterator[Finding]:
    chosen = setup.precisions
    for name, at in chosen:
        first, first_at = chosen[0]
        if name != first:
            message = f"{at.name} turns on {name}, but {first_at.name} ({first_at.place}) turns on {first}."
            # Without DeepSpeed, the trainer's own option silently wins over accelerate's.
            severity: Severity = "error" if setup.deepspeed or at in setup.options.values() else "warning"
            yield at.finding("precision-conflict", message, "choose one; bf16 where the GPUs have it.", severity)
            return
        off = setup.ds[f"{name}.enabled"]
        if off.switch is False and at is setup.options[name] and setup.deepspeed_reader != "hjson":
            message = f"{at.name} turns on {name}, but {off.name} ({off.place}) is false: transformers rejects that."
            yield at.finding("precision-conflict", message, f'set {off.name} to "auto".')


def _trainer_options(setup: LaunchSetup) -> Iterator[Finding]:
    if setup.deepspeed_reader == "hjson":  # no Trainer compares them
        return
    for name, option in _TRAINER_OPTIONS.items():
        ours, theirs = setup.ds[name], setup.options[option]
        if None not in (ours.number, theirs.number) and ours.number != theirs.number:
            message = f"{ours.name} is {ours.text}, but {theirs.name} ({theirs.place}) is {theirs.text}: "
            code = "batch-mismatch" if name in (MICRO, ACCUMULATION) else "contradiction"
            yield ours.finding(code, f"{message}transformers rejects that.", f'set {ours.name} to "auto".')


def _batch(setup: LaunchSetup, world: int | None) -> Iterator[Finding]:
    at, micro, accumulation = setup.ds[TOTAL], setup.micro.count, setup.accumulation.count
    if setup.deepspeed and not (at or setup.ds[MICRO]):
        message = f"DeepSpeed needs {MICRO} or {TOTAL}, and neither is set. That is fine only if your code adds one."
        fix = f'add "{MICRO}": "auto".'
        yield Finding("missing-key", message, fix, "warning", file=setup.deepspeed.file, line=1)
    total = at.count
    if not total:
        return
    if (
        any(_splits_otherwise(settings) for settings in (setup.ds, setup.options))
        or setup.flags["parallelism_config"].value
    ):
        world = None
    factors = {"micro": micro, "accumulation": accumulation, "processes": world}
    product = (micro or 1) * (accumulation or 1) * (world or 1)
    sum_shown = " x ".join(f"{name} ({count})" for name, count in factors.items() if count) + f" = {product}"
    tp_note = f" DeepSpeed and transformers count every process here, even with tp {setup.tp}." if setup.tp > 1 else ""
    if all(factors.values()) and total != product:
        message = f"{TOTAL} ({total}) is not {sum_shown}.{tp_note}"
        yield at.finding("batch-mismatch", message, f'set it to "auto", or to {product}.')
    elif total % product:
        lower = total // product * product or product
        message = f"{TOTAL} ({total}) is not a multiple of {sum_shown}.{tp_note}"
        yield at.finding("batch-mismatch", message, f'set it to "auto", or to {lower} or {lower + product}.')
    elif setup.tp > 1 and not total % setup.tp:
        message = f"A step trains on {total // setup.tp} sequences, not {total}: the {setup.tp} ranks of a TP group "
        fix = f'set it to "auto", and multiply the accumulation by {setup.tp} if you meant {total}.'
        yield at.finding("batch-mismatch", f"{message}share their data, and {TOTAL} counts each.", fix, "warning")


def _splits_otherwise(settings: Settings) -> bool:
    """Under Ulysses, pipelines and Megatron's own TP, fewer than all processes count in the batch."""
    return any(re.search("^pipeline|(sequence|model)_parallel_size", name) for name in settings)


def _tp_size(setup: LaunchSetup) -> Iterator[Finding]:
    tp, world, per_node = setup.tp, setup.world, setup.per_node
    if world and world % tp:
        message = f"autotp_size ({tp}) does not divide the {world} processes."
        yield setup.ds[TP].finding("tp-indivisible", message, f"use {nearest_divisors(world, tp)}.")
    elif per_node and world and per_node % tp:
        message = f"A TP group of {tp} spans nodes of {per_node} ranks: every layer will wait for the network."
        yield setup.ds[TP].finding("tp-spans-nodes", message, f"use {nearest_divisors(per_node, tp)}.", "warning")


def _gathering(setup: LaunchSetup) -> Iterator[Finding]:
    gather = setup.ds[GATHER]
    if (setup.stage == 3 or setup.tp > 1) and not gather.switch and not setup.runs_mnlaunch:
        if gather.value == "auto" and not setup.tool:
            return  # --zero3_save_16bit_model decides
        cause = "ZeRO-3" if setup.stage == 3 else "TP"
        key = GATHER if setup.deepspeed else "zero3_save_16bit_model"
        message = f"{cause} splits the weights, and {key} is not on: saving leaves shards, and no model that "
        message += "from_pretrained can load."
        at = gather or setup.ds[STAGE if setup.stage == 3 else TP]
        yield at.finding("weights-not-gathered", message, f"set {key} to true.", "warning")


def _stock_tp(setup: LaunchSetup) -> Iterator[Finding]:
    if setup.tp == 1 or setup.runs_mnlaunch:
        return
    entry = setup.launch.entry if setup.launch else ""
    is_trl = "trl/scripts/" in entry or entry.startswith("trl.") or re.search(r"\bSFTTrainer\b", setup.entry_text or "")
    made_for_us = setup.deepspeed and "mnlaunch" in str(setup.deepspeed.data.get("_comment")) and not setup.launch
    severity: Severity = "error" if is_trl else "info" if made_for_us else "warning"
    fix = "train with `mnlaunch run`, sft/sft.py or `-m mnlaunch.training.rank --script=YOURS`, which handle this."
    effects = []
    if setup.stage == 3:
        effects.append("With TP and ZeRO-3, stock transformers cannot load the model (NotImplementedError).")
    if not _keeps_head_whole(setup):
        effects.append(
            "TP splits the output head by vocabulary, and stock TRL computes its loss from one rank's part: "
            "it exits 0 with a wrongly trained model."
        )
    if effects:
        finding = setup.ds[TP].finding("tp-stock-trainer", " ".join(effects), fix, severity)
        yield replace(finding, fix=f"nothing, if you {fix}") if severity == "info" else finding


def _keeps_head_whole(setup: LaunchSetup) -> bool:
    """A partition_config replaces the model's own plan, so it splits the head only if it names it."""
    specs = setup.ds["tensor_parallel.partition_config.layer_specs"].value
    if not isinstance(specs, list) or setup.ds["tensor_parallel.vocab_parallel_lm_head"].switch:
        return False
    split = [spec for spec in specs if isinstance(spec, dict) and spec.get("partition_type") != "skip"]
    return not any(re.search("lm_head|embed_out", str(spec.get("patterns"))) for spec in split)
