"""Shards a model with `fully_shard`, one layer at a time, so that no rank holds all of it.

TP has already left each rank ordinary tensors, and a module only computes with gathered ones. So DTensors exist only
between forward passes, and never meet a matrix product, an embedding or a norm.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from mnlaunch.compat.accelerate.fsdp import mark_prepared
from mnlaunch.compat.torch import fsdp
from mnlaunch.training.engines.fsdp2.groups import Groups
from mnlaunch.training.engines.layers import layers_of
from mnlaunch.training.model.tensor_parallel.experts import read_shard
from mnlaunch.training.model.tensor_parallel.splits import split_of

IS_SCALAR = "is_scalar"  # the attribute of a parameter that was given a dimension, since FSDP2 refuses scalars


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded parameter, or of its gradient. They share its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rows_by_rank(rows: int, shards: int) -> tuple[int, ...]:
    """How many rows FSDP2 gives each rank: equal chunks, of which the last ones may be short or empty."""
    chunk = math.ceil(rows / shards)
    return tuple(min(chunk, max(rows - rank * chunk, 0)) for rank in range(shards))


def reshard(model: nn.Module) -> None:
    """Frees the gathered weights that a forward pass without a backward pass leaves in the modules."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gather_once(model: nn.Module) -> None:
    """With one shard, FSDP2 fails if it first gathers under `inference_mode`, as TRL runs a reward model."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
            module.reshard()


@contextmanager
def keeping_gathered(model: nn.Module) -> Iterator[None]:
    """Inside, a layer at stage 3 stays gathered from its first forward pass on."""
    layers = [module for module in model.modules() if isinstance(module, FSDPModule) and module is not model]
    for layer in layers:
        layer.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True, recurse=False)
            layer.reshard()


@dataclass(frozen=True)
class Sharder:
    """Applies `fully_shard` with one job's settings.

    Attributes:
        dtype: Of computing and of communication. Trained shards are kept in fp32, and frozen ones in this dtype.
        offloads: Whether the shards are kept in host memory.
    """

    groups: Groups
    device: torch.device
    dtype: torch.dtype
    offloads: bool

    def shard(self, model: nn.Module, reshards: bool) -> dict[Tensor, Tensor]:
        """Shards a model in place. Returns, for each parameter that it had, the one that has taken its place.

        With `reshards`, a layer's weights are freed after its forward pass, and gathered again for the backward pass.
        """
        before = dict(model.named_parameters())
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device, copy=True)
        for layer in layers_of(model):
            self._shard_module(layer, reshards)
        # The backward pass begins with the head, so a trained root would be gathered again at once.
        is_trained = any(parameter.requires_grad for parameter in before.values())
        self._shard_module(model, reshards and not is_trained)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        if is_peft_model(model):
            is_trained_by_parameter = {parameter: parameter.requires_grad for parameter in model.parameters()}
            model.register_forward_pre_hook(partial(_keep_trained, is_trained_by_parameter), prepend=True)
        fsdp.keep_identity(model, self.dtype)
        mark_prepared(model)
        return {before[name]: parameter for name, parameter in model.named_parameters()}

    def _shard_module(self, module: nn.Module, reshards: bool) -> None:
        """Shards those of the module's parameters that no inner module has sharded."""
        originals = {name: each for name, each in module.named_parameters() if not isinstance(each, DTensor)}
        for parameter in originals.values():
            self._move_to_device(parameter)
        _make_equal([each.data for each in originals.values() if split_of(each) is None], self.groups.tp)
        _make_equal([each.data for each in originals.values()], self.groups.replicate)

        half = None if self.dtype == torch.float32 else self.dtype
        precision = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=half)  # torch 2.16 would reduce in fp32
        offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu") if self.offloads else OffloadPolicy()
        mesh = self.groups.device_mesh
        unit = fully_shard(
            module, mesh=mesh, reshard_after_forward=reshards, mp_policy=precision, offload_policy=offload
        )
        if self.device.type == "cpu":
            fsdp.reduce_over_gloo(unit)
        elif self.groups.shard.size() == 1:  # NCCL before 2.29.7 can leave the end of a one-rank average unwritten
            unit.set_force_sum_reduction_for_comms(True)
        _carry_over_marks(module, originals)

    def _move_to_device(self, parameter: nn.Parameter) -> None:
        """Reads this TP rank's slice of a parameter, in the dtype that its shards will have."""
        dtype = None
        if parameter.is_floating_point():
            dtype = torch.float32 if parameter.requires_grad else self.dtype
        tp_slice = read_shard(parameter).to(self.device, dtype)
        if tp_slice.ndim == 0:
            tp_slice = tp_slice[None]
            setattr(parameter, IS_SCALAR, True)
        parameter.data = tp_slice.contiguous()


def _carry_over_marks(module: nn.Module, originals: dict[str, nn.Parameter]) -> None:
    """`fully_shard` has replaced the parameters. The new ones get the attributes and hooks that TP gave the old."""
    marked = []
    for name, original in originals.items():
        vars(module.get_parameter(name)).update(vars(original))
        original.data = original.new_empty(0)  # others may still refer to it, and must not keep its memory
        if vars(original) or fsdp.gradient_hooks(original):
            path, _, attribute = name.rpartition(".")
            marked.append((module.get_submodule(path), attribute, original))
    module.register_forward_pre_hook(partial(_mark_gathered, marked))


@torch.compiler.disable
def _mark_gathered(marked: list[tuple[nn.Module, str, nn.Parameter]], *_: object) -> None:
    """FSDP2 gathers into yet other parameters, which exist only from the first forward pass."""
    for module, attribute, original in marked:
        gathered = getattr(module, attribute)
        if not hasattr(gathered, "is_marked"):
            vars(gathered).update(vars(original), is_marked=True)
            for hook in fsdp.gradient_hooks(original):
                gathered.register_hook(hook)


def _keep_trained(is_trained: dict[nn.Parameter, bool], *_: object) -> None:
    """Restores `requires_grad` on the sharded parameters before a forward pass without gradients.

    PEFT freezes an adapter while it is disabled, and may then find gathered parameters to thaw in place of these.
    FSDP2 also decides in its first forward pass which parameters will get gradients.
    """
    if not torch.is_grad_enabled():
        for parameter, flag in is_trained.items():
            parameter.requires_grad_(flag)


def _make_equal(tensors: list[Tensor], group: ProcessGroup) -> None:
    """Gives the group its first rank's copy of each tensor, since a script may have drawn weights without a seed.

    Only tensors whose sums differ are sent, since the link may be slow.
    """
    if group.size() == 1 or not tensors:
        return
    sums = torch.stack([tensor.sum().double() for tensor in tensors])
    bounds = torch.stack([sums, -sums])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    for tensor, spread in zip(tensors, bounds.sum(0).tolist(), strict=True):
        if spread:
            dist.broadcast(tensor, group=group, group_src=0)
