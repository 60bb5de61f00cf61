"""All the arithmetic of a job: world size, TP and DP groups, batch sizes."""

from dataclasses import dataclass
from math import isqrt, prod

from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.schema import Job

ARITHMETIC_CODES = ("tp-indivisible", "batch-indivisible", "shard-indivisible")


@dataclass(frozen=True)
class Layout:
    """How a job's ranks are arranged, and how they share its batch.

    Ranks are numbered node by node. Neighbours form a TP group, so it stays inside a node where it fits.

    Attributes:
        nodes: The nodes that train.
        procs_per_node: The ranks on each.
        tp: The ranks of a TP group.
        micro_batch: The rows of one forward pass, in one TP group.
        accumulation: The micro-batches of one optimizer step.
        replicas: Under hybrid sharding, the groups of nodes that each hold the full model between them.
    """

    nodes: int
    procs_per_node: int
    tp: int = 1
    micro_batch: int = 1
    accumulation: int = 1
    replicas: int = 1

    @classmethod
    def of(cls, job: Job, nodes: int, procs_per_node: int) -> "Layout":
        """The job's layout on a cluster of this size. Raises UsageError if its numbers do not divide."""
        problems = arithmetic_findings(job, nodes, procs_per_node)
        if not ok(problems):
            raise UsageError(*problems)
        dp = nodes * procs_per_node // job.parallel.tp
        accumulation = 1
        if job.batch.global_:
            accumulation = job.batch.global_ // (job.batch.micro * dp)
        replicas = nodes // (job.parallel.shard_nodes or nodes)
        return cls(nodes, procs_per_node, job.parallel.tp, job.batch.micro, accumulation, replicas)

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    @property
    def dp(self) -> int:
        """The data-parallel size: the number of TP groups."""
        return self.world_size // self.tp

    @property
    def dp_shard(self) -> int:
        """The DP ranks over which one copy of the model's state is sharded."""
        return self.dp // self.replicas

    @property
    def global_batch(self) -> int:
        """The rows of one optimizer step."""
        return self.micro_batch * self.accumulation * self.dp

    @property
    def axes(self) -> dict[str, int]:
        """Each parallel axis and its size, outermost first, as in torch's DeviceMesh."""
        return {"dp": self.dp, "tp": self.tp}

    def for_preflight(self, nodes: int) -> "Layout":
        """A layout for nodes that are checked together and will not all train. It has the TP groups, if those fit."""
        tp_fits = nodes * self.procs_per_node % self.tp == 0
        return Layout(nodes, self.procs_per_node, self.tp if tp_fits else 1)

    def coordinate(self, rank: int, axis: str) -> int:
        """A rank's index along one of `axes`."""
        return rank // self._stride(axis) % self.axes[axis]

    def groups(self, axis: str) -> list[list[int]]:
        """The process groups of an axis: the ranks that differ on that axis alone."""
        stride = self._stride(axis)
        size = self.axes[axis]
        groups = []
        for rank in range(self.world_size):
            is_first_of_group = rank // stride % size == 0
            if is_first_of_group:
                groups.append(list(range(rank, rank + stride * size, stride)))
        return groups

    def _stride(self, axis: str) -> int:
        """The distance between two neighbours along an axis: the product of the sizes of the axes inside it."""
        position = list(self.axes).index(axis)
        sizes = list(self.axes.values())
        return prod(sizes[position + 1 :])

    @property
    def tp_spans_nodes(self) -> bool:
        """Whether some TP group has ranks on more than one node."""
        return self.procs_per_node % self.tp != 0

    def __str__(self) -> str:
        hybrid = f" ({self.replicas} replicas x {self.dp_shard} shards)" if self.replicas > 1 else ""
        return (
            f"{self.nodes} x {self.procs_per_node} ranks, tp {self.tp} x dp {self.dp}{hybrid}, global batch "
            f"{self.global_batch} = micro {self.micro_batch} x accumulation {self.accumulation} x dp {self.dp}"
        )


