"""The precision that a Trainer's arguments ask for."""

import torch
from transformers import TrainingArguments

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def precision_of(args: TrainingArguments) -> str:
    """As a job's `precision` names it."""
    if args.bf16:
        return "bf16"
    if args.fp16:
        return "fp16"
    return "fp32"


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    """The dtype of the weights and activations in a forward pass."""
    return _DTYPES[precision_of(args)]
