"""Moves weights into DeepSpeed's shards and back out, one parameter at a time, so no device holds the full model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.utils import groups
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from mnlaunch.configs.deepspeed import zero_sizes
from mnlaunch.training.engines.layers import layers_of
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.experts import read_shard
from mnlaunch.training.model.tensor_parallel.splits import split_of

_PREFETCH_SLACK = 1.25  # a prefetch ends only with the weight that overfills its bucket


def fill_sizes(config: dict[str, Any], model: nn.Module) -> None:
    """Sets the ZeRO sizes that the config leaves out or at "auto", from this TP rank's slice of the model."""
    zero = config.get("zero_optimization", {})
    count = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
    for key, size in zero_sizes(count, zero.get("stage", 0)).items():
        if zero.get(key, "auto") == "auto":
            zero[key] = size


def small_layers(model: nn.Module, prefetched: int) -> list[nn.Module]:
    """The layers that ZeRO-3 may gather as one, since it fetches about that many elements ahead anyway.

    Only transformers' layers qualify: ZeRO-3 frees a module once its positional arguments have their gradients, and
    these always get their input that way.
    """
    layers: list[nn.Module] = []
    for layer in layers_of(model):
        size = sum(getattr(parameter, "ds_numel", 0) for parameter in layer.parameters())
        if isinstance(layer, GradientCheckpointingLayer) and size <= _PREFETCH_SLACK * prefetched:
            layers.append(layer)
    return layers


def is_unsharded(model: nn.Module) -> bool:
    """Whether a model has only plain parameters: ZeRO-3 has not sharded it as it was loaded, nor is it quantized."""
    return all(type(parameter) is nn.Parameter and not hasattr(parameter, "ds_id") for parameter in model.parameters())


def place(model: nn.Module, config: dict[str, Any], mesh: Mesh, dtype: torch.dtype) -> None:
    """Copies this rank's slices of a model, which TP may have split, to its device, and under ZeRO-3 shards them."""
    is_stage_3 = config.get("zero_optimization", {}).get("stage") == 3
    first_sharded: Any = None  # DeepSpeed gives a sharded parameter the method that shards further ones
    for parameter in model.parameters():
        parameter.data = read_shard(parameter).to(mesh.device, dtype, copy=True, memory_format=torch.contiguous_format)
        if split_of(parameter) is None:  # a script may have initialised it without a seed
            torch.distributed.broadcast(parameter.data, group=mesh.tp.group, group_src=0)
        if first_sharded is not None:
            first_sharded.convert_to_zero_parameters(param_list=[parameter])
        elif is_stage_3:
            _shard_first_parameter(parameter, config, mesh, dtype)
            first_sharded = parameter
    for buffer in model.buffers():
        buffer.data = buffer.data.to(mesh.device, copy=True)


def _shard_first_parameter(parameter: nn.Parameter, config: dict[str, Any], mesh: Mesh, dtype: torch.dtype) -> None:
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": config["zero_optimization"]}
    if "aio" in config:  # for offload to NVMe
        settings["aio"] = config["aio"]
    mpu = groups if mesh.tp.size > 1 else None
    module = nn.ParameterList([parameter])
    deepspeed.zero.Init(module, mesh.shard.group, config_dict_or_path=settings, dtype=dtype, mpu=mpu)


def forward_only(config: dict[str, Any]) -> dict[str, Any]:
    """The job's config for a model without an optimizer, where only stage 3 has anything to shard."""
    config = copy.deepcopy(config)
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    if config.get("zero_optimization", {}).get("stage") == 3:
        config["zero_optimization"].pop("offload_optimizer", None)
    else:
        config["zero_optimization"] = {"stage": 0}
    return config


@contextmanager
def no_gather_in_flight(engine: DeepSpeedEngine | None) -> Iterator[None]:
    """Inside, ZeRO-3 holds only its shards. Afterwards it gathers its persistent parameters again."""
    optimizer: Any = getattr(engine, "optimizer", None)
    is_stage_3 = hasattr(optimizer, "checkpoint_event_prologue")
    if is_stage_3:
        optimizer.checkpoint_event_prologue()
    yield
    if is_stage_3:
        optimizer.checkpoint_event_epilogue()


def gather_full(mesh: Mesh, keep: bool, value: torch.Tensor) -> torch.Tensor | None:
    """A collective that undoes ZeRO's sharding and TP's split. The ranks that `keep` the tensor get it on the CPU."""
    full = gather_on_device(mesh, value)
    return full.to("cpu", copy=True) if keep else None


def gather_on_device(mesh: Mesh, value: torch.Tensor) -> torch.Tensor:
    """The same, for every rank. The result may be the parameter's own memory."""
    with deepspeed.zero.GatheredParameters(value):
        split = split_of(value)
        if split:
            return all_gather(value.data, split, mesh.tp.group)
        return value.data.clone() if hasattr(value, "ds_id") else value.data  # ZeRO-3 frees what it has gathered


def gather_for_dora(model: nn.Module) -> None:
    """Tells ZeRO-3 of the weights that DoRA reads outside their own modules.

    ZeRO-3 notices such a read only if the weight is not gathered at the time, as small ones are after a resume. The
    recomputation of a checkpointed layer would then find it empty.
    """
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        for adapter, dora in layer.lora_magnitude_vector.items():
            weights = list(layer.get_base_layer().parameters())
            if adapter in layer.lora_A:
                weights.append(layer.lora_A[adapter].weight)
            for weight in weights:
                deepspeed.zero.register_external_parameter(dora, weight)
