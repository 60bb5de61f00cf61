"""What context parallelism holds and sends for one attention, in numbers for each token of a rank's share."""

import math
from functools import lru_cache
from typing import NamedTuple

from mnlaunch.families.shape import Shape
from mnlaunch.job.attention_shares import head_parts, head_shares, kv_copies, token_shares


class Blocks(NamedTuple):
    """The queries and the keys that one rank attends with. It has as many outputs, and as many values."""

    queries: float
    keys: float


def blocks(shard: Shape, cp: int, length: int) -> list[Blocks]:
    """Those of each run of queries, for sequences of this length. At cp 1, they are the rank's own."""
    return _blocks(shard.heads, shard.kv_heads, shard.head_dim, cp, max(cp, math.ceil(length)))


@lru_cache(maxsize=1024)
def _blocks(heads: int, kv_heads: int, head_size: int, cp: int, length: int) -> list[Blocks]:
    parts = head_parts(heads, cp)
    query_heads, key_heads = head_shares(heads, kv_heads * kv_copies(heads, kv_heads, parts), parts)[0]
    for_each_own_token = head_size * cp / length
    found = []
    for share in token_shares([0, length], cp // parts, window=None):
        queries = len(share.queries) * len(query_heads)
        keys = len(share.keys) * len(key_heads)
        found.append(Blocks(queries * for_each_own_token, keys * for_each_own_token))
    return found
