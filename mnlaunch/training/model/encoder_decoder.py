"""Lets TRL's SFT loss score an encoder-decoder, as TRL's `add_fused_lm_head` does for a decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from mnlaunch.training.loss import token_scores
from mnlaunch.training.model.tensor_parallel.marks import scoring_own_shard
from mnlaunch.training.sampler import IGNORED_LABEL


def add_scoring_head(model: PreTrainedModel) -> None:
    """Afterwards, `model(..., fused_lm_head=True)` returns the scores of the labels, and makes no logits."""
    model.forward = partial(_scoring_forward, model, model.forward)


def _scoring_forward(
    model: PreTrainedModel, forward: Callable[..., Any], *args: Any, fused_lm_head: bool = False, **inputs: Any
) -> Any:
    if not fused_lm_head:
        return forward(*args, **inputs)
    labels = inputs.pop("labels")
    mask = labels != IGNORED_LABEL
    head = model.get_output_embeddings()

    def score_labels(hidden: Tensor) -> Tensor:
        columns = token_scores(hidden.flatten(0, 1), head.weight, head.bias, labels.flatten())
        return torch.stack([column.float().view_as(mask) * mask for column in columns])

    # For this one call, the head returns the scores where the model expects its logits.
    logits_forward = head.forward
    head.forward = score_labels
    try:
        with scoring_own_shard(head):
            log_probs, entropy, _, _, is_top1 = forward(*args, **inputs).logits
    finally:
        head.forward = logits_forward
    return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=mask)
