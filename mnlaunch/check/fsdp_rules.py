"""Rules for FSDP: will accelerate take these settings, and do they mean what they say?"""

from collections.abc import Iterator
from itertools import islice
from math import prod

from mnlaunch.check.config_rules import invalid_value, spelling_fix
from mnlaunch.check.fsdp import AXES, FSDP, SECTIONS, STRATEGIES, flag_name, strategy_of
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import SourceFile
from mnlaunch.check.tp_rules import stock_tp_finding, tp_indivisible, tp_spans_nodes
from mnlaunch.findings import Finding, Severity, nearest
from mnlaunch.validation.known_keys import MAX_PROBLEMS, known

_CHOICES = {
    "fsdp_version": ("1", "2"),
    "fsdp_auto_wrap_policy": ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    "fsdp_state_dict_type": ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"),
}
_SWITCHES = (
    "fsdp_offload_params",
    "fsdp_cpu_ram_efficient_loading",
    "fsdp_sync_module_states",
    "fsdp_activation_checkpointing",
)


def fsdp_findings(setup: LaunchSetup, size_is_right: bool) -> Iterator[Finding]:
    """Faults in a launch's FSDP settings.

    Args:
        setup: The launch.
        size_is_right: False if the number of processes has a finding already. No arithmetic is then done on it.
    """
    if setup.accelerate:
        yield from islice(_unknown_keys(setup.accelerate), MAX_PROBLEMS)
    fsdp = setup.fsdp
    if not fsdp:
        yield from _ignored_section(setup)
        return
    yield from _invalid_values(fsdp)
    yield from _sharding(fsdp)
    yield from _loading(fsdp)
    yield from _stock_tp(setup, fsdp)
    if size_is_right:
        yield from _axes(setup, fsdp)


def _ignored_section(setup: LaunchSetup) -> Iterator[Finding]:
    at = setup.flags["fsdp_config"]
    if at.value and setup.flags["distributed_type"].text:
        message = "distributed_type is not FSDP, so accelerate ignores fsdp_config."
        yield at.finding("setting-ignored", message, "set `distributed_type: FSDP`, or remove it.", "warning")


def _unknown_keys(source: SourceFile) -> Iterator[Finding]:
    for section in SECTIONS:
        value = source.data.get(section)
        if value and not isinstance(value, dict):
            message = f"{section} is {value!r:.80}, but accelerate expects a section there."
            yield source.setting((section,)).finding("invalid-value", message, "indent its keys below it.")
        for key in source.section(section):
            name = flag_name(section, str(key))
            if name not in known("accelerate")["fsdp_keys"] and name not in known("accelerate")["keys"]:
                yield _unknown_key(source, section, key)


def _unknown_key(source: SourceFile, section: str, key: str) -> Finding:
    """An error if the key is surely a valid one misspelt, and otherwise a warning."""
    valid = known("accelerate")["fsdp_keys"]
    name = flag_name(section, str(key))
    prefixed = f"{section}_{name}"
    guess = prefixed if prefixed in valid else nearest(name, valid)
    is_misspelt = prefixed in valid or nearest(name, valid, surely=True)
    is_old_name = name == "fsdp_backward_prefetch_policy"
    severity: Severity = "error" if is_misspelt and not is_old_name else "warning"
    message = f"{section}.{key:.200} is not an accelerate key: accelerate silently ignores it."
    return source.setting((section, key)).finding("unknown-key", message, spelling_fix(guess), severity)


def _invalid_values(fsdp: FSDP) -> Iterator[Finding]:
    for name, choices in _CHOICES.items():
        at = fsdp.flags[name]
        if at.text and at.text.upper() not in choices:
            yield invalid_value(at, f"give one of {', '.join(choices)}.")
    for name in _SWITCHES:
        at = fsdp.flags[name]
        if at.text and at.switch is None:
            yield invalid_value(at, "give true or false.")
    for name in AXES:
        at = fsdp.axis(name)
        if at.text and not at.count:
            yield invalid_value(at, "give a whole number from 1.")


def _sharding(fsdp: FSDP) -> Iterator[Finding]:
    """FSDP1 takes a strategy's name, and FSDP2 a boolean."""
    strategy = fsdp.flags["fsdp_sharding_strategy"]
    reshard = fsdp.flags["fsdp_reshard_after_forward"]
    if fsdp.version == 1 and strategy.text and not strategy_of(strategy):
        yield invalid_value(strategy, f"give one of {', '.join(STRATEGIES)}.")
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
    """Loading on one rank needs the weights to be broadcast to the others."""
    sync = fsdp.flags["fsdp_sync_module_states"]
    efficient = fsdp.flags["fsdp_cpu_ram_efficient_loading"]
    # Only a real False counts. A flag's value is text, and accelerate takes even "false" for on.
    if sync.value is False and efficient.value is not False:
        message = f"{sync.name} is false while fsdp_cpu_ram_efficient_loading is on, and accelerate refuses to start."
        yield sync.finding("contradiction", message, "set it to true, or fsdp_cpu_ram_efficient_loading to false.")


def _axes(setup: LaunchSetup, fsdp: FSDP) -> Iterator[Finding]:
    """The sizes in parallelism_config against the number of processes."""
    used_axes = [name for name in AXES if fsdp.size(name) > 1]
    if not used_axes:
        return
    at = fsdp.axis(used_axes[-1])
    if fsdp.version == 1:
        yield at.finding("contradiction", "parallelism_config needs FSDP2.", "set fsdp_version to 2.")
        return

    tp = fsdp.size("tp")
    world = setup.world
    total = prod(fsdp.size(name) for name in AXES)
    has_unknown_size = any(fsdp.axis(name) and not fsdp.axis(name).count for name in AXES)
    if world and world % tp:
        yield tp_indivisible(fsdp.axis("tp"), "tp_size", tp, world)
    elif world and not has_unknown_size and total != world and not _fills_dp(setup, fsdp, world):
        factors = " x ".join(f"{name}_size ({fsdp.size(name)})" for name in used_axes)
        message = f"{factors} = {total}, but there are {world} processes."
        yield at.finding("shard-indivisible", message, f"make the sizes multiply to {world}.")
    elif setup.per_node and setup.per_node % tp:
        yield tp_spans_nodes(fsdp.axis("tp"), tp, setup.per_node)


def _fills_dp(setup: LaunchSetup, fsdp: FSDP, world: int) -> bool:
    """Whether mnlaunch's trainer runs, and can give the DP axis whatever processes the other axes leave."""
    fixed_ranks = fsdp.size("tp")
    if fsdp.size("dp_replicate") > 1:
        fixed_ranks *= fsdp.size("dp_shard")
    return setup.runs_mnlaunch and world % fixed_ranks == 0


def _stock_tp(setup: LaunchSetup, fsdp: FSDP) -> Iterator[Finding]:
    if fsdp.size("tp") == 1 or fsdp.version != 2 or setup.runs_mnlaunch:
        return
    message = (
        "accelerate's TP needs a model that transformers has split by its tp_plan. With FSDP2, the weights outside "
        "the plan can fail as `'weight' must be 2-D`, or as mixed Tensor and DTensor."
    )
    is_generated = setup.accelerate and setup.accelerate.text.startswith("# Generated by")
    severity: Severity = "info" if is_generated and not setup.launch else "warning"
    yield stock_tp_finding(fsdp.axis("tp"), message, severity)
