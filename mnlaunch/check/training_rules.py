"""Rules across the configs and the script's options: do they agree on how to train, and will a model be saved?"""

import re
from collections.abc import Iterator
from math import prod

from mnlaunch.check.fsdp_rules import fsdp_findings
from mnlaunch.check.setups import ACCUMULATION, GATHER, INLINE, MICRO, STAGE, TOTAL, TP, LaunchSetup
from mnlaunch.check.sources import SourceFile
from mnlaunch.check.tp_rules import autotp_size_findings, autotp_trainer_findings
from mnlaunch.findings import Finding, Severity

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
    """Faults in a launch's batch sizes, precision, sharding and saving.

    Args:
        setup: The launch.
        size_is_right: False if the number of processes has a finding already. Arithmetic on it would repeat that.
    """
    yield from fsdp_findings(setup, size_is_right)
    if setup.fsdp:
        yield from _deepspeed_file(setup)
        yield from _precision(setup)
        return

    conflicts = list(_trainer_options(setup))
    yield from conflicts
    if not any(finding.code == "batch-mismatch" for finding in conflicts):
        yield from _missing_batch(setup)
        yield from _total_batch(setup, size_is_right)
    if size_is_right:
        yield from autotp_size_findings(setup)
    yield from _deepspeed_file(setup)
    yield from _precision(setup)
    yield from _gathering(setup)
    yield from autotp_trainer_findings(setup)


def _deepspeed_file(setup: LaunchSetup) -> Iterator[Finding]:
    """What accelerate requires of a DeepSpeed config file, and refuses beside one."""
    if not setup.uses_deepspeed:
        reference = setup.flags["deepspeed_config_file"]
        if reference and setup.accelerate:
            message = f"distributed_type is not DEEPSPEED, so accelerate ignores {reference.name}."
            yield reference.finding("setting-ignored", message, "set `distributed_type: DEEPSPEED`.", "warning")
        return

    if setup.deepspeed and "zero_optimization" not in setup.deepspeed.data:
        message = "accelerate rejects a DeepSpeed file with no zero_optimization."
        yield Finding("missing-key", message, 'add one; {"stage": 0} is off.', file=setup.deepspeed.file, line=1)
    has_deepspeed_file = setup.deepspeed or "deepspeed" in setup.unread
    if setup.accelerate and has_deepspeed_file:
        yield from _set_in_both(setup, setup.accelerate)


def _set_in_both(setup: LaunchSetup, accelerate: SourceFile) -> Iterator[Finding]:
    section = accelerate.section("deepspeed_config")
    paths: list[tuple[str, ...]] = [("deepspeed_config", key) for key in INLINE if key in section]
    if setup.flags["mixed_precision"].file == accelerate.file:
        paths.append(("mixed_precision",))
    if not paths:
        return

    keys = [path[-1] for path in paths]
    deepspeed_keys = [INLINE.get(key, "bf16.enabled or fp16.enabled") for key in keys]
    message = f"accelerate refuses to start with {', '.join(keys)} beside a DeepSpeed config file."
    fix = f"remove that here, and set {', '.join(deepspeed_keys)} in the DeepSpeed file."
    severity: Severity = "error"
    if setup.guessed and setup.deepspeed:
        message = f"If this config is used with {setup.deepspeed.file}: {message}"
        severity = "warning"
    yield accelerate.setting(paths[0]).finding("set-in-both", message, fix, severity)


def _precision(setup: LaunchSetup) -> Iterator[Finding]:
    choices = setup.precisions
    if not choices:
        return
    deciding = choices[0]
    for name, at in choices:
        if name != deciding.name:
            message = (
                f"{at.name} turns on {name}, but {deciding.at.name} ({deciding.at.place}) turns on {deciding.name}."
            )
            # Without DeepSpeed, the trainer's own option silently wins over accelerate's.
            severity: Severity = "error" if setup.deepspeed or at in setup.options.values() else "warning"
            yield at.finding("precision-conflict", message, "choose one; bf16 where the GPUs have it.", severity)
            return
        enabled = setup.ds[f"{name}.enabled"]
        if enabled.switch is False and at is setup.options[name] and setup.deepspeed_reader != "hjson":
            message = (
                f"{at.name} turns on {name}, but {enabled.name} ({enabled.place}) is false: transformers rejects that."
            )
            yield at.finding("precision-conflict", message, f'set {enabled.name} to "auto".')


