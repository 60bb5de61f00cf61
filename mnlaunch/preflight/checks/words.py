"""Phrases that the checks share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

from mnlaunch.preflight.facts import Facts

K = TypeVar("K", bound=Hashable)


def listed(words: Iterable[object], most: int = 6) -> str:
    texts = list(dict.fromkeys(map(str, words)))
    if len(texts) > most:
        texts = [*texts[: most - 1], f"{len(texts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def lines(texts: Iterable[str], most: int = 8) -> str:
    shown = list(texts)
    return "\n".join(shown if len(shown) <= most else [*shown[: most - 1], f"And {len(shown) - most + 1} more."])


def ranges(numbers: Iterable[int]) -> str:
    """As in 0-3,7."""
    runs = [list(run) for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)


def size(count: float) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.3g} MiB"


def rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.2f} GB/s" if bytes_per_s >= 1e9 else f"{bytes_per_s / 1e6:.1f} MB/s"


def names(nodes: Iterable[Facts]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for node in nodes))


def grouped(nodes: Iterable[Facts], key: Callable[[Facts], K]) -> dict[K, list[Facts]]:
    """The largest group comes first; among equals, the one that was seen first."""
    groups: dict[K, list[Facts]] = {}
    for node in nodes:
        groups.setdefault(key(node), []).append(node)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def disagreement(nodes: Sequence[Facts], key: Callable[[Facts], Hashable]) -> tuple[str, list[Facts]]:
    """Who has which value, and the nodes that differ from most. There are none if all agree."""
    groups = grouped(nodes, key)
    text = "; ".join(f"{value} on {listed(names(group), 3)}" for value, group in list(groups.items())[:6])
    return text, [node for group in list(groups.values())[1:] for node in group]
