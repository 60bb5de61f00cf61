"""Resumes on another layout. Each rank reads its own slices out of the saved shards, and nothing is written.

A state is a flat buffer for each optimizer group and DP rank; a fragment says where a stretch of a parameter lies in
one. The rank fills the buffers of its fresh optimizer's `state_dict`, which DeepSpeed then loads as if it had saved it.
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
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.deepspeed.zero import at_rest
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of

_MASTER = "fp32"
_MOMENTS = ("exp_avg", "exp_avg_sq")
# Keys in DeepSpeed's files.
_INFO, _CUTS, _WIDTHS = "universal_checkpoint_info", "parameter_with_sub_params", "sub_param_shard_widths"
_ZERO3_KEYS = "fp32_flat_groups", "optimizer_state_dict"
_ZERO12_KEYS = "single_partition_of_fp32_groups", "base_optimizer_state"


@dataclass(frozen=True)
class Fragment:
    """`length` numbers of a TP rank's flattened parameter, from `start`, lie at `offset` in a buffer."""

    dp_rank: int
    group: int
    offset: int
    start: int
    length: int


Fragments = dict[str, list[Fragment]]


def zero3_fragments(groups: Sequence[Mapping[str, int]], dp: int) -> Fragments:
    """Each parameter is cut into dp equal stretches, the last ones padded. `groups` has their sizes."""
    fragments = {}
    for group, sizes in enumerate(groups):
        offset = 0
        for name, size in sizes.items():
            length = -(-size // dp)
            starts = enumerate(range(0, size, max(length, 1)))
            fragments[name] = [Fragment(rank, group, offset, at, min(length, size - at)) for rank, at in starts]
            offset += length
    return fragments


def zero12_fragments(by_dp_rank: Sequence[Sequence[Mapping[str, Sequence[int]]]]) -> Fragments:
    """Each group is one vector, cut into dp stretches. Given each DP rank's offsets and lengths, by group."""
    fragments: Fragments = defaultdict(list)
    starts: Counter[str] = Counter()
    for rank, groups in enumerate(by_dp_rank):
        for group, places in enumerate(groups):
            for name, (offset, length) in places.items():
                fragments[name].append(Fragment(rank, group, offset, starts[name], length))
                starts[name] += length
    return fragments


def _places(state: Mapping[str, Any]) -> list[dict[str, tuple[int, int]]]:
    return [{name: (at.start, at.numel) for name, at in group.items()} for group in state["param_slice_mappings"]]


def describe_splits(model: nn.Module) -> None:
    """DeepSpeed saves this with each checkpoint. It is in the form that its own converter reads too."""
    whole: list[str] = []
    by_cut: dict[tuple[Split, tuple[int, ...]], list[str]] = {}
    for name, parameter in model.named_parameters():
        split = split_of(parameter)
        names = by_cut.setdefault((split, _whole_shape(parameter)), []) if split else whole
        names.append(name)
    cuts, widths = [], {}
    for (split, shape), names in by_cut.items():
        sections = (*shape[: split.dim], tuple(map(sum, split.widths)), *shape[split.dim + 1 :])
        cuts.append({"patterns": [_pattern(names)], "shape": sections, "partition_dim": split.dim})
        widths[_pattern(names)] = split.widths
    info = {"universal_checkpoint_version": 0.4, _CUTS: cuts, _WIDTHS: widths}
    info["parameter_to_average_patterns"] = [_pattern(whole)]  # "replicated" would demand bit-equal copies
    setattr(model, _INFO, info)


def _pattern(names: list[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, names))})$"


def _whole_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    shape = list(getattr(parameter, "ds_shape", parameter.shape)) or [1]
    if split := split_of(parameter):
        shape[split.dim] = sum(split.sizes) * split.sections
    return tuple(shape)


def _part_shape(shape: Sequence[int], split: Split | None, tp_rank: int) -> torch.Size:
    return split.take(torch.empty(*shape, device="meta"), tp_rank).shape if split else torch.Size(shape)


