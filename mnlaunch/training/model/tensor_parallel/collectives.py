"""Collectives over a TP group, each paired with the one that carries its gradient.

Equal shards that lie end to end in the whole tensor travel as they are, with no copy on either side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.distributed import ProcessGroup

from mnlaunch.compat.torch.distributed import all_gather_single, reduce_scatter_single
from mnlaunch.training.model.tensor_parallel.splits import Split

Collective = Callable[[Tensor], Tensor]
Pending = Callable[[], Tensor]  # waits for a collective, and returns its result


@dataclass(frozen=True)
class TokenSplit(Split):
    """Of activations [rows, length, features], each rank holds [1, its tokens, features]: the rows lie end to end."""

    rows: int = 1


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """In place: the caller gives the tensor up."""
    total = _to_overwrite(tensor)
    dist.all_reduce(total, group=group)
    return total


def all_gather(shard: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    """Collectives want equal shards, so the shorter ones travel padded."""
    sent = _padded(shard, split.dim, max(split.sizes) * split.sections)
    received = sent.new_empty(len(split.sizes), *sent.shape)
    all_gather_single(received.view(-1), sent.view(-1), group=group)
    if _lie_end_to_end(shard, split):
        whole = received.view(_resized(shard, split.dim, sum(split.sizes)))
    else:
        sizes = [size * split.sections for size in split.sizes]
        whole = split.join([received[rank].narrow(split.dim, 0, size) for rank, size in enumerate(sizes)])
    return whole.view(split.rows, -1, whole.shape[-1]) if isinstance(split, TokenSplit) else whole


def reduce_scatter(whole: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    sent, received = _reduce_scatter_buffers(whole, split)
    reduce_scatter_single(received.view(-1), sent.view(-1), group=group)
    return _unpadded(received, split, group)


def start_sum(whole: Tensor, group: ProcessGroup, sequence: Split | None) -> Pending:
    """Starts the all-reduce, or with `sequence` the reduce-scatter, and lets the device compute meanwhile."""
    if sequence is None:
        received = _to_overwrite(whole)
        work = dist.all_reduce(received, group=group, async_op=True)
    else:
        sent, received = _reduce_scatter_buffers(whole, sequence)
        work = reduce_scatter_single(received.view(-1), sent.view(-1), group=group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return received if sequence is None else _unpadded(received, sequence, group)

    return wait


def local_shard(whole: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    return split.take(_as_split(whole, split), dist.get_rank(group)).contiguous()


def _kept_shard(whole: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    """The backward pass keeps it, and a view would keep the whole tensor."""
    shard = split.take(_as_split(whole, split), dist.get_rank(group))
    return shard.clone(memory_format=torch.contiguous_format)


def _to_overwrite(tensor: Tensor) -> Tensor:
    overwritten = tensor.detach().contiguous()
    torch.autograd.graph.increment_version(overwritten)  # autograd then raises if it had saved the tensor
    return overwritten


def _as_split(whole: Tensor, split: Split) -> Tensor:
    return whole.reshape(1, -1, whole.shape[-1]) if isinstance(split, TokenSplit) else whole


def _lie_end_to_end(tensor: Tensor, split: Split) -> bool:
    return len(set(split.sizes)) == 1 and split.sections == 1 and math.prod(tensor.shape[: split.dim]) == 1


def _reduce_scatter_buffers(whole: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    whole, longest = _as_split(whole, split), max(split.sizes)
    if _lie_end_to_end(whole, split):
        sent = whole.contiguous()
    else:
        sent = torch.stack([_padded(shard, split.dim, longest) for shard in whole.split(split.sizes, split.dim)])
    return sent, whole.new_empty(_resized(whole, split.dim, longest))


def _resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    missing = size - tensor.shape[dim]
    return (
        torch.cat([tensor, tensor.new_zeros(_resized(tensor, dim, missing))], dim) if missing else tensor.contiguous()
    )


def _unpadded(shard: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    return shard.narrow(split.dim, 0, split.sizes[dist.get_rank(group)]).contiguous()


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.collective = backward
        return forward(tensor).detach()  # autograd would forbid changing a view in place

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient), None, None


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def enter(tensor: Tensor, group: ProcessGroup, sequence: Split | None = None) -> Tensor:
    """Into a region, where each rank computes a part of the gradient. `sequence`: the input arrives split."""
    if sequence is None:
        return _WithBackward.apply(tensor, _identity, partial(all_reduce, group=group))
    return _along(tensor, all_gather, reduce_scatter, sequence, group)


def leave(tensor: Tensor, group: ProcessGroup, sequence: Split | None = None) -> Tensor:
    """Out of a region, summing the ranks' partial results in place. `sequence`: each keeps its shard of the sum."""
    if sequence is None:
        return _WithBackward.apply(tensor, partial(all_reduce, group=group), _identity)
    return _along(tensor, reduce_scatter, all_gather, sequence, group)


def scatter(whole: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    return _along(whole, _kept_shard, all_gather, split, group)


def gather(shard: Tensor, split: Split, group: ProcessGroup) -> Tensor:
    return _along(shard, all_gather, local_shard, split, group)


def _along(
    tensor: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor], split: Split, group: ProcessGroup
) -> Tensor:
    return _WithBackward.apply(
        tensor, partial(forward, split=split, group=group), partial(backward, split=split, group=group)
    )