def _trainer_options(setup: LaunchSetup) -> Iterator[Finding]:
    """Numbers that differ between the DeepSpeed config and the Trainer's options."""
    if setup.deepspeed_reader == "hjson":  # the script uses DeepSpeed directly, so no Trainer compares them
        return
    for key, option_name in _TRAINER_OPTIONS.items():
        at = setup.ds[key]
        option = setup.options[option_name]
        if at.number is None or option.number is None or at.number == option.number:
            continue
        code = "batch-mismatch" if key in (MICRO, ACCUMULATION) else "contradiction"
        message = (
            f"{at.name} is {at.text}, but {option.name} ({option.place}) is {option.text}: transformers rejects that."
        )
        yield at.finding(code, message, f'set {at.name} to "auto".')


def _missing_batch(setup: LaunchSetup) -> Iterator[Finding]:
    if setup.deepspeed and not setup.ds[TOTAL] and not setup.ds[MICRO]:
        message = f"DeepSpeed needs {MICRO} or {TOTAL}, and neither is set. That is fine only if your code adds one."
        fix = f'add "{MICRO}": "auto".'
        yield Finding("missing-key", message, fix, "warning", file=setup.deepspeed.file, line=1)


def _total_batch(setup: LaunchSetup, size_is_right: bool) -> Iterator[Finding]:
    """DeepSpeed's train_batch_size against those of its three factors that are known."""
    at = setup.ds[TOTAL]
    total = at.count
    if not total:
        return
    factors = {"micro": setup.micro.count, "accumulation": setup.accumulation.count, "processes": None}
    if size_is_right and not _has_other_parallelism(setup):
        factors["processes"] = setup.world
    known_factors = {name: count for name, count in factors.items() if count}
    product = prod(known_factors.values())
    terms = " x ".join(f"{name} ({count})" for name, count in known_factors.items())

    tp = setup.tp
    tp_note = ""
    if tp > 1:
        tp_note = f" DeepSpeed and transformers count every process here, even with tp {tp}."

    if all(factors.values()) and total != product:
        message = f"{TOTAL} ({total}) is not {terms} = {product}.{tp_note}"
        yield at.finding("batch-mismatch", message, f'set it to "auto", or to {product}.')
    elif total % product:
        lower = max(total // product, 1) * product
        message = f"{TOTAL} ({total}) is not a multiple of {terms} = {product}.{tp_note}"
        yield at.finding("batch-mismatch", message, f'set it to "auto", or to {lower} or {lower + product}.')
    elif tp > 1 and total % tp == 0:
        message = (
            f"A step trains on {total // tp} sequences, not {total}: the {tp} ranks of a TP group "
            f"share their data, and {TOTAL} counts each."
        )
        fix = f'set it to "auto", and multiply the accumulation by {tp} if you meant {total}.'
        yield at.finding("batch-mismatch", message, fix, "warning")


def _has_other_parallelism(setup: LaunchSetup) -> bool:
    """Whether fewer than all processes count in the batch, as under Ulysses, pipelines and Megatron's own TP."""
    if setup.flags["parallelism_config"].value:
        return True
    names = [*setup.ds, *setup.options]
    return any(re.search("^pipeline|(sequence|model)_parallel_size", name) for name in names)


def _gathering(setup: LaunchSetup) -> Iterator[Finding]:
    """Sharded weights are saved as a model only if DeepSpeed is told to gather them."""
    gather = setup.ds[GATHER]
    is_sharded = setup.stage == 3 or setup.tp > 1
    if not is_sharded or gather.switch or setup.runs_mnlaunch:
        return
    if gather.value == "auto" and not setup.tool:  # --zero3_save_16bit_model decides, at launch
        return
    if setup.stage == 3:
        cause = "ZeRO-3"
        at = gather or setup.ds[STAGE]
    else:
        cause = "TP"
        at = gather or setup.ds[TP]
    key = GATHER if setup.deepspeed else "zero3_save_16bit_model"
    message = (
        f"{cause} splits the weights, and {key} is not on: saving leaves shards, and no model that "
        "from_pretrained can load."
    )
    yield at.finding("weights-not-gathered", message, f"set {key} to true.", "warning")
