"""Carries over an accelerate config's FSDP settings, to the FSDP2 engine."""

from mnlaunch.check.fsdp import FSDP
from mnlaunch.check.importing.draft import Draft

# FSDP's flags, without their prefix, that need no note when they are not copied.
_ACCOUNTED_FOR = {
    # The job states these in its own way.
    "config",
    "version",
    "sharding_strategy",
    "reshard_after_forward",
    "offload_params",
    "activation_checkpointing",
    "dp_replicate_size",
    "dp_shard_size",
    "tp_size",
    # The engine decides how to wrap, load, prefetch and save.
    "auto_wrap_policy",
    "transformer_layer_cls_to_wrap",
    "min_num_params",
    "use_orig_params",
    "cpu_ram_efficient_loading",
    "sync_module_states",
    "backward_prefetch",
    "backward_prefetch_policy",
    "forward_prefetch",
    "state_dict_type",
    # These do nothing without cp_size or sp_size.
    "cp_backend",
    "cp_comm_strategy",
    "sp_backend",
    "sp_seq_length_is_variable",
}


def is_accounted_for(fsdp: FSDP, flag: str) -> bool:
    """Whether a launcher flag is one of FSDP's that `carry_fsdp` or the engine takes care of."""
    if flag in ("use_fsdp", "parallelism_config", "use_parallelism_config"):
        return True
    name = flag.removeprefix("fsdp_").removeprefix("parallelism_config_")
    if name in ("cp_size", "sp_size"):
        return fsdp.flags[flag].count == 1
    has_prefix = name != flag
    return has_prefix and name in _ACCOUNTED_FOR


def carry_fsdp(draft: Draft, fsdp: FSDP) -> None:
    """Set the job's `parallel` section from the settings of either FSDP version."""
    if fsdp.stage == 0:
        draft.set("parallel.zero_stage", 0, fsdp.sharding, "NO_SHARD is plain data parallelism")
        return
    draft.set("parallel.engine", "fsdp2", fsdp.flags["use_fsdp"] or fsdp.flags["distributed_type"])
    draft.set("parallel.tp", fsdp.size("tp"), fsdp.axis("tp"))
    draft.set("parallel.zero_stage", fsdp.stage, fsdp.sharding)
    if fsdp.offload.switch:
        if fsdp.stage == 2:
            draft.set("parallel.zero_stage", 3, fsdp.offload, "offloading the weights needs stage 3")
        draft.set("parallel.offload", "all", fsdp.offload)
    if fsdp.size("dp_replicate") > 1:
        _carry_replicas(draft, fsdp)
    elif fsdp.strategy.startswith("HYBRID"):
        draft.set("parallel.shard_nodes", 1, fsdp.sharding)
    _carry_activation_checkpointing(draft, fsdp)


def _carry_replicas(draft: Draft, fsdp: FSDP) -> None:
    at = fsdp.axis("dp_replicate")
    replicas = fsdp.size("dp_replicate")
    nodes = draft.values.get(("cluster", "nodes"))
    if not nodes:
        draft.skip(at, "the number of nodes is not known", "set parallel.shard_nodes.")
    elif nodes % replicas:
        draft.skip(at, "a job replicates across groups of whole nodes", "set parallel.shard_nodes.")
    else:
        draft.set("parallel.shard_nodes", nodes // replicas, at)


def _carry_activation_checkpointing(draft: Draft, fsdp: FSDP) -> None:
    at = fsdp.flags["fsdp_activation_checkpointing"]
    if not at.switch:
        return
    if not draft.takes_trainer_flags:
        draft.skip(at, "the script takes no Trainer flags", "turn on activation checkpointing in the script.")
        return
    # transformers refuses both kinds at once, so the old options had the Trainer's own turned off.
    draft.values.pop(("train", "gradient_checkpointing"), None)
    draft.set("train.activation_checkpointing", True, at)
