"""TRL's DPOTrainer on any layout, with its reference model."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import trl
from torch import Tensor, nn

from mnlaunch.compat.trl.metrics import Unread, diverting_metrics, record_metrics
from mnlaunch.data.splits import Rows
from mnlaunch.data.training_data import check_trls_rows
from mnlaunch.methods.dpo import DPO
from mnlaunch.training.balance.forward import FORWARD, Part
from mnlaunch.training.trainers.metric_means import MetricMeans, Numbers
from mnlaunch.training.trainers.mixin import ParallelTrainer
from mnlaunch.training.trainers.precomputing import PrecomputesReference
from mnlaunch.training.trainers.trl_inputs import TRLInputs, data_options


class DPOTrainer(PrecomputesReference, trl.DPOTrainer, ParallelTrainer):
    """Takes the arguments of TRL's class, and `prepares_data`: whether mnlaunch tokenizes the rows in place of TRL.

    It adds two things. A step's loss and metrics are means over its pairs, however the ranks share them.
    And under DeepSpeed or FSDP2, the reference is split and sharded like the policy.
    """

    method_spec = DPO
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")
    precompute_ref_logps: bool
    _total_train_tokens: int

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
        with ExitStack() as loading:
            if isinstance(args, trl.DPOConfig):
                self._trl_inputs = TRLInputs(DPO, args, self.create_context(args), kwargs)
                loading.enter_context(self._trl_inputs.loading(model, prepares_data))
            super().__init__(model, ref_model, args, *more, **kwargs)

        self._means = {"train": MetricMeans(self.mesh), "eval": MetricMeans(self.mesh)}
        self._own_tokens = 0  # that this rank has trained on in the running step
        self._unlogged_means: list[Callable[[], dict[str, float]]] = []  # of each step since the last log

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

    def load_reference(self, folder: Path) -> nn.Module:
        if self._trl_inputs is None:
            return super().load_reference(folder)
        return self._trl_inputs.load_saved(str(folder), self.model.dtype)

    # One step

    @property
    def has_batch_loss(self) -> bool:
        return self.aux_loss_enabled or DPO.has_batch_loss({"loss_type": list(self.loss_types)})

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
        if training and not self.has_batch_loss:
            return pairs
        return min(pairs, 1)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.has_stock_steps and self.accelerator.sync_gradients:  # the step's last micro-batch
            self._total_train_tokens += self._tokens_of_step()
            if not self._means["train"].is_empty:
                self._unlogged_means.append(self._means["train"].start_taking())
        return loss

    def _tokens_of_step(self) -> int:
        if self.balanced_step:
            return self.balanced_step.tokens
        (tokens,) = self.mesh.sum_over_loss_axis([self._own_tokens])
        self._own_tokens = 0
        return round(tokens)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not self.has_stock_steps:
            return super().compute_loss(model, inputs, *args, **kwargs)

        part = inputs.pop(FORWARD, None)
        training = self.model.training and self.is_in_train
        with self.accelerator.gathering("unread" if part else "local"), diverting_metrics(self) as metrics:
            if part:
                result = self._loss_of_part(part, model, inputs, *args, **kwargs)
            else:
                result = super().compute_loss(model, inputs, *args, **kwargs)
        self._add_metrics(metrics, inputs, training)
        return self.real_rows.weighted(result)

    def _loss_of_part(self, part: Part, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """TRL would call the reference itself, on the padded batch. So it gets those scores as precomputed ones."""
        if self.reference_columns[0] not in inputs:
            reference = part.in_place_of(self.ref_model or self.model, role="reference")
            inputs = inputs | self._reference_scores(reference, inputs)
        precomputes = self.precompute_ref_logps
        self.precompute_ref_logps = True
        try:
            return super().compute_loss(_with_unread_logits(part.in_place_of(model)), inputs, *args, **kwargs)
        finally:
            self.precompute_ref_logps = precomputes

    def _add_metrics(self, metrics: dict[str, float], batch: dict[str, Tensor], training: bool) -> None:
        weight = self._weight(batch, self.real_rows.current, training)
        tokens = metrics.pop("num_tokens")
        by_token = None
        if weight and training:
            if not self.balanced_step:
                self._own_tokens += int(tokens)
            if not self.has_batch_loss:
                by_token = _token_weights(batch["completion_mask"])
        self._means["train" if training else "eval"].add(metrics, weight, by_token)

    def log(self, *args: Any, **kwargs: Any) -> None:
        for means in self._unlogged_means:
            record_metrics(self, "train", means(), self._total_train_tokens)
        self._unlogged_means = []
        # A script's loss may log in the middle of an evaluation, on one rank alone.
        has_evaluated = not self.model.training and not self.real_rows.is_evaluating
        if has_evaluated and not self._means["eval"].is_empty:
            record_metrics(self, "eval", self._means["eval"].take(), self._total_train_tokens)
        super().log(*args, **kwargs)


def _with_unread_logits(model: Callable[..., Any]) -> Any:
    def call(**inputs: Any) -> Any:
        outputs = model(**inputs)
        if inputs.get("fused_lm_head"):
            outputs.mean_logits = Unread.of(outputs.mean_logits)
        return outputs

    return call


def _token_weights(completion_mask: Tensor) -> Numbers:
    """The weights of the metrics that are means over tokens. The first half of a batch has the chosen completions."""
    chosen, rejected = (half.sum() for half in completion_mask[:, 1:].chunk(2))
    return {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }
