"""MNLAUNCH_DEBUG_LAYERS=1: finds the first module whose output is not finite, or differs between TP peers."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.marks import sharded_outputs
from mnlaunch.training.monitoring.guard import disagreement

# Each kind of fault: its code, and the words for it.
_KINDS = (("non-finite-layer", "is not finite"), ("layer-mismatch", "differs from that of a TP peer"))
_NOT_FINITE = 0
_DIFFERS = 1


class _LayerFault(NamedTuple):
    """A module's bad output, as numbers that ranks can exchange. The earliest sorts first."""

    call: float  # how many outputs had been checked by then; infinite for no fault
    kind: float  # an index of `_KINDS`
    module: float  # an index of `model.modules()`


class LayerWatch:
    """Checks the output of every module. Ranks finish the micro-batch, and then agree on the first fault."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        self._names = [name for name, _ in model.named_modules()]
        self._calls = 0
        self._first_fault = _LayerFault(math.inf, 0, 0)
        with_split_output: set[nn.Module] = set()
        for module in model.modules():
            with_split_output.update(sharded_outputs(module))
        for index, module in enumerate(model.modules()):
            is_replicated = mesh.tp.size > 1 and module not in with_split_output
            module.register_forward_hook(partial(self._check_output, index, is_replicated))

    def _check_output(
        self, index: int, is_replicated: bool, _module: nn.Module, _inputs: object, output: object
    ) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return
        self._calls += 1
        with torch.no_grad():
            differs = is_replicated and tensor.numel() and disagreement([tensor], self._mesh.tp.group) >= 0
            is_finite = tensor.isfinite().all()
        if differs or not is_finite:
            fault = _LayerFault(self._calls, _DIFFERS if is_finite else _NOT_FINITE, index)
            self._first_fault = min(self._first_fault, fault)

    def check(self, step: int) -> None:
        """A collective that stops all ranks if any has seen a fault."""
        by_rank = [_LayerFault(*row) for row in self._mesh.exchange(self._first_fault)]
        first = min(by_rank)
        if first.call == math.inf:
            return
        code, words = _KINDS[int(first.kind)]
        name = self._names[int(first.module)]
        message = f"At step {step}, the output of {name} {words} on rank {by_rank.index(first)}."
        raise Failure(Finding(code, message, "look at that module's weights and inputs; all before it are sound."))
