"""Subclasses of accelerate's Accelerator, through which a Trainer gets its batches and gathers its metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, IterableDataset

from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.sampler import LoaderPlan, shard_loader

# The trainer's plan for the loader that is being prepared. The argument says whether it is for training.
PlanLoader = Callable[[bool], LoaderPlan]

# A collective that gives a model's full weights on the ranks that save, and an empty dict on the others.
GatherStateDict = Callable[[torch.nn.Module], dict[str, torch.Tensor]]

GatherMode = Literal["stock", "untrimmed", "local", "unpadded"]


class MetricsAccelerator(Accelerator):
    """An Accelerator whose gathers a trainer can change for the time of one loss or one evaluation."""

    _gather_mode: GatherMode = "stock"

    @contextmanager
    def gathering(self, mode: GatherMode) -> Iterator[None]:
        """Changes what `gather` and `gather_for_metrics` do inside the block.

        Args:
            mode: With "untrimmed", `gather_for_metrics` keeps every rank's entry. It usually takes entries for rows,
                and drops those that pad an epoch's last batch, which is wrong for each rank's sums.
                With "local", neither gathers: both return their argument.
                With "unpadded", they are as usual, and `pad_across_processes` returns its argument.
        """
        before = self._gather_mode
        self._gather_mode = mode
        try:
            yield
        finally:
            self._gather_mode = before

    def gather(self, tensor: Any) -> Any:
        if self._gather_mode == "local":
            return tensor
        return self._gather_from_ranks(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._gather_mode in ("stock", "unpadded"):
            return super().gather_for_metrics(input_data, use_gather_object)
        return self.gather(input_data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._gather_mode == "unpadded":
            return tensor
        return super().pad_across_processes(tensor, *args, **kwargs)

    def _gather_from_ranks(self, tensor: Any) -> Any:
        return super().gather(tensor)


class MeshAccelerator(MetricsAccelerator):
    """accelerate takes every process for a data-parallel rank. Here the ranks of a TP group count as one.

    The engine sets the attributes.
    """

    mesh: Mesh
    plan_loader: PlanLoader
    full_state_dict: GatherStateDict | None

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        if self.full_state_dict is None:
            return super().get_state_dict(model, unwrap)
        return self.full_state_dict(self.unwrap_model(model, keep_torch_compile=False))

    def _gather_from_ranks(self, tensor: Any) -> Any:
        if self.mesh.tp.size == 1:
            return super()._gather_from_ranks(tensor)
        axis = self.mesh.batch

        def gather_one(own: torch.Tensor) -> torch.Tensor:
            own = torch.atleast_1d(own)
            return all_gather(own, Split(0, (len(own),) * axis.size), axis.group)

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        if self.mesh.tp.size == 1 and self._is_left_to_accelerate(data_loader):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        is_for_training = data_loader.worker_init_fn is not None  # Trainer seeds only the training loader's workers
        return shard_loader(data_loader, self.mesh, self.plan_loader(is_for_training), self.non_blocking)

    def _is_left_to_accelerate(self, loader: DataLoader) -> bool:
        """Whether the script or its options have chosen another way to deal the batches."""
        has_batch_sampler = loader.batch_size is None
        is_dispatched_stream = isinstance(loader.dataset, IterableDataset) and self.dispatch_batches is not False
        return has_batch_sampler or is_dispatched_stream
