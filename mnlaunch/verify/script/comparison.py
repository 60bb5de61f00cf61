"""Compares two runs of a script: all that their Trainers logged, and every model that they saved."""

import math
import os
import pickle
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mnlaunch.verify import parity
from mnlaunch.verify.script.plan import HUB, Logged, Plan, Record

# By kind. The gradient norm's and the learning rate's are relative, and so is that of any other logged value above 1.
LIMITS = {**parity.LIMITS, "learning_rate": 1e-6, "evaluation": 1e-4}

# Times; and TRL's statistics, which are means or extremes over micro-batches in one process too.
_NOT_COMPARED = re.compile(
    r"(runtime|_per_second|_time|flos|num_tokens|tokens_seen)$|^(eval_)?(epoch$|entropy$|clip_ratio/)"
)
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class Gap:
    """How far one value or tensor of the layout is from the reference's. Infinite if one of the two is missing."""

    kind: str
    size: float
    description: str

    @property
    def is_beyond_limit(self) -> bool:
        return self.size > LIMITS[self.kind]


@dataclass(frozen=True)
class Comparison:
    """The gaps between two runs, in the order in which the script came to them.

    Attributes:
        models: Where the script would have saved each model that was compared.
    """

    gaps: list[Gap]
    models: list[str]

    @classmethod
    def between(cls, run: Plan, reference: Plan) -> "Comparison":
        gaps = list(_logged_gaps(Record.read(run), Record.read(reference)))
        ours = _saved_models(run.files)
        theirs = _saved_models(reference.files)
        models = []
        for path in sorted(ours.keys() | theirs.keys()):
            our_weights = _read_weights(ours.get(path, []))
            their_weights = _read_weights(theirs.get(path, []))
            if our_weights or their_weights:
                models.append(_as_the_script_names_it(path))
                gaps += _weight_gaps(models[-1], our_weights, their_weights)
        return cls(gaps, models)

    @property
    def first_difference(self) -> Gap | None:
        return next((gap for gap in self.gaps if gap.is_beyond_limit), None)

    @property
    def largest(self) -> dict[str, float]:
        """The largest gap of each kind that the script has."""
        sizes: dict[str, float] = {}
        for gap in self.gaps:
            sizes[gap.kind] = max(gap.size, sizes.get(gap.kind, 0.0))
        return sizes


class _Place(NamedTuple):
    """Where a value was logged. `repeat` tells apart two evaluations at one step, or two trainings of one Trainer."""

    trainer: int
    step: int
    name: str
    repeat: int


def _kind_of(name: str, logged: Logged) -> str | None:
    """The kind of limit for a logged value. None if it is not compared."""
    is_summary = "train_runtime" in logged.values
    if is_summary or _NOT_COMPARED.search(name):
        return None
    if "loss" not in logged.values:
        return "evaluation"
    if name in ("loss", "grad_norm", "learning_rate"):
        return name
    if name == "reward" or (name.startswith("rewards/") and name in parity.comparable(logged.values)):
        return "rewards"
    return None


def _by_place(record: Record) -> dict[_Place, tuple[str | None, float]]:
    """Each logged value, with its kind. A step's rewards come before the loss that follows from them."""
    values = {}
    seen: Counter[tuple[int, int, str]] = Counter()
    for logged in record.logs:
        for name in sorted(logged.values, key=lambda name: not name.startswith("reward")):
            key = (logged.trainer, logged.step, name)
            values[_Place(*key, seen[key])] = (_kind_of(name, logged), logged.values[name])
            seen[key] += 1
    return values


def _logged_gaps(run: Record, reference: Record) -> Iterator[Gap]:
    ours = _by_place(run)
    theirs = _by_place(reference)

    def where(place: _Place) -> str:
        text = f"{place.name} at step {place.step}"
        if reference.trainers > 1:
            text += f" of the script's Trainer {place.trainer}"
        return text

    for place, (kind, their_value) in theirs.items():
        if kind is None:
            continue
        if place not in ours:
            yield Gap(kind, math.inf, f"{where(place)} is {their_value:.6g} in one process, and is not logged here")
            continue
        our_value = ours[place][1]
        description = f"{where(place)} is {their_value:.6g} in one process, and {our_value:.6g} here"
        yield Gap(kind, _relative_gap(kind, our_value, their_value), description)
    for place in ours:
        if place.name == "loss" and place not in theirs:
            yield Gap("loss", math.inf, f"{where(place)} is logged here, and one process does not take that step")


def _relative_gap(kind: str, ours: float, theirs: float) -> float:
    if ours == theirs or (math.isnan(ours) and math.isnan(theirs)):
        return 0.0
    if not math.isfinite(ours) or not math.isfinite(theirs):
        return math.inf
    if kind in ("grad_norm", "learning_rate") and theirs:
        return abs(ours - theirs) / abs(theirs)
    return abs(ours - theirs) / max(1.0, abs(theirs))


def _saved_models(files: Path) -> dict[Path, list[Path]]:
    """The files of each model, by its path under `files`. Checkpoints are left out: an engine has its own format."""
    models: dict[Path, list[Path]] = {}
    for file in sorted(files.rglob("*")):
        path = file.relative_to(files)
        is_in_checkpoint = any(re.fullmatch(r"checkpoint-\d+", part) for part in path.parts[-3:-1])
        is_replaced = path.match("mnlaunch/replaced-*/*")  # one process would have written over it
        if file.suffix not in _WEIGHT_FILES or is_in_checkpoint or is_replaced or not file.is_file():
            continue
        is_saved_as_folder = re.fullmatch(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors", file.name)
        models.setdefault(path.parent if is_saved_as_folder else path, []).append(file)
    return models


def _as_the_script_names_it(path: Path) -> str:
    if path.is_relative_to(HUB):
        return f"{path.relative_to(HUB)} on the hub"
    real = "/" / path
    return os.path.relpath(real) if real.is_relative_to(Path.cwd()) else str(real)


def _read_weights(files: list[Path]) -> dict[str, Tensor]:
    """The tensors in these files. One that is not a state dict, such as training_args.bin, has none."""
    weights: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                content = load_file(file)
            else:
                content = torch.load(file, map_location="cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
            continue
        weights |= _tensors_in(content, "")
    return weights


def _tensors_in(content: object, name: str) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {name or "the tensor": content}
    tensors: dict[str, Tensor] = {}
    if isinstance(content, dict):
        for key, value in content.items():
            tensors |= _tensors_in(value, f"{name}.{key}" if name else str(key))
    return tensors


def _weight_gaps(model: str, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Iterator[Gap]:
    if not ours or not theirs:
        yield Gap("weights", math.inf, f"{model} is saved only {'here' if ours else 'in one process'}")
        return
    for name, size in sorted(parity.weight_gaps(ours, theirs).items()):
        if name not in ours or name not in theirs:
            problem = f"is saved only {'here' if name in ours else 'in one process'}"
        elif ours[name].shape != theirs[name].shape:
            problem = f"has the shape {list(theirs[name].shape)} in one process, and {list(ours[name].shape)} here"
        else:
            problem = f"differs by {size:.1e}"
        yield Gap("weights", size, f"{name} in {model} {problem}")
