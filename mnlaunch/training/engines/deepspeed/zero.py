"""Moves weights into DeepSpeed's shards and back out, one parameter at a time, so no device holds the whole model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import groups

from mnlaunch.configs.deepspeed import zero_sizes
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.experts import read_shard
from mnlaunch.training.model.tensor_parallel.splits import split_of


def fill_sizes(config: dict[str, Any], model: Any, tp: int) -> None:
    """Derive the sizes that the config leaves out or at "auto" from this rank's part of the model."""
    zero = config.get("zero_optimization", {})
    count = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
    offloaded = zero.get("offload_param", {}).get("device", "none") != "none"
    for key, size in zero_sizes(count, zero.get("stage", 0), tp, offloaded).items():
        if zero.get(key, "auto") == "auto":
            zero[key] = size


def place(model: Any, config: dict[str, Any], mesh: Mesh, dtype: torch.dtype) -> None:
    """Copy this rank's part of a freshly split model to its device, and under ZeRO-3 shard it over the DP group."""
    sharder = None
    for parameter in model.parameters():
        parameter.data = read_shard(parameter).to(mesh.device, dtype, copy=True, memory_format=torch.contiguous_format)
        if split_of(parameter) is None:  # a script may have initialised it without a seed
            torch.distributed.broadcast(parameter.data, group=mesh.tp.group, group_src=0)
        if sharder is not None:
            sharder.convert_to_zero_parameters(param_list=[parameter])
        elif config.get("zero_optimization", {}).get("stage") == 3:
            first = torch.nn.ParameterList([parameter])
            settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": config["zero_optimization"]}
            settings |= {key: config[key] for key in ("aio",) if key in config}
            deepspeed.zero.Init(first, mesh.shard.group, config_dict_or_path=settings, dtype=dtype, mpu=groups)
            sharder = parameter
    for buffer in model.buffers():
        buffer.data = buffer.data.to(mesh.device, copy=True)


def forward_only(config: dict[str, Any]) -> dict[str, Any]:
    """The job's config for a model without an optimizer, where only stage 3 has anything to shard."""
    kept = {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
    zero = {key: value for key, value in config.get("zero_optimization", {}).items() if key != "offload_optimizer"}
    return copy.deepcopy({**kept, "zero_optimization": zero if zero.get("stage") == 3 else {"stage": 0}})


@contextmanager
def at_rest(engine: Any) -> Iterator[None]:
    """ZeRO-3 has no gather in flight inside, and gets its persistent parameters back afterwards."""
    sharded = hasattr(getattr(engine, "optimizer", None), "checkpoint_event_prologue")
    if sharded:
        engine.optimizer.checkpoint_event_prologue()
    yield
    if sharded:
        engine.optimizer.checkpoint_event_epilogue()


def gather_whole(mesh: Mesh, keep: bool, value: torch.Tensor) -> torch.Tensor | None:
    """Called by every rank. Those that `keep` it get the unsplit tensor on the CPU."""
    with deepspeed.zero.GatheredParameters(value):
        split = split_of(value)
        whole = all_gather(value.data, split, mesh.tp.group) if split else value.data
        return whole.to("cpu", copy=True) if keep else None
