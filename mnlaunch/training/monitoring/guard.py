"""Stops every rank, at the same step, when training has gone wrong without an error.

It waits for the device once a step. Under TP or CP that wait has to come before the forward pass, to compare the
batches. So a step's results travel with the next step's batches, unless something is about to be saved or evaluated.
"""

import logging
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.compat import versions
from mnlaunch.compat.torch import distributed
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.model.tensor_parallel.splits import split_of

DRIFT_EVERY = 10  # steps; the weights are also compared before every save
_MOST_COMPARED = 1 << 20  # entries of one weight. A head that TP has not split may have a thousand times as many.
_DEBUG_HINT = "set MNLAUNCH_DEBUG_LAYERS: 1 under `env` to find the first layer at fault"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
_MIXER = 6364136223846793005  # odd, and with no pattern in its bits


def disagreement(tensors: list[Tensor], group: dist.ProcessGroup | None, slack: float = 0.0) -> Tensor:
    """A collective that compares a group's copies of some tensors, without waiting for the device.

    Args:
        tensors: This rank's copies.
        group: The ranks that must hold the same.
        slack: How far the copies may lie apart beyond rounding, as a root mean square.

    Returns:
        The index of the first tensor whose copies differ, or -1.
    """
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
    bounds = torch.stack([flat, -flat])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)  # each number's maximum, and its minimum negated
    spreads = distributed.norms(bounds.sum(0).split(sizes))
    norms = distributed.norms(bounds.amax(0).split(sizes))
    rounding = max(4 * torch.finfo(tensors[0].dtype).eps, 1e-5)
    differs = spreads > rounding * norms + slack * norms.new_tensor(sizes).sqrt()
    return torch.where(differs.any(), differs.int().argmax(), -1)


class _StepResults(NamedTuple):
    """What one rank has found in a step."""

    loss: float
    has_bad_gradient: float  # 0 or 1
    drifted: float  # the index of a replicated parameter that differs between TP peers, or -1


