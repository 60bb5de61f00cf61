"""The optimizer step on each rank's own rows: clipping over all ranks, fp16's loss scale, and no DTensor."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from mnlaunch.training.engines.fsdp2.sharding import local
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import split_of

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE = 2.0**16, 1000  # as DeepSpeed's defaults


class ShardOptimizer(AcceleratedOptimizer):
    """Gives a torch optimizer plain tensors in place of the sharded parameters, so any elementwise one works."""

    def __init__(self, optimizer: Optimizer, mesh: Mesh, replaced: Mapping[Tensor, Tensor], fp16: bool) -> None:
        """`replaced` serves an optimizer that a script made before the model was sharded."""
        super().__init__(optimizer, device_placement=False)
        self.mesh, self.fp16 = mesh, fp16
        self.loss_scale = FIRST_LOSS_SCALE if fp16 else 1.0
        self.steps = 0  # those that were not skipped
        self.sharded: dict[Tensor, Tensor] = {}  # the model's parameter for each of the optimizer's, in its order
        self._is_clipped = self._overflowed = False
        for group in optimizer.param_groups:
            parameters = [replaced.get(parameter, parameter) for parameter in group["params"]]
            group["params"] = [nn.Parameter(local(parameter)) for parameter in parameters]
            self.sharded.update(zip(group["params"], parameters, strict=True))
        made_at_once = dict(optimizer.state)  # as Adagrad's is
        optimizer.state.clear()
        for rows, parameter in self.sharded.items():
            if parameter in made_at_once:
                optimizer.state[rows] = {key: local(value) for key, value in made_at_once[parameter].items()}

    @property
    def step_was_skipped(self) -> bool:
        return self._overflowed

    def backward(self, loss: Tensor) -> None:
        self._is_clipped = self._overflowed = False
        (loss.float() * self.loss_scale if self.fp16 else loss).backward()

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        """Returns the norm of the whole model's gradient, as it was before."""
        for rows, parameter in self.sharded.items():
            rows.data = local(parameter)  # FSDP2 may have moved them in its first pass
            rows.grad = None if parameter.grad is None else local(parameter.grad)
        with_gradient = [rows for rows in self.sharded if rows.grad is not None and rows.numel()]
        if self.fp16 and not self._is_clipped:
            for rows in with_gradient:
                rows.grad /= self.loss_scale
        norm = self._norm(with_gradient)
        self._is_clipped = True
        self._overflowed = self.fp16 and not math.isfinite(norm)
        if max_norm < math.inf:
            clip_grads_with_norm_(with_gradient, max_norm, norm)
        return norm

    def _norm(self, with_gradient: list[Tensor]) -> Tensor:
        """A parameter that TP replicates counts once, and so does each of hybrid sharding's replicas."""
        counted = [rows.grad for rows in with_gradient if self.mesh.tp.rank == 0 or split_of(self.sharded[rows])]
        square = get_total_norm(counted).to(self.mesh.device, torch.float64).square()
        dist.all_reduce(square)
        return (square / self.mesh.layout.replicas).sqrt().float()

    def step(self, closure: Callable[[], float] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if not self._is_clipped:
            self.clip(math.inf)
        if self._overflowed:
            self.loss_scale = max(self.loss_scale / 2, 1.0)
        else:
            self.optimizer.step(closure)
            self.steps += 1
            if self.fp16 and self.steps % STEPS_TO_DOUBLE == 0:
                self.loss_scale *= 2
        self.optimizer.zero_grad()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            for rows, parameter in self.sharded.items():
                rows.grad = parameter.grad = None
