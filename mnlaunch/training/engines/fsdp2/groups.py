"""The process groups of a layout under FSDP2."""

from dataclasses import dataclass
from functools import cache

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mnlaunch.compat.torch import distributed


@dataclass(frozen=True)
class Groups:
    """This rank's group on each axis.

    Attributes:
        tp: The ranks that split the same layers.
        shard: The ranks that hold one copy of a TP rank's slices between them.
        replicate: Under hybrid sharding, the ranks that hold the same shard. Otherwise this rank alone.
        dp: `shard` and `replicate` together.
        device_mesh: What `fully_shard` gets. It has no TP axis: to FSDP2, a TP rank's slices are an ordinary model.
    """

    tp: ProcessGroup
    shard: ProcessGroup
    replicate: ProcessGroup
    dp: ProcessGroup
    device_mesh: DeviceMesh


@cache  # a script may make several Trainers
def make_groups(device_type: str, replicas: int, shards: int, tp: int, timeout: float) -> Groups:
    """All ranks must call it. `timeout` is for each collective, in seconds."""
    mesh = init_device_mesh(device_type, (replicas, shards, tp), mesh_dim_names=("replicate", "shard", "tp"))
    groups = {axis: mesh.get_group(axis) for axis in ("replicate", "shard", "tp")}
    if replicas > 1:
        ranks_by_tp_rank = mesh.mesh.view(-1, tp).T.tolist()
        groups["dp"], _ = dist.new_subgroups_by_enumeration(ranks_by_tp_rank)
        device_mesh = mesh["replicate", "shard"]
    else:
        groups["dp"] = groups["shard"]
        device_mesh = mesh["shard"]
    # transformers gives its time-out to the world alone, and NCCL's default for the other groups is 10 minutes.
    for group in groups.values():
        distributed.set_timeout(group, timeout)
    return Groups(**groups, device_mesh=device_mesh)
