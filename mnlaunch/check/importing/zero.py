"""Carries over DeepSpeed's settings, so that the generated config means what the old one meant."""

import math
from typing import Any

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.fsdp import carry_fsdp
from mnlaunch.check.setups import GATHER, OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, STAGE, TP, LaunchSetup, flat_settings
from mnlaunch.check.sources import Setting, SourceFile
from mnlaunch.configs.deepspeed import deepspeed_config
from mnlaunch.job.document import dotted
from mnlaunch.job.overlay import typed
from mnlaunch.job.schema import Job
from mnlaunch.validation.known_keys import BATCH_KEYS, key_problems, known

_STATED_BY_JOB = (*BATCH_KEYS, STAGE, TP, "bf16.enabled", "fp16.enabled", "gradient_clipping", "_comment")
# Where the generated config departs from the old one on purpose, and why.
_CHANGED_ON_PURPOSE = {
    GATHER: "mnlaunch always gathers the weights on save",
    "zero_force_ds_cpu_optimizer": "mnlaunch offloads with torch's own optimizer, which needs no compiler",
}


def carry_parallel(draft: Draft, setup: LaunchSetup) -> None:
    """Set the job's `parallel` section, and under DeepSpeed its gradient clipping."""
    if setup.fsdp:
        carry_fsdp(draft, setup.fsdp)
        return
    draft.set("parallel.tp", setup.tp, setup.ds[TP])
    _carry_stage(draft, setup)
    _carry_offload(draft, setup, stage=draft.values["parallel", "zero_stage"])
    _carry_clipping(draft, setup)


def _carry_stage(draft: Draft, setup: LaunchSetup) -> None:
    if setup.stage is not None:
        draft.set("parallel.zero_stage", setup.stage, setup.ds[STAGE])
    elif setup.unread or setup.ds[STAGE] or not setup.tool:
        draft.assume("parallel.zero_stage", 3, "the files that were found do not state it")
    else:
        draft.set("parallel.zero_stage", 0, comment="plain data parallelism")


def _carry_offload(draft: Draft, setup: LaunchSetup, stage: int) -> None:
    optimizer = setup.ds[OFFLOAD_OPTIMIZER]
    weights = setup.ds[OFFLOAD_PARAM]
    offloads_optimizer = optimizer.text in ("cpu", "nvme")
    offloads_weights = weights.text in ("cpu", "nvme")
    if offloads_weights and stage != 3:
        draft.skip(weights, "only ZeRO-3 offloads weights")
    elif offloads_weights and not offloads_optimizer:
        draft.skip(weights, "a job offloads weights only with the optimizer")
    if offloads_optimizer:
        draft.set("parallel.offload", "all" if offloads_weights and stage == 3 else "optimizer", optimizer)


def _carry_clipping(draft: Draft, setup: LaunchSetup) -> None:
    # A script that takes no Trainer flags must not get train.max_grad_norm as one.
    key = "train.max_grad_norm" if draft.takes_trainer_flags else "deepspeed.gradient_clipping"
    clipping = setup.ds["gradient_clipping"]
    if clipping:
        draft.set(key, clipping.number, clipping)
    elif setup.deepspeed:
        default = _default("gradient_clipping")
        option = setup.options["max_grad_norm"]
        if draft.takes_trainer_flags and option.number not in (None, default):
            draft.skip(option, "the DeepSpeed file has no gradient_clipping, so it had no effect")
        draft.set(key, default, comment="DeepSpeed's default")


def carry_overlay(draft: Draft, setup: LaunchSetup, job: Job) -> None:
    """Put under the job's `deepspeed` section whatever the old config has, and the generated one lacks or changes.

    Args:
        draft: The job in the making.
        setup: The old files.
        job: The draft so far, as a valid job, from which the new config is generated.
    """
    generated = {dotted(path): value for path, value in flat_settings(deepspeed_config(job, None))}
    rejected_keys = _skip_rejected_keys(draft, setup.deepspeed) if setup.deepspeed else []
    for name, at in setup.ds.items():
        is_rejected = any(f"{at.name}.".startswith(f"{key}.") for key in rejected_keys)
        if name not in _STATED_BY_JOB and not is_rejected and not _tunes_unused_offload(name, generated):
            _carry_setting(draft, name, at, generated)
    if setup.deepspeed or (setup.uses_deepspeed and not setup.unread):
        _keep_defaults(draft, setup, job, generated)


def _skip_rejected_keys(draft: Draft, config: SourceFile) -> list[str]:
    """List the keys that DeepSpeed would not take as not carried over, and return their dotted names."""
    problems = {}
    for problem in key_problems(config.data):
        if problem.code != "quoted-number":  # such a value is carried over as the number
            problems[dotted(problem.path)] = problem
    for problem in problems.values():
        draft.skip(config.setting(problem.path), problem.message.rstrip("."), problem.fix)
    return list(problems)


def _tunes_unused_offload(name: str, generated: dict[str, Any]) -> bool:
    section = ".".join(name.split(".")[:2])
    return ".offload_" in section and f"{section}.device" not in generated


def _carry_setting(draft: Draft, name: str, at: Setting, generated: dict[str, Any]) -> None:
    value = typed(at.value, name)
    if value in (None, {}, generated.get(name)):
        return
    if name == GATHER and name in generated:  # changed on purpose
        return
    if isinstance(value, float) and not math.isfinite(value):
        draft.skip(at, "it is not a finite number")
    elif value == "auto" and name in generated:
        draft.skip(at, f'mnlaunch sets it to {generated[name]} in place of "auto"')
    elif isinstance(value, float) and value.is_integer() and _schema(name).get("kind") == "int":  # as in 5e8
        draft.set(f"deepspeed.{name}", int(value), at)
    else:
        draft.set(f"deepspeed.{name}", value, at)


def _keep_defaults(draft: Draft, setup: LaunchSetup, job: Job, generated: dict[str, Any]) -> None:
    """Write out DeepSpeed's default where the old config left a setting to it, and the generated one would choose."""
    for name, value in generated.items():
        default = _default(name)
        if name.endswith(".overlap_comm"):  # its default depends on the stage
            default = job.parallel.zero_stage == 3
        if name in _CHANGED_ON_PURPOSE:
            _note_change(draft, setup, name, value, default)
        elif name not in setup.ds and name not in _STATED_BY_JOB and default not in (None, value):
            draft.set(f"deepspeed.{name}", default, comment="DeepSpeed's default; remove it to take mnlaunch's")


def _note_change(draft: Draft, setup: LaunchSetup, name: str, new_value: Any, default: Any) -> None:
    at = setup.ds[name]
    if at and name != GATHER:  # a value that the old config states is carried over
        return
    old_value = at.switch if at else default
    if old_value != new_value:
        message = f"{name} becomes {str(new_value).lower()}: {_CHANGED_ON_PURPOSE[name]}."
        draft.note(message, "", at or setup.ds[STAGE])


def _schema(name: str) -> dict[str, Any]:
    """What is known about a DeepSpeed key, such as its `kind` and `default`."""
    entry = known("deepspeed")
    for key in name.split("."):
        entry = entry.get("keys", {}).get(key, {})
    return entry


def _default(name: str) -> Any:
    return _schema(name).get("default")
