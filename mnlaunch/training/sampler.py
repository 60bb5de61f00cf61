"""Deals the batches of one process to the data-parallel ranks, so that a step has the same rows on every layout.

Every rank must run the same number of micro-batches. When an epoch's rows run out in the middle of a step, the gap is
filled with padding samples: repeated rows that count in no loss.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard, SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_utils import seed_worker

from mnlaunch.training.mesh import Mesh

REAL_ROWS = "real_rows"  # the key under which a batch says how many of its rows are not padding samples
IGNORED_LABEL = -100

_KEPT_SETTINGS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "prefetch_factor",
    "in_order",
)


@dataclass(frozen=True)
class LoaderPlan:
    """What a trainer needs of one loader.

    Attributes:
        seed: Of the loader's own generator, which seeds its workers.
        data_seed: Of the order of the rows.
        micro_batches: In one step. For an evaluation it is 1.
        masks_padding: Whether padding samples lose their labels. Only a loss that counts its tokens allows that.
        keeps_short_batch: Whether an epoch's last batch stays as short as one process has it, for a loss over all
            rows of a batch. Each rank that is left without a batch then gets a single padding sample.
        counts_real_rows: Whether each batch has a `REAL_ROWS` entry.
    """

    seed: int
    data_seed: int
    micro_batches: int
    masks_padding: bool
    keeps_short_batch: bool = False
    counts_real_rows: bool = False


def shard_loader(loader: DataLoader, mesh: Mesh, plan: LoaderPlan, non_blocking: bool) -> DataLoader:
    """This rank's share of a loader that was made for one process. Its batches arrive on the rank's device."""
    batch_size = loader.batch_size
    assert batch_size is not None, "a loader with a batch sampler cannot be sharded under TP"
    settings = {name: getattr(loader, name) for name in _KEPT_SETTINGS}
    settings |= {"device": mesh.device, "_drop_last": loader.drop_last, "_non_blocking": non_blocking}
    settings["worker_init_fn"] = partial(seed_worker, num_workers=loader.num_workers, rank=mesh.batch.rank)
    # A generator of its own: the global one is seeded for each step, and must not move when an epoch starts.
    settings["generator"] = torch.Generator().manual_seed(plan.seed)

    if isinstance(loader.dataset, IterableDataset):
        stream = IterableDatasetShard(loader.dataset, batch_size, loader.drop_last, mesh.batch.size, mesh.batch.rank)
        return DataLoaderShard(stream, batch_size=batch_size, collate_fn=loader.collate_fn, **settings)

    sampler = loader.sampler
    if type(sampler) is RandomSampler and not sampler.replacement:
        sampler = SeedableRandomSampler(sampler.data_source, data_seed=plan.data_seed)
    rows_of_a_step = batch_size * mesh.batch.size * plan.micro_batches
    multiple = rows_of_a_step if loader.drop_last else 1
    batches = ShardedBatchSampler(sampler, batch_size, mesh, plan.data_seed, multiple, plan.keeps_short_batch)
    collate = partial(_collate, loader.collate_fn, plan)
    return DataLoaderShard(_PaddedDataset(loader.dataset), batch_sampler=batches, collate_fn=collate, **settings)


class ShardedBatchSampler:
    """The row numbers of one rank's batches. A padding sample that repeats row `i` is given as `~i`, which is negative.

    Args:
        sampler: The order of all rows, as in one process.
        batch_size: The rows of one micro-batch.
        mesh: Its `batch` axis shares the batches.
        seed: For a sampler that draws from torch's global generator.
        multiple: Rows past the last multiple of this number are dropped.
        keeps_short: See `LoaderPlan.keeps_short_batch`.

    Attributes:
        padding_rows: The rows that the running epoch repeats, on all ranks together.
    """

    def __init__(
        self, sampler: Any, batch_size: int, mesh: Mesh, seed: int, multiple: int, keeps_short: bool = False
    ) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.num_processes = mesh.batch.size  # accelerate reads it, to trim padding samples from gathered predictions
        self.padding_rows: list[int] = []
        self._rank = mesh.batch.rank
        self._seed = seed
        self._keeps_short = keeps_short
        self._rows = len(sampler) // multiple * multiple
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(0, self._rows, self.batch_size * self.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order_of_rows()
        batches_of_all_ranks = len(self) * self.num_processes
        if self._keeps_short:
            batches = _chunks(order, self.batch_size)
            self.padding_rows = _first_rows(order, batches_of_all_ranks - len(batches))
            batches += [[~row] for row in self.padding_rows]
        else:
            self.padding_rows = _first_rows(order, batches_of_all_ranks * self.batch_size - len(order))
            batches = _chunks(order + [~row for row in self.padding_rows], self.batch_size)
        yield from batches[self._rank :: self.num_processes]

    def _order_of_rows(self) -> list[int]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self._epoch)
        with torch.random.fork_rng(devices=[]):  # some samplers use the global generator, which differs between ranks
            torch.default_generator.manual_seed(self._seed + self._epoch)
            return list(self.sampler)[: self._rows]


def _first_rows(order: list[int], count: int) -> list[int]:
    """The first `count` rows, going round again if there are fewer."""
    return [order[index % len(order)] for index in range(count)]


def _chunks(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class _FetchedRows(NamedTuple):
    rows: list[Any]
    real: int  # how many are not padding samples, which come last


class _PaddedDataset:
    """Fetches the rows that `ShardedBatchSampler` names, and tells the collator how many of them are real."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> _FetchedRows:
        real = [self.dataset[index] for index in indices if index >= 0]
        padding = [self.dataset[~index] for index in indices if index < 0]
        return _FetchedRows(real + padding, len(real))


def _collate(collate: Callable[..., Any], plan: LoaderPlan, fetched: _FetchedRows) -> Any:
    """The trainer's own collator, followed by what the plan asks for padding samples."""
    rows, real = fetched
    batch = collate(rows)
    if plan.counts_real_rows:
        batch[REAL_ROWS] = torch.tensor(real)
    has_padding = real < len(rows)
    if plan.masks_padding and has_padding and "labels" in batch and batch["labels"].ndim == 2:
        labels = batch["labels"].clone()
        if len(labels) == len(rows):
            labels[real:] = IGNORED_LABEL
        else:  # padding-free: the rows lie end to end
            real_tokens = sum(len(row["input_ids"]) for row in rows[:real])
            labels[0, real_tokens:] = IGNORED_LABEL
        batch["labels"] = labels
    return batch
