"""A deal holds each row once, keeps to its budget, and leaves no rank much more work than the others."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.training.balance.dealing import deal_joined, deal_padded

LENGTHS = st.integers(1, 300)
ROWS = st.one_of(*(st.lists(st.tuples(*[LENGTHS] * sides), min_size=1, max_size=40) for sides in (1, 2)))


def joined_tokens(rows):
    return sum(map(sum, rows))


def padded_tokens(rows):
    return sum(map(len, rows)) * max(map(max, rows), default=0)


DEALERS = [(deal_joined, joined_tokens), (deal_padded, padded_tokens)]


@pytest.mark.parametrize(("dealer", "tokens_of"), DEALERS, ids=["joined", "padded"])
@given(rows=ROWS, ranks=st.integers(1, 8), micro=st.integers(1, 5))
def test_each_row_is_dealt_once_within_the_budget(dealer, tokens_of, rows, ranks, micro):
    most_rounds = math.ceil(len(rows) / (ranks * micro))
    budget = micro * max(padded_tokens([row]) for row in rows)

    deal = dealer(rows, ranks, most_rounds, budget)

    if deal is None:  # the step then keeps the loader's micro-batches
        assert dealer is deal_joined and micro > 1
        return
    assert 0 < len(deal) <= most_rounds
    assert all(len(micro_batches) == ranks for micro_batches in deal)
    batches = [batch for micro_batches in deal for batch in micro_batches]
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    assert max(tokens_of([rows[row] for row in batch]) for batch in batches) <= budget


@given(rows=ROWS, ranks=st.integers(1, 8))
def test_a_step_that_fits_has_one_round(rows, ranks):
    assert len(deal_joined(rows, ranks, len(rows), joined_tokens(rows))) == 1


@pytest.mark.parametrize("dealer", [deal_joined, deal_padded])
def test_there_is_no_deal_for_rows_that_do_not_fit(dealer):
    assert dealer([[10]] * 5, 2, 2, 10) is None


@pytest.mark.parametrize("dealer", [deal_joined, deal_padded])
def test_equal_rows_are_shared_equally(dealer):
    deal = dealer([[128]] * 32, 4, 4, 256)
    assert [[len(batch) for batch in micro_batches] for micro_batches in deal] == [[2] * 4] * 4


@pytest.mark.parametrize(
    ("mean", "sigma", "longest"),
    [(178, 0.7, 719), (499, 0.7, 4096), (660, 0.8, 4096)],
    ids=["instructions", "tools", "chats"],
)
@pytest.mark.parametrize("micro", [1, 8])
def test_at_dp_16_the_slowest_rank_is_within_5_percent_of_the_ideal(mean, sigma, longest, micro):
    """The ranks wait for each other in each round, so a step takes the tokens of each round's largest micro-batch."""
    rng = random.Random(0)
    taken = 0
    ideal = 0
    for _ in range(50):
        lengths = [rng.lognormvariate(math.log(mean) - sigma**2 / 2, sigma) for _ in range(128)]
        rows = [[min(math.ceil(length), longest)] for length in lengths]
        deal = deal_joined(rows, 16, 8 // micro, micro * longest)
        taken += sum(max(joined_tokens([rows[row] for row in batch]) for batch in batches) for batches in deal)
        ideal += joined_tokens(rows) / 16
    assert taken / ideal < 1.05
