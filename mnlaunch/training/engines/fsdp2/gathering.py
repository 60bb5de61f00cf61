"""Gathers the whole weights for `save_pretrained`, one parameter at a time."""

from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mnlaunch.training.engines.fsdp2.sharding import Sharder, local, rows_by_rank
from mnlaunch.training.model.tensor_parallel.collectives import all_gather
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of


def gather_whole(sharder: Sharder, keep: bool, folder: Path | None, value: Tensor) -> Tensor | None:
    """Called by every rank. Those that `keep` it get the tensor; with a `folder`, mapped from a file there."""
    whole = _gathered(value, sharder) if isinstance(value, DTensor) else value.detach()
    if not keep:
        return None
    return _mapped(whole.cpu(), folder) if folder else whole.to("cpu", copy=True)


def _gathered(parameter: DTensor, sharder: Sharder) -> Tensor:
    groups = sharder.groups
    rows = local(parameter).to(sharder.device, sharder.dtype if parameter.is_floating_point() else None)
    part = all_gather(rows, Split(0, rows_by_rank(parameter.shape[0], groups.shard.size())), groups.shard)
    if hasattr(parameter, "is_scalar"):
        return part[0]
    split = split_of(parameter)
    return all_gather(part, split, groups.tp) if split else part


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    """In a file that has no name, from which the kernel reads it back if host memory runs short."""
    if not tensor.numel():
        return tensor
    folder.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, prefix=".weights-") as file:
        file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
