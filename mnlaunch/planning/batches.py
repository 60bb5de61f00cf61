"""The micro-batches of an ordinary step, on the rank that the others wait for."""

import math
from typing import NamedTuple

from mnlaunch.planning.setup import TrainingSetup

_PADDING = 1.2  # assumed, where rows of like length share a padded micro-batch


class MicroBatches(NamedTuple):
    """How many micro-batches a step has, and the tokens of each, padding included. A CP group shares them."""

    number: int
    tokens: float


def micro_batches(setup: TrainingSetup) -> MicroBatches:
    """What becomes of a step's rows under `batch.balance`, at the data's lengths."""
    layout = setup.layout
    lengths = setup.lengths
    sequences = setup.method.sequences_per_row
    micro = layout.micro_batch
    if not setup.moves_rows:
        padded = lengths.largest_mean(layout.dp * micro)
        length = lengths.largest_mean(layout.dp, micro) if setup.joins_rows else padded
        return MicroBatches(layout.accumulation, micro * sequences * length)

    rows = micro * layout.accumulation
    number = math.ceil(rows / rows_per_micro_batch(setup))
    longest_of_step = lengths.largest_mean(layout.global_batch)
    tokens = sequences * max(rows * _dealt_length(setup), longest_of_step)  # a row is never split between ranks
    return MicroBatches(number, tokens / number)


def rows_per_micro_batch(setup: TrainingSetup) -> int:
    """How many rows of the mean length a micro-batch may hold."""
    layout = setup.layout
    if not setup.moves_rows:
        return layout.micro_batch
    lengths = setup.lengths
    by_micro = layout.micro_batch * lengths.largest_mean(layout.global_batch)
    by_memory = setup.token_budget / setup.method.sequences_per_row
    return max(layout.micro_batch, int(max(by_micro, by_memory) / _dealt_length(setup)))


def _dealt_length(setup: TrainingSetup) -> float:
    """The mean tokens of a sequence once the rows are dealt, with any padding."""
    lengths = setup.lengths
    return lengths.mean if setup.joins_rows else min(lengths.longest, _PADDING * lengths.mean)
