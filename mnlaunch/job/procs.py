"""The ranks on each node: one number where the nodes are equal, and a number for each node where they are not."""

from collections.abc import Iterable
from itertools import groupby

Procs = int | tuple[int, ...]


def simplest(counts: Iterable[int]) -> Procs:
    """Each node's count as `Procs`: one number, if they are all the same."""
    counts = tuple(counts)
    return counts[0] if len(set(counts)) == 1 else counts


def by_node(nodes: int, procs: Procs) -> tuple[int, ...]:
    """The ranks on each node, by node rank."""
    return procs if isinstance(procs, tuple) else (procs,) * nodes


def total(nodes: int, procs: Procs) -> int:
    """The ranks on all nodes together."""
    return sum(procs) if isinstance(procs, tuple) else nodes * procs


def most(procs: Procs) -> int:
    """The ranks on the largest node."""
    return max(procs) if isinstance(procs, tuple) else procs


def on_node(procs: Procs, node: int) -> int:
    """The ranks on one node. A node rank out of range gets node 0's, so that it lives to be named by preflight."""
    if isinstance(procs, int):
        return procs
    return procs[node] if 0 <= node < len(procs) else procs[0]


def least_host_memory(bytes_by_node: list[int], procs: Procs) -> int:
    """The host memory to plan for. Estimates are for the largest node, so a smaller one's counts for more ranks."""
    counts = by_node(len(bytes_by_node), procs)
    return min(size * most(procs) // count for size, count in zip(bytes_by_node, counts, strict=True))


def shape_text(nodes: int, procs: Procs) -> str:
    """The cluster's shape, for a message: "2 x 8", "4 + 2" or "3 x 8 + 4"."""
    if isinstance(procs, int):
        return f"{nodes} x {procs}"
    terms = []
    for count, alike in groupby(procs):
        repeats = len(list(alike))
        terms.append(f"{repeats} x {count}" if repeats > 1 else str(count))
    return " + ".join(terms)


def as_written(procs: Procs) -> str:
    """The value as a job file has it: 8, or [4, 2]."""
    return str(list(procs) if isinstance(procs, tuple) else procs)
