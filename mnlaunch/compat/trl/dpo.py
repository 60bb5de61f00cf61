"""Patches and private names of TRL's DPO."""

from collections.abc import Iterator
from contextlib import contextmanager

from mnlaunch.compat.targets import Target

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
def without_model_hash() -> Iterator[None]:
    """TRL names its cache of log-probabilities by a hash of all weights, which it cannot read from shards."""
    stock = _HASH.get()
    _HASH.replace(lambda _model: None)
    try:
        yield
    finally:
        _HASH.replace(stock)