class Guard:
    """Checks each step's batches, loss and gradient norm, and that TP peers' copies of a weight stay equal.

    Every method but `start` and `add_loss` is a collective.

    Attributes:
        batches_step: The last step whose batches it has seen.
        checked_step: The last step whose results it has seen.
    """

    def __init__(self, engine: Engine, args: TrainingArguments) -> None:
        self.mesh = engine.mesh
        self.batches_step: int | None = None
        self.checked_step: int | None = None
        self._engine = engine
        self._scales_loss = args.fp16  # gradients that are not finite are then routine
        # Each DP group sums 16-bit gradients in its own order. Where they cancel, Adam makes a full step of that.
        self._slack = args.learning_rate if args.bf16 or args.fp16 else 0.0
        self._replicated: dict[str, nn.Parameter] = {}
        self._loss = torch.zeros((), device=self.mesh.device)
        self._unsent_step = 0
        self._unsent: list[Tensor] = []  # that step's `_StepResults`, still on the device

    def start(self, model: nn.Module, step: int) -> None:
        """Training begins, after `step`."""
        self.checked_step = step
        self._replicated = {}
        if self.mesh.tp.size > 1:
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and split_of(parameter) is None:
                    self._replicated[name] = parameter

    def check_batches(self, batches: list[Any], step: int, on_host: bool = False) -> None:
        """Compares the batches of a worker's ranks. In the forward pass, unequal shapes would hang a collective."""
        self.batches_step = step
        peers = self.mesh.worker_size
        if peers == 1:
            return
        zero = torch.zeros((), dtype=torch.int64, device="cpu" if on_host else self.mesh.device)
        digest = _digest(batches, zero) >> 12  # what a double holds exactly
        digests = [row[-1] for row in self._exchange(digest)]
        for rank, own in enumerate(digests):
            first_peer = rank - rank % peers
            if own != digests[first_peer]:
                kind = "TP" if rank - first_peer < self.mesh.tp.size else "CP"
                message = f"At step {step}, rank {rank} was fed another batch than rank {first_peer}, its {kind} peer."
                fix = "make the data set and the collator depend on the seed alone, not on the rank or the clock."
                raise Failure(Finding("tp-batch-mismatch", message, fix))

    def check_inputs(self, inputs: Any, step: int) -> None:
        """Compares what a trainer has made of a batch, such as completions and their rewards, within the TP group."""
        tp = self.mesh.tp
        if tp.size == 1:
            return
        digest = _digest(inputs, self._loss.new_zeros((), dtype=torch.int64))
        digests = digest.new_empty(tp.size)
        distributed.all_gather_single(digests, digest[None], group=tp.group)
        if len(set(digests.tolist())) > 1:
            message = f"At step {step}, the ranks of a TP group have made different inputs of the same batch."
            fix = "make the Trainer's own steps depend on the batch and on torch's seed alone, or set parallel.tp to 1."
            raise Failure(Finding("tp-batch-mismatch", message, fix))

    def add_loss(self, loss: Tensor) -> None:
        """Takes the loss of one micro-batch."""
        self._loss += loss

    def after_step(self, step: int, grad_norm: Tensor | float | None, control: TrainerControl) -> None:
        """Checks a step before Trainer logs, evaluates or saves it. At an epoch's end, the same step comes again."""
        is_new = step != self.checked_step
        if is_new:
            self.check_step(step, grad_norm, thorough=control.should_save or control.should_training_stop)
            self.checked_step = step
        if control.should_evaluate or not is_new:
            self._judge_unsent()

    def check_step(self, step: int, grad_norm: Tensor | float | None, *, thorough: bool) -> None:
        """Collects a step's results. With `thorough`, it also compares the weights, and judges the step at once."""
        self._judge_unsent()
        norm = self.mesh.scalar(0 if grad_norm is None else grad_norm)
        has_bad_gradient = ~norm.isfinite() | (norm < 0)  # DeepSpeed reports -1 for a norm that is not finite
        drifted = self._first_drifted() if thorough or step % DRIFT_EVERY == 0 else -1
        self._unsent_step = step
        self._unsent = [self._loss, has_bad_gradient, self.mesh.scalar(drifted)]
        self._loss = torch.zeros_like(self._loss)
        if thorough or self.mesh.worker_size == 1:
            self._judge_unsent()

    def _judge_unsent(self) -> None:
        if self._unsent:
            self._exchange()

    def _exchange(self, *more: Tensor) -> list[list[float]]:
        """Sends any unsent results, and `more` after them, and judges those results. Returns every rank's numbers."""
        results = self._unsent
        self._unsent = []
        rows = self.mesh.exchange(torch.stack([self.mesh.scalar(number) for number in (*results, *more)]))
        if results:
            self._judge(self._unsent_step, [_StepResults(*row[: len(results)]) for row in rows])
        return rows

    def _judge(self, step: int, by_rank: list[_StepResults]) -> None:
        has_bad_gradient = any(results.has_bad_gradient for results in by_rank)
        if has_bad_gradient and self._scales_loss:  # the step was skipped
            return
        fix = f"lower the learning rate, check that step's rows, or {_DEBUG_HINT}."
        bad_ranks = [rank for rank, results in enumerate(by_rank) if not math.isfinite(results.loss)]
        if bad_ranks:
            loss = by_rank[bad_ranks[0]].loss
            message = f"At step {step}, the loss is {loss} on rank {', '.join(map(str, bad_ranks))}."
            raise Failure(Finding("non-finite-loss", message, fix))
        if has_bad_gradient:
            raise Failure(Finding("non-finite-loss", f"At step {step}, the gradients are not finite.", fix))
        for rank, results in enumerate(by_rank):
            if results.drifted >= 0:
                name = list(self._replicated)[int(results.drifted)]
                peers = f"{rank} to {rank + self.mesh.tp.size - 1}"
                message = f"At step {step}, {name} differs between ranks {peers}, which must hold the same copy."
                raise Failure(Finding("replica-drift", message, f"run `mnlaunch verify` on the job, or {_DEBUG_HINT}."))

    def _first_drifted(self) -> Tensor | int:
        if not self._replicated:
            return -1
        # Under ZeRO-3, TP peers hold the same shard of each replicated parameter.
        tensors = []
        for parameter in self._replicated.values():
            shard = self._engine.local_shard(parameter)
            has_data = shard.numel() > 0  # one that is offloaded to NVMe has none here
            sample = shard.flatten()[:: shard.numel() // _MOST_COMPARED + 1]
            tensors.append(sample.to(self.mesh.device) if has_data else self._loss.new_zeros(1))
        return disagreement(tensors, self.mesh.tp.group, self._slack)


class GuardAudit(TrainerCallback):
    """Sees, from Trainer's public events, that the guard has run in each step. It relies on private methods.

    Args:
        guard: The trainer's.
        required: Whether a step without the guard stops the run. Otherwise it gets one warning.
    """

    def __init__(self, guard: Guard, required: bool) -> None:
        self._guard = guard
        self._required = required
        self._has_warned = False

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._guard.mesh.worker_size > 1 and self._guard.batches_step != state.global_step + 1:
            self._missed(state.global_step + 1)
        self._audit_last_step(state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._audit_last_step(state)

    def _audit_last_step(self, state: TrainerState) -> None:
        if self._guard.checked_step != state.global_step:
            self._missed(max(state.global_step, 1))

    def _missed(self, step: int) -> None:
        if self._required:
            problem = f"Trainer did not call the guard, which checks the loss and the replicas, in step {step}."
            raise Failure(versions.unsupported("transformers", problem))
        if not self._has_warned:
            self._has_warned = True
            message = "This Trainer has its own loop, so the guard does not check its steps."
            self._guard.mesh.say(message, logging.WARNING)


def _digest(value: Any, total: Tensor) -> Tensor:
    """Mixes the shapes and bits of the tensors in `value` into the checksum `total`, on their device.

    Its arithmetic wraps around.
    """
    if isinstance(value, Tensor):
        bits = value.detach().contiguous().view(-1).view(_INTEGERS[value.itemsize])
        places = torch.arange(1, len(bits) + 1, device=bits.device) * _MIXER
        weights = (places ^ (places >> 29)) * _MIXER | 1
        checksum = (bits * weights).sum().to(total.device)
        return (total + checksum + zlib.crc32(str(value.shape).encode())) * _MIXER
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            total = _digest(item, total)
    return total
