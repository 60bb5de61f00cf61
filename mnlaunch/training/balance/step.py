"""The exchange in which the ranks hand each other the rows of a step.

Each rank has read its own micro-batches, as it does without balancing. So a step has the same rows, whatever the data
set, the sampler or the place that a run resumes from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch

from mnlaunch.training.balance import dealing
from mnlaunch.training.balance.rows import COLUMNS, LABEL, Row, is_packed, rows_of
from mnlaunch.training.balance.rules import Freedom
from mnlaunch.training.mesh import Mesh, to_device
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.sampler import IGNORED_LABEL


class _Summary(NamedTuple):
    """What a rank tells the others of its micro-batches. The lengths of its sequences follow it."""

    is_understood: int
    labels: int
    tokens: int  # as TRL counts them for `num_tokens`
    largest_batch: int  # its tokens, with the padding


@dataclass(frozen=True)
class DealtStep:
    """This rank's part of a step.

    Attributes:
        rounds: The rows of each of its micro-batches.
        real_rows: How many each has. It is 0 where the rank got none, and repeats a row so that it takes part.
        labels: The labels of all ranks.
        tokens: The tokens of all ranks.
        rows: The real rows of all ranks.
    """

    rounds: list[list[Row]]
    real_rows: list[int]
    labels: int
    tokens: int
    rows: int


@dataclass(frozen=True)
class StepDealer:
    """Deals one training's steps.

    Attributes:
        freedom: What may be done to the rows.
        budget: See `token_budget`.
        micro_batch: The most rows in a batch of the loader.
        splits_packs: See `rows_of`.
        counts_first_label: Whether the loss is divided by a sequence's first label too.
    """

    mesh: Mesh
    freedom: Freedom
    budget: int
    micro_batch: int
    splits_packs: bool
    counts_first_label: bool

    def rows_of(self, batch: Any) -> list[Row] | None:
        rows = rows_of(batch, self.splits_packs)
        # Packs cannot be padded anew, and a router's loss counts their padding.
        if rows and is_packed(batch) and not (self.freedom.joins and self.freedom.moves):
            return None
        return rows

    def deal(self, batches: list[Any], real_rows: Sequence[int | None]) -> DealtStep | None:
        """A collective that takes this rank's micro-batches. None if any rank has one that must stay as it is."""
        found = [self.rows_of(batch) for batch in batches]
        by_batch = [rows for rows in found if rows and len(rows) <= self.micro_batch]
        sides = 2 if "completion_mask" in _keys(batches[0]) else 1
        lengths = [0] * (len(batches) * self.micro_batch * 2)
        summary = _Summary(0, 0, 0, 0)
        own: list[Row] = []
        if len(by_batch) == len(batches) and None not in real_rows:
            own = [row for rows, count in zip(by_batch, real_rows, strict=True) if count for row in rows]
            lengths[: sides * len(own)] = [length for row in own for length in row.lengths]
            summary = _summary(batches, real_rows, own, first_label=0 if self.counts_first_label else 1)

        by_rank = self.mesh.exchange([*summary, *lengths])[:: self.mesh.worker_size]
        summaries = [_Summary(*map(int, numbers[: len(summary)])) for numbers in by_rank]
        if not all(each.is_understood for each in summaries):
            return None
        lengths_by_rank = [_row_lengths(numbers[len(summary) :], sides) for numbers in by_rank]
        all_rows = [row for rows in lengths_by_rank for row in rows]
        totals = (sum(each.labels for each in summaries), sum(each.tokens for each in summaries), len(all_rows))
        budget = max(self.budget, *(each.largest_batch for each in summaries))
        deal = self._deal(all_rows, len(batches), budget)
        if deal is None:
            return DealtStep(by_batch, [count or 0 for count in real_rows], *totals)

        mine = [micro_batches[self.mesh.batch.rank] for micro_batches in deal]
        any_row = by_batch[0][0]
        rows = self._exchange(own, lengths_by_rank, len(any_row.reference), wanted=list(chain(*mine)))
        rounds = [[rows[number] for number in numbers] or [_shortened(any_row)] for numbers in mine]
        return DealtStep(rounds, [len(numbers) for numbers in mine], *totals)

    def _deal(self, rows: list[list[int]], most_rounds: int, budget: int) -> dealing.Deal | None:
        """None if the micro-batches are to stay as they are."""
        freedom = self.freedom
        if not freedom.moves or not rows or most_rounds * self.micro_batch == 1:
            return None
        if freedom.longest_to_move and max(map(max, rows)) > freedom.longest_to_move:
            return None
        deal = dealing.deal_joined if freedom.joins else dealing.deal_padded
        return deal(rows, self.mesh.batch.size, most_rounds, budget)

    def _exchange(
        self, own: list[Row], lengths_by_rank: list[list[list[int]]], references: int, wanted: list[int]
    ) -> dict[int, Row]:
        """The `wanted` rows by their numbers, which count through all ranks' rows."""
        if self.mesh.batch.size == 1:
            return dict(enumerate(own))

        def size_of(lengths: list[int]) -> int:
            return COLUMNS * sum(lengths) + references

        sent = torch.cat([torch.empty(0, dtype=torch.int32), *(row.encoded() for row in own)])
        sizes = tuple(sum(map(size_of, rows)) for rows in lengths_by_rank)
        received = all_gather(to_device(sent, self.mesh.device), Split(0, sizes), self.mesh.batch.group).cpu()
        everyone = [row for rows in lengths_by_rank for row in rows]
        starts = [0, *accumulate(map(size_of, everyone))]
        return {row: Row.decoded(received[starts[row] : starts[row + 1]], everyone[row]) for row in wanted}


def _keys(batch: Any) -> Any:
    return batch.keys() if hasattr(batch, "keys") else ()


def _summary(batches: list[Any], real_rows: Sequence[int | None], own: list[Row], first_label: int) -> _Summary:
    labels = sum(int((each[first_label:, LABEL] != IGNORED_LABEL).sum()) for row in own for each in row.sequences)
    tokens = 0
    for batch, count in zip(batches, real_rows, strict=True):
        if count:
            tokens += int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
    return _Summary(1, labels, tokens, max(batch["input_ids"].numel() for batch in batches))


def _row_lengths(numbers: list[float], sides: int) -> list[list[int]]:
    lengths = [int(number) for number in numbers if number]
    return [lengths[start : start + sides] for start in range(0, len(lengths), sides)]


def _shortened(row: Row) -> Row:
    """A padding sample, which has a weight of 0. Its tokens are enough for each TP rank under sequence parallelism."""
    return Row(tuple(sequence[:64] for sequence in row.sequences), row.reference)
