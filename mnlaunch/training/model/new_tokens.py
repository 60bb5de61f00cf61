"""Gives a model embeddings for the tokens that a job adds to its tokenizer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mnlaunch.findings import Failure, Finding


def add_embeddings(model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Makes room for these token ids, which follow all others, and starts each at the mean of the earlier tokens.

    An embedding that has spare rows keeps its size. Nothing is random, so every rank, every layout and DPO's
    reference start alike. Under ZeRO-3 it is a collective.
    """
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    head = model.get_output_embeddings()
    for weight in (model.get_input_embeddings().weight, head.weight, head.bias):
        if weight is None:
            continue
        with torch.no_grad(), _gathered(weight):
            mean = weight[: min(ids)].mean(0, dtype=torch.float32)
            # Some layouts hold the weights in the files' dtype yet, and every dtype has this value exactly.
            weight[list(ids)] = mean.bfloat16().to(weight.dtype)


def _gathered(weight: Tensor) -> AbstractContextManager[None]:
    """`from_pretrained` may have sharded the weight for ZeRO-3. Changes inside then reach the shards."""
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([weight], modifier_rank=0)


def train_with_adapter(model: PreTrainedModel, peft_config: Any) -> None:
    """Has PEFT train copies of the embedding and the head, and save them with the adapter. Tied ones stay tied."""
    if model.config.is_encoder_decoder:
        message = "New tokens under LoRA need a copy of the embedding, and an encoder-decoder uses it in two places."
        raise Failure(Finding("model-unsupported", message, "remove use_peft, or the new tokens."))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [path.rpartition(".")[2] for path, module in model.named_modules() if module in (embedding, head)]
    peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or []), *names]))
    peft_config.ensure_weight_tying = embedding.weight is head.weight
