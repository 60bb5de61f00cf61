"""Weighs DPO's micro-batches, so that a step's loss and metrics are those of one process with all its pairs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

from mnlaunch.training.mesh import Mesh
from mnlaunch.training.sampler import REAL_ROWS

Batch = Mapping[str, Tensor]
Mode = Literal["train", "eval"]


class PairWeights:
    """TRL takes a mean over each micro-batch, and then the plain mean of those over micro-batches and ranks.

    That is wrong once they hold different numbers of pairs, as at the end of an epoch. Here each micro-batch counts by
    its pairs, and one that is only a padding sample counts for nothing.

    Args:
        mesh: Means are over its `loss` axis.
        has_batch_loss: Whether a pair's loss depends on the others in its micro-batch. All micro-batches that are not
            padding then count alike, as they do in one process.
    """

    def __init__(self, mesh: Mesh, has_batch_loss: bool) -> None:
        self._mesh = mesh
        self._has_batch_loss = has_batch_loss
        self._factor_per_weight = 1.0
        self._tokens = 0  # that this rank has trained on in the running step
        self._sums: dict[Mode, dict[str, float]] = {"train": defaultdict(float), "eval": defaultdict(float)}
        self._weights: dict[Mode, dict[str, float]] = {"train": defaultdict(float), "eval": defaultdict(float)}

    def begin_step(self, batches: Sequence[Batch]) -> None:
        """A collective that takes this rank's micro-batches of the step."""
        own_weight = sum(self._weight("train", batch) for batch in batches)
        (total_weight,) = self._summed([own_weight])
        # Trainer divides each loss by the number of micro-batches, and the engine averages over the ranks.
        self._factor_per_weight = len(batches) * self._mesh.loss.size / total_weight

    def loss_factor(self, batch: Batch) -> float:
        """What to multiply TRL's loss of one of the step's micro-batches by."""
        return self._weight("train", batch) * self._factor_per_weight

    def add_metrics(self, mode: Mode, batch: Batch, metrics: Mapping[str, float]) -> None:
        """Takes what TRL has measured of one micro-batch on this rank."""
        weight = self._weight(mode, batch)
        by_token = {}
        if weight and self._counts_pairs(mode):
            by_token = _token_weights(batch["completion_mask"])
        for name, value in metrics.items():
            if name == "num_tokens":
                self._tokens += int(value) if weight else 0
                continue
            own_weight = by_token.get(name, weight)
            self._sums[mode][name] += value * own_weight
            self._weights[mode][name] += own_weight

    def has_metrics(self, mode: Mode) -> bool:
        return bool(self._sums[mode])

    def take_metrics(self, mode: Mode) -> dict[str, float]:
        """A collective that returns each metric's mean since the last call."""
        names = list(self._sums[mode])
        own_sums = [self._sums[mode].pop(name) for name in names]
        own_weights = [self._weights[mode].pop(name) for name in names]
        totals = self._summed(own_sums + own_weights)
        sums = totals[: len(names)]
        weights = totals[len(names) :]
        return {name: total / (weight or 1) for name, total, weight in zip(names, sums, weights, strict=True)}

    def take_tokens(self) -> int:
        """A collective that returns how many tokens all ranks have trained on since the last call."""
        (total,) = self._summed([self._tokens])
        self._tokens = 0
        return round(total)

    def _counts_pairs(self, mode: Mode) -> bool:
        return mode == "train" and not self._has_batch_loss

    def _weight(self, mode: Mode, batch: Batch) -> int:
        pairs = int(batch.get(REAL_ROWS, len(batch["input_ids"]) // 2))
        return pairs if self._counts_pairs(mode) else min(pairs, 1)

    def _summed(self, numbers: Sequence[float]) -> list[float]:
        """Each number's sum over the `loss` axis. The ranks of a TP group hold the same, so the first one's counts."""
        rows = self._mesh.exchange(numbers)[:: self._mesh.tp.size]
        return [sum(column) for column in zip(*rows, strict=True)]


def _token_weights(completion_mask: Tensor) -> dict[str, int]:
    """The weights of the metrics that are means over tokens. The first half of a batch has the chosen completions."""
    chosen, rejected = (int(half.sum()) for half in completion_mask[:, 1:].chunk(2))
    return {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }
