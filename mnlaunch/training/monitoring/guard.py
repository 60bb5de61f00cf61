"""Stops every rank, at the same step, when training has gone wrong without an error.

It waits for the device once a step. Under TP that has to be before the forward pass, to compare the batches, so a
step's results travel with the next step's batches, unless something is about to be saved or evaluated.
"""

import logging
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.compat import versions
from mnlaunch.compat.torch import distributed
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import split_of

logger = logging.getLogger("mnlaunch")

DRIFT_EVERY = 10  # steps; the weights are also compared before every save
_DEBUG_HINT = "set MNLAUNCH_DEBUG_LAYERS: 1 under `env` to find the first layer at fault"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
_MIXER = 6364136223846793005  # odd, and with no pattern in its bits


def disagreement(tensors: list[torch.Tensor], group: dist.ProcessGroup, slack: float = 0.0) -> torch.Tensor:
    """The index of the first tensor whose copies differ by more than rounding and `slack` (as an RMS), or -1."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
    bounds = torch.stack([flat, -flat])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    spreads, norms = (distributed.norms(each.split(sizes)) for each in (bounds.sum(0), bounds.amax(0)))
    rounding = max(4 * torch.finfo(tensors[0].dtype).eps, 1e-5)
    differs = spreads > rounding * norms + slack * norms.new_tensor(sizes).sqrt()
    return torch.where(differs.any(), differs.int().argmax(), -1)


@dataclass(frozen=True)
class _Results:
    step: int
    scaled: bool
    numbers: list[torch.Tensor]  # the loss, whether the step was skipped, and which parameter has drifted


class Guard:
    def __init__(self, mesh: Mesh, args: TrainingArguments, engine: Engine | None) -> None:
        self.mesh, self.engine = mesh, engine
        # Each DP group sums 16-bit gradients in its own order. Where they cancel, Adam makes a full step of that.
        self.slack = args.learning_rate if args.bf16 or args.fp16 else 0.0
        self.replicated: dict[str, nn.Parameter] = {}
        self.loss = torch.zeros((), device=mesh.device)
        # The last step whose batches, and whose results, it has seen.
        self.batches_step: int | None = None
        self.checked_step: int | None = None
        self._unsent: _Results | None = None

    def start(self, model: nn.Module, step: int) -> None:
        self.checked_step = step
        self.replicated = {
            name: parameter
            for name, parameter in model.named_parameters()
            if self.mesh.tp.size > 1 and parameter.requires_grad and split_of(parameter) is None
        }

    def check_batches(self, batches: list[Any], step: int) -> None:
        """Before the forward pass, where batches of different shapes would hang a collective."""
        self.batches_step = step
        if self.mesh.tp.size == 1:
            return
        digest = _digest(batches, self.loss.new_zeros((), dtype=torch.int64)) >> 12  # what a double holds exactly
        digests = [row[-1] for row in self._exchange(digest)]
        for rank, own in enumerate(digests):
            first = rank - rank % self.mesh.tp.size
            if own != digests[first]:
                message = f"At step {step}, rank {rank} was fed another batch than rank {first}, its TP peer."
                fix = "make the data set and the collator depend on the seed alone, not on the rank or the clock."
                raise Failure(Finding("tp-batch-mismatch", message, fix))

    def add_loss(self, loss: torch.Tensor) -> None:
        self.loss += loss

    def check_step(self, step: int, grad_norm: torch.Tensor | float | None, *, scaled: bool, thorough: bool) -> None:
        """Gradients that are not finite are routine where the loss is `scaled`, as in fp16."""
        self.finish_step()
        norm = self._on_device(0 if grad_norm is None else grad_norm)
        skipped = ~norm.isfinite() | (norm < 0)  # DeepSpeed reports -1 for a norm that is not finite
        drifted = self._drifted() if thorough or step % DRIFT_EVERY == 0 else -1
        self._unsent = _Results(step, scaled, [self.loss, skipped, self._on_device(drifted)])
        self.loss = torch.zeros_like(self.loss)
        if thorough or self.mesh.tp.size == 1:
            self.finish_step()

    def finish_step(self) -> None:
        """Judges the last step now, if that is still to do."""
        if self._unsent:
            self._exchange()

    def _on_device(self, number: torch.Tensor | float) -> torch.Tensor:
        if isinstance(number, torch.Tensor):
            return number.to(self.mesh.device, torch.float64).reshape(())
        return self.loss.new_full((), number, dtype=torch.float64)

    def _exchange(self, *more: torch.Tensor) -> list[list[float]]:
        results, self._unsent = self._unsent, None
        numbers = [*(results.numbers if results else ()), *more]
        rows = self.mesh.exchange(torch.stack([self._on_device(number) for number in numbers]))
        if results:
            self._judge(results.step, rows, results.scaled)
        return rows

    def _judge(self, step: int, rows: list[list[float]], scaled: bool) -> None:
        skipped = any(row[1] for row in rows)
        if scaled and skipped:
            return
        fix = f"lower the learning rate, check that step's rows, or {_DEBUG_HINT}."
        if bad := [rank for rank, row in enumerate(rows) if not math.isfinite(row[0])]:
            message = f"At step {step}, the loss is {rows[bad[0]][0]} on rank {', '.join(map(str, bad))}."
            raise Failure(Finding("non-finite-loss", message, fix))
        if skipped:
            raise Failure(Finding("non-finite-loss", f"At step {step}, the gradients are not finite.", fix))
        for rank, row in enumerate(rows):
            if row[2] >= 0:
                name, peers = list(self.replicated)[int(row[2])], f"{rank} to {rank + self.mesh.tp.size - 1}"
                message = f"At step {step}, {name} differs between ranks {peers}, which must hold the same copy."
                raise Failure(Finding("replica-drift", message, f"run `mnlaunch verify` on the job, or {_DEBUG_HINT}."))

    def _drifted(self) -> torch.Tensor | int:
        if not self.engine or not self.replicated:
            return -1
        # Under ZeRO-3, TP peers hold the same shard of each whole parameter. One offloaded to NVMe has no data here.
        shards = map(self.engine.local_shard, self.replicated.values())
        tensors = [shard.to(self.mesh.device) if shard.numel() else self.loss.new_zeros(1) for shard in shards]
        return disagreement(tensors, self.mesh.tp.group, self.slack)


class GuardAudit(TrainerCallback):
    """The guard hangs on private methods of Trainer. This sees, from public events, that it has run in each step."""

    def __init__(self, guard: Guard, required: bool) -> None:
        self._guard, self._required, self._warned = guard, required, False

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._guard.mesh.tp.size > 1 and self._guard.batches_step != state.global_step + 1:
            self._missed(state.global_step + 1)
        self.on_train_end(args, state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._guard.checked_step != state.global_step:
            self._missed(max(state.global_step, 1))

    def _missed(self, step: int) -> None:
        if self._required:
            problem = f"Trainer did not call the guard, which checks the loss and the replicas, in step {step}."
            raise Failure(versions.unsupported("transformers", problem))
        if self._guard.mesh.rank == 0 and not self._warned:
            self._warned = True
            logger.warning("This Trainer has its own loop, so the guard does not check its steps.")


def _digest(value: Any, total: torch.Tensor) -> torch.Tensor:
    """A checksum of the tensors' shapes and bits, computed on their device. Its arithmetic wraps around."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().contiguous().view(-1).view(_INTEGERS[value.itemsize])
        places = torch.arange(1, len(bits) + 1, device=bits.device) * _MIXER
        weights = (places ^ (places >> 29)) * _MIXER | 1
        checksum = (bits * weights).sum().to(total.device)
        return (total + checksum + zlib.crc32(str(value.shape).encode())) * _MIXER
    if isinstance(value, Mapping | list | tuple):
        for item in [value[key] for key in sorted(value)] if isinstance(value, Mapping) else value:
            total = _digest(item, total)
    return total
