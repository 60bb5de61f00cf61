"""Subclasses of accelerate's Accelerator, through which a Trainer gets its batches and gathers its metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Protocol

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from mnlaunch.compat.trl.metrics import Unread
from mnlaunch.training import workers
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.sampler import LoaderPlan, shard_loader

# The trainer's plan for the loader that is being prepared. The argument says whether it is for training.
PlanLoader = Callable[[bool], LoaderPlan]

# A collective that gives a model's full weights on the ranks that save, and an empty dict on the others.
GatherStateDict = Callable[[torch.nn.Module], dict[str, torch.Tensor]]

GatherMode = Literal["stock", "untrimmed", "local", "unread", "alone", "unpadded"]


class SecondModels(Protocol):
    """The trainer, as far as its Accelerator needs it for a teacher or a reward model."""

    model: Any

    def prepare_frozen(self, model: nn.Module) -> nn.Module: ...


class MetricsAccelerator(Accelerator):
    """An Accelerator that counts workers, and whose gathers a trainer can change for one loss or one evaluation.

    Attributes:
        second_models: Set by the trainer, under DeepSpeed or FSDP2.
    """

    second_models: SecondModels | None = None
    _gather_mode: GatherMode = "stock"

    @property
    def num_processes(self) -> int:
        seen = workers.current()
        return seen.size if seen else super().num_processes

    @property
    def process_index(self) -> int:
        seen = workers.current()
        return seen.rank if seen else super().process_index

    @contextmanager
    def gathering(self, mode: GatherMode) -> Iterator[None]:
        """Changes what `gather` and `gather_for_metrics` do inside the block.

        Args:
            mode: With "untrimmed", `gather_for_metrics` keeps every rank's entry. It usually takes entries for rows,
                and drops those that pad an epoch's last batch, which is wrong for each rank's sums.
                With "local", neither gathers: both return their argument.
                With "unread", they return it as an `Unread` tensor.
                With "alone", this worker is the only one: see `workers.alone`.
                With "unpadded", they are as usual, and `pad_across_processes` returns its argument.
        """
        before = self._gather_mode
        self._gather_mode = mode
        try:
            with workers.alone() if mode == "alone" else nullcontext():
                yield
        finally:
            self._gather_mode = before

    def gather(self, tensor: Any) -> Any:
        if self._gather_mode == "local":
            return tensor
        if self._gather_mode == "unread":
            return Unread.of(tensor)
        return super().gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._gather_mode in ("stock", "unpadded"):
            return super().gather_for_metrics(input_data, use_gather_object)
        return self.gather(input_data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._gather_mode == "unpadded":
            return tensor
        return super().pad_across_processes(tensor, *args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if evaluation_mode and self.second_models and self.is_second_model(model):
            return self.second_models.prepare_frozen(model)
        return super().prepare_model(model, device_placement, evaluation_mode)

    def is_second_model(self, model: nn.Module) -> bool:
        """Whether `prepare_model` would give it the layout of the model that is trained, of which it is no part."""
        if self.second_models is None:
            return False
        return set(model.modules()).isdisjoint(self.second_models.model.modules())


class MeshAccelerator(MetricsAccelerator):
    """Deals the batches along the mesh's batch axis, and gathers a model's full weights.

    The engine sets the attributes, except `keeps_engine`: whether the next training goes on with DeepSpeed's engine.
    """

    mesh: Mesh
    plan_loader: PlanLoader
    full_state_dict: GatherStateDict | None
    keeps_engine = False

    def free_memory(self, *objects: object) -> object:
        """Trainer calls this at the start of each training, and it would destroy DeepSpeed's engine."""
        return objects if self.keeps_engine else super().free_memory(*objects)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        if self.full_state_dict is None:
            return super().get_state_dict(model, unwrap)
        return self.full_state_dict(self.unwrap_model(model, keep_torch_compile=False))

    def _prepare_deepspeed(self, *args: Any) -> Any:
        from mnlaunch.compat.deepspeed.engine import expose_optimizer_defaults

        if self.mesh.worker_size > 1 and all(isinstance(each, DataLoader) for each in args):
            # accelerate would make process groups for each loader, and so need all ranks to ask for it together.
            return tuple(self.prepare_data_loader(each) for each in args)
        with workers.counting_ranks():  # DeepSpeed checks its batch against the ranks, before it knows of TP
            prepared = super()._prepare_deepspeed(*args)
        expose_optimizer_defaults(prepared)
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        if self.mesh.worker_size == 1 and data_loader.batch_sampler is None:  # the data set makes its own batches
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        is_for_training = data_loader.worker_init_fn is not None  # Trainer seeds only the training loader's workers
        return shard_loader(data_loader, self.mesh, self.plan_loader(is_for_training), self.non_blocking)
