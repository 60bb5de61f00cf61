"""Counts the tokens that each expert gets, for the metrics, on any layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.sampler import REAL_ROWS


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules with a router and `experts` in transformers' common form, which may be under PEFT's wrappers."""
    blocks = [module for module in model.modules() if "experts" in dict(module.named_children())]
    return [block for block in blocks if any(hasattr(inner, "is_transposed") for inner in block.experts.modules())]


class ExpertLoad:
    """Every figure is a ratio within a layer, so it does not matter that checkpointing computes a layer twice."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        """`model` is not split yet."""
        self._mesh = mesh
        self._counts: list[Tensor] = []  # by layer, since the last report
        self._is_token: Tensor | None = None  # during a training step: 0 for padding
        for block in expert_blocks(model):
            experts = next(inner for inner in block.experts.modules() if hasattr(inner, "is_transposed"))
            shape = getattr(experts.down_proj, "ds_shape", experts.down_proj.shape)
            self._counts.append(torch.zeros(shape[0], dtype=torch.int64, device=mesh.device))
            block.experts.register_forward_pre_hook(partial(self._count, self._counts[-1]))

    @contextmanager
    def counting(self, batch: Mapping[str, Tensor]) -> Iterator[None]:
        if self._counts and "input_ids" in batch:
            ids, mask = batch["input_ids"], batch.get("attention_mask")
            is_token = mask if mask is not None and mask.shape == ids.shape else torch.ones_like(ids)
            is_trained = (batch.get("labels", ids) != -100).any()  # and not a filler at the end of an epoch
            is_trained &= bool(batch.get(REAL_ROWS, True))
            self._is_token = (is_token * is_trained).flatten().to(self._mesh.device, torch.int64)
        try:
            yield
        finally:
            self._is_token = None

    def _count(self, counts: Tensor, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if self._is_token is None or len(arguments) < 2 or len(arguments[1]) != len(self._is_token):
            return
        chosen = arguments[1]
        numbers = chosen.flatten().clamp(0, len(counts) - 1)  # some families add experts that have no weights
        counts.index_add_(0, numbers, self._is_token.repeat_interleave(chosen.shape[1]))

    def report(self) -> dict[str, float]:
        """Called by every rank. The load over all DP ranks since the last report; an even load is 1."""
        if not self._counts:
            return {}
        totals = torch.cat(self._counts)
        if self._mesh.loss.size > 1:
            dist.all_reduce(totals, group=self._mesh.loss.group)
        for counts in self._counts:
            counts.zero_()
        layers = totals.cpu().double().split([len(counts) for counts in self._counts])
        loads = [layer / layer.mean() for layer in layers if layer.any()]
        if not loads:
            return {}
        everyone = torch.cat(loads)
        metrics = {
            "expert_load_max": float(everyone.max()),
            "expert_load_min": float(everyone.min()),
            "experts_idle": float((everyone == 0).double().mean()),
        }
        if self._mesh.tp.size > 1:
            metrics["expert_rank_load_max"] = max(map(self._busiest_rank, loads))
        return metrics

    def _busiest_rank(self, load: Tensor) -> float:
        tp = self._mesh.tp.size
        return max(float(own.sum()) for own in load.split(shares(len(load), tp))) * tp / len(load)
