"""All the arithmetic of a job: world size, TP and DP groups, batch sizes."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd, isqrt, prod

from mnlaunch.findings import Finding, UsageError, listed, ok
from mnlaunch.job.procs import Procs, by_node, most, shape_text, total
from mnlaunch.job.schema import Job

ARITHMETIC_CODES = ("tp-indivisible", "cp-indivisible", "batch-indivisible", "shard-indivisible")


@dataclass(frozen=True)
class Layout:
    """How a job's ranks are arranged, and how they share its batch.

    Ranks are numbered node by node. Neighbours form a TP group, so it stays inside a node where it fits. `cp`
    neighbouring TP groups form a worker, which computes one micro-batch.

    Attributes:
        nodes: The nodes that train.
        procs_per_node: The ranks on each: one number, or a tuple if the nodes are unequal. To place a rank, use
            `node_of` and `ranks_of`.
        tp: The ranks of a TP group.
        micro_batch: The rows of one forward pass, in one worker.
        accumulation: The micro-batches of one optimizer step.
        replicas: Under hybrid sharding, the groups of nodes that each hold the full model between them.
        cp: The TP groups that share the tokens of one micro-batch.
    """

    nodes: int
    procs_per_node: Procs
    tp: int = 1
    micro_batch: int = 1
    accumulation: int = 1
    replicas: int = 1
    cp: int = 1

    @classmethod
    def of(cls, job: Job, nodes: int, procs_per_node: Procs) -> "Layout":
        """The job's layout on a cluster of this size. Raises UsageError if its numbers do not divide."""
        problems = arithmetic_findings(job, nodes, procs_per_node)
        if not ok(problems):
            raise UsageError(*problems)
        dp = total(nodes, procs_per_node) // (job.parallel.tp * job.parallel.cp)
        accumulation = 1
        if job.batch.global_:
            accumulation = job.batch.global_ // (job.batch.micro * dp)
        replicas = nodes // (job.parallel.shard_nodes or nodes)
        return cls(nodes, procs_per_node, job.parallel.tp, job.batch.micro, accumulation, replicas, job.parallel.cp)

    @property
    def world_size(self) -> int:
        return total(self.nodes, self.procs_per_node)

    @property
    def has_unequal_nodes(self) -> bool:
        return isinstance(self.procs_per_node, tuple)

    @property
    def procs_by_node(self) -> tuple[int, ...]:
        """The ranks on each node, by node rank."""
        return by_node(self.nodes, self.procs_per_node)

    @property
    def most_procs(self) -> int:
        """The ranks on the largest node, whose host memory and link are shared the most."""
        return most(self.procs_per_node)

    @property
    def shape(self) -> str:
        """The nodes and their ranks, for a message: "2 x 8", or "4 + 2"."""
        return shape_text(self.nodes, self.procs_per_node)

    @cached_property
    def _first_ranks(self) -> list[int]:
        """Each node's first rank, and then the world size."""
        return list(accumulate(self.procs_by_node, initial=0))

    def ranks_of(self, node: int) -> range:
        """A node's ranks, in the order of their local ranks."""
        return range(self._first_ranks[node], self._first_ranks[node + 1])

    def node_of(self, rank: int) -> int:
        return bisect_right(self._first_ranks, rank) - 1

    @property
    def ranks_to_split(self) -> int:
        """The number that a tp must divide: the ranks of one replica, or what unequal nodes' counts have in common."""
        if self.has_unequal_nodes:
            return gcd(*self.procs_by_node)
        return self.world_size // self.replicas

    @property
    def worker_size(self) -> int:
        """The ranks that see the same rows."""
        return self.tp * self.cp

    @property
    def dp(self) -> int:
        """The data-parallel size: the number of workers."""
        return self.world_size // self.worker_size

    @property
    def dp_shard(self) -> int:
        """The ranks over which one copy of a TP rank's state is sharded. To an engine, CP ranks are DP ranks."""
        return self.dp * self.cp // self.replicas

    @property
    def global_batch(self) -> int:
        """The rows of one optimizer step."""
        return self.micro_batch * self.accumulation * self.dp

    @property
    def axes(self) -> dict[str, int]:
        """Each parallel axis and its size, outermost first, as in torch's DeviceMesh."""
        return {"dp": self.dp, "cp": self.cp, "tp": self.tp}

    def for_preflight(self, nodes: int) -> "Layout":
        """A layout for nodes that are checked together and will not all train. It has the groups that fit."""
        if total(nodes, self.procs_per_node) % self.worker_size == 0:
            return Layout(nodes, self.procs_per_node, self.tp, cp=self.cp)
        tp_fits = total(nodes, self.procs_per_node) % self.tp == 0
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

    def gradient_groups(self) -> list[list[int]]:
        """The groups that hold the same slices of the layers, and average their gradients: dp and cp together."""
        return [list(range(tp_rank, self.world_size, self.tp)) for tp_rank in range(self.tp)]

    def _stride(self, axis: str) -> int:
        """The distance between two neighbours along an axis: the product of the sizes of the axes inside it."""
        position = list(self.axes).index(axis)
        sizes = list(self.axes.values())
        return prod(sizes[position + 1 :])

    @property
    def tp_spans_nodes(self) -> bool:
        """Whether some TP group has ranks on more than one node."""
        return any(procs % self.tp for procs in self.procs_by_node)

    def __str__(self) -> str:
        hybrid = f" ({self.replicas} replicas x {self.dp_shard} shards)" if self.replicas > 1 else ""
        return (
            f"{self.shape} ranks, {axes_text(self.tp, self.cp, self.dp)}{hybrid}, global batch "
            f"{self.global_batch} = micro {self.micro_batch} x accumulation {self.accumulation} x dp {self.dp}"
        )


