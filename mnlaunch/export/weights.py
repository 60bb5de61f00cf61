"""Reads a model's weights one tensor at a time, and writes them one shard at a time."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from mnlaunch.artifacts.fingerprints import MODEL_WEIGHTS, weight_files
from mnlaunch.findings import Failure, Finding, listed


class StoredWeights:
    """The weights in a folder's files. A file is mapped only while one tensor is copied out of it.

    Attributes:
        meta: Each tensor on the meta device, which has its shape and dtype.
    """

    def __init__(self, folder: Path, names: Iterable[str] = MODEL_WEIGHTS) -> None:
        found = weight_files(folder, names)
        self.meta: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        shards = found[1:] or found  # the first of several files is their index
        for file in shards:
            try:
                tensors = load_state_dict(str(file), map_location="meta")
            except Exception as problem:  # safetensors, zipfile and pickle each have their own
                message = f"Cannot read these weights: {problem!s:.200}"
                fix = "restore the file, or fetch it again."
                raise Failure(Finding("export-failed", message, fix, file=str(file))) from None
            self.meta |= tensors
            self._files |= dict.fromkeys(tensors, file)
        if found[1:]:
            _check_index(found[0], self.meta)
        if not self.meta:
            fix = "give a model that `from_pretrained` loads."
            raise Failure(Finding("path-missing", "It holds no weights.", fix, file=str(folder)))

    def read(self, name: str) -> Tensor:
        """One tensor, in memory of its own."""
        file = self._files[name]
        if file.suffix != ".safetensors":
            return load_state_dict(str(file))[name].clone()
        with safe_open(file, "pt") as stored:
            return stored.get_tensor(name).clone()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Reads each tensor as it is asked for, with its key."""
        for name in self.meta:
            yield name, self.read(name)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most of its floating-point numbers."""
        counts: Counter[torch.dtype] = Counter()
        for tensor in self.meta.values():
            counts[tensor.dtype] += tensor.numel() if tensor.is_floating_point() else 0
        [(commonest, _count)] = counts.most_common(1)
        return commonest


def _check_index(index: Path, present: Container[str]) -> None:
    missing = [name for name in json.loads(index.read_bytes())["weight_map"] if name not in present]
    if missing:
        message = f"It lists tensors that no shard has: {listed(missing, 3)}."
        raise Failure(Finding("export-failed", message, "restore the shards.", file=str(index)))


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, limit: float, say: Callable[[str], None]
) -> int:
    """Writes safetensors files, and an index if there are several, under transformers' names.

    Args:
        tensors: Each key and tensor. Only one shard of them is held at a time.
        folder: Where to write.
        stem: The start of the files' names, such as "model".
        limit: The bytes of a shard. A larger tensor gets one to itself.
        say: Takes a line of progress.

    Returns:
        The bytes of all tensors.
    """
    shard: dict[str, Tensor] = {}
    written: list[list[str]] = []  # the keys in each shard
    total = 0
    held = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()
        say(f"Wrote shard {len(written)}: {total / 1e9:.2f} GB so far.")

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            flush()
            held = 0
        shard[name] = tensor.contiguous()
        held += tensor.nbytes
        total += tensor.nbytes
    flush()

    # A shard's name has the number of shards, which is known only now.
    count = len(written)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        file = f"{stem}.safetensors" if count == 1 else f"{stem}-{index + 1:05d}-of-{count:05d}.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if count > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")
    return total
