"""The arithmetic of dividing a micro-batch's attention between the ranks of a CP group. It imports no library.

Outside attention, each rank has an equal run of the tokens. For attention, the heads are divided as far as they divide
evenly, as in DeepSpeed-Ulysses. That is balanced whatever the rows are, and needs the least memory. What is left of the
group divides the queries into runs of equal work: a late token sees more keys than an early one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import gcd


@dataclass(frozen=True)
class TokenShare:
    """The queries of one rank, and the keys that they see, as places among all tokens of the micro-batch.

    Attributes:
        bounds: Where each sequence starts among these queries, and where the last one ends. The first may have begun
            before them.
    """

    queries: range
    keys: range
    bounds: tuple[int, ...]


def head_parts(heads: int, ranks: int) -> int:
    """Into how many equal parts a group divides the query heads."""
    return gcd(heads, ranks)


def kv_copies(heads: int, kv_heads: int, parts: int) -> int:
    """How often each KV head must be repeated, so that within a part they all serve equally many query heads."""
    served = heads // kv_heads
    own = heads // parts
    if served % own == 0:  # a part needs one KV head
        return 1
    return served // gcd(served, own)


def head_shares(heads: int, kv_heads: int, parts: int) -> list[tuple[range, range]]:
    """The query heads and the KV heads of each part. `kv_heads` counts the copies."""
    served = heads // kv_heads
    own = heads // parts
    found = []
    for first in range(0, heads, own):
        last = first + own - 1
        found.append((range(first, last + 1), range(first // served, last // served + 1)))
    return found


def token_shares(bounds: Sequence[int], parts: int, window: int | None) -> list[TokenShare]:
    """Divides the queries into runs that see equally many keys, each with at least one query.

    Args:
        bounds: Where each sequence starts, and where the last one ends. None is empty.
        parts: At most the number of tokens.
        window: How many tokens each token sees, itself included. None for all before it in its sequence.
    """
    tokens = bounds[-1]
    work_by_bound = [0, *accumulate(_work(end - start, window) for start, end in pairwise(bounds))]

    def work_before(token: int) -> int:
        sequence = bisect_right(bounds, token) - 1
        return work_by_bound[sequence] + _work(token - bounds[sequence], window)

    cuts = [0]
    for part in range(1, parts):
        even = bisect_left(range(tokens), work_by_bound[-1] * part // parts, key=work_before)
        latest = tokens - (parts - part)
        cuts.append(min(max(even, cuts[-1] + 1), latest))
    return [_share(bounds, start, end, window) for start, end in pairwise([*cuts, tokens])]


def _work(length: int, window: int | None) -> int:
    """The keys that the first `length` tokens of a sequence see, added up."""
    growing = min(length, window or length)
    return growing * (growing + 1) // 2 + (length - growing) * growing


def _share(bounds: Sequence[int], start: int, end: int, window: int | None) -> TokenShare:
    next_sequence = bisect_right(bounds, start)
    first_key = bounds[next_sequence - 1]
    if window:
        first_key = max(first_key, start - window + 1)
    inner = bounds[next_sequence : bisect_left(bounds, end)]
    own_bounds = tuple(bound - start for bound in (start, *inner, end))
    return TokenShare(range(start, end), range(first_key, end), own_bounds)
