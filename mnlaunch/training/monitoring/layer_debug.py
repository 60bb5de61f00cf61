"""MNLAUNCH_DEBUG_LAYERS=1: finds the first module whose output is not finite, or differs between TP peers."""

from functools import partial

import torch
from torch import nn

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.monitoring.guard import disagreement

_FAULTS = (("non-finite-layer", "is not finite"), ("layer-mismatch", "differs from that of a TP peer"))


class LayerWatch:
    """Ranks go on to the end of the forward pass, so that all of them can agree on the first fault."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.mesh = mesh
        self.names = [name for name, _ in model.named_modules()]
        self.calls = 0
        self.first: list[int] | None = None
        split = {id(inner) for outer in model.modules() for inner in getattr(outer, "tp_split_outputs", ())}
        for index, module in enumerate(model.modules()):
            module.register_forward_hook(
                partial(self._check_output, index, mesh.tp.size > 1 and id(module) not in split)
            )

    def _check_output(self, index: int, replicated: bool, _module: nn.Module, _inputs: object, output: object) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return
        self.calls += 1
        with torch.no_grad():
            differs = replicated and tensor.numel() and disagreement([tensor], self.mesh.tp.group) >= 0
            faults = [not tensor.isfinite().all(), differs]
        if self.first is None and any(faults):
            self.first = [self.calls, faults.index(True), index]

    def check(self, step: int) -> None:
        rows = self.mesh.exchange(self.first or [float("inf"), 0, 0])
        rank = rows.index(min(rows))
        call, fault, index = rows[rank]
        if call != float("inf"):
            code, what = _FAULTS[int(fault)]
            message = f"At step {step}, the output of {self.names[int(index)]} {what} on rank {rank}."
            raise Failure(Finding(code, message, "look at that module's weights and inputs; all before it are sound."))
