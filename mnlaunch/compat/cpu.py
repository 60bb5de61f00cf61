"""Lets accelerate, transformers and DeepSpeed train together on CPUs. On GPUs none of this is applied."""

import contextlib
import os
from typing import Any

import psutil
import torch
import torch.distributed as dist

from mnlaunch.compat.targets import Target
from mnlaunch.compat.torch.distributed import reduce_scatter_single

_PREPARE_BACKEND = Target("accelerate.state:PartialState._prepare_backend", "cpu sagemaker_dp backend")
_BF16_AVAILABLE = Target("transformers.training_args:is_torch_bf16_gpu_available")
_SAVE_ON_CPU = Target("torch.autograd.graph:save_on_cpu.__init__", "pin_memory device_type")
Target("accelerate.state:PartialState.__init__", uses="_prepare_backend")
Target("deepspeed.ops:__compatible_ops__")
Target("deepspeed.comm.torch:TorchBackend.__init__", uses="reduce_scatter_function")


def wanted() -> bool:
    """Whether this process is a rank without a GPU."""
    return "LOCAL_RANK" in os.environ and not torch.cuda.is_available()


def start_gloo() -> None:
    """accelerate picks no backend for DeepSpeed without a GPU, and then takes each rank for a world of one."""
    _PREPARE_BACKEND.replace(_prepare_backend)


def _prepare_backend(*_: Any) -> tuple[str, Any]:
    from accelerate import DistributedType

    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        _prepare_deepspeed()
    return "gloo", DistributedType.MULTI_CPU


def _prepare_deepspeed() -> None:
    import deepspeed.ops
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed would spend a minute compiling a shared-memory all-reduce that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It also refuses fp16 on CPUs without fp16 instructions, though torch computes it on any.
    get_accelerator().is_fp16_supported = lambda: True


def allow_bf16() -> None:
    """transformers refuses bf16 without a GPU unless use_cpu is set, and use_cpu makes accelerate skip DeepSpeed."""
    _BF16_AVAILABLE.replace(lambda: True)


def allow_offloaded_activations() -> None:
    """transformers offloads checkpointed activations to pinned memory, which does not exist without a GPU."""
    if not _SAVE_ON_CPU.replaced:
        _SAVE_ON_CPU.wrap(lambda stock, _hooks, _args, _keywords: stock(pin_memory=False))


def tune() -> None:
    """Speeds up DeepSpeed's collectives over gloo."""
    from deepspeed.comm import comm

    # gloo's reduce-scatter is an all-reduce, and sends twice the bytes that it needs to.
    comm.cdb.reduce_scatter_function = reduce_scatter
    schedule_as_batch()


def schedule_as_batch() -> None:
    """Gives this process's threads Linux's batch policy, under which a thread that wakes waits for its turn.

    Otherwise gloo's socket thread takes the core from the thread that holds its lock, and spins.
    """
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError, AttributeError):
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def reduce_scatter(
    output: torch.Tensor, tensor: torch.Tensor, op: dist.ReduceOp, group: dist.ProcessGroup | None, async_op: bool
) -> dist.Work | None:
    """A reduce-scatter made of an all-to-all and a local sum."""
    if async_op or op != dist.ReduceOp.SUM:
        return reduce_scatter_single(output, tensor, op, group, async_op)
    received = torch.empty_like(tensor)
    dist.all_to_all_single(received, tensor, group=group)
    torch.sum(received.view(-1, *output.shape), 0, out=output)
    return None
