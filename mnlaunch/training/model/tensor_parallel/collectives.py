"""Collectives over a TP group, each paired with the one that carries its gradient.

`enter`, `leave`, `scatter` and `gather` are differentiable. The others are the plain collectives under them. Equal
shards that lie end to end in the full tensor travel as they are, with no copy on either side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mnlaunch.compat.torch.distributed import all_gather_single, reduce_scatter_single
from mnlaunch.training.model.tensor_parallel.splits import Split

Group: TypeAlias = ProcessGroup | None  # as a mesh's axis gives it
Collective = Callable[[Tensor], Tensor]
Pending = Callable[[], Tensor]  # waits for a collective, and returns its result


@dataclass(frozen=True)
class TokenSplit(Split):
    """The split of sequence parallelism, which lays a batch's rows end to end and divides their tokens.

    Of activations [rows, length, features], each rank holds [1, its tokens, features].
    """

    rows: int = 1


def enter(tensor: Tensor, group: Group, sequence: Split | None = None) -> Tensor:
    """Takes an input into a TP block. Each rank computes a part of its gradient, so the backward pass sums those.

    Args:
        sequence: How the input is split under sequence parallelism. It is then gathered.
    """
    if sequence is None:
        return _WithBackward.apply(tensor, _identity, partial(all_reduce, group=group))
    return _paired(tensor, all_gather, reduce_scatter, sequence, group)


def leave(tensor: Tensor, group: Group, sequence: Split | None = None) -> Tensor:
    """Takes a result out of a TP block, by summing the ranks' partial results in place.

    Args:
        sequence: Under sequence parallelism, the split of which each rank keeps its shard of the sum.
    """
    if sequence is None:
        return _WithBackward.apply(tensor, partial(all_reduce, group=group), _identity)
    return _paired(tensor, reduce_scatter, all_gather, sequence, group)


def scatter(full: Tensor, split: Split, group: Group) -> Tensor:
    """This rank's shard of a tensor that every rank has. The backward pass gathers the gradient."""
    return _paired(full, _copied_shard, all_gather, split, group)


def gather(shard: Tensor, split: Split, group: Group) -> Tensor:
    """The full tensor, for ranks that all go on to compute the same. Each keeps its shard of the gradient."""
    return _paired(shard, all_gather, local_shard, split, group)


def with_backward(tensor: Tensor, forward: Collective, backward: Collective) -> Tensor:
    """Runs one collective on a tensor, and another on its gradient."""
    return _WithBackward.apply(tensor, forward, backward)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the ranks. It is computed in place, so the caller gives the tensor up."""
    total = _to_overwrite(tensor)
    dist.all_reduce(total, group=group)
    return total


def all_gather(shard: Tensor, split: Split, group: Group) -> Tensor:
    """The full tensor. Collectives need equal shards, so the shorter ones travel padded."""
    sent = _padded(shard, split.dim, max(split.sizes) * split.sections)
    received = sent.new_empty(len(split.sizes), *sent.shape)
    all_gather_single(received.view(-1), sent.view(-1), group=group)
    if _lie_end_to_end(shard, split):
        full = received.view(_resized(shard, split.dim, sum(split.sizes)))
    else:
        sizes = [size * split.sections for size in split.sizes]
        full = split.join([received[rank].narrow(split.dim, 0, size) for rank, size in enumerate(sizes)])
    if isinstance(split, TokenSplit):
        return full.view(split.rows, -1, full.shape[-1])
    return full


def reduce_scatter(full: Tensor, split: Split, group: Group) -> Tensor:
    """This rank's shard of the sum over the ranks."""
    sent, received = _reduce_scatter_buffers(full, split)
    reduce_scatter_single(received.view(-1), sent.view(-1), group=group)
    return _unpadded(received, split, group)


def start_sum(full: Tensor, group: Group, sequence: Split | None) -> Pending:
    """Starts an all-reduce, or with `sequence` a reduce-scatter, and lets the device compute meanwhile."""
    if sequence is None:
        received = _to_overwrite(full)
        work = dist.all_reduce(received, group=group, async_op=True)
    else:
        sent, received = _reduce_scatter_buffers(full, sequence)
        work = reduce_scatter_single(received.view(-1), sent.view(-1), group=group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        if sequence is None:
            return received
        return _unpadded(received, sequence, group)

    return wait


def local_shard(full: Tensor, split: Split, group: Group) -> Tensor:
    """This rank's shard, with no communication. It may be a view."""
    return split.take(_as_split(full, split), dist.get_rank(group)).contiguous()


def _copied_shard(full: Tensor, split: Split, group: Group) -> Tensor:
    """This rank's shard as a copy. The backward pass keeps it, and a view would keep the full tensor alive."""
    shard = split.take(_as_split(full, split), dist.get_rank(group))
    return shard.clone(memory_format=torch.contiguous_format)


def _to_overwrite(tensor: Tensor) -> Tensor:
    overwritten = tensor.detach().contiguous()
    torch.autograd.graph.increment_version(overwritten)  # autograd then raises if it had saved the tensor
    return overwritten


def _as_split(full: Tensor, split: Split) -> Tensor:
    """The tensor in the shape that `split` refers to."""
    if isinstance(split, TokenSplit):
        return full.reshape(1, -1, full.shape[-1])
    return full


def _lie_end_to_end(tensor: Tensor, split: Split) -> bool:
    """Whether the shards are equal, and the full tensor's memory is one after the other."""
    are_equal = len(set(split.sizes)) == 1
    is_outermost = math.prod(tensor.shape[: split.dim]) == 1
    return are_equal and is_outermost and split.sections == 1


def _reduce_scatter_buffers(full: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    """What to send, and where to receive a shard that is padded to the longest."""
    full = _as_split(full, split)
    longest = max(split.sizes)
    if _lie_end_to_end(full, split):
        sent = full.contiguous()
    else:
        sent = torch.stack([_padded(shard, split.dim, longest) for shard in full.split(split.sizes, split.dim)])
    return sent, full.new_empty(_resized(full, split.dim, longest))


def _resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    """The tensor's shape, with `size` at `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    missing = size - tensor.shape[dim]
    if not missing:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(_resized(tensor, dim, missing))], dim)


def _unpadded(shard: Tensor, split: Split, group: Group) -> Tensor:
    return shard.narrow(split.dim, 0, split.sizes[dist.get_rank(group)]).contiguous()


class _WithBackward(torch.autograd.Function):
    """Runs one collective on a tensor, and another on its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.collective = backward
        return forward(tensor).detach()  # autograd would forbid changing a view in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient), None, None


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _paired(
    tensor: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor], split: Split, group: Group
) -> Tensor:
    forward = partial(forward, split=split, group=group)
    backward = partial(backward, split=split, group=group)
    return _WithBackward.apply(tensor, forward, backward)
