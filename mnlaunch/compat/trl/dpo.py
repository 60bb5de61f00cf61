"""Patches and private names of TRL's DPO."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trl.trainer.dpo_trainer import DPOTrainer

from mnlaunch.compat.targets import Target
from mnlaunch.compat.transformers.trainer import Hook

_DPO = "trl.trainer.dpo_trainer:DPOTrainer"
_STEP_METHODS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step"),
    *("get_train_dataloader", "get_batch_samples", "_inner_training_loop", "_run_epoch"),
)
_HASH = Target("trl.trainer.dpo_trainer:hash_module")
Target(f"{_DPO}.__init__", uses="ref_model hash_module _prepare_dataset _precompute_ref_logps aux_loss_enabled")
Target(f"{_DPO}.compute_loss", uses="_compute_loss")
Target(f"{_DPO}._compute_loss", uses="ref_model gather gather_for_metrics _metrics _total_train_tokens")
Target(f"{_DPO}.compute_ref_log_probs", "model inputs")
Target(f"{_DPO}.log", uses="_metrics")


class HookedDPOTrainer(DPOTrainer):
    hook_prepare_dataset: Any = Hook("dataset processing_class args dataset_name", of=_DPO)
    hook_precompute_ref_logps: Any = Hook("dataset name batch_size", of=_DPO)

    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    @property
    def has_stock_steps(self) -> bool:
        """Whether no script has replaced a method that makes, counts or scores the batches."""
        modules = [getattr(type(self), name).__module__ for name in _STEP_METHODS]
        return all(module.startswith(("mnlaunch.", "transformers.", DPOTrainer.__module__)) for module in modules)

    @contextmanager
    def local_metrics(self) -> Iterator[dict[str, float]]:
        """Inside, TRL's loss gathers and records nothing. What it yields then has this rank's metrics of that pass."""
        found: dict[str, float] = {}
        kept = self._metrics, self._total_train_tokens
        recorded: dict[str, list[float]] = defaultdict(list)
        self._metrics, self._total_train_tokens = {"train": recorded, "eval": recorded}, 0
        self.accelerator.gather = self.accelerator.gather_for_metrics = lambda tensor: tensor
        try:
            yield found
        finally:
            del self.accelerator.gather, self.accelerator.gather_for_metrics
            self._metrics, self._total_train_tokens = kept
        found |= {name: values[-1] for name, values in recorded.items()}

    def record_metrics(self, mode: str, metrics: dict[str, float]) -> None:
        """For the next log, which shows the mean of what was recorded."""
        for name, value in metrics.items():
            self._metrics[mode][name].append(value)
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]


@contextmanager
def without_model_hash() -> Iterator[None]:
    """TRL names its cache of log-probabilities by a hash of all weights, which it cannot read from shards."""
    stock = _HASH.get()
    _HASH.replace(lambda _model: None)
    try:
        yield
    finally:
        _HASH.replace(stock)
