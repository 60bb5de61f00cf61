"""`score_tokens`: per-token log-probabilities for a script's own loss, without the logits in memory."""

from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import nn
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head

from mnlaunch.compat.trl.scoring import score_heads_with
from mnlaunch.training.loss import token_scores
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import split_of


def score_tokens(model: nn.Module, temperature: float = 1.0, **inputs: Any) -> FusedCausalLMOutput:
    """Runs a causal language model, and scores each position's next label. It works in one plain process too.

    Under TP it is vocabulary-parallel, if the Trainer's class sets `splits_head = True`.

    Args:
        model: As `compute_loss` gets it.
        temperature: The logits are divided by it.
        inputs: The batch, with `labels`. They are not shifted, and -100 marks those that do not count.

    Returns:
        An object with `log_probs`, `entropy` and `label_mask`, each [rows, length - 1]. The first two have gradients,
        and are 0 where no label counts.
    """
    base = unwrapped(extract_model_from_parallel(model, keep_torch_compile=False))
    if split_of(base.get_output_embeddings().weight):
        score_heads_with(token_scores, applies_to=split_of)
    forward = base.forward
    add_fused_lm_head(base, temperature=temperature, outputs=("log_probs", "entropy"))
    try:
        return model(**inputs, fused_lm_head=True)
    finally:
        base.forward = forward
