"""Carries over DeepSpeed's settings, so that the generated config means what the old one meant."""

import math
from typing import Any

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.fsdp import carry_fsdp
from mnlaunch.check.setups import GATHER, OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, STAGE, TP, LaunchSetup, flat_settings
from mnlaunch.check.sources import Setting
from mnlaunch.configs.deepspeed import deepspeed_config
from mnlaunch.findings import Finding
from mnlaunch.job.document import dotted
from mnlaunch.job.overlay import typed
from mnlaunch.job.schema import Job
from mnlaunch.validation.known_keys import BATCH_KEYS, key_problems, known

_STATED_BY_JOB = (*BATCH_KEYS, STAGE, TP, "bf16.enabled", "fp16.enabled", "gradient_clipping", "_comment")
# Where the generated config departs from the old one on purpose.
_IMPROVED = {
    GATHER: "mnlaunch always gathers the weights on save",
    "zero_force_ds_cpu_optimizer": "mnlaunch offloads with torch's own optimizer, which needs no compiler",
}


def carry_parallel(draft: Draft, setup: LaunchSetup) -> None:
    if setup.fsdp:
        carry_fsdp(draft, setup.fsdp)
        return
    ds, stage = setup.ds, setup.stage
    draft.set("parallel.tp", setup.tp, ds[TP])
    if stage is not None:
        draft.set("parallel.zero_stage", stage, ds[STAGE])
    elif setup.unread or ds[STAGE] or not setup.tool:
        stage = 3
        draft.assume("parallel.zero_stage", 3, "the files that were found do not state it")
    else:
        stage = 0
        draft.set("parallel.zero_stage", 0, comment="plain data parallelism")

    optimizer, weights = (ds[key].text in ("cpu", "nvme") for key in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM))
    if weights and not (optimizer and stage == 3):
        reason = "a job offloads weights only with the optimizer" if stage == 3 else "only ZeRO-3 offloads weights"
        draft.skip(ds[OFFLOAD_PARAM], reason)
    if optimizer:
        draft.set("parallel.offload", "all" if weights and stage == 3 else "optimizer", ds[OFFLOAD_OPTIMIZER])

    clipping = ds["gradient_clipping"]
    if ("trainer_flags",) in draft.values:  # the script would get train.max_grad_norm as a flag
        stated = _default("gradient_clipping") if setup.deepspeed and not clipping else clipping.number
        draft.set("deepspeed.gradient_clipping", stated, clipping, "" if clipping else "DeepSpeed's default")
    elif clipping.number is not None:
        draft.set("train.max_grad_norm", clipping.number, clipping)
    elif setup.deepspeed and not clipping:  # the trainer's max_grad_norm never reached DeepSpeed
        if (asked := setup.options["max_grad_norm"]).number not in (None, _default("gradient_clipping")):
            draft.skip(asked, "the DeepSpeed file has no gradient_clipping, so it had no effect")
        draft.set("train.max_grad_norm", _default("gradient_clipping"), comment="DeepSpeed's default")


def carry_overlay(draft: Draft, setup: LaunchSetup, job: Job) -> None:
    """`job` is the draft so far: only what its generated config lacks, or has otherwise, goes under `deepspeed`."""
    generated = {dotted(path): value for path, value in flat_settings(deepspeed_config(job, None))}
    problems = key_problems(setup.deepspeed.data) if setup.deepspeed else []
    rejected = {dotted(item.path): item for item in problems if item.code != "quoted-number"}
    for item in rejected.values():
        assert setup.deepspeed
        draft.skip(setup.deepspeed.setting(item.path), item.message.rstrip("."), item.fix)
    for name, at in setup.ds.items():
        value = typed(at.value, name)
        section = ".".join(name.split(".")[:2])
        is_off = ".offload_" in section and f"{section}.device" not in generated
        is_rejected = any(f"{at.name}.".startswith(f"{key}.") for key in rejected)
        if name in _STATED_BY_JOB or is_off or is_rejected or value in (None, {}, generated.get(name)):
            continue
        if name == GATHER and name in generated:
            continue
        if isinstance(value, float) and not math.isfinite(value):
            draft.skip(at, "it is not a finite number")
        elif value == "auto" and name in generated:
            draft.skip(at, f'mnlaunch sets it to {generated[name]} in place of "auto"')
        else:
            is_whole = isinstance(value, float) and value.is_integer() and _entry(name).get("kind") == "int"
            draft.set(f"deepspeed.{name}", int(value) if is_whole else value, at)
    if setup.deepspeed or (setup.uses_deepspeed and not setup.unread):
        _keep_defaults(draft, setup, job, generated)


def _keep_defaults(draft: Draft, setup: LaunchSetup, job: Job, generated: dict[str, Any]) -> None:
    """The old config left these to DeepSpeed, where the generated one would choose."""
    for name, value in generated.items():
        default = job.parallel.zero_stage == 3 if name.endswith(".overlap_comm") else _default(name)
        if name in _IMPROVED:
            at = setup.ds[name]
            if (at.switch if at else default) != value and (name == GATHER or not at):
                place = at or setup.ds[STAGE] or Setting()
                message = f"{name} becomes {str(value).lower()}: {_IMPROVED[name]}."
                draft.notes.append(
                    Finding("value-assumed", message, "", "info", file=place.file or None, line=place.line)
                )
        elif name not in setup.ds and name not in _STATED_BY_JOB and default not in (None, value):
            draft.set(f"deepspeed.{name}", default, comment="DeepSpeed's default; remove it to take mnlaunch's")


def _entry(name: str) -> dict[str, Any]:
    entry = known("deepspeed")
    for key in name.split("."):
        entry = entry.get("keys", {}).get(key, {})
    return entry


def _default(name: str) -> Any:
    return _entry(name).get("default")
