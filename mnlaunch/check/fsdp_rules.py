"""Will accelerate take these FSDP settings, and do they mean what they say?"""

from collections.abc import Iterator
from itertools import islice
from math import prod

from mnlaunch.check.fsdp import AXES, FSDP, SECTIONS, STRATEGIES, flag_name, strategy_of
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import Setting, Source
from mnlaunch.findings import Finding, Severity, nearest
from mnlaunch.job.layout import nearest_divisors
from mnlaunch.job.schema import Job
from mnlaunch.validation.known_keys import MAX_PROBLEMS, known

_CHOICES = {
    "fsdp_version": ("1", "2"),
    "fsdp_auto_wrap_policy": ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    "fsdp_state_dict_type": ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"),
}
_SWITCHES = ("offload_params", "cpu_ram_efficient_loading", "sync_module_states", "activation_checkpointing")


def fsdp_findings(setup: LaunchSetup, size_is_right: bool) -> Iterator[Finding]:
    if setup.accelerate:
        yield from islice(_keys(setup.accelerate), MAX_PROBLEMS)
    if fsdp := setup.fsdp:
        yield from (*_values(fsdp), *_sharding(fsdp), *_loading(fsdp), *_stock_tp(setup, fsdp))
        yield from _axes(setup, fsdp) if size_is_right else ()
    elif (section := setup.flags["fsdp_config"]).value and setup.flags["distributed_type"].text:
        message = "distributed_type is not FSDP, so accelerate ignores fsdp_config."
        yield section.finding("setting-ignored", message, "set `distributed_type: FSDP`, or remove it.", "warning")


def _keys(source: Source) -> Iterator[Finding]:
    valid = known("accelerate")["fsdp_keys"]
    for section in SECTIONS:
        keys = source.data.get(section)
        if keys and not isinstance(keys, dict):
            message = f"{section} is {keys!r:.80}, but accelerate expects a section there."
            yield source.setting((section,)).finding("invalid-value", message, "indent its keys below it.")
        for key in keys if isinstance(keys, dict) else ():
            name = flag_name(section, str(key))
            if name not in valid and name not in known("accelerate")["keys"]:
                prefixed = f"{section}_{name}"
                guess = prefixed if prefixed in valid else nearest(name, valid)
                is_sure = prefixed in valid or nearest(name, valid, surely=True)
                severity: Severity = "error" if is_sure and name != "fsdp_backward_prefetch_policy" else "warning"
                message = f"{section}.{key:.200} is not an accelerate key: accelerate silently ignores it."
                fix = f"did you mean {guess}?" if guess else "remove it."
                yield source.setting((section, key)).finding("unknown-key", message, fix, severity)


def _invalid(at: Setting, fix: str) -> Finding:
    return at.finding("invalid-value", f"{at.name} is {at.value!r:.80}.", fix)


def _values(fsdp: FSDP) -> Iterator[Finding]:
    for name, choices in _CHOICES.items():
        at = fsdp.flags[name]
        if at.text and at.text.upper() not in choices:
            yield _invalid(at, f"give one of {', '.join(choices)}.")
    for at in (fsdp.flags[f"fsdp_{name}"] for name in _SWITCHES):
        if at.text and at.switch is None:
            yield _invalid(at, "give true or false.")
    for at in map(fsdp.axis, AXES):
        if at.text and not at.count:
            yield _invalid(at, "give a whole number from 1.")


def _sharding(fsdp: FSDP) -> Iterator[Finding]:
    strategy, reshard = fsdp.flags["fsdp_sharding_strategy"], fsdp.flags["fsdp_reshard_after_forward"]
    if fsdp.version == 1 and strategy.text and not strategy_of(strategy):
        yield _invalid(strategy, f"give one of {', '.join(STRATEGIES)}.")
    if fsdp.version != 2:
        return
    if reshard.text and reshard.switch is None:
        message = f"{reshard.name} is {reshard.value!r:.80}, and FSDP2 takes only true or false."
        yield reshard.finding("invalid-value", message, "write true for FULL_SHARD, and false for SHARD_GRAD_OP.")
    if strategy.text and strategy_of(strategy) != "FULL_SHARD":
        message = f"{strategy.name} belongs to FSDP1, and FSDP2 ignores it."
        fix = "use fsdp_reshard_after_forward, and for hybrid sharding parallelism_config_dp_replicate_size."
        yield strategy.finding("setting-ignored", message, fix, "warning")


