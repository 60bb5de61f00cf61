"""The arithmetic of dealing a step's rows to the ranks. It imports no library.

The ranks run their micro-batches in rounds, and a sharded model makes them wait for each other in every round. So a
step takes the sum of each round's largest micro-batch, and that is what a deal keeps small.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

# The lengths of a row's sequences. An example has one, and a preference pair two.
Lengths = Sequence[int]
# For each round, for each rank, the numbers of the rows in its micro-batch. A rank may get none.
Deal = list[list[list[int]]]

# The length at which a sequence's attention costs as much as the rest. It is 15K to 100K for models of 1B to 70B.
_ATTENTION_LENGTH = 32768
# What one more round is taken to cost, in tokens, where rows are padded and more rounds mean less padding.
_ROUND_TOKENS = 256


def deal_joined(rows: Sequence[Lengths], ranks: int, most_rounds: int, budget: int) -> Deal | None:
    """Deals rows that will lie end to end, in as few rounds as it can.

    Args:
        rows: All rows of the step.
        ranks: How many micro-batches a round has.
        most_rounds: With more than these, there is no deal, and the result is None.
        budget: The most tokens in a micro-batch.
    """
    tokens = [sum(lengths) for lengths in rows]
    costs = [sum(length * (_ATTENTION_LENGTH + length) for length in lengths) for lengths in rows]
    order = sorted(range(len(rows)), key=lambda row: -costs[row])
    fewest_rounds = len(range(0, sum(tokens), ranks * budget))
    for rounds in range(fewest_rounds, most_rounds + 1):
        deal: Deal = []
        waiting = order
        while waiting and len(deal) < rounds:
            micro_batches, waiting = _fill_round(waiting, costs, tokens, ranks, rounds - len(deal), budget)
            deal.append(micro_batches)
        if not waiting:
            return deal
    return None


def _fill_round(
    waiting: list[int], costs: list[int], tokens: list[int], ranks: int, rounds_left: int, budget: int
) -> tuple[list[list[int]], list[int]]:
    """Gives each row, costliest first, to the rank with the least so far. Returns the round and the rows left over."""
    total = sum(costs[row] for row in waiting)
    # A long row sets the time of its round, so the other ranks may as well fill up to it.
    level = total if rounds_left == 1 else max(costs[waiting[0]], total // (rounds_left * ranks))
    micro_batches: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, 0, rank) for rank in range(ranks)]  # a heap of cost, tokens and rank
    left_over = []
    for row in waiting:
        cost, held, rank = loads[0]
        if cost + costs[row] > level or held + tokens[row] > budget:
            left_over.append(row)
        else:
            micro_batches[rank].append(row)
            heapq.heapreplace(loads, (cost + costs[row], held + tokens[row], rank))
    return micro_batches, left_over


def deal_padded(rows: Sequence[Lengths], ranks: int, most_rounds: int, budget: int) -> Deal | None:
    """As `deal_joined`, for a model that needs padding. Rows of like length share a micro-batch."""
    widths = [max(lengths) * len(lengths) for lengths in rows]
    order = sorted(range(len(rows)), key=lambda row: -widths[row])

    def grouped(limit: int) -> list[list[int]]:
        groups = []
        start = 0
        while start < len(order):
            end = start + limit // widths[order[start]]
            groups.append(order[start:end])
            start = end
        return groups

    def time_of(deal: Deal) -> int:
        largest = [max(len(group) * widths[group[0]] for group in groups if group) for groups in deal]
        return sum(largest) + _ROUND_TOKENS * len(deal)

    limits = range(widths[order[0]], budget + 1)
    deals = []
    for rounds in sorted({most_rounds, *(2**power for power in range(most_rounds.bit_length()))}):
        least = bisect_left(limits, True, key=lambda limit: len(grouped(limit)) <= rounds * ranks)
        if least < len(limits):
            groups = grouped(limits[least])
            groups += [[] for _ in range(-len(groups) % ranks)]
            deals.append([groups[start : start + ranks] for start in range(0, len(groups), ranks)])
    return min(deals, key=time_of, default=None)
