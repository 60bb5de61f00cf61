"""TRL's DPOTrainer on any layout: a step's loss and metrics are means over its pairs, however the ranks share them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from mnlaunch.data.splits import Rows
from mnlaunch.data.training_data import check_trls_rows
from mnlaunch.methods.dpo import BATCH_LOSSES
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.reference import ReferenceTrainer
from mnlaunch.training.sampler import REAL_ROWS


class DPOTrainer(ReferenceTrainer):
    counts_real_rows = False  # for the loader that is being made; see MeshAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._means = {"train": _Means(), "eval": _Means()}
        self._tokens = 0  # that this rank has trained on in the running step
        self._scale = 1.0  # from a pass's weight to the factor on its loss

    def hook_prepare_dataset(self, dataset: Rows, *arguments: Any) -> Rows:
        prepared = self.prepared(dataset)
        if prepared is None:
            processor, args, name = arguments
            prepared = super().hook_prepare_dataset(dataset, *arguments)
            check_trls_rows(dataset, prepared, processor, args, renders=True, evaluation=name != "train")
        return prepared

    @cached_property
    def _weighs_passes(self) -> bool:
        """A script's own loss or loop keeps TRL's full batches, and TRL's way of gathering the metrics."""
        return self.has_stock_steps

    @cached_property
    def _is_per_pair(self) -> bool:
        """Otherwise the loss depends on which pairs share a pass, and all passes count alike, as in one process."""
        return not self.aux_loss_enabled and not BATCH_LOSSES & set(self.loss_types)

    def get_train_dataloader(self) -> DataLoader:
        return self._with_short_batches(super().get_train_dataloader)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        make = super().get_eval_dataloader
        if self.compute_metrics:  # the logits that it gets are gathered, in batches of one size
            return make(*args, **kwargs)
        return self._with_short_batches(lambda: make(*args, **kwargs))

    def _with_short_batches(self, make: Callable[[], DataLoader]) -> DataLoader:
        self.counts_real_rows = self._weighs_passes
        try:
            return make()
        finally:
            self.counts_real_rows = False

    def _weight(self, batch: Mapping[str, Tensor], training: bool) -> int:
        """It is 0 for a filler, which a rank gets when an epoch's rows have run out."""
        pairs = int(batch.get(REAL_ROWS, len(batch["input_ids"]) // 2))
        return pairs if training and self._is_per_pair else min(pairs, 1)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | None]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if self._weighs_passes and batches:
            (total,) = _summed([sum(self._weight(batch, training=True) for batch in batches)], self.mesh)
            self._scale = len(batches) * self.mesh.loss.size / total  # the Trainer and the engine divide by those two
        return batches, count

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self._weighs_passes:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        training = self.model.training and self.is_in_train
        weight = self._weight(inputs, training)
        inputs = {name: value for name, value in inputs.items() if name != REAL_ROWS}
        with self.local_metrics() as metrics:
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self._tokens += int(metrics.pop("num_tokens")) * bool(weight)
        by_token = _token_weights(inputs["completion_mask"]) if training and self._is_per_pair and weight else {}
        for name, value in metrics.items():
            self._means["train" if training else "eval"].add(name, value, by_token.get(name, weight))
        if not training:
            return result
        factor = weight * self._scale
        return (result[0] * factor, result[1]) if return_outputs else result * factor

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._weighs_passes and self.accelerator.sync_gradients:  # the step's last pass
            self.tokens_seen += round(_summed([self._tokens], self.mesh)[0])
            self._tokens = 0
            self.record_metrics("train", self._means["train"].take(self.mesh))
        return loss

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.model.training and self._means["eval"].sums:
            self.record_metrics("eval", self._means["eval"].take(self.mesh))
        super().log(*args, **kwargs)


def _token_weights(completion_mask: Tensor) -> dict[str, int]:
    """The metrics that are means over tokens. The first half of a batch has the chosen completions."""
    chosen, rejected = (int(half.sum()) for half in completion_mask[:, 1:].chunk(2))
    return {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }


def _summed(numbers: list[float], mesh: Mesh) -> list[float]:
    """Over the DP ranks."""
    return [sum(column) for column in zip(*mesh.exchange(numbers)[:: mesh.tp.size], strict=True)]


class _Means:
    """Weighted means of metrics, over passes and DP ranks."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, name: str, value: float, weight: int) -> None:
        self.sums[name] += value * weight
        self._weights[name] += weight

    def take(self, mesh: Mesh) -> dict[str, float]:
        """Called by every rank. The means since the last call."""
        names = list(self.sums)
        totals = _summed([*map(self.sums.pop, names), *map(self._weights.pop, names)], mesh)
        sums, weights = totals[: len(names)], totals[len(names) :]
        return {name: total / (weight or 1) for name, total, weight in zip(names, sums, weights, strict=True)}
