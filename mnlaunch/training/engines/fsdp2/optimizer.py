"""The optimizer step under FSDP2: each rank steps its own shards, after clipping by the norm over all ranks."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.fsdp2.sharding import local
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import split_of

# fp16's loss scale, with DeepSpeed's defaults.
FIRST_LOSS_SCALE = 2.0**16
STEPS_TO_DOUBLE = 1000


class ShardOptimizer(AcceleratedOptimizer):
    """Gives a torch optimizer plain tensors in place of FSDP2's DTensors, so that any elementwise optimizer works.

    Args:
        optimizer: A torch optimizer over the model's parameters. Its groups are changed in place.
        mesh: This rank's place.
        replaced: The sharded parameter for each original one, for an optimizer that a script made before sharding.
        fp16: Whether the loss is scaled, and a step whose gradients overflow is skipped.

    Attributes:
        parameter_of: The model's parameter for each of the optimizer's tensors, in the optimizer's order.
        steps: How many steps were not skipped.
    """

    def __init__(self, optimizer: Optimizer, mesh: Mesh, replaced: Mapping[Tensor, Tensor], fp16: bool) -> None:
        super().__init__(optimizer, device_placement=False)
        self.mesh = mesh
        self.loss_scale = FIRST_LOSS_SCALE if fp16 else 1.0
        self.steps = 0
        self.parameter_of: dict[Tensor, Tensor] = {}
        self._fp16 = fp16
        self._is_clipped = False
        self._overflowed = False

        for group in optimizer.param_groups:
            parameters = [replaced.get(parameter, parameter) for parameter in group["params"]]
            group["params"] = [nn.Parameter(local(parameter)) for parameter in parameters]
            self.parameter_of.update(zip(group["params"], parameters, strict=True))

        initial_state = dict(optimizer.state)  # most optimizers have none before their first step, but Adagrad does
        optimizer.state.clear()
        for shard, parameter in self.parameter_of.items():
            if parameter in initial_state:
                optimizer.state[shard] = {key: local(value) for key, value in initial_state[parameter].items()}

    @property
    def step_was_skipped(self) -> bool:
        return self._overflowed

    def backward(self, loss: Tensor) -> None:
        """The backward pass of one micro-batch."""
        self._is_clipped = False
        self._overflowed = False
        if self._fp16:
            loss = loss.float() * self.loss_scale
        loss.backward()

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        """A collective that clips the full model's gradient, and returns the norm that it had."""
        gradients: dict[Tensor, Tensor] = {}
        for shard, parameter in self.parameter_of.items():
            shard.data = local(parameter)  # FSDP2 may have moved it in its first forward pass
            shard.grad = None if parameter.grad is None else local(parameter.grad)
            if shard.grad is not None and shard.numel():
                gradients[shard] = shard.grad
        if self._fp16 and not self._is_clipped:
            for gradient in gradients.values():
                gradient /= self.loss_scale
        norm = self._norm(gradients)
        self._is_clipped = True
        self._overflowed = self._fp16 and not math.isfinite(norm)
        if max_norm < math.inf:
            clip_grads_with_norm_(list(gradients), max_norm, norm)
        return norm

    def _norm(self, gradients: Mapping[Tensor, Tensor]) -> Tensor:
        """The norm over all ranks. A parameter that TP or hybrid sharding replicates counts once."""
        counted = []
        for shard, gradient in gradients.items():
            if self.mesh.tp.rank == 0 or split_of(self.parameter_of[shard]):
                counted.append(gradient)
        square = get_total_norm(counted).to(self.mesh.device, torch.float64).square()
        dist.all_reduce(square)
        return (square / self.mesh.layout.replicas).sqrt().float()

    def step(self, closure: Callable[[], float] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if not self._is_clipped:
            self.clip(math.inf)
        if self._overflowed and self.loss_scale <= 1:  # every rank has the same norm, and so stops here too
            message = "In fp16, the gradients are not finite even at a loss scale of 1, so every step would be skipped."
            raise Failure(Finding("non-finite-loss", message, "set precision to bf16, or lower the learning rate."))
        if self._overflowed:
            self.loss_scale /= 2
        else:
            self.optimizer.step(closure)
            self.steps += 1
            if self._fp16 and self.steps % STEPS_TO_DOUBLE == 0:
                self.loss_scale *= 2
        self.optimizer.zero_grad()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            for shard, parameter in self.parameter_of.items():
                shard.grad = None
                parameter.grad = None
