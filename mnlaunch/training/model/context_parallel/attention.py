"""Attention over tokens that lie on several ranks. `job/attention_shares.py` says who computes what."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mnlaunch.job.attention_shares import TokenShare, head_parts, head_shares, kv_copies, token_shares
from mnlaunch.training.mesh import Axis, to_device
from mnlaunch.training.model.kernels.attention import Varlen, one_by_one
from mnlaunch.training.model.tensor_parallel.collectives import with_backward


class _Block(NamedTuple):
    """The tokens and the heads that one rank attends with."""

    tokens: range
    heads: range


@dataclass(frozen=True)
class _Exchange:
    """An all-to-all between two arrangements of a tensor of [tokens, heads, head size].

    Attributes:
        held: Each rank's tokens outside attention, where it has all heads.
        blocks: What each rank needs inside attention. Those of keys and values may overlap.
        heads: All heads.
    """

    axis: Axis
    held: Sequence[range]
    blocks: Sequence[_Block]
    heads: int

    def to_blocks(self, held: Tensor) -> Tensor:
        return with_backward(held, self._send, self._send_back)

    def from_blocks(self, block: Tensor) -> Tensor:
        return with_backward(block, self._send_back, self._send)

    def _send(self, held: Tensor) -> Tensor:
        pieces = self._pieces(held)
        sizes = [piece.numel() for piece in pieces]
        sent = held.new_empty(sum(sizes))
        for piece, place in zip(pieces, sent.split(sizes), strict=True):
            place.view(piece.shape).copy_(piece)
        own = self.blocks[self.axis.rank]
        block = held.new_empty(len(own.tokens), len(own.heads), held.shape[2])
        dist.all_to_all_single(block.view(-1), sent, self._sizes_in(block), sizes, self.axis.group)
        return block

    def _send_back(self, block: Tensor) -> Tensor:
        """Where blocks overlap, they are added up, in fp32."""
        own_tokens = len(self.held[self.axis.rank])
        all_held = self.held[-1].stop * self.heads
        overlaps = sum(len(each.tokens) * len(each.heads) for each in self.blocks) > all_held
        held = block.new_zeros(own_tokens, self.heads, block.shape[2], dtype=torch.float32 if overlaps else None)
        pieces = self._pieces(held)
        sizes = [piece.numel() for piece in pieces]
        received = block.new_empty(sum(sizes))
        dist.all_to_all_single(received, block.contiguous().view(-1), sizes, self._sizes_in(block), self.axis.group)
        for piece, place in zip(pieces, received.split(sizes), strict=True):
            piece += place.view(piece.shape)
        return held.to(block.dtype)

    def _pieces(self, held: Tensor) -> list[Tensor]:
        """For each rank, a view of this rank's tokens in its block."""
        own = self.held[self.axis.rank]
        pieces = []
        for tokens, heads in self.blocks:
            common = _common(own, tokens)
            first = common.start - own.start
            pieces.append(held[first : first + len(common), heads.start : heads.stop])
        return pieces

    def _sizes_in(self, block: Tensor) -> list[int]:
        """How many numbers of this rank's block each rank holds."""
        tokens = self.blocks[self.axis.rank].tokens
        return [len(_common(tokens, held)) * block.shape[1] * block.shape[2] for held in self.held]


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class SharedAttention:
    """One micro-batch's attention, as a `Varlen` kernel that takes this rank's tokens. A call is a collective.

    Args:
        kernel: What computes a block.
        axis: The CP group.
        sizes: How many tokens each rank holds.
        bounds: Where each sequence starts among all tokens, and where the last one ends.

    Attributes:
        calls: How many layers have attended.
    """

    def __init__(self, kernel: Varlen, axis: Axis, sizes: Sequence[int], bounds: Sequence[int]) -> None:
        self.calls = 0
        self._kernel = kernel
        self._axis = axis
        self._held = [range(start, end) for start, end in pairwise([0, *accumulate(sizes)])]
        self._bounds = bounds
        self._token_shares: dict[tuple[int, int | None], list[TokenShare]] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _bounds: Tensor,
        _longest: int,
        window: int | None,
        dropout: float,
        scale: float | None,
    ) -> Tensor:
        self.calls += 1
        axis = self._axis
        heads = query.shape[1]
        parts = head_parts(heads, axis.size)
        copies = kv_copies(heads, key.shape[1], parts)
        if copies > 1:
            key = key.repeat_interleave(copies, dim=1)
            value = value.repeat_interleave(copies, dim=1)
        kv_heads = key.shape[1]

        by_tokens = self._shares(axis.size // parts, window)
        query_blocks = []
        kv_blocks = []
        for share in by_tokens:
            for own_heads, own_kv_heads in head_shares(heads, kv_heads, parts):
                query_blocks.append(_Block(share.queries, own_heads))
                kv_blocks.append(_Block(share.keys, own_kv_heads))
        queries = _Exchange(axis, self._held, query_blocks, heads)
        keys = _Exchange(axis, self._held, kv_blocks, kv_heads)

        own_bounds = by_tokens[axis.rank // parts].bounds
        longest = max(end - start for start, end in pairwise(own_bounds))
        bounds = torch.tensor(own_bounds, dtype=torch.int32)
        if self._kernel is not one_by_one:  # which reads them on the host
            bounds = to_device(bounds, query.device)
        blocks = (queries.to_blocks(query), keys.to_blocks(key), keys.to_blocks(value))
        return queries.from_blocks(self._kernel(*blocks, bounds, longest, window, dropout, scale))

    def _shares(self, parts: int, window: int | None) -> list[TokenShare]:
        if (parts, window) not in self._token_shares:
            self._token_shares[parts, window] = token_shares(self._bounds, parts, window)
        return self._token_shares[parts, window]
