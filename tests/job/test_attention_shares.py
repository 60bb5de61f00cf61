"""How a CP group divides attention."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mnlaunch.job.attention_shares import head_parts, head_shares, kv_copies, token_shares


def first_keys(lengths, window):
    """For each token, the first one that it sees."""
    starts = [0, *accumulate(lengths)]
    firsts = []
    for start, length in zip(starts, lengths, strict=False):
        firsts += [max(start, token - (window or length) + 1) for token in range(start, start + length)]
    return firsts


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 8), st.none() | st.integers(1, 20))
def test_each_query_has_one_rank_with_just_the_keys_it_needs(lengths, parts, window):
    parts = min(parts, sum(lengths))
    bounds = [0, *accumulate(lengths)]
    firsts = first_keys(lengths, window)

    shares = token_shares(bounds, parts, window)

    assert [token for share in shares for token in share.queries] == list(range(sum(lengths)))
    assert len(shares) == parts
    for share in shares:
        start, end = share.queries.start, share.queries.stop
        assert share.keys == range(firsts[start], end)
        assert [start + bound for bound in share.bounds] == [start, *(b for b in bounds if start < b < end), end]


@pytest.mark.parametrize("window", [None, 512])
@pytest.mark.parametrize("lengths", [[8192], [8191], [6000, 5, 900, 1287], [100] * 80])
@pytest.mark.parametrize("parts", [2, 3, 8])
def test_the_work_is_even(lengths, parts, window):
    firsts = first_keys(lengths, window)
    shares = token_shares([0, *accumulate(lengths)], parts, window)
    work = [sum(token - firsts[token] + 1 for token in share.queries) for share in shares]
    assert max(work) <= 1.005 * sum(work) / parts


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 16))
def test_each_query_head_meets_its_own_kv_head(kv_heads, served, ranks):
    heads = kv_heads * served
    parts = head_parts(heads, ranks)
    copies = kv_copies(heads, kv_heads, parts)

    met = []
    for queries, keys in head_shares(heads, kv_heads * copies, parts):
        assert len(queries) % len(keys) == 0
        met += [key // copies for key in keys for _ in range(len(queries) // len(keys))]

    assert met == [head // served for head in range(heads)]