class SavedState:
    """A checkpoint's fp32 weights and Adam moments. Its files are mapped, so only what is asked for is read."""

    def __init__(self, checkpoint: Path, manifest: Manifest) -> None:
        self._folder = checkpoint / (checkpoint / "latest").read_text().strip()
        self._stage, self._tp, self._dp = manifest["zero_stage"], manifest["tp"], manifest["dp"]
        self._names = manifest["parameters"]
        self._file = cache(self._load)
        self._fragments = cache(self._find_fragments)
        self.split = cache(self._find_split)

    def _load(self, ending: str) -> dict[str, Any]:
        """DeepSpeed's files are pickles. These are the run's own, from its output folder."""
        path = self._folder / ending
        path = path if path.exists() else path.with_name(f"bf16_{ending}")
        return dict(torch.load(path, map_location="cpu", weights_only=False, mmap=True))

    def model_file(self, tp_rank: int) -> dict[str, Any]:
        return self._file("zero_pp_rank_0_" * (self._stage == 3) + f"mp_rank_{tp_rank:02d}_model_states.pt")

    def _zero_state(self, tp_rank: int, dp_rank: int) -> dict[str, Any]:
        return self._file(f"zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt")["optimizer_state_dict"]

    def _find_split(self, name: str) -> Split | None:
        info = self.model_file(0)[_INFO] if self._tp > 1 else {_CUTS: []}
        for cut in info[_CUTS]:
            if re.match(pattern := cut["patterns"][0], name):
                return Split.of_widths(cut["partition_dim"], info[_WIDTHS][pattern])
        return None

    def _find_fragments(self, tp_rank: int) -> Fragments:
        if self._stage in (1, 2):
            return zero12_fragments([_places(self._zero_state(tp_rank, rank)) for rank in range(self._dp)])
        saved = self.model_file(tp_rank)
        if self._stage == 0:  # as one DP rank's, with a group for each parameter
            return zero3_fragments([{name: saved["module"][name].numel()} for name in self._names], 1)
        sizes = [{name: math.prod(shape) for name, shape in group.items()} for group in saved["param_shapes"]]
        return zero3_fragments(sizes, self._dp)

    def _buffer(self, tp_rank: int, fragment: Fragment, key: str) -> Tensor:
        if self._stage:
            state = self._zero_state(tp_rank, fragment.dp_rank)
            masters, adam = (state[name] for name in (_ZERO3_KEYS if self._stage == 3 else _ZERO12_KEYS))
            master = masters[fragment.group]
        else:
            saved = self.model_file(tp_rank)
            adam = saved["optimizer"].get("optimizer_state_dict", saved["optimizer"])
            masters = [master for group in saved["optimizer"].get("fp32_groups", ()) for master in group]
            master = masters[fragment.group] if masters else saved["module"][self._names[fragment.group]]
        if key == _MASTER:
            return master.detach().flatten()
        moments = adam["state"].get(fragment.group)  # none for a parameter that never had a gradient
        return moments[key].flatten() if moments else torch.zeros(()).expand(master.numel())

    def fits(self, name: str, shape: Sequence[int]) -> bool:
        split = self.split(name)
        if split and sum(split.sizes) * split.sections != shape[split.dim]:
            return False
        return sum(each.length for each in self._fragments(0).get(name, ())) == _part_shape(shape, split, 0).numel()

    def _part_rows(self, name: str, key: str, shape: Sequence[int], tp_rank: int, rows: Tensor) -> Tensor:
        """These rows, in rising order, of one saved TP rank's part."""
        row_shape = _part_shape(shape, self.split(name), tp_rank)[1:]
        first, last = int(rows[0]), int(rows[-1])
        start, stop = first * row_shape.numel(), (last + 1) * row_shape.numel()
        stretch = torch.empty(stop - start)
        for fragment in self._fragments(tp_rank)[name]:
            begin, end = max(start, fragment.start), min(stop, fragment.start + fragment.length)
            if begin < end:
                offset = fragment.offset + begin - fragment.start
                buffer = self._buffer(tp_rank, fragment, key)
                stretch[begin - start : end - start] = buffer.narrow(0, offset, end - begin)
        return stretch.view(last + 1 - first, *row_shape)[rows - first]

    def rows(self, name: str, key: str, shape: Sequence[int], rows: Tensor) -> Tensor:
        """These rows, in rising order, of the whole tensor."""
        split = self.split(name)
        if split is None:
            return self._part_rows(name, key, shape, 0, rows)
        if split.dim:
            return split.join([self._part_rows(name, key, shape, rank, rows) for rank in range(self._tp)])
        block = torch.empty(len(rows), *shape[1:])
        for rank in range(self._tp):
            held = split.take(torch.arange(shape[0]), rank).contiguous()
            if (wanted := torch.isin(rows, held)).any():
                block[wanted] = self._part_rows(name, key, shape, rank, torch.searchsorted(held, rows[wanted]))
        return block

    def stretch(self, name: str, key: str, parameter: nn.Parameter, tp_rank: int, fragment: Fragment) -> Tensor:
        """What `fragment` holds of a parameter as it is split now."""
        shape, split = _whole_shape(parameter), split_of(parameter)
        width = _part_shape(shape, split, tp_rank)[1:].numel()
        first, skipped = divmod(fragment.start, width)
        rows = torch.arange(shape[0])
        rows = split.take(rows, tp_rank) if split and split.dim == 0 else rows
        block = self.rows(name, key, shape, rows[first : -(-(fragment.start + fragment.length) // width)])
        block = split.take(block, tp_rank) if split and split.dim else block
        return block.flatten().narrow(0, skipped, fragment.length)


def trained_parameters(engine: DeepSpeedEngine) -> list[nn.Parameter]:
    """In the order in which a stage 0 optimizer numbers them."""
    if engine.zero_optimization():
        return [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    groups = getattr(engine.optimizer, "fp16_groups", None) or [g["params"] for g in engine.optimizer.param_groups]
    return [parameter for group in groups for parameter in group]


@torch.no_grad()
def load(engine: DeepSpeedEngine, mesh: Mesh, checkpoint: Path, manifest: Manifest) -> None:
    saved, optimizer, stage = SavedState(checkpoint, manifest), engine.optimizer, engine.zero_optimization_stage()
    parameters = {engine.param_names[parameter]: parameter for parameter in trained_parameters(engine)}
    if odd := [name for name, parameter in parameters.items() if not saved.fits(name, _whole_shape(parameter))]:
        message = f"{odd[0]} has another shape in {checkpoint}."
        raise Failure(Finding("checkpoint-mismatch", message, "resume with the model and the adapter that wrote it."))

    adam_groups = engine.basic_optimizer.param_groups
    if stage == 3:
        state = optimizer.state_dict()
        masters, adam = (state[key] for key in _ZERO3_KEYS)
        sizes = [{engine.param_names[each]: each.ds_numel for each in group} for group in optimizer.fp16_groups]
        fragments = zero3_fragments(sizes, mesh.shard.size)
    else:
        masters = [master for group in adam_groups for master in group["params"]]
        state = optimizer.state_dict() if stage else {}
        adam = state[_ZERO12_KEYS[1]] if stage else engine.basic_optimizer.state_dict()
        if stage:
            fragments = zero12_fragments(mesh.gather(_places(state))[mesh.tp.rank :: mesh.tp.size])
        else:
            fragments = zero3_fragments([{name: each.numel()} for name, each in parameters.items()], 1)

    # An integer step suits DeepSpeed's optimizers, and torch's turn it into the tensor that they need.
    adam["state"] = {
        group: {"step": manifest["optimizer_steps"], **{key: torch.zeros_like(master) for key in _MOMENTS}}
        for group, master in enumerate(masters)
    }
    dp_rank = mesh.shard.rank if stage else 0
    for name, parameter in parameters.items():
        for fragment in (each for each in fragments[name] if each.dp_rank == dp_rank):
            buffers = {**adam["state"][fragment.group], _MASTER: masters[fragment.group]}
            for key in (_MASTER, *_MOMENTS):
                target = buffers[key].view(-1).narrow(0, fragment.offset, fragment.length)
                target.copy_(saved.stretch(name, key, parameter, mesh.tp.rank, fragment))

    if stage:
        with at_rest(engine):
            optimizer.load_state_dict([state] * mesh.shard.size, load_from_fp32_weights=True)
    else:
        engine.basic_optimizer.load_state_dict(adam)
        for parameter, master in zip(parameters.values(), masters, strict=True):
            parameter.copy_(master)
    if stage in (1, 2):
        optimizer.update_lp_params()
    module = saved.model_file(0)["module"]
    for name, buffer in engine.module.named_buffers():  # such as a batch norm's statistics
        if name in module and module[name].shape == buffer.shape:
            buffer.copy_(module[name])
