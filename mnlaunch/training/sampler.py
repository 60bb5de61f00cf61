"""Shards the batches of one process over the DP ranks, so that each step sees the same rows on every layout."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard, SeedableRandomSampler
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split

REAL_ROWS = "real_rows"  # in a batch, for a trainer that `counts_real_rows`: how many are not fillers
_KEPT = ("num_workers", "pin_memory", "persistent_workers", "multiprocessing_context", "prefetch_factor", "in_order")


class ShardedBatchSampler:
    """One DP rank's batches. An epoch's last batches are filled up with repeated rows, given as ~index.

    With `keeps_short`, the last batch stays as short as one process has it, and each rank without one gets a filler.
    """

    def __init__(
        self, sampler: Sampler[int], batch_size: int, mesh: Mesh, seed: int, drop_below: int, keeps_short: bool = False
    ) -> None:
        self.keeps_short = keeps_short
        self.sampler, self.batch_size, self.mesh, self.seed = sampler, batch_size, mesh, seed
        self.num_processes = mesh.batch.size  # accelerate reads it, to trim the repeated rows from gathered predictions
        self.rows = len(sampler) // drop_below * drop_below
        self.fillers: list[int] = []
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.rows // (self.batch_size * self.mesh.batch.size))

    def __iter__(self) -> Iterator[list[int]]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        with torch.random.fork_rng(devices=[]):  # some samplers use the global generator, which differs between ranks
            torch.default_generator.manual_seed(self.seed + self.epoch)
            order = list(self.sampler)[: self.rows]
        size, dp = self.batch_size, self.mesh.batch.size
        missing = -len(range(0, self.rows, size)) % dp if self.keeps_short else -self.rows % (size * dp)
        self.fillers = [order[index % self.rows] for index in range(missing)]
        hidden = [~index for index in self.fillers]
        batches = _chunks(order, size) + _chunks(hidden, 1) if self.keeps_short else _chunks(order + hidden, size)
        yield from batches[self.mesh.batch.rank :: dp]


def _chunks(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class _PaddedDataset:
    """A data set that also tells the collator how many rows of a batch are not fillers."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> tuple[list[Any], int]:
        return [self.dataset[max(index, ~index)] for index in indices], sum(index >= 0 for index in indices)


def _collate(collate: Callable[..., Any], hide_fillers: bool, counts: bool, fetched: tuple[list[Any], int]) -> Any:
    rows, real = fetched
    batch = collate(rows)
    if counts:
        batch[REAL_ROWS] = torch.tensor(real)
    if hide_fillers and real < len(rows) and "labels" in batch and batch["labels"].ndim == 2:
        labels = batch["labels"] = batch["labels"].clone()
        if len(labels) == len(rows):
            labels[real:] = -100
        else:  # padding-free: the rows lie end to end
            labels[0, sum(len(row["input_ids"]) for row in rows[:real]) :] = -100
    return batch


class MeshAccelerator(Accelerator):
    """accelerate takes every process for a DP rank; here the ranks of a TP group count as one."""

    mesh: Mesh
    trainer: Trainer

    def gather(self, tensor: Any) -> Any:
        if self.mesh.tp.size == 1:
            return super().gather(tensor)

        def over_dp(part: torch.Tensor) -> torch.Tensor:
            part = torch.atleast_1d(part)
            return all_gather(part, Split(0, (len(part),) * self.mesh.batch.size), self.mesh.batch.group)

        return recursively_apply(over_dp, tensor, error_on_other_type=True)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        mesh, size, options = self.mesh, data_loader.batch_size, self.trainer.args
        streaming = isinstance(data_loader.dataset, IterableDataset)
        if mesh.tp.size == 1 and (
            size is None or self.split_batches or (streaming and self.dispatch_batches is not False)
        ):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        settings = {name: getattr(data_loader, name) for name in _KEPT}
        settings |= {"device": self.device, "_drop_last": data_loader.drop_last, "_non_blocking": self.non_blocking}
        settings["worker_init_fn"] = partial(seed_worker, num_workers=data_loader.num_workers, rank=mesh.batch.rank)
        # Its own generator: the global one is seeded for each step, and must not move when an epoch starts.
        settings["generator"] = torch.Generator().manual_seed(options.seed)
        if streaming:
            shard = IterableDatasetShard(
                data_loader.dataset, size, data_loader.drop_last, mesh.batch.size, mesh.batch.rank
            )
            return DataLoaderShard(shard, batch_size=size, collate_fn=data_loader.collate_fn, **settings)

        seed = options.seed if options.data_seed is None else options.data_seed
        sampler, training = data_loader.sampler, data_loader.worker_init_fn is not None
        if type(sampler) is RandomSampler and not sampler.replacement:
            sampler = SeedableRandomSampler(sampler.data_source, data_seed=seed)
        whole_step = size * mesh.batch.size * (options.gradient_accumulation_steps if training else 1)
        # DPO's loss, and a router's auxiliary loss, are over all rows of a batch, with labels or without.
        counts = getattr(self.trainer, "counts_real_rows", False)
        keeps_short = counts or (training and getattr(self.trainer, "aux_loss_enabled", False))
        drop_below = whole_step if data_loader.drop_last else 1
        batches = ShardedBatchSampler(sampler, size, mesh, seed, drop_below, keeps_short)
        # A loss that is a mean over each batch cannot leave fillers out; one that counts its tokens can.
        collate = partial(_collate, data_loader.collate_fn, self.trainer.model_accepts_loss_kwargs, counts)
        dataset = _PaddedDataset(data_loader.dataset)
        return DataLoaderShard(dataset, batch_sampler=batches, collate_fn=collate, **settings)