def axes_text(tp: int, cp: int, dp: int) -> str:
    """As in "tp 2 x dp 4". It names cp only where that is in use."""
    if cp == 1:
        return f"tp {tp} x dp {dp}"
    return f"tp {tp} x cp {cp} x dp {dp}"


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


def arithmetic_findings(job: Job, nodes: int, procs_per_node: Procs) -> list[Finding]:
    """Errors for numbers that do not divide, each with the nearest that do, and a warning for a slow choice."""
    tp = job.parallel.tp
    micro = job.batch.micro
    wanted = job.batch.global_
    cluster = Layout(nodes, procs_per_node, tp)
    world = cluster.world_size
    if cluster.ranks_to_split % tp:
        return [_tp_refusal(job, cluster), *micro_findings(job)]

    cp = job.parallel.cp
    if world // tp % cp:
        message = f"parallel.cp ({cp}) does not divide the ranks ({world}) / tp ({tp}) = {world // tp}."
        fix = f"use {nearest_divisors(world // tp, cp)}."
        return [job.finding("cp-indivisible", "parallel.cp", message, fix), *micro_findings(job)]

    findings = _hybrid_findings(job, cluster)
    dp = world // (tp * cp)
    smallest_batch = micro * dp
    if wanted is not None and wanted % smallest_batch:
        message = f"batch.global ({wanted}) is not a multiple of micro ({micro}) x dp ({dp}) = {smallest_batch}."
        fix = f"use {_nearest_multiples(wanted, smallest_batch)}."
        findings.append(job.finding("batch-indivisible", "batch.global", message, fix))
    if cluster.tp_spans_nodes:
        message = f"A TP group of {tp} spans nodes of {procs_per_node} ranks: every layer will wait for the network."
        fix = f"for speed, use a tp that divides procs_per_node: {_either(divisors(cluster.most_procs))}."
        findings.append(job.finding("tp-spans-nodes", "parallel.tp", message, fix, "warning"))
    return findings


def _tp_refusal(job: Job, cluster: Layout) -> Finding:
    tp = cluster.tp
    fix = f"use {nearest_divisors(cluster.ranks_to_split, tp)}."
    if cluster.has_unequal_nodes:
        message = f"parallel.tp ({tp}) does not divide the ranks on each node ({cluster.shape}), as unequal nodes need."
        fitting = [procs // tp * tp for procs in cluster.procs_by_node]
        if all(fitting):
            fix += f" Or set cluster.procs_per_node to {fitting}."
    else:
        ranks = f"nodes ({cluster.nodes}) x procs_per_node ({cluster.procs_per_node}) = {cluster.world_size}"
        message = f"parallel.tp ({tp}) does not divide {ranks}."
    return job.finding("tp-indivisible", "parallel.tp", message, fix)


def valid_shard_nodes(cluster: Layout) -> list[int]:
    """The values of `shard_nodes` that give every replica the same number of ranks, in rising order."""
    return [size for size in divisors(cluster.nodes) if len(set(_ranks_by_replica(cluster, size))) == 1]


def _ranks_by_replica(cluster: Layout, shard_nodes: int) -> list[int]:
    counts = cluster.procs_by_node
    return [sum(counts[first : first + shard_nodes]) for first in range(0, cluster.nodes, shard_nodes)]


def _hybrid_findings(job: Job, cluster: Layout) -> list[Finding]:
    """`shard_nodes` must divide the nodes into replicas of one size, whose ranks are whole TP groups."""
    tp = cluster.tp
    nodes = cluster.nodes
    group = job.parallel.shard_nodes or nodes
    if group == nodes:
        return []
    valid = [size for size in valid_shard_nodes(cluster) if cluster.world_size * size // nodes % tp == 0]
    if group in valid:
        return []
    if nodes % group:
        message = f"parallel.shard_nodes ({group}) does not divide nodes ({nodes})."
    elif cluster.has_unequal_nodes:
        sizes = listed([str(ranks) for ranks in _ranks_by_replica(cluster, group)])
        message = f"parallel.shard_nodes ({group}) gives replicas of {sizes} ranks, and they must be equal."
    else:
        ranks = f"shard_nodes ({group}) x procs_per_node ({cluster.most_procs}) = {group * cluster.most_procs}"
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
