"""Tells torch's distributed checkpoint where a rank's shards lie in the full tensors.

A checkpoint then has the model's own names and shapes, so any layout reads it, and so do torch's own tools. DTensor
could not describe these places: TP's slices are uneven, and a fused projection has one in each of its sections. So a
shard is cut into blocks, each of which is one rectangle of the full tensor.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mnlaunch.training.model.tensor_parallel.splits import Split


@dataclass(frozen=True)
class BlockPlace:
    """Where a block starts, on each dimension of the full tensor `name`."""

    name: str
    offsets: torch.Size
    full_shape: torch.Size

    @property
    def key(self) -> str:
        return _key(self.name, self.offsets)


Blocks = Mapping[BlockPlace, Tensor]


def _key(name: str, offsets: torch.Size | None) -> str:
    """A block's key in the state dict that torch is given."""
    return f"{name}@{tuple(offsets or ())}"


def state_dict_of(blocks: Blocks) -> dict[str, Tensor]:
    return {place.key: block for place, block in blocks.items()}


@dataclass(frozen=True)
class ShardExtent:
    """Which part of a full tensor a rank holds: TP takes a slice, and FSDP2 takes some rows of that slice.

    Attributes:
        slice_shape: Of the TP rank's slice.
        first_row: The first row of that slice that this rank holds.
        split: How TP slices the tensor. None if it does not.
        tp_rank: Which slice it is.
    """

    slice_shape: torch.Size
    first_row: int = 0
    split: Split | None = None
    tp_rank: int = 0

    @property
    def full_shape(self) -> torch.Size:
        shape = list(self.slice_shape)
        if self.split:
            shape[self.split.dim] = sum(self.split.sizes) * self.split.sections
        return torch.Size(shape)

    def blocks(self, name: str, shard: Tensor) -> Iterator[tuple[BlockPlace, Tensor]]:
        """Views that together are `shard`, each with its place in the full tensor `name`."""
        if not shard.numel():
            return
        offsets = [0] * shard.ndim
        if shard.ndim:
            offsets[0] = self.first_row
        if self.split is None:
            yield BlockPlace(name, torch.Size(offsets), self.full_shape), shard
            return

        # The slice is one piece of each section, end to end. `start` and `stop` count from the shard's first entry.
        dim = self.split.dim
        start = -offsets[dim]
        for piece in self.split.slices(self.tp_rank):
            stop = start + piece.stop - piece.start
            begin = max(start, 0)
            end = min(stop, shard.shape[dim])
            if begin < end:
                offsets[dim] = piece.start + begin - start
                yield BlockPlace(name, torch.Size(offsets), self.full_shape), shard.narrow(dim, begin, end - begin)
            start = stop


class SavePlanner(DefaultSavePlanner):
    """Offers this rank's blocks. torch shares out those that several ranks hold, and checks that none is missing."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._places = list(blocks)

    def create_local_plan(self) -> SavePlan:
        items = []
        for place in self._places:
            block = self.state_dict[place.key]
            chunk = ChunkStorageMetadata(place.offsets, block.shape)
            data = TensorWriteData(chunk, TensorProperties(dtype=block.dtype), place.full_shape)
            items.append(WriteItem(MetadataIndex(place.name, place.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[_key(index.fqn, index.offset)]


class LoadPlanner(DefaultLoadPlanner):
    """Asks for this rank's blocks. torch finds the saved ones that overlap each."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._places = list(blocks)

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for place in self._places:
            saved = self.metadata.state_dict_metadata[place.name]
            assert isinstance(saved, TensorStorageMetadata)
            chunk = ChunkStorageMetadata(place.offsets, self.state_dict[place.key].shape)
            items += create_read_items_for_chunk_list(place.name, saved, [chunk])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[_key(index.fqn, index.offset)]
