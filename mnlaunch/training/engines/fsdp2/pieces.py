"""Where a rank's rows lie in the whole tensors, for torch's distributed checkpoint.

A checkpoint then has the model's own names and shapes, so any layout reads it, and so do torch's own tools. DTensor
could not describe these places: TP's shares are uneven, and a fused projection has one in each of its sections.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mnlaunch.training.model.tensor_parallel.splits import Split


@dataclass(frozen=True)
class Place:
    """Of a block in the whole tensor `name`."""

    name: str
    offsets: torch.Size
    whole_shape: torch.Size

    @property
    def key(self) -> str:
        return _key(self.name, self.offsets)


def _key(name: str, offsets: torch.Size) -> str:
    return f"{name}@{tuple(offsets)}"


@dataclass(frozen=True)
class Holding:
    """A rank holds the rows from `first_row` of its TP rank's part, which has `part_shape`."""

    part_shape: torch.Size
    first_row: int = 0
    split: Split | None = None
    tp_rank: int = 0

    @property
    def whole_shape(self) -> torch.Size:
        shape = list(self.part_shape)
        if self.split:
            shape[self.split.dim] = sum(self.split.sizes) * self.split.sections
        return torch.Size(shape)

    def blocks(self, name: str, rows: Tensor) -> Iterator[tuple[Place, Tensor]]:
        """Views that together are `rows`, each one block of the whole tensor."""
        corner = [self.first_row, *[0] * rows.ndim][: rows.ndim]
        if self.split is None:
            if rows.numel():
                yield Place(name, torch.Size(corner), self.whole_shape), rows
            return
        dim = self.split.dim
        start = -corner[dim]  # of the section, counted from the first entry that is held
        for section in self.split.slices(self.tp_rank):
            stop = start + section.stop - section.start
            begin, end = max(start, 0), min(stop, rows.shape[dim])
            if begin < end and rows.numel():
                corner[dim] = section.start + begin - start
                yield Place(name, torch.Size(corner), self.whole_shape), rows.narrow(dim, begin, end - begin)
            start = stop


Blocks = Mapping[Place, Tensor]


def state_dict_of(blocks: Blocks) -> dict[str, Tensor]:
    return {place.key: block for place, block in blocks.items()}


class SavePlanner(DefaultSavePlanner):
    """torch then shares out the blocks that several ranks hold, and checks that together they cover every tensor."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._places = list(blocks)

    def create_local_plan(self) -> SavePlan:
        items = []
        for place in self._places:
            block = self.state_dict[place.key]
            chunk = ChunkStorageMetadata(place.offsets, block.shape)
            data = TensorWriteData(chunk, TensorProperties(dtype=block.dtype), place.whole_shape)
            items.append(WriteItem(MetadataIndex(place.name, place.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[_key(index.fqn, index.offset)]


class LoadPlanner(DefaultLoadPlanner):
    def __init__(self, blocks: Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._places = list(blocks)

    def create_local_plan(self) -> LoadPlan:
        items = []
        for place in self._places:
            chunk = ChunkStorageMetadata(place.offsets, self.state_dict[place.key].shape)
            items += create_read_items_for_chunk_list(
                place.name, self.metadata.state_dict_metadata[place.name], [chunk]
            )
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[_key(index.fqn, index.offset)]
