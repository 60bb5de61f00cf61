"""The calls of Trainer that would reach accelerate's own FSDP code, which knows nothing of mnlaunch's TP."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from mnlaunch.compat.accelerate import fsdp
from mnlaunch.training.accelerator import MeshAccelerator
from mnlaunch.training.engines.fsdp2.optimizer import ShardOptimizer


class FSDPAccelerator(MeshAccelerator):
    """Runs the backward pass, the clipping and the optimizer on a model that the FSDP2 engine has sharded.

    Attributes:
        units: The modules that FSDP2 gathers one at a time.
        replaced: For each parameter that the model had before it was sharded, the one that has taken its place.
        keeps_gathered: Whether the weights stay gathered between a step's micro-batches, as at stage 2.
        reduces_once: Whether the full gradients are added up on the rank, and reduced in a step's last micro-batch.
        scales_loss: Whether training is in fp16.
    """

    units: list[FSDPModule]
    replaced: Mapping[Tensor, Tensor]
    keeps_gathered: bool
    reduces_once: bool
    scales_loss: bool
    _shard_optimizer: ShardOptimizer

    def free_memory(self, *objects: object) -> object:
        """Trainer calls this before it makes the optimizer, which must not find an evaluation's gathered weights."""
        for unit in self.units:
            unit.reshard()
        return super().free_memory(*objects)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        if not isinstance(optimizer, ShardOptimizer):
            optimizer = ShardOptimizer(optimizer, self.mesh, self.replaced, self.scales_loss)
        self._shard_optimizer = optimizer
        fsdp.mark_prepared(optimizer)
        return super().prepare_optimizer(optimizer)

    def backward(self, loss: Tensor, **_: object) -> None:
        """What need happen only once a step waits for its last micro-batch."""
        is_last = self.sync_gradients
        for unit in self.units:
            unit.set_requires_gradient_sync(is_last or not self.reduces_once, recurse=False)
            unit.set_requires_all_reduce(is_last, recurse=False)  # between hybrid sharding's replicas
            unit.set_reshard_after_backward(is_last or not self.keeps_gathered, recurse=False)
        self._shard_optimizer.backward(loss)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return self._shard_optimizer.clip(max_norm)
