"""This rank's TP and DP groups, and small exchanges between all ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from mnlaunch.findings import Failure, Finding


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    tp: int = 1
    dp: int = 1
    rank: int = 0
    tp_group: Any = None
    dp_group: Any = None

    @classmethod
    def of(cls, args: Any) -> "Mesh":
        """The groups are DeepSpeed's own, so ZeRO shards over the very DP group that is used here."""
        tp, world = tp_size(args), args.world_size
        if world % tp:
            message = f"The DeepSpeed config asks for tp {tp}, which does not divide the {world} processes."
            raise Failure(Finding("tp-indivisible", message, "change --num_processes, or autotp_size."))
        if tp == 1:
            return cls(args.device, 1, world, args.process_index)
        from deepspeed.utils import groups

        groups._init_tp_mesh_device(tensor_model_parallel_size=tp)
        tp_group, dp_group = groups.get_tensor_model_parallel_group(), groups.get_data_parallel_group()
        return cls(args.device, tp, world // tp, args.process_index, tp_group, dp_group)

    @property
    def world_size(self) -> int:
        return self.tp * self.dp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, by rank. Also a barrier."""
        if self.world_size == 1:
            return [list(numbers)]
        mine = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        everyone = mine.new_empty(self.world_size * len(numbers))
        dist.all_gather_single(everyone, mine)
        return list(everyone.view(self.world_size, -1).tolist())

    def barrier(self) -> None:
        self.exchange([0])


def deepspeed_settings(args: Any) -> dict[str, Any]:
    """The DeepSpeed config behind these TrainingArguments; empty without DeepSpeed."""
    return args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}


def tp_size(args: Any) -> int:
    return int(deepspeed_settings(args).get("tensor_parallel", {}).get("autotp_size") or 1)


def zero_stage(args: Any) -> int:
    return int(deepspeed_settings(args).get("zero_optimization", {}).get("stage", 0))


def check_world(found: int) -> None:
    """Nodes that disagree on --num_processes form a smaller world, and stock launchers train on regardless."""
    per_node, nodes = int(os.environ.get("LOCAL_WORLD_SIZE", found)), int(os.environ.get("GROUP_WORLD_SIZE", 1))
    wanted = int(os.environ.get("MNLAUNCH_WORLD_SIZE", per_node * nodes))
    if found != wanted:
        message = f"This node asked for {wanted} processes, but {found} joined."
        fix = "give every node the same --num_machines and --num_processes; the latter is the total."
        raise Failure(Finding("world-size-mismatch", message, fix))
