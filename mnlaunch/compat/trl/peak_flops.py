"""TRL's table of GPUs' peak rates. It is no `Target`, since a run must not stop for want of an MFU."""

import torch
from transformers import TrainingArguments


def peak_flops(device: torch.device, args: TrainingArguments) -> float | None:
    """Of dense products in the training precision. None for a CPU, and for a GPU that the table lacks."""
    if device.type != "cuda":
        return None
    from trl.trainer import utils

    look_up = getattr(utils, "get_peak_flops", None)
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    return look_up(torch.cuda.get_device_name(device), dtype) if look_up else None
