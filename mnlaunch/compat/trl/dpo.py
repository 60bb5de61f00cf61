"""Patches and private names of TRL's DPO."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from trl.trainer.dpo_trainer import DPOTrainer

from mnlaunch.compat.targets import Target

# A script that replaces one of these makes, counts or scores the batches its own way.
STEP_METHODS = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "prediction_step",
    "get_train_dataloader",
    "get_batch_samples",
    "_inner_training_loop",
    "_run_epoch",
)

_DPO = "trl.trainer.dpo_trainer:DPOTrainer"
_HASH = Target("trl.trainer.dpo_trainer:hash_module")
Target(f"{_DPO}.__init__", uses="ref_model hash_module _prepare_dataset _precompute_ref_logps aux_loss_enabled")
Target(f"{_DPO}._prepare_dataset", "dataset processing_class args dataset_name")
Target(f"{_DPO}._precompute_ref_logps", "dataset name batch_size")
Target(f"{_DPO}.compute_loss", uses="_compute_loss")
Target(f"{_DPO}._compute_loss", uses="ref_model gather gather_for_metrics _metrics _total_train_tokens")
Target(f"{_DPO}.compute_ref_log_probs", "model inputs")
Target(f"{_DPO}.log", uses="_metrics")


@contextmanager
def diverting_metrics(trainer: DPOTrainer) -> Iterator[dict[str, float]]:
    """Inside, TRL's loss adds nothing to the trainer's metrics. Afterwards, the dict has what it would have added."""
    diverted: dict[str, float] = {}
    recorded: dict[str, list[float]] = defaultdict(list)
    kept_metrics = trainer._metrics
    kept_tokens = trainer._total_train_tokens
    trainer._metrics = {"train": recorded, "eval": recorded}
    trainer._total_train_tokens = 0
    try:
        yield diverted
    finally:
        trainer._metrics = kept_metrics
        trainer._total_train_tokens = kept_tokens
    for name, values in recorded.items():
        diverted[name] = values[-1]


def record_metrics(trainer: DPOTrainer, mode: str, metrics: dict[str, float], new_tokens: int = 0) -> None:
    """Adds to what the trainer's next log of "train" or "eval" shows the mean of."""
    for name, value in metrics.items():
        trainer._metrics[mode][name].append(value)
    trainer._total_train_tokens += new_tokens
    trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]


@contextmanager
def without_model_hash() -> Iterator[None]:
    """TRL names its cache of log-probabilities by a hash of all weights, which it cannot read from shards."""
    stock = _HASH.get()
    _HASH.replace(lambda _model: None)
    try:
        yield
    finally:
        _HASH.replace(stock)
