"""Runs a TRL trainer's loss on each worker as in one process, and brings the workers' metrics together afterwards.

TRL's losses gather from all ranks as they go. Padding samples would then count, and KTO's loss would change with dp.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.trainer_utils import EvalLoopOutput

from mnlaunch.compat.trl.metrics import diverting_metrics, record_metrics
from mnlaunch.training.trainers.mixin import ParallelTrainer

Metrics = dict[str, float]


class EvaluatesAlone(ParallelTrainer):
    """Goes before TRL's trainer among a class's bases. An evaluation then gives the means of one process."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._own_metrics: list[Metrics] = []  # of this worker's real batches, since they were last gathered
        super().__init__(*args, **kwargs)

    @contextmanager
    def on_own_batch(self) -> Iterator[Metrics]:
        """Inside, TRL takes this worker for the only one. Its metrics are kept for `gather_metrics`."""
        with self.accelerator.gathering("alone"), diverting_metrics(self) as metrics:
            yield metrics
        if not self.real_rows.is_padding:
            self._own_metrics.append(metrics)

    def gather_metrics(self) -> list[Metrics]:
        """A collective that returns the metrics of all workers' batches since the last call."""
        by_worker = self.mesh.gather(self._own_metrics)[:: self.mesh.worker_size]
        self._own_metrics = []
        return [metrics for batches in by_worker for metrics in batches]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.real_rows.is_evaluating:  # a script's own steps keep TRL's meaning
            return super().prediction_step(*args, **kwargs)
        with self.on_own_batch():
            return super().prediction_step(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, **kwargs)
        for metrics in self.gather_metrics():
            del metrics["num_tokens"]
            record_metrics(self, "eval", metrics, total_tokens=self.count_tokens())
        return output
