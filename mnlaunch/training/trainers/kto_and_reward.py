"""TRL's KTOTrainer and RewardTrainer on any layout."""

from typing import Any

import trl
from torch import Tensor, nn

from mnlaunch.compat.trl.metrics import record_metrics
from mnlaunch.training.trainers.alone import EvaluatesAlone, Metrics
from mnlaunch.training.trainers.mapped_loading import LoadsMapped
from mnlaunch.training.trainers.mixin import ParallelTrainer
from mnlaunch.training.trainers.precomputing import PrecomputesReference

_ROWS = "rows"  # among a micro-batch's metrics, until they are recorded


class _TrainsAlone(EvaluatesAlone):
    """Each micro-batch has the loss that it has in one process, and counts in the step by `mean_loss_weights`."""

    _total_train_tokens: int

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        is_exact_step = self.real_rows.current is not None and not self.real_rows.is_evaluating
        if not is_exact_step:
            return super().compute_loss(model, inputs, *args, **kwargs)
        with self.on_own_batch() as metrics:
            metrics[_ROWS] = self.real_rows.current or 0
            result = super().compute_loss(model, inputs, *args, **kwargs)
        return self.real_rows.weighted(result)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not self.accelerator.sync_gradients:
            return loss
        micro_batches = self.gather_metrics()
        if not micro_batches:  # a script's own steps keep TRL's meaning
            return loss
        self._total_train_tokens += round(sum(metrics.pop("num_tokens") for metrics in micro_batches))
        rows = [round(metrics.pop(_ROWS)) for metrics in micro_batches]
        for metrics in self.metrics_of_step(micro_batches, rows):
            record_metrics(self, "train", metrics, total_tokens=self._total_train_tokens)
        return loss

    def metrics_of_step(self, micro_batches: list[Metrics], rows: list[int]) -> list[Metrics]:
        """What one process would have recorded in this step."""
        return micro_batches


class KTOTrainer(LoadsMapped, _TrainsAlone, PrecomputesReference, trl.KTOTrainer, ParallelTrainer):
    """KTO estimates its KL term within a micro-batch. So it equals one process with the same micro-batches."""

    reference_columns = ("ref_logps", "ref_KL_logps")

    def mean_loss_weights(self, batches: list[Any]) -> list[int] | None:
        rows = super().mean_loss_weights(batches)
        return rows and [min(count, 1) for count in rows]


class RewardTrainer(_TrainsAlone, trl.RewardTrainer, ParallelTrainer):
    """A step's loss and metrics are those of one batch with all its pairs."""

    def metrics_of_step(self, micro_batches: list[Metrics], rows: list[int]) -> list[Metrics]:
        step: Metrics = {}
        for name in micro_batches[0]:
            values = [metrics[name] for metrics in micro_batches]
            if name == "min_reward":
                step[name] = min(values)
            elif name == "max_reward":
                step[name] = max(values)
            else:
                step[name] = sum(value * count for value, count in zip(values, rows, strict=True)) / sum(rows)
        return [step]
