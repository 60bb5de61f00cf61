"""How the checks group nodes, and word what they find."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from mnlaunch.findings import first_lines, listed
from mnlaunch.preflight.facts import Facts

K = TypeVar("K", bound=Hashable)

_MOST_VALUES = 6


class Disagreement(NamedTuple):
    """How the nodes differ in some value."""

    text: str  # as in "8 on a and b; 7 on c"
    outliers: list[Facts]  # the nodes without the commonest value; none if all agree


def distinct(values: Iterable[K]) -> list[K]:
    """Each value once, in the order in which they first come."""
    return list(dict.fromkeys(values))


def names(nodes: Iterable[Facts]) -> tuple[str, ...]:
    """The nodes' names, each once, for `Finding.nodes`."""
    return tuple(distinct(node.name for node in nodes))


def node_list(nodes: Iterable[Facts], most: int = 5) -> str:
    """The nodes' names, for a message."""
    return listed(names(nodes), most)


def lines(texts: Iterable[str], most: int = 7) -> str:
    """A message with a line for each of the first `most` texts."""
    return "\n".join(first_lines(list(texts), most))


def ranges(numbers: Iterable[int]) -> str:
    """Numbers with their runs joined, as in 0-3,7."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def size(count: float) -> str:
    """Bytes, in GiB or MiB."""
    if count >= 1 << 30:
        return f"{count / (1 << 30):.1f} GiB"
    return f"{count / (1 << 20):.3g} MiB"


def rate(bytes_per_s: float) -> str:
    """A bandwidth, in GB/s or MB/s."""
    if bytes_per_s >= 1e9:
        return f"{bytes_per_s / 1e9:.2f} GB/s"
    return f"{bytes_per_s / 1e6:.1f} MB/s"


def grouped(nodes: Iterable[Facts], key: Callable[[Facts], K]) -> dict[K, list[Facts]]:
    """The nodes by their value of `key`. The largest group comes first; among equals, the one that was seen first."""
    groups: dict[K, list[Facts]] = {}
    for node in nodes:
        groups.setdefault(key(node), []).append(node)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def disagreement(nodes: Sequence[Facts], key: Callable[[Facts], Hashable]) -> Disagreement:
    """Compare the nodes by `key`."""
    groups = list(grouped(nodes, key).items())
    text = "; ".join(f"{value} on {node_list(group, 3)}" for value, group in groups[:_MOST_VALUES])
    outliers = []
    for _, group in groups[1:]:
        outliers += group
    return Disagreement(text, outliers)
