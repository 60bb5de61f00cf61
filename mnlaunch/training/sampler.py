"""Deals the batches of one process to the data-parallel ranks, so that a step has the same rows on every layout.

Every rank must run the same number of micro-batches. When an epoch's rows run out in the middle of a round, the gap is
filled with padding samples, which repeat real rows. There are two ways to do that:

- An *exact* loader gives out the very batches that one process has, the short last one too. A rank that is left without
  a batch gets one padding sample as its batch. Each batch comes with its number of real rows: see `counted`.
- A *uniform* loader fills every batch up to the same size, as accelerate does. Code that gathers a value for each row
  needs that, so it is what a script gets when it asks for a loader, or computes its own loss.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from operator import invert
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard, SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_utils import seed_worker

from mnlaunch.training.mesh import Axis, Mesh
from mnlaunch.training.script_checks import refusal

IGNORED_LABEL = -100

# The keys of the dict in which an exact loader gives out a batch. Pinning and moving to the device keep a dict.
_BATCH = "batch"
_REAL_ROWS = "real_rows"

_KEPT_SETTINGS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "prefetch_factor",
    "in_order",
)

Row = TypeVar("Row")
Counted = tuple[Any, int | None]  # a batch, and its number of real rows


@dataclass(frozen=True)
class LoaderPlan:
    """What a trainer needs of one loader.

    Attributes:
        seed: Of the loader's own generator, which seeds its workers.
        data_seed: Of the order of the rows.
        micro_batches: In one step of training. None for an evaluation.
        masks_padding: Whether a uniform loader's padding samples lose their labels. Only a loss that counts its
            tokens allows that.
        on_host: Whether an exact loader leaves its batches on the host, for balancing.
        exact: Whether the loader is exact, and not uniform.
    """

    seed: int
    data_seed: int
    micro_batches: int | None
    masks_padding: bool
    on_host: bool = False
    exact: bool = False


def shard_loader(loader: DataLoader, mesh: Mesh, plan: LoaderPlan, non_blocking: bool) -> DataLoader:
    """This rank's share of a loader that was made for one process."""
    if loader.batch_sampler is None:
        message = "This loader has no batch_size, so mnlaunch cannot give the ranks of a TP group the same rows."
        raise refusal(message, "give it a batch_size or a batch_sampler, or set parallel.tp to 1.")
    batch_size = loader.batch_size
    settings = {name: getattr(loader, name) for name in _KEPT_SETTINGS}
    device = None if plan.exact and plan.on_host else mesh.device
    settings |= {"device": device, "_drop_last": loader.drop_last, "_non_blocking": non_blocking}
    settings["collate_fn"] = partial(_collate, loader.collate_fn, plan)
    settings["worker_init_fn"] = partial(seed_worker, num_workers=loader.num_workers, rank=mesh.batch.rank)
    # A generator of its own: the global one is seeded for each step, and must not move when an epoch starts.
    settings["generator"] = torch.Generator().manual_seed(plan.seed)
    multiple = _kept_multiple(batch_size, mesh.batch, plan) if batch_size and loader.drop_last else 1

    if batch_size is None:
        dealt = DealtBatches(loader.batch_sampler, mesh.batch, plan.data_seed)
        sharded = DataLoaderShard(_PaddedDataset(loader.dataset), batch_sampler=dealt, **settings)
    elif isinstance(loader.dataset, IterableDataset):
        stream = ShardedStream(loader.dataset, batch_size, mesh.batch, multiple, plan.exact)
        sharded = DataLoaderShard(stream, batch_size=batch_size, **settings)
    else:
        sampler = loader.sampler
        if type(sampler) is RandomSampler and not sampler.replacement:
            sampler = SeedableRandomSampler(sampler.data_source, data_seed=plan.data_seed)
        batches = ShardedBatchSampler(sampler, batch_size, mesh.batch, plan.data_seed, multiple, plan.exact)
        sharded = DataLoaderShard(_PaddedDataset(loader.dataset), batch_sampler=batches, **settings)
    sharded.make_exact = cache(partial(shard_loader, loader, mesh, replace(plan, exact=True), non_blocking))
    return sharded


def exact_loader(loader: DataLoader) -> DataLoader | None:
    """The exact twin of a loader that `shard_loader` made. None for any other loader."""
    make_exact = getattr(loader, "make_exact", None)
    return make_exact() if make_exact else None


def counted(item: Any) -> Counted:
    """A loader's item as the collator's batch and its number of real rows, which only an exact loader knows."""
    if isinstance(item, dict) and item.keys() == {_BATCH, _REAL_ROWS}:
        return item[_BATCH], item[_REAL_ROWS]
    return item, None


def _kept_multiple(batch_size: int, axis: Axis, plan: LoaderPlan) -> int:
    """With `drop_last`, one process keeps a multiple of its batch, which in training is a step of all ranks."""
    if plan.micro_batches is not None:
        return batch_size * axis.size * plan.micro_batches
    if plan.exact:
        return batch_size
    return batch_size * axis.size


