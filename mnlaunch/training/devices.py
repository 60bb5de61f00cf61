"""Keeps a rank from training on the CPU because its GPU does not work."""

import os

import torch

from mnlaunch.cluster.gpus import refuse_cpu_fallback


def require_working_gpus() -> None:
    """Raises Failure if this machine has GPUs that torch cannot use.

    torch takes a broken driver for no GPU, and a plain launch has no preflight to tell the two apart.
    """
    if not torch.cuda.is_available():
        refuse_cpu_fallback(os.environ)
