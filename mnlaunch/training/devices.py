"""Keeps a rank from training on the CPU because its GPU does not work."""

import os
import re

import torch

from mnlaunch.cluster.gpus import refuse_cpu_fallback
from mnlaunch.training.process import this_rank


def require_working_gpus(flags: list[str]) -> None:
    """Raises Failure if this machine has GPUs that torch cannot use, unless the user has asked for the CPU.

    torch takes a broken driver for no GPU, and a plain launch has no preflight to tell the two apart.
    """
    had_preflight = this_rank.heartbeat is not None
    if not (had_preflight or _asks_for_cpu(flags) or torch.cuda.is_available()):
        refuse_cpu_fallback(os.environ)


def _asks_for_cpu(flags: list[str]) -> bool:
    """By `accelerate launch --cpu`, or by the Trainer's own flag."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1"):
        return True
    return bool(re.search(r"--use[_-]cpu\b(?![ =](?i:false|no|0)\b)", " ".join(flags)))
