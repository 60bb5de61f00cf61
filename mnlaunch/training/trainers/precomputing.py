"""`precompute_ref_log_probs` of DPO and KTO, on a sharded model."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from trl.trainer.utils import hash_module

from mnlaunch.compat.trl.modules import replacing
from mnlaunch.data.splits import Rows
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.trainers.reference import WithReference


class PrecomputesReference(WithReference):
    """Goes before TRL's trainer among a class's bases. It scores the rows once the engine has started.

    Attributes:
        reference_columns: The rows' new columns, in the order of `compute_ref_log_probs`.
    """

    reference_columns: ClassVar[tuple[str, ...]]
    train_dataset: Rows
    eval_dataset: Rows | dict[str, Rows] | None
    _can_run_policy = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        def hash_unless_sharded(model: nn.Module) -> str | None:
            """TRL names its cache of log-probabilities by a hash of all weights, which it cannot read from shards."""
            return None if isinstance(self.engine, ShardingEngine) else hash_module(model)

        with replacing(type(self), "hash_module", hash_unless_sharded):
            super().__init__(*args, **kwargs)

    def prepare_second_models(self, checkpoint: Path | None) -> None:
        super().prepare_second_models(checkpoint)
        if self._can_run_policy:  # a second call of `train`
            return
        self._can_run_policy = True
        if self.precompute_ref_logps:
            self._precompute_all_sets()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple[nn.Module, DataLoader]:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        if self.checkpoint_manager and self.precompute_ref_logps:  # the rows have gained the reference's columns
            loader = self.loader_for_the_loop(self.get_train_dataloader())
        return model, loader

    def _precompute_all_sets(self) -> None:
        args = self.args
        size = args.precompute_ref_batch_size or args.per_device_train_batch_size
        self.train_dataset = self._precompute_ref_logps(self.train_dataset, "train", size)
        size = args.precompute_ref_batch_size or args.per_device_eval_batch_size
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {
                name: self._precompute_ref_logps(rows, name, size) for name, rows in self.eval_dataset.items()
            }
        elif self.eval_dataset is not None:
            self.eval_dataset = self._precompute_ref_logps(self.eval_dataset, "eval", size)

    def _precompute_ref_logps(self, dataset: Rows, name: str, batch_size: int) -> Rows:
        """Adds the reference's log-probabilities to each row.

        TRL's own method would wrap the policy in a second engine, and pass the results through a file on rank 0's disk.
        """
        if self.checkpoint_manager is None or not isinstance(dataset, Dataset):  # TRL refuses a stream
            return super()._precompute_ref_logps(dataset, name, batch_size)
        if not self._can_run_policy:  # `prepare_second_models` comes back to it
            return dataset
        self.mesh.say(f"Computing the reference's log-probabilities of {len(dataset):,} {name} rows.")
        model = self.ref_model or self.model_wrapped
        model.eval()
        axis = self.mesh.batch
        last_row = len(dataset) - 1
        columns: dict[str, list[float]] = {}
        for start in range(0, len(dataset), batch_size * axis.size):
            own_start = start + axis.rank * batch_size
            rows = [dataset[min(index, last_row)] for index in range(own_start, own_start + batch_size)]
            batch = send_to_device(self.data_collator(rows), self.mesh.device)
            for column, values in self._reference_scores(model, batch).items():
                columns.setdefault(column, []).extend(self.accelerator.gather(values).to(torch.float32).tolist())
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)  # progress, to supervision

        dataset = dataset.remove_columns([column for column in columns if column in dataset.column_names])
        for column, scores in columns.items():
            dataset = dataset.add_column(column, scores[: len(dataset)])
        return dataset

    def _reference_scores(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        scores = zip(self.reference_columns, self.compute_ref_log_probs(model, batch), strict=True)
        return {column: values for column, values in scores if values is not None}

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        has_scores = self.reference_columns[0] in inputs
        if self.precompute_ref_logps and self.checkpoint_manager and not self._can_run_policy and not has_scores:
            # `evaluate` comes before `train`, so the rows lack the reference's columns.
            inputs = {**inputs, **self._reference_scores(self.ref_model or model, inputs)}
        return super().compute_loss(model, inputs, *args, **kwargs)
