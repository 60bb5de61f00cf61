"""Means of TRL's metrics over micro-batches and ranks, in which padding samples do not count."""

from collections import defaultdict
from collections.abc import Mapping

from mnlaunch.training.mesh import Mesh


class MetricMeans:
    """Collects what TRL measures of each micro-batch on this rank, until all ranks take the means together."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def add(self, metrics: Mapping[str, float], weight: int, own_weights: Mapping[str, int] | None = None) -> None:
        """Adds one micro-batch. Each metric counts by `weight`, unless `own_weights` has another for it."""
        for name, value in metrics.items():
            own_weight = (own_weights or {}).get(name, weight)
            self._sums[name] += value * own_weight
            self._weights[name] += own_weight

    def take(self) -> dict[str, float]:
        """A collective that returns each metric's mean since the last call."""
        names = list(self._sums)
        own_sums = [self._sums.pop(name) for name in names]
        own_weights = [self._weights.pop(name) for name in names]
        totals = self._mesh.sum_over_loss_axis(own_sums + own_weights)
        sums = totals[: len(names)]
        weights = totals[len(names) :]
        return {name: total / (weight or 1) for name, total, weight in zip(names, sums, weights, strict=True)}
