"""Which shard of a tensor each TP rank holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Split:
    """Rank r holds sizes[r] entries of `dim`, from each of `sections` tensors that are fused along it.

    Fused tensors of unequal width, such as grouped queries, keys and values, count as `ratios` sections each.
    So `sections * sizes[r]` is always the size of a shard, and `widths` says what it is made of.
    """

    dim: int
    sizes: tuple[int, ...]
    sections: int = 1
    ratios: tuple[int, ...] = ()

    @classmethod
    def of_widths(cls, dim: int, widths: Sequence[Sequence[int]]) -> "Split":
        totals = [sum(sizes) for sizes in widths]
        ratios = tuple(total // math.gcd(*totals) for total in totals)
        sizes = tuple(size // ratios[0] for size in widths[0])
        return cls(dim, sizes, sum(ratios), ratios if max(ratios) > 1 else ())

    @property
    def widths(self) -> list[list[int]]:
        """For each fused tensor, the entries that each rank holds."""
        return [[size * ratio for size in self.sizes] for ratio in self._ratios]

    def start(self, rank: int) -> int:
        return sum(self.sizes[:rank])

    def slices(self, rank: int) -> list[slice]:
        """Where a rank's entries lie in the whole tensor."""
        slices, offset = [], 0
        for sizes in self.widths:
            start = offset + sum(sizes[:rank])
            slices.append(slice(start, start + sizes[rank]))
            offset += sum(sizes)
        return slices

    def take(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        parts = [whole.narrow(self.dim, own.start, own.stop - own.start) for own in self.slices(rank)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        by_section = zip(*map(self._sections, parts), strict=True)
        return torch.cat([piece for section in by_section for piece in section], self.dim)

    @property
    def _ratios(self) -> tuple[int, ...]:
        return self.ratios or (1,) * self.sections

    def _sections(self, shard: torch.Tensor) -> tuple[torch.Tensor, ...]:
        size = shard.shape[self.dim] // self.sections
        return tuple(shard.split([size * ratio for ratio in self._ratios], self.dim))


def split_of(parameter: torch.Tensor) -> Split | None:
    """None for a parameter that is replicated on every TP rank."""
    return getattr(parameter, "tp_split", None)