def _loading(fsdp: FSDP) -> Iterator[Finding]:
    """A flag's value is text, and so always counts as on in accelerate's test."""
    sync, efficient = fsdp.flags["fsdp_sync_module_states"], fsdp.flags["fsdp_cpu_ram_efficient_loading"]
    if sync.value is False and efficient.value is not False:
        message = f"{sync.name} is false while fsdp_cpu_ram_efficient_loading is on, and accelerate refuses to start."
        yield sync.finding("contradiction", message, "set it to true, or fsdp_cpu_ram_efficient_loading to false.")


def _axes(setup: LaunchSetup, fsdp: FSDP) -> Iterator[Finding]:
    stated = [name for name in AXES if fsdp.size(name) > 1]
    if not stated:
        return
    at, tp, world = fsdp.axis(stated[-1]), fsdp.size("tp"), setup.world
    if fsdp.version == 1:
        yield at.finding("contradiction", "parallelism_config needs FSDP2.", "set fsdp_version to 2.")
        return
    is_known = all(fsdp.axis(name).count or not fsdp.axis(name) for name in AXES)
    total = prod(map(fsdp.size, AXES))
    if world and world % tp:
        message = f"tp_size ({tp}) does not divide the {world} processes."
        yield fsdp.axis("tp").finding("tp-indivisible", message, f"use {nearest_divisors(world, tp)}.")
    elif world and is_known and total != world and not _fills_dp(setup, fsdp, world):
        product = " x ".join(f"{name}_size ({fsdp.size(name)})" for name in stated)
        message = f"{product} = {total}, but there are {world} processes."
        yield at.finding("shard-indivisible", message, f"make the sizes multiply to {world}.")
    elif setup.per_node and setup.per_node % tp:
        message = f"A TP group of {tp} spans nodes of {setup.per_node} ranks: every layer will wait for the network."
        fix = f"use {nearest_divisors(setup.per_node, tp)}."
        yield fsdp.axis("tp").finding("tp-spans-nodes", message, fix, "warning")


def _fills_dp(setup: LaunchSetup, fsdp: FSDP, world: int) -> bool:
    """mnlaunch's trainer gives the DP axis whatever processes there are."""
    group = fsdp.size("tp") * (fsdp.size("dp_shard") if fsdp.size("dp_replicate") > 1 else 1)
    return setup.runs_mnlaunch and world % group == 0


def _stock_tp(setup: LaunchSetup, fsdp: FSDP) -> Iterator[Finding]:
    if fsdp.size("tp") == 1 or fsdp.version != 2 or setup.runs_mnlaunch:
        return
    message = (
        "accelerate's TP needs a model that transformers has split by its tp_plan. With FSDP2, the weights outside "
        "the plan can fail as `'weight' must be 2-D`, or as mixed Tensor and DTensor."
    )
    fix = "train with `mnlaunch run`, sft/sft.py or `-m mnlaunch.training.rank --script=YOURS`, which handle this."
    made_for_us = setup.accelerate and setup.accelerate.text.startswith("# Generated by") and not setup.launch
    if made_for_us:
        yield fsdp.axis("tp").finding("tp-stock-trainer", message, f"nothing, if you {fix}", "info")
    else:
        yield fsdp.axis("tp").finding("tp-stock-trainer", message, fix, "warning")


def job_pairs(job: Job, setup: LaunchSetup) -> list[tuple[str, object, object, Setting]]:
    """What a job and these files both state: the job's key, its value, theirs, and where they state it."""
    parallel, fsdp, kind = job.parallel, setup.fsdp, setup.flags["distributed_type"]
    if not fsdp:
        return [("parallel.engine", parallel.engine, "deepspeed", kind)] if setup.uses_deepspeed else []
    return [
        ("parallel.engine", parallel.engine, "fsdp2", setup.flags["use_fsdp"] or kind),
        ("parallel.zero_stage", parallel.zero_stage, fsdp.stage, fsdp.sharding),
        ("parallel.tp", parallel.tp, fsdp.size("tp"), fsdp.axis("tp") or kind),
        ("parallel.offload", parallel.offload, "all" if fsdp.offload.switch else "none", fsdp.offload),
    ]
