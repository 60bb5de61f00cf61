"""Reads slices of the fp32 weights and Adam's moments out of a DeepSpeed checkpoint, whichever layout wrote it.

DeepSpeed saves each kind of state as flat buffers: one for each optimizer group on each rank. A `Fragment` says where
a chunk of a flattened parameter lies in one of them.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.compat.deepspeed.checkpoints import SAVED_CLASSES
from mnlaunch.training.checkpoint.unpickling import load_tensors
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of

# The kinds of state that a parameter has.
MASTER = "fp32"
MOMENTS = ("exp_avg", "exp_avg_sq")

# Keys in DeepSpeed's files.
_INFO = "universal_checkpoint_info"
_CUTS = "parameter_with_sub_params"
_WIDTHS = "sub_param_shard_widths"
ZERO3_MASTERS = "fp32_flat_groups"
ZERO3_ADAM = "optimizer_state_dict"
ZERO12_MASTERS = "single_partition_of_fp32_groups"
ZERO12_ADAM = "base_optimizer_state"


@dataclass(frozen=True)
class Fragment:
    """A chunk of one TP rank's flattened slice of a parameter.

    Attributes:
        dp_rank: The rank whose buffer holds the chunk.
        group: The optimizer group of that buffer.
        offset: Where the chunk starts in the buffer.
        start: Where it starts in the flattened parameter.
        length: How many numbers it has.
    """

    dp_rank: int
    group: int
    offset: int
    start: int
    length: int


Fragments = dict[str, list[Fragment]]  # by the parameter's name


def zero3_fragments(groups: Sequence[Mapping[str, int]], dp: int) -> Fragments:
    """ZeRO-3 cuts each parameter into `dp` equal chunks, and pads the last ones.

    Args:
        groups: For each optimizer group, the size of each of its parameters.
        dp: How many ranks share the state.
    """
    fragments: Fragments = {}
    for group, sizes in enumerate(groups):
        offset = 0
        for name, size in sizes.items():
            chunk = math.ceil(size / dp)
            fragments[name] = []
            for rank, start in enumerate(range(0, size, max(chunk, 1))):
                fragments[name].append(Fragment(rank, group, offset, start, min(chunk, size - start)))
            offset += chunk
    return fragments


def zero12_fragments(by_dp_rank: Sequence[Sequence[Mapping[str, Sequence[int]]]]) -> Fragments:
    """ZeRO-1 and 2 join a group's parameters into one vector, and cut that into dp chunks.

    Args:
        by_dp_rank: What `zero12_places` gives on each rank.
    """
    fragments: Fragments = defaultdict(list)
    starts: Counter[str] = Counter()
    for rank, groups in enumerate(by_dp_rank):
        for group, places in enumerate(groups):
            for name, (offset, length) in places.items():
                fragments[name].append(Fragment(rank, group, offset, starts[name], length))
                starts[name] += length
    return fragments


def zero12_places(state: Mapping[str, Any]) -> list[dict[str, tuple[int, int]]]:
    """For each group of one rank's ZeRO-1 or 2 state: each parameter's offset and length in that rank's buffer."""
    groups = []
    for mapping in state["param_slice_mappings"]:
        groups.append({name: (place.start, place.numel) for name, place in mapping.items()})
    return groups


def describe_splits(model: nn.Module) -> None:
    """Records on the model how TP has split each parameter.

    DeepSpeed saves the record with each checkpoint. It has the form that DeepSpeed's own converter reads too.
    """
    replicated: list[str] = []
    by_cut: dict[tuple[Split, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if split := split_of(parameter):
            by_cut[split, full_shape(parameter)].append(name)
        else:
            replicated.append(name)

    cuts = []
    widths = {}
    for (split, shape), names in by_cut.items():
        section_sizes = tuple(map(sum, split.widths))
        sectioned_shape = (*shape[: split.dim], section_sizes, *shape[split.dim + 1 :])
        cuts.append({"patterns": [_pattern(names)], "shape": sectioned_shape, "partition_dim": split.dim})
        widths[_pattern(names)] = split.widths
    info = {
        "universal_checkpoint_version": 0.4,
        _CUTS: cuts,
        _WIDTHS: widths,
        "parameter_to_average_patterns": [_pattern(replicated)],  # "replicated" would demand bit-equal copies
    }
    setattr(model, _INFO, info)


def _pattern(names: list[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, names))})$"


