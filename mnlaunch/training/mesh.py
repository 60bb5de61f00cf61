"""This rank's place on each parallel axis, and small exchanges between all ranks."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mnlaunch.compat.torch.distributed import all_gather_single
from mnlaunch.job.layout import Layout


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor of the host's to a GPU without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in a single coordinate."""

    size: int
    rank: int  # this rank's coordinate, from 0
    group: ProcessGroup | None  # None is torch's default group, the world


def context_groups(layout: Layout, timeout: float) -> dict[str, ProcessGroup]:
    """A collective that divides an engine's DP ranks by context parallelism. Returns this rank's group by axis."""
    if layout.cp == 1:
        return {}
    cp_group, _ = dist.new_subgroups_by_enumeration(layout.groups("cp"), timedelta(seconds=timeout))
    dp_group, _ = dist.new_subgroups_by_enumeration(layout.groups("dp"), timedelta(seconds=timeout))
    return {"cp": cp_group, "batch": dp_group, "loss": dp_group}


@dataclass(frozen=True)
class Mesh:
    """The ranks of a run, along five named axes.

    `batch`, `loss` and `shard` are three meanings of "data parallel". Ask for the one that you mean: hybrid sharding
    makes `shard` shorter than the other two, and context parallelism makes it longer.

    Attributes:
        device: Where this rank computes.
        layout: The sizes of the run.
        rank: This rank's number in the world.
        groups: This rank's process group on each axis, by the axis's name. The engine makes them.
    """

    device: torch.device
    layout: Layout
    rank: int = 0
    groups: Mapping[str, ProcessGroup] = field(default_factory=dict, hash=False)

    @property
    def world_size(self) -> int:
        return self.layout.world_size

    @property
    def node(self) -> int:
        """The node rank of this rank's machine."""
        return self.layout.node_of(self.rank)

    @property
    def node_ranks(self) -> range:
        """The ranks on this rank's machine. Other nodes may have more or fewer."""
        return self.layout.ranks_of(self.node)

    @cached_property
    def tp(self) -> Axis:
        """The ranks that each hold a slice of the same layers, and see the same rows."""
        return Axis(self.layout.tp, self.layout.coordinate(self.rank, "tp"), self.groups.get("tp"))

    @cached_property
    def cp(self) -> Axis:
        """The ranks that hold the same slices, see the same rows, and each compute some of their tokens."""
        return Axis(self.layout.cp, self.layout.coordinate(self.rank, "cp"), self.groups.get("cp"))

    @property
    def worker_size(self) -> int:
        """How many neighbouring ranks see the same rows, and arrive at the same loss."""
        return self.layout.worker_size

    @cached_property
    def batch(self) -> Axis:
        """The ranks that get different rows of a step."""
        return Axis(self.layout.dp, self.layout.coordinate(self.rank, "dp"), self.groups.get("batch"))

    @cached_property
    def loss(self) -> Axis:
        """The ranks whose losses, token counts and metrics add up to a step's."""
        return Axis(self.layout.dp, self.layout.coordinate(self.rank, "dp"), self.groups.get("loss"))

    @cached_property
    def shard(self) -> Axis:
        """The ranks over which ZeRO or FSDP2 shards one copy of a TP rank's weights and optimizer state."""
        size = self.layout.dp_shard
        return Axis(size, self.rank // self.layout.tp % size, self.groups.get("shard"))

    def scalar(self, number: torch.Tensor | float) -> torch.Tensor:
        """A number as a plain tensor of float64 on the device, without waiting for it."""
        if isinstance(number, torch.Tensor):
            return to_device(number.as_subclass(torch.Tensor).double(), self.device).reshape(())
        return torch.full((), number, dtype=torch.float64, device=self.device)

    def exchange(self, numbers: Sequence[float] | torch.Tensor) -> list[list[float]]:
        """A collective of the world that returns every rank's numbers, by rank."""
        if self.world_size == 1:
            if isinstance(numbers, torch.Tensor):
                return [numbers.tolist()]
            return [list(numbers)]
        return self._gathered(numbers).tolist()

    def start_exchange(self, numbers: Sequence[float] | torch.Tensor) -> Callable[[], list[list[float]]]:
        """Queues an `exchange`, and returns a function for its result. That waits only if nothing else has since."""
        everyone = self._gathered(numbers)
        if self.device.type != "cuda":
            return everyone.tolist
        on_host = torch.empty(everyone.shape, dtype=everyone.dtype, pin_memory=True)
        on_host.copy_(everyone, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def result() -> list[list[float]]:
            if not copied.query():
                copied.synchronize()
            return on_host.tolist()

        return result

    def _gathered(self, numbers: Sequence[float] | torch.Tensor) -> torch.Tensor:
        """[ranks, numbers], on the device."""
        mine = to_device(torch.as_tensor(numbers, dtype=torch.float64), self.device)
        if self.world_size == 1:
            return mine[None]
        everyone = mine.new_empty(self.world_size * len(numbers))
        all_gather_single(everyone, mine)
        return everyone.view(self.world_size, -1)

    def sum_over_loss_axis(self, numbers: Sequence[float] | torch.Tensor) -> list[float]:
        """A collective of the world that adds up numbers which the ranks of each worker have alike."""
        return self.loss_axis_totals(self.exchange(numbers))

    def loss_axis_totals(self, by_rank: list[list[float]]) -> list[float]:
        """Adds up the result of an exchange, with one rank of each worker."""
        return [sum(column) for column in zip(*by_rank[:: self.worker_size], strict=True)]

    def gather(self, value: object) -> list[Any]:
        """A collective of the world that returns every rank's value, by rank.

        The values travel as JSON, so nothing is unpickled.
        """
        text = json.dumps(value).encode()
        if self.world_size == 1:
            return [json.loads(text)]
        longest = max(int(length) for (length,) in self.exchange([len(text)]))
        padded = bytearray(text.ljust(longest))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        everyone = mine.new_empty(self.world_size * longest)
        all_gather_single(everyone, mine)
        rows = everyone.view(self.world_size, -1).cpu().numpy()
        return [json.loads(row.tobytes()) for row in rows]

    def barrier(self) -> None:
        """Waits until every rank has called it."""
        self.exchange([0])

    def say(self, message: object, level: int = logging.INFO) -> None:
        """Logs a message that is the same on all ranks once, from rank 0. It is no collective."""
        if self.rank == 0:
            logging.getLogger("mnlaunch").log(level, message)
