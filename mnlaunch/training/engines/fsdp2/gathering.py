"""Gathers the full weights for `save_pretrained`, one parameter at a time."""

from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mnlaunch.training.engines.fsdp2.sharding import IS_SCALAR, Sharder, local, rows_by_rank
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of


def gather_full(sharder: Sharder, keep: bool, spill_to: Path | None, value: Tensor) -> Tensor | None:
    """A collective that returns one full tensor on the CPU. See `ShardingEngine.full_weights` for the arguments."""
    full = gather_on_device(value, sharder, sharder.dtype) if isinstance(value, DTensor) else value.detach()
    if not keep:
        return None
    if spill_to:
        return _spilled(full.cpu(), spill_to)
    return full.to("cpu", copy=True)


def gather_on_device(parameter: Tensor, sharder: Sharder, dtype: torch.dtype) -> Tensor:
    """Undoes FSDP2's sharding, and then TP's split."""
    groups = sharder.groups
    shard = local(parameter).to(sharder.device, dtype if parameter.is_floating_point() else None)
    rows = rows_by_rank(parameter.shape[0], groups.shard.size())
    tp_slice = all_gather(shard, Split(0, rows), groups.shard)
    if hasattr(parameter, IS_SCALAR):
        return tp_slice[0]
    split = split_of(parameter)
    return all_gather(tp_slice, split, groups.tp) if split else tp_slice


def _spilled(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that is mapped from a deleted file, from which the kernel reads it back if host memory runs short."""
    if not tensor.numel():
        return tensor
    folder.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, prefix=".weights-") as file:
        file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
