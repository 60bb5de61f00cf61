"""Means of TRL's metrics over micro-batches and ranks, in which padding samples do not count."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mnlaunch.training.mesh import Mesh

Numbers = Mapping[str, float | Tensor]


class MetricMeans:
    """Collects what TRL measures of each micro-batch on this rank, until all ranks take the means together."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sums: dict[str, float | Tensor] = defaultdict(float)
        self._weights: dict[str, float | Tensor] = defaultdict(float)

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def add(self, metrics: Numbers, weight: int, own_weights: Numbers | None = None) -> None:
        """Adds one micro-batch. Each metric counts by `weight`, unless `own_weights` has another for it."""
        for name, value in metrics.items():
            own_weight = (own_weights or {}).get(name, weight)
            self._sums[name] = self._sums[name] + value * own_weight
            self._weights[name] = self._weights[name] + own_weight

    def take(self) -> dict[str, float]:
        """A collective that returns each metric's mean since the last call."""
        return self.start_taking()()

    def start_taking(self) -> Callable[[], dict[str, float]]:
        """Queues `take` without waiting for the device, and returns a function for its result."""
        names = list(self._sums)
        own = [self._sums.pop(name) for name in names] + [self._weights.pop(name) for name in names]
        by_rank = self._mesh.start_exchange(torch.stack([self._mesh.scalar(number) for number in own]))

        def means() -> dict[str, float]:
            totals = self._mesh.loss_axis_totals(by_rank())
            sums = totals[: len(names)]
            weights = totals[len(names) :]
            return {name: total / (weight or 1) for name, total, weight in zip(names, sums, weights, strict=True)}

        return means
