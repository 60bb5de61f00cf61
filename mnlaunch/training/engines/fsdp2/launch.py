"""What `accelerate launch` tells a rank of its FSDP2 config, and the process groups that follow from it."""

import os
from dataclasses import dataclass, replace
from functools import cache

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import TrainingArguments

from mnlaunch.compat.torch import distributed
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.training.mesh import launched_layout


def reshards_after_forward() -> bool:
    return os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"


def offloads() -> bool:
    return os.environ.get("FSDP_OFFLOAD_PARAMS", "false").lower() == "true"


def _size(axis: str) -> int:
    return int(os.environ.get(f"PARALLELISM_CONFIG_{axis}_SIZE", 1))


def layout_of(args: TrainingArguments) -> Layout:
    """The DP axis takes all the processes that TP leaves, so that one config serves a cluster of any size."""
    if max(_size("CP"), _size("SP")) > 1:
        message = "The accelerate config asks for context or Ulysses parallelism, which mnlaunch does not do."
        fix = "remove cp_size and sp_size. Under TP, --sequence_parallel splits the activations."
        raise Failure(Finding("tp-unsupported", message, fix))
    layout = launched_layout(args, _size("TP"))
    shards = _size("DP_SHARD") if _size("DP_REPLICATE") > 1 else layout.dp
    if layout.dp % shards:
        message = f"The accelerate config shards over {shards} ranks, which does not divide dp ({layout.dp})."
        raise Failure(Finding("shard-indivisible", message, "change --num_processes, or dp_shard_size."))
    return replace(layout, replicas=layout.dp // shards)


@dataclass(frozen=True)
class Groups:
    tp: ProcessGroup
    dp: ProcessGroup
    shard: ProcessGroup
    replicate: ProcessGroup
    device_mesh: DeviceMesh  # of the DP axis alone: to FSDP2, a TP rank's part is an ordinary model


@cache
def make_groups(device_type: str, replicas: int, shards: int, tp: int, timeout: float) -> Groups:
    mesh = init_device_mesh(device_type, (replicas, shards, tp), mesh_dim_names=("replicate", "shard", "tp"))
    groups = {axis: mesh.get_group(axis) for axis in ("replicate", "shard", "tp")}
    groups["dp"] = groups["shard"]
    if replicas > 1:
        groups["dp"], _ = dist.new_subgroups_by_enumeration(mesh.mesh.view(-1, tp).T.tolist())
    # transformers gives its time-out to the world alone, and NCCL's default for the other groups is 10 minutes.
    for group in groups.values():
        distributed.set_timeout(group, timeout)
    return Groups(**groups, device_mesh=mesh["replicate", "shard"] if replicas > 1 else mesh["shard"])
