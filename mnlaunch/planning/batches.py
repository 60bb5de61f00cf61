"""The micro-batches of an ordinary step, on the rank that the others wait for."""

import math
from typing import NamedTuple

from mnlaunch.planning.setup import TrainingSetup


class MicroBatches(NamedTuple):
    """How many micro-batches a step has, and the tokens of each, padding included."""

    number: int
    tokens: float


def micro_batches(setup: TrainingSetup) -> MicroBatches:
    """What becomes of a step's rows under `batch.balance`, at the data's lengths."""
    layout = setup.layout
    lengths = setup.lengths
    sequences = setup.method.sequences_per_row
    micro = layout.micro_batch
    if not setup.joins_rows:  # each micro-batch is padded to its longest row
        return MicroBatches(layout.accumulation, micro * sequences * lengths.largest_mean(layout.dp * micro))
    if not setup.moves_rows:
        return MicroBatches(layout.accumulation, micro * sequences * lengths.largest_mean(layout.dp, micro))

    rows = micro * layout.accumulation
    number = math.ceil(rows / rows_per_micro_batch(setup))
    longest_of_step = lengths.largest_mean(layout.global_batch)
    tokens = sequences * max(rows * lengths.mean, longest_of_step)  # a row is never split between ranks
    return MicroBatches(number, tokens / number)


def rows_per_micro_batch(setup: TrainingSetup) -> int:
    """How many rows of the mean length a micro-batch may hold."""
    layout = setup.layout
    if not (setup.moves_rows and setup.joins_rows):
        return layout.micro_batch
    lengths = setup.lengths
    by_micro = layout.micro_batch * lengths.largest_mean(layout.global_batch)
    by_memory = setup.token_budget / setup.method.sequences_per_row
    return max(layout.micro_batch, int(max(by_micro, by_memory) / lengths.mean))
