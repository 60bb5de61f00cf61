"""Which shard of a tensor each TP rank holds, and how a parameter records that it is such a shard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mnlaunch.training.mesh import Mesh


@dataclass(frozen=True)
class Split:
    """How one dimension of a tensor is divided among the ranks of a TP group.

    The tensor may fuse several along that dimension, such as an MLP's gate and up projections. A rank then holds its
    part of each. In every case, rank r's shard has `sections * sizes[r]` entries.

    Attributes:
        dim: The dimension that is divided.
        sizes: The entries that each rank holds of one section.
        sections: How many sections of equal width lie along `dim`.
        ratios: For fused tensors of unequal width, such as grouped queries, keys and values, how many sections each
            counts as. Empty if each is one section.
    """

    dim: int
    sizes: tuple[int, ...]
    sections: int = 1
    ratios: tuple[int, ...] = ()

    @classmethod
    def of_widths(cls, dim: int, widths: Sequence[Sequence[int]]) -> "Split":
        """The split in which rank r holds `widths[i][r]` entries of fused tensor i."""
        totals = [sum(sizes) for sizes in widths]
        section_width = math.gcd(*totals)
        ratios = tuple(total // section_width for total in totals)
        sizes = tuple(size // ratios[0] for size in widths[0])
        if max(ratios) == 1:
            return cls(dim, sizes, len(ratios))
        return cls(dim, sizes, sum(ratios), ratios)

    @property
    def widths(self) -> list[list[int]]:
        """For each fused tensor, the entries that each rank holds."""
        return [[size * ratio for size in self.sizes] for ratio in self._ratios]

    def start(self, rank: int) -> int:
        """Where a rank's entries begin within a section."""
        return sum(self.sizes[:rank])

    def slices(self, rank: int) -> list[slice]:
        """Where a rank's entries lie in the full tensor: one slice for each fused tensor."""
        slices = []
        offset = 0
        for sizes in self.widths:
            start = offset + sum(sizes[:rank])
            slices.append(slice(start, start + sizes[rank]))
            offset += sum(sizes)
        return slices

    def take(self, full: Tensor, rank: int) -> Tensor:
        """A rank's shard of the full tensor. It is a view, unless the tensor fuses several."""
        parts = [full.narrow(self.dim, own.start, own.stop - own.start) for own in self.slices(rank)]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, self.dim)

    def join(self, parts: list[Tensor]) -> Tensor:
        """The full tensor, from every rank's shard."""
        unfused_by_rank = [self._unfuse(shard) for shard in parts]
        pieces: list[Tensor] = []
        for pieces_of_one_tensor in zip(*unfused_by_rank, strict=True):
            pieces += pieces_of_one_tensor
        return torch.cat(pieces, self.dim)

    @property
    def _ratios(self) -> tuple[int, ...]:
        return self.ratios or (1,) * self.sections

    def _unfuse(self, shard: Tensor) -> tuple[Tensor, ...]:
        size = shard.shape[self.dim] // self.sections
        return tuple(shard.split([size * ratio for ratio in self._ratios], self.dim))


def mark_shard(parameter: Tensor, split: Split, mesh: Mesh) -> None:
    """Records on a parameter that it holds this rank's shard of `split`."""
    # With `tensor_model_parallel`, DeepSpeed's gradient norm counts every rank's shard.
    vars(parameter).update(tp_split=split, tp_mesh=mesh, tensor_model_parallel=True)


def split_of(parameter: Tensor) -> Split | None:
    """How TP has split a parameter. None for one that is replicated on every TP rank."""
    return getattr(parameter, "tp_split", None)


def mesh_of_shard(parameter: Tensor) -> Mesh:
    """The mesh over whose TP axis a parameter is split. The parameter must have a `split_of`."""
    return vars(parameter)["tp_mesh"]
