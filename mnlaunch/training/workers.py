"""To a trainer and a script, a TP group is one worker. Under context parallelism, `cp` of them are.

Their code takes every process for a data-parallel rank: it multiplies a batch by `num_processes`, gathers one value
from each, and finds its own rows by `process_index`. All of that stays right under TP if those names count the workers.
Names that choose who writes, such as `is_main_process` and `args.process_index`, still count the ranks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor

from mnlaunch.compat.accelerate import operations
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.mesh import Axis
from mnlaunch.training.process import rank_config, this_rank

View = Literal["workers", "ranks", "alone"]
_view: View = "workers"


@dataclass(frozen=True)
class Workers(Axis):
    """One rank of each worker, with accelerate's operations over them."""

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def gather_object(self, object: Any) -> list[Any]:
        if self.size == 1:
            return list(object)
        by_worker: list[Any] = [None] * self.size
        dist.all_gather_object(by_worker, object, self.group)
        return [entry for entries in by_worker for entry in entries]

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        """As in accelerate, `scale` is only for TPUs."""
        return recursively_apply(self._reduce_tensor, tensor, error_on_other_type=True, reduction=reduction)

    def _gather_tensor(self, own: Tensor) -> Tensor:
        own = torch.atleast_1d(own.detach())
        if self.size == 1:
            return own.clone()
        own = own.contiguous()
        by_worker = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(by_worker, own, self.group)
        return torch.cat(by_worker)

    def _reduce_tensor(self, own: Tensor, reduction: str) -> Tensor:
        result = own.clone()
        if self.size > 1:
            dist.all_reduce(result, dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM, self.group)
        if reduction == "mean":
            return result / self.size
        return result


def current() -> Workers | None:
    """Whom accelerate's operations span now. None for all ranks, as without TP and before there is a Trainer."""
    if _view == "alone":
        return Workers(size=1, rank=0, group=None)
    mesh = this_rank.mesh
    if _view == "ranks" or mesh is None or mesh.worker_size == 1:
        return None
    return Workers(mesh.batch.size, mesh.batch.rank, mesh.batch.group)


def counting_ranks() -> AbstractContextManager[None]:
    """Inside, every rank counts. That is for the libraries' code that knows of TP, or has a file for each rank."""
    return _viewing("ranks")


def alone() -> AbstractContextManager[None]:
    """Inside, this worker is the only one, so a loss and its metrics are those of one process on its batch."""
    return _viewing("alone")


@contextmanager
def _viewing(view: View) -> Iterator[None]:
    global _view
    before = _view
    _view = view
    try:
        yield
    finally:
        _view = before


def count_in_accelerate() -> None:
    """Makes accelerate's `gather`, `gather_object`, `reduce` and `split_between_processes` span the workers."""
    operations.redirect(current)


def count_in_arguments() -> None:
    """Makes a script's `args.world_size` the number of workers, from the moment its arguments are made."""
    from mnlaunch.compat.transformers import world_size

    world_size.divide(_ranks_per_worker, counting_ranks)


def _ranks_per_worker() -> int:
    if _view == "ranks" or this_rank.script is None:
        return 1
    if this_rank.mesh and _view == "alone":
        return this_rank.mesh.world_size
    if this_rank.mesh:
        return this_rank.mesh.worker_size
    return rank_config(EngineSettings.of_launch()).tp
