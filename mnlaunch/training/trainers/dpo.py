"""TRL's DPOTrainer on any layout, with its reference model."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mnlaunch.compat.trl import dpo as patches
from mnlaunch.compat.trl.metrics import diverting_metrics, record_metrics
from mnlaunch.data.splits import Rows
from mnlaunch.data.training_data import check_trls_rows
from mnlaunch.methods.dpo import DPO
from mnlaunch.training.trainers import reference
from mnlaunch.training.trainers.metric_means import MetricMeans
from mnlaunch.training.trainers.mixin import ParallelTrainer
from mnlaunch.training.trainers.trl_inputs import TRLInputs, data_options

_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


class DPOTrainer(trl.DPOTrainer, ParallelTrainer):
    """Takes the arguments of TRL's class, and `prepares_data`: whether mnlaunch tokenizes the rows in place of TRL.

    It adds two things. A step's loss and metrics are means over its pairs, however the ranks share them.
    And under DeepSpeed or FSDP2, the reference is split and sharded like the policy.
    """

    method_spec = DPO
    train_dataset: Rows
    eval_dataset: Rows | dict[str, Rows] | None

    def __init__(
        self,
        model: str | nn.Module,
        ref_model: nn.Module | None = None,
        args: trl.DPOConfig | None = None,
        *more: Any,
        prepares_data: bool = False,
        **kwargs: Any,
    ) -> None:
        self._trl_inputs: TRLInputs | None = None
        self._can_run_policy = False  # under DeepSpeed or FSDP2, it cannot before the engine has started
        with ExitStack() as loading:
            if isinstance(args, trl.DPOConfig):
                context = self.create_context(args)
                self._trl_inputs = TRLInputs(DPO, args, context, kwargs)
                loading.enter_context(self._trl_inputs.loading(model, prepares_data))
                if context.config.engine:
                    loading.enter_context(patches.without_model_hash())
            super().__init__(model, ref_model, args, *more, **kwargs)

        if self.checkpoint_manager:
            self._reference.shard_on_first_use(self.rank_context, self.args)
            if self.args.sync_ref_model:
                self.add_callback(reference.SyncReference(self._reference, self.model))

        self._has_batch_loss = self.aux_loss_enabled or DPO.has_batch_loss({"loss_type": list(self.loss_types)})
        self._means = {"train": MetricMeans(self.mesh), "eval": MetricMeans(self.mesh)}
        self._own_tokens = 0  # that this rank has trained on in the running step

    # The rows

    def _prepare_dataset(self, dataset: Rows, *arguments: Any) -> Rows:
        prepared = self._trl_inputs.prepared(dataset) if self._trl_inputs else None
        if prepared is None:
            processor, args, name = arguments
            prepared = super()._prepare_dataset(dataset, *arguments)
            options = data_options(args, DPO)
            check_trls_rows(
                dataset, prepared, processor, options, args.process_index, renders=True, evaluation=name != "train"
            )
        return prepared

    # The reference

    @cached_property
    def _reference(self) -> reference.ReferenceModel:
        return reference.ReferenceModel()

    @property
    def ref_model(self) -> nn.Module | None:
        """Under DeepSpeed or FSDP2, TRL's `__init__` finds None here, and so does not wrap the reference itself."""
        if self.checkpoint_manager is None:
            return self._reference.model
        return self._reference.sharded()

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        self._reference.replace(model)

    def prepare_second_models(self, checkpoint: Path | None) -> None:
        if checkpoint and self.args.sync_ref_model and self._trl_inputs:
            self._resume_reference(checkpoint / reference.FOLDER, self._trl_inputs)
        if self._can_run_policy:  # a second call of `train`
            return
        self._can_run_policy = True
        if self._reference.sharded() is not None:
            self.mesh.say("The reference is a frozen second model, on the policy's layout.")
        if self.precompute_ref_logps:
            self._precompute_all_sets()

    def _resume_reference(self, folder: Path, inputs: TRLInputs) -> None:
        if all(self.mesh.gather(folder.is_dir())):
            self._reference.replace(inputs.load_saved(str(folder), self.model.dtype))
        else:
            self.mesh.say(
                f"{folder.parent.name} holds no reference model, so the reference starts from its first weights."
            )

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
        results = []
        for start in range(0, len(dataset), batch_size * axis.size):
            own_start = start + axis.rank * batch_size
            rows = [dataset[min(index, last_row)] for index in range(own_start, own_start + batch_size)]
            batch = send_to_device(self.data_collator(rows), self.mesh.device)
            log_probs = torch.stack(self.compute_ref_log_probs(model, batch), dim=1)
            results.append(self.accelerator.gather(log_probs).float().cpu())
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)  # progress, to supervision

        columns = torch.cat(results)[: len(dataset)].unbind(1)
        dataset = dataset.remove_columns([column for column in _REFERENCE_COLUMNS if column in dataset.column_names])
        for column, values in zip(_REFERENCE_COLUMNS, columns, strict=True):
            dataset = dataset.add_column(column, values.tolist())
        return dataset

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A reference that follows the policy is a part of each checkpoint."""
        super().save_model(output_dir, _internal_call)
        is_resumable_checkpoint = _internal_call and not self.args.save_only_model
        if self.checkpoint_manager and self.args.sync_ref_model and is_resumable_checkpoint and output_dir:
            self._reference.save(Path(output_dir, reference.FOLDER), self.checkpoint_manager)

    # One step

    def mean_loss_weights(self, batches: list[Any]) -> list[int] | None:
        if not self.has_stock_steps:  # a script's own loss or loop keeps TRL's meaning
            return None
        counts = zip(batches, self.real_rows.of_step, strict=True)
        return [self._weight(batch, real_pairs, training=True) for batch, real_pairs in counts]

    def _weight(self, batch: dict[str, Tensor], real_pairs: int | None, training: bool) -> int:
        """How much a micro-batch counts: by its pairs, where one process would have them all in one batch.

        In an evaluation, and for a loss over the pairs of a micro-batch together, all count alike except padding.
        """
        pairs = len(batch["input_ids"]) // 2 if real_pairs is None else real_pairs
        if training and not self._has_batch_loss:
            return pairs
        return min(pairs, 1)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.has_stock_steps and self.accelerator.sync_gradients:  # the step's last micro-batch
            (tokens,) = self.mesh.sum_over_loss_axis([self._own_tokens])
            self._own_tokens = 0
            record_metrics(self, "train", self._means["train"].take(), round(tokens))
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.precompute_ref_logps and self.checkpoint_manager and not self._can_run_policy:
            # `evaluate` comes before `train`, so the rows lack the reference's columns.
            log_probs = self.compute_ref_log_probs(self.ref_model or model, inputs)
            inputs = {**inputs, **dict(zip(_REFERENCE_COLUMNS, log_probs, strict=True))}
        if not self.has_stock_steps:
            return super().compute_loss(model, inputs, *args, **kwargs)

        with self.accelerator.gathering("local"), diverting_metrics(self) as metrics:
            result = super().compute_loss(model, inputs, *args, **kwargs)
        training = self.model.training and self.is_in_train
        self._add_metrics(metrics, inputs, training)
        return self.real_rows.weighted(result)

    def _add_metrics(self, metrics: dict[str, float], batch: dict[str, Tensor], training: bool) -> None:
        weight = self._weight(batch, self.real_rows.current, training)
        tokens = metrics.pop("num_tokens")
        by_token = None
        if weight and training:
            self._own_tokens += int(tokens)
            if not self._has_batch_loss:
                by_token = _token_weights(batch["completion_mask"])
        self._means["train" if training else "eval"].add(metrics, weight, by_token)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.model.training and not self._means["eval"].is_empty:
            record_metrics(self, "eval", self._means["eval"].take())
        super().log(*args, **kwargs)


def _token_weights(completion_mask: Tensor) -> dict[str, int]:
    """The weights of the metrics that are means over tokens. The first half of a batch has the chosen completions."""
    chosen, rejected = (int(half.sum()) for half in completion_mask[:, 1:].chunk(2))
    return {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }
