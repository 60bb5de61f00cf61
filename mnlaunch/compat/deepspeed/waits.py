"""Leaves a DeepSpeed step one wait for the device: to read the gradient's norm, which decides whether to skip it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mnlaunch.compat.targets import Target
from mnlaunch.compat.torch.distributed import norms

_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
Target(f"{_STAGE_2}.step", uses="check_overflow compute_grad_norm scaled_global_norm is_invalid_grad_norm")
Target(f"{_STAGE_2}.scaled_global_norm", uses="averaged_gradients params_in_partition")
Target(f"{_STAGE_2}.independent_gradient_partition_epilogue", "", uses="synchronize")
Target(f"{_STAGE_3}._get_norm_groups")
Target(f"{_STAGE_3}.check_overflow")
Target("deepspeed.runtime.utils:is_invalid_grad_norm", "norm")


def gradient_norm(
    pairs: Iterable[tuple[nn.Parameter, Tensor]], tp_rank: int, groups: list[ProcessGroup | None], device: torch.device
) -> Tensor:
    """A collective that returns the norm on the CPU. It is infinite if any rank has a gradient that is not finite.

    Args:
        pairs: Parameters, each with what this rank holds of its gradient.
        tp_rank: This rank's place in its TP group. Only the first counts the parameters that TP replicates.
        groups: Those over which the gradient is divided. None is the world.
        device: This rank's.
    """
    counted = []
    copies = []
    for parameter, gradient in pairs:
        if tp_rank == 0 or is_model_parallel_parameter(parameter):
            counted.append(gradient)
        else:
            copies.append(gradient)
    square = torch.zeros((), dtype=torch.float64, device=device)
    if counted:
        square += norms(counted, torch.float64).square().sum()
    if copies:
        square += 0 * norms(copies, torch.float64).sum()
    for group in groups:
        dist.all_reduce(square, group=group)
    return square.cpu().sqrt().nan_to_num(nan=torch.inf, posinf=torch.inf)


def stop_timing(engine: DeepSpeedEngine) -> None:
    """The throughput timer waits for the device twice a micro-batch, though it may never print."""
    if engine.steps_per_print() in (None, math.inf):  # accelerate sets the latter
        engine.tput_timer.config.synchronized = False


def wait_once_a_step(engine: DeepSpeedEngine, tp_rank: int) -> None:
    """For stages 1 to 3. With an offloaded optimizer the host reads the gradients, and so must wait for them."""
    optimizer = engine.optimizer
    is_stage_3 = type(optimizer) is DeepSpeedZeroOptimizer_Stage3
    if not is_stage_3 and type(optimizer) is not DeepSpeedZeroOptimizer:  # some options bring a class of their own
        return
    if optimizer.offload_optimizer if is_stage_3 else optimizer.cpu_offload:
        return
    if engine.device.type == "cuda" and is_stage_3:
        stream = optimizer.reduce_and_partition_stream
        stream.synchronize = _stream_wait_for(stream)
    elif engine.device.type == "cuda" and optimizer.overlap_comm:
        _end_backward_without_wait(optimizer)

    # These two have norms of their own kinds.
    if engine.has_moe_layers or engine.optimizer_name() == "muon":
        return
    if is_stage_3:
        optimizer._get_norm_groups = lambda: [_norm_of(engine, optimizer.fp16_groups, tp_rank)]
    elif optimizer.compute_grad_norm:
        optimizer.scaled_global_norm = lambda: _norm_of(engine, optimizer.params_in_partition, tp_rank).float()
    else:
        return
    optimizer.check_overflow = lambda *_, **__: None  # the step is also skipped if the norm is not finite


def _norm_of(engine: DeepSpeedEngine, groups: list[list[nn.Parameter]], tp_rank: int) -> Tensor:
    pairs: list[tuple[nn.Parameter, Tensor]] = []
    for index, parameters in enumerate(groups):
        gradients = engine.optimizer.averaged_gradients[index]
        unpadded = (gradient for gradient in gradients if not getattr(gradient, "_zero_padding", False))
        pairs += zip(parameters, unpadded, strict=False)
    return gradient_norm(pairs, tp_rank, [None], engine.device)


def _stream_wait_for(stream: torch.cuda.Stream) -> Callable[..., None]:
    """A stand-in for a `synchronize`, which holds up the current stream and not the host."""
    return lambda *_: torch.cuda.current_stream().wait_stream(stream)


def _end_backward_without_wait(optimizer: Any) -> None:
    """Stages 1 and 2 wait for the entire device, where only their own stream need have finished."""
    finish = optimizer.independent_gradient_partition_epilogue
    accelerator = get_accelerator()

    def finish_on_stream() -> None:
        accelerator.synchronize = _stream_wait_for(optimizer.reduction_stream)
        try:
            finish()
        finally:
            del accelerator.synchronize

    optimizer.independent_gradient_partition_epilogue = finish_on_stream