def _deal(
    rows: list[Row], batch_size: int, axis: Axis, exact: bool, as_padding: Callable[[Row], Row]
) -> list[list[Row]]:
    """This rank's batches of `rows`. All ranks get the same number, with padding samples where the rows run out."""
    rounds = len(range(0, len(rows), batch_size * axis.size))

    def padding(count: int) -> list[Row]:
        return [as_padding(rows[index % len(rows)]) for index in range(count)]

    if exact:
        batches = _chunks(rows, batch_size)
        batches += _chunks(padding(rounds * axis.size - len(batches)), 1)
    else:
        batches = _chunks(rows + padding(rounds * axis.size * batch_size - len(rows)), batch_size)
    return batches[axis.rank :: axis.size]


def _chunks(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class ShardedBatchSampler:
    """The row numbers of one rank's batches. A padding sample that repeats row `i` is given as `~i`, which is negative.

    Args:
        sampler: The order of all rows, as in one process.
        batch_size: The rows of one micro-batch.
        axis: The ranks that share the batches.
        seed: For a sampler that draws from torch's global generator.
        multiple: Rows past the last multiple of this number are dropped.
        exact: Whether the batches are exact, and not uniform.
    """

    def __init__(self, sampler: Any, batch_size: int, axis: Axis, seed: int, multiple: int, exact: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.num_processes = axis.size  # accelerate reads it, to trim padding samples from gathered predictions
        self._axis = axis
        self._seed = seed
        self._exact = exact
        self._rows = len(sampler) // multiple * multiple
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(0, self._rows, self.batch_size * self.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        order = _drawn(self.sampler, self._seed, self._epoch)[: self._rows]
        yield from _deal(order, self.batch_size, self._axis, self._exact, as_padding=invert)


class DealtBatches:
    """One rank's batches of a script's own batch sampler. They go to the ranks in turn, as accelerate deals them.

    A rank that is left without a batch gets the first one again, as padding samples.
    """

    def __init__(self, batches: Any, axis: Axis, seed: int) -> None:
        self.batch_size = getattr(batches, "batch_size", None)  # accelerate reads these two
        self.num_processes = axis.size
        self._batches = batches
        self._axis = axis
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(0, len(self._batches), self._axis.size))

    def __iter__(self) -> Iterator[list[int]]:
        batches = _drawn(self._batches, self._seed, self._epoch)
        while len(batches) % self._axis.size:
            batches.append([~row for row in batches[0]])
        yield from batches[self._axis.rank :: self._axis.size]


def _drawn(sampler: Any, seed: int, epoch: int) -> list[Any]:
    """What a sampler gives in this epoch, which is the same on all ranks."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    with torch.random.fork_rng(devices=[]):  # some samplers use the global generator, which differs between ranks
        torch.default_generator.manual_seed(seed + epoch)
        return list(sampler)


class _PaddingSample(NamedTuple):
    """Marks a repeated row on its way to the collator."""

    row: Any


class _PaddedDataset:
    """Fetches the rows that `ShardedBatchSampler` names."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if index < 0:
            return _PaddingSample(self.dataset[~index])
        return self.dataset[index]


class ShardedStream(IterableDatasetShard):
    """One rank's rows of a stream. Every rank reads all of it. See `ShardedBatchSampler` for the arguments."""

    def __init__(self, dataset: IterableDataset, batch_size: int, axis: Axis, multiple: int, exact: bool) -> None:
        super().__init__(dataset, batch_size, num_processes=axis.size, process_index=axis.rank)
        self.epoch = 0
        self._axis = axis
        self._multiple = multiple
        self._exact = exact

    def __len__(self) -> int:
        """The rows of this rank's batches, if they were all full. Most streams have no length, and raise TypeError."""
        kept = len(self.dataset) // self._multiple * self._multiple
        return len(range(0, kept, self.batch_size * self._axis.size)) * self.batch_size

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.dataset, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.dataset, "set_epoch"):
            generator.manual_seed(self.epoch)  # transformers' convention for a stream that shuffles itself
        stream = iter(self.dataset)
        rows_at_a_time = max(self.batch_size * self._axis.size, self._multiple)
        while rows := list(islice(stream, rows_at_a_time)):
            kept = len(rows) // self._multiple * self._multiple
            for batch in _deal(rows[:kept], self.batch_size, self._axis, self._exact, as_padding=_PaddingSample):
                yield from batch


def _collate(collate: Callable[..., Any], plan: LoaderPlan, fetched: list[Any]) -> Any:
    """The trainer's own collator, followed by what the plan asks for padding samples, which come last in a batch."""
    real = [row for row in fetched if not isinstance(row, _PaddingSample)]
    padding = [sample.row for sample in fetched if isinstance(sample, _PaddingSample)]
    batch = collate(real + padding)
    if plan.exact:
        return {_BATCH: batch, _REAL_ROWS: len(real)}  # no tensor, so that the count stays on the host
    if padding and plan.masks_padding and _has_token_labels(batch):
        labels = batch["labels"].clone()
        if len(labels) == len(fetched):
            labels[len(real) :] = IGNORED_LABEL
        else:  # padding-free: the rows lie end to end
            real_tokens = sum(len(row["input_ids"]) for row in real)
            labels[0, real_tokens:] = IGNORED_LABEL
        batch["labels"] = labels
    return batch


def _has_token_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
