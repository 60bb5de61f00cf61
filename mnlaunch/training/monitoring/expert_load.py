"""Counts the tokens that each expert gets, for the metrics, on any layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.sampler import IGNORED_LABEL


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules with a router and `experts` in transformers' common form, which may be under PEFT's wrappers."""
    return [module for module in model.modules() if _experts_of(module) is not None]


def _experts_of(block: nn.Module) -> Any:
    """The module that holds a block's experts, without any wrapper. None if it has none."""
    wrapped = dict(block.named_children()).get("experts")
    if wrapped is None:
        return None
    return next((inner for inner in wrapped.modules() if hasattr(inner, "is_transposed")), None)


class ExpertLoad:
    """Counts the tokens that the routers send to each expert, and reports how even that load is.

    Every figure is a ratio within a layer, so it does not matter that activation checkpointing computes a layer twice.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        """TP must not have split `model` yet."""
        self._mesh = mesh
        self._counts: list[Tensor] = []  # by layer, since the last report
        self._is_token: Tensor | None = None  # during a training step: 0 for padding
        for block in expert_blocks(model):
            weight = _experts_of(block).down_proj
            number_of_experts = getattr(weight, "ds_shape", weight.shape)[0]
            counts = torch.zeros(number_of_experts, dtype=torch.int64, device=mesh.device)
            self._counts.append(counts)
            block.get_submodule("experts").register_forward_pre_hook(partial(self._count, counts))

    @contextmanager
    def counting(self, batch: Mapping[str, Tensor], is_padding: bool = False) -> Iterator[None]:
        """Inside, the tokens of this micro-batch are counted."""
        if self._counts and "input_ids" in batch and not is_padding:
            ids = batch["input_ids"]
            mask = batch.get("attention_mask")
            is_token = mask if mask is not None and mask.shape == ids.shape else torch.ones_like(ids)
            is_trained = (batch.get("labels", ids) != IGNORED_LABEL).any()  # and not only padding samples
            self._is_token = (is_token * is_trained).flatten().to(self._mesh.device, torch.int64)
        try:
            yield
        finally:
            self._is_token = None

    def _count(self, counts: Tensor, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        """The experts' second argument has, for each token, the experts that the router chose."""
        is_token = self._is_token
        if is_token is None or len(arguments) < 2:
            return
        chosen = arguments[1]
        cp = self._mesh.cp
        if cp.size > 1 and len(chosen) < len(is_token):  # this rank's share of the tokens, which has no padding
            is_token = is_token.amax().expand(len(chosen))
        elif len(chosen) != len(is_token) or cp.rank > 0:
            return
        numbers = chosen.flatten().clamp(0, len(counts) - 1)  # some families add experts that have no weights
        counts.index_add_(0, numbers, is_token.repeat_interleave(chosen.shape[1]))

    def report(self) -> dict[str, float]:
        """A collective that returns the load since the last report, over all rows. An even load is 1."""
        if not self._counts:
            return {}
        totals = torch.cat(self._counts)
        for axis in (self._mesh.cp, self._mesh.loss):
            if axis.size > 1:
                dist.all_reduce(totals, group=axis.group)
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
        """The load of the TP rank whose experts got the most tokens of a layer."""
        tp = self._mesh.tp.size
        return max(float(own.sum()) for own in load.split(shares(len(load), tp))) * tp / len(load)
