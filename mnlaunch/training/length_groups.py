"""The two values of `train_sampling_strategy` that sort rows by length, with one process's steps on every layout."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler
from transformers import Trainer
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler, get_length_grouped_indices


def for_all_ranks(sampler: Any, trainer: Trainer) -> Any:
    """What takes the place of Trainer's sampler of the training rows. Only those two are replaced."""
    if type(sampler) is LengthGroupedSampler:
        return LengthGroups(sampler.lengths, trainer)
    if type(sampler) is BatchRebalanceSampler:
        global_batch = trainer.get_total_train_batch_size(trainer.args)
        micro_batches = global_batch // trainer.args.per_device_train_batch_size
        return BalancedBatches(
            sampler.lengths, global_batch, dp_size=1, grad_accum=micro_batches, drop_last=sampler.drop_last
        )
    return sampler


class BalancedBatches(BatchRebalanceSampler):
    """The micro-batches of all ranks under `batch_rebalance`, each step's in the order of their cost.

    Where the last step has fewer rows than micro-batches, the stock sampler repeats rows. This one leaves those out.
    """

    def __len__(self) -> int:
        in_last_step = min(self.remainder, self.grad_accum) if self.has_tail else 0
        return self.num_full_batches * self.grad_accum + in_last_step

    def __iter__(self) -> Iterator[list[int]]:
        seen: set[int] = set()
        for batch in super().__iter__():
            if seen.isdisjoint(batch):  # a repeated row is a micro-batch of its own
                yield batch
            seen.update(batch)


class LengthGroups(Sampler[int]):
    """Groups the rows as the stock sampler does in one process.

    That sampler sizes its groups by one rank's share of a step, and shuffles with torch's global generator. This one
    takes the step of all ranks, and repeats on a generator of its own what one process draws from the global one:
    a seed for each loader that starts, to train or to evaluate, and a permutation for each epoch.
    """

    def __init__(self, lengths: Any, trainer: Trainer) -> None:
        self._lengths = list(lengths)  # a data set's column is slow to index
        self._trainer = trainer
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        args = self._trainer.args
        generator = torch.Generator().manual_seed(args.seed)
        started = 0
        for epoch in range(self._epoch + 1):
            loaders = self._loaders_started(epoch)
            for _ in range(loaders - started):
                torch.empty((), dtype=torch.int64).random_(generator=generator)
            started = loaders
            if epoch < self._epoch:
                torch.randperm(len(self), generator=generator)
        global_batch = self._trainer.get_total_train_batch_size(args)
        return iter(get_length_grouped_indices(self._lengths, global_batch, generator=generator))

    def _loaders_started(self, epoch: int) -> int:
        """How many have started when this epoch's has. The evaluations are in the log, which a checkpoint holds too."""
        evaluations = []
        for entry in self._trainer.state.log_history:
            if entry.get("epoch", 0) <= epoch:
                evaluations += [name for name in entry if name.startswith("eval") and name.endswith("_runtime")]
        if self._trainer.args.dataloader_persistent_workers:  # each loader then starts only once
            return 1 + len(set(evaluations))
        return epoch + 1 + len(evaluations)