def full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """A parameter's shape before TP and ZeRO. A scalar counts as one row."""
    shape = list(getattr(parameter, "ds_shape", parameter.shape)) or [1]
    if split := split_of(parameter):
        shape[split.dim] = sum(split.sizes) * split.sections
    return tuple(shape)


def _slice_shape(shape: Sequence[int], split: Split | None, tp_rank: int) -> torch.Size:
    """The shape of one TP rank's slice of a tensor."""
    if split is None:
        return torch.Size(shape)
    return split.take(torch.empty(*shape, device="meta"), tp_rank).shape


def read_file(path: Path | str, mmap: bool = False) -> dict[str, Any]:
    """One of DeepSpeed's files, which are pickles. No code from it is run."""
    return load_tensors(path, SAVED_CLASSES, mmap)


class SavedState:
    """A checkpoint's fp32 weights and Adam moments. Its files are memory-mapped, so only what is asked for is read.

    In its methods, `name` is a parameter's, `shape` is that parameter's full shape, and `key` is `MASTER` or one of
    `MOMENTS`.
    """

    def __init__(self, checkpoint: Path, manifest: Manifest) -> None:
        self._folder = checkpoint / (checkpoint / "latest").read_text().strip()
        self._manifest = manifest
        self._stage = manifest.zero_stage
        self._file = cache(self._load)
        self._fragments = cache(self._find_fragments)
        self._split = cache(self._find_split)

    def fits(self, name: str, shape: Sequence[int]) -> bool:
        """Whether the checkpoint has this parameter, in this shape."""
        split = self._split(name)
        if split and sum(split.sizes) * split.sections != shape[split.dim]:
            return False
        saved_size = sum(fragment.length for fragment in self._fragments(0).get(name, ()))
        return saved_size == _slice_shape(shape, split, 0).numel()

    def read(self, name: str, key: str, parameter: nn.Parameter, tp_rank: int, fragment: Fragment) -> Tensor:
        """The numbers of a `fragment` of the present layout, in which `parameter` is `tp_rank`'s slice."""
        shape = full_shape(parameter)
        split = split_of(parameter)

        # Only the rows of the full tensor that the fragment touches are read.
        rows = torch.arange(shape[0])
        if split and split.dim == 0:
            rows = split.take(rows, tp_rank)
        row_size = _slice_shape(shape, split, tp_rank)[1:].numel()
        first_row, skipped = divmod(fragment.start, row_size)
        end_row = math.ceil((fragment.start + fragment.length) / row_size)
        block = self._full_rows(name, key, shape, rows[first_row:end_row])

        if split and split.dim > 0:
            block = split.take(block, tp_rank)
        return block.flatten().narrow(0, skipped, fragment.length)

    def steps(self, name: str) -> int:
        """How many steps Adam has taken for a parameter. It skips one that has no gradient, such as an idle tower's."""
        fragment = self._fragments(0)[name][0]
        _master, adam = self._master_and_adam(0, fragment)
        state = adam["state"].get(fragment.group)
        if not state:
            return 0
        return min(int(state.get("step", self._manifest.optimizer_steps)), self._manifest.optimizer_steps)

    def model_file(self, tp_rank: int) -> dict[str, Any]:
        """The file with a TP rank's buffers and shapes, and below stage 3 with its weights."""
        prefix = "zero_pp_rank_0_" if self._stage == 3 else ""
        return self._file(f"{prefix}mp_rank_{tp_rank:02d}_model_states.pt")

    def _zero_state(self, tp_rank: int, dp_rank: int) -> dict[str, Any]:
        return self._file(f"zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt")["optimizer_state_dict"]

    def _load(self, file_name: str) -> dict[str, Any]:
        path = self._folder / file_name
        if not path.exists():
            path = path.with_name(f"bf16_{file_name}")
        return read_file(path, mmap=True)

    def _find_split(self, name: str) -> Split | None:
        """How TP had split a parameter, by what `describe_splits` recorded."""
        if self._manifest.tp == 1:
            return None
        info = self.model_file(0)[_INFO]
        for cut in info[_CUTS]:
            pattern = cut["patterns"][0]
            if re.match(pattern, name):
                return Split.of_widths(cut["partition_dim"], info[_WIDTHS][pattern])
        return None

    def _find_fragments(self, tp_rank: int) -> Fragments:
        dp = self._manifest.dp * self._manifest.cp  # as DeepSpeed counts it
        if self._stage in (1, 2):
            return zero12_fragments([zero12_places(self._zero_state(tp_rank, rank)) for rank in range(dp)])
        saved = self.model_file(tp_rank)
        if self._stage == 0:  # it reads like ZeRO-3 on one rank, with a group for each parameter
            return zero3_fragments([{name: saved["module"][name].numel()} for name in self._manifest.parameters], 1)
        sizes = []
        for group in saved["param_shapes"]:
            sizes.append({name: math.prod(shape) for name, shape in group.items()})
        return zero3_fragments(sizes, dp)

    def _buffer(self, tp_rank: int, fragment: Fragment, key: str) -> Tensor:
        """The flat buffer that a saved fragment lies in."""
        master, adam = self._master_and_adam(tp_rank, fragment)
        if key == MASTER:
            return master.detach().flatten()
        moments = adam["state"].get(fragment.group)
        if not moments:  # the parameter never had a gradient
            return torch.zeros(()).expand(master.numel())
        return moments[key].flatten()

    def _master_and_adam(self, tp_rank: int, fragment: Fragment) -> tuple[Tensor, dict[str, Any]]:
        """The fp32 weights of a fragment's group, and the state dict of Adam on its rank."""
        if self._stage == 3:
            state = self._zero_state(tp_rank, fragment.dp_rank)
            return state[ZERO3_MASTERS][fragment.group], state[ZERO3_ADAM]
        if self._stage in (1, 2):
            state = self._zero_state(tp_rank, fragment.dp_rank)
            return state[ZERO12_MASTERS][fragment.group], state[ZERO12_ADAM]
        saved = self.model_file(tp_rank)
        adam = saved["optimizer"].get("optimizer_state_dict", saved["optimizer"])
        masters = [master for group in saved["optimizer"].get("fp32_groups", ()) for master in group]
        if masters:
            return masters[fragment.group], adam
        return saved["module"][self._manifest.parameters[fragment.group]], adam  # in fp32, there is no second copy

    def _full_rows(self, name: str, key: str, shape: Sequence[int], rows: Tensor) -> Tensor:
        """These rows, in rising order, of the full tensor."""
        split = self._split(name)
        tp_ranks = range(self._manifest.tp)
        if split is None:
            return self._slice_rows(name, key, shape, 0, rows)
        if split.dim > 0:  # every TP rank had a part of each row
            return split.join([self._slice_rows(name, key, shape, rank, rows) for rank in tp_ranks])
        block = torch.empty(len(rows), *shape[1:])
        for rank in tp_ranks:
            held = split.take(torch.arange(shape[0]), rank).contiguous()
            wanted = torch.isin(rows, held)
            if wanted.any():
                block[wanted] = self._slice_rows(name, key, shape, rank, torch.searchsorted(held, rows[wanted]))
        return block

    def _slice_rows(self, name: str, key: str, shape: Sequence[int], tp_rank: int, rows: Tensor) -> Tensor:
        """These rows, in rising order, of one saved TP rank's slice."""
        row_shape = _slice_shape(shape, self._split(name), tp_rank)[1:]
        first_row = int(rows[0])
        end_row = int(rows[-1]) + 1
        start = first_row * row_shape.numel()
        stop = end_row * row_shape.numel()
        numbers = torch.empty(stop - start)
        for fragment in self._fragments(tp_rank)[name]:
            begin = max(start, fragment.start)
            end = min(stop, fragment.start + fragment.length)
            if begin < end:
                offset = fragment.offset + begin - fragment.start
                buffer = self._buffer(tp_rank, fragment, key)
                numbers[begin - start : end - start] = buffer.narrow(0, offset, end - begin)
        return numbers.view(end_row - first_row, *row_shape)[rows - first_row]