def shares(total: int, parts: int) -> tuple[int, ...]:
    """`total` in near-equal parts, the larger ones first: how TP shards heads, features and the vocabulary."""
    size, remainder = divmod(total, parts)
    return (size + 1,) * remainder + (size,) * (parts - remainder)


def divisors(number: int) -> list[int]:
    """All divisors of a number, in rising order."""
    found: set[int] = set()
    for candidate in range(1, isqrt(number) + 1):
        if number % candidate == 0:
            found.update((candidate, number // candidate))
    return sorted(found)


def nearest_divisors(number: int, wanted: int) -> str:
    """The divisors on either side of `wanted`, as in "2 or 4"."""
    return _nearest(divisors(number), wanted)


def _nearest(valid: list[int], wanted: int) -> str:
    below = [value for value in valid if value < wanted]
    above = [value for value in valid if value > wanted]
    return _either(below[-1:] + above[:1])


def arithmetic_findings(job: Job, nodes: int, procs_per_node: int) -> list[Finding]:
    """Errors for numbers that do not divide, each with the nearest that do, and a warning for a slow choice."""
    tp = job.parallel.tp
    micro = job.batch.micro
    wanted = job.batch.global_
    world = nodes * procs_per_node
    if world % tp:
        message = f"parallel.tp ({tp}) does not divide nodes ({nodes}) x procs_per_node ({procs_per_node}) = {world}."
        return [
            job.finding("tp-indivisible", "parallel.tp", message, f"use {nearest_divisors(world, tp)}."),
            *micro_findings(job),
        ]

    findings = _hybrid_findings(job, nodes, procs_per_node)
    dp = world // tp
    smallest_batch = micro * dp
    if wanted is not None and wanted % smallest_batch:
        message = f"batch.global ({wanted}) is not a multiple of micro ({micro}) x dp ({dp}) = {smallest_batch}."
        fix = f"use {_nearest_multiples(wanted, smallest_batch)}."
        findings.append(job.finding("batch-indivisible", "batch.global", message, fix))
    if Layout(nodes, procs_per_node, tp).tp_spans_nodes:
        message = f"A TP group of {tp} spans nodes of {procs_per_node} ranks: every layer will wait for the network."
        fix = f"for speed, use a tp that divides procs_per_node: {_either(divisors(procs_per_node))}."
        findings.append(job.finding("tp-spans-nodes", "parallel.tp", message, fix, "warning"))
    return findings


def _hybrid_findings(job: Job, nodes: int, procs_per_node: int) -> list[Finding]:
    """`shard_nodes` must divide the nodes, and its ranks must be whole TP groups."""
    tp = job.parallel.tp
    group = job.parallel.shard_nodes or nodes
    valid = [size for size in divisors(nodes) if size * procs_per_node % tp == 0]
    if group in valid:
        return []
    if nodes % group:
        message = f"parallel.shard_nodes ({group}) does not divide nodes ({nodes})."
    else:
        ranks = f"shard_nodes ({group}) x procs_per_node ({procs_per_node}) = {group * procs_per_node}"
        message = f"parallel.tp ({tp}) does not divide {ranks}."
    fix = f"set parallel.shard_nodes to {_nearest(valid, group)}."
    return [job.finding("shard-indivisible", "parallel.shard_nodes", message, fix)]


def micro_findings(job: Job) -> list[Finding]:
    """The error for a global batch that is no multiple of the micro-batch, and so fits no cluster of any size."""
    micro = job.batch.micro
    wanted = job.batch.global_
    if wanted is None or wanted % micro == 0:
        return []
    message = f"batch.global ({wanted}) is not a multiple of micro ({micro})."
    return [job.finding("batch-indivisible", "batch.global", message, f"use {_nearest_multiples(wanted, micro)}.")]


def _nearest_multiples(wanted: int, step: int) -> str:
    below = wanted // step * step
    return _either([value for value in (below, below + step) if value])


def _either(values: list[int]) -> str:
    return " or ".join(map(str, values))
