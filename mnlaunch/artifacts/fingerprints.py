"""Tells files apart by content, in a time that hardly grows with their size."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

# Checkpoints hold fingerprints, so a change to which blocks are read would make every input look changed.
BLOCK = 16 << 10
BYTES_PER_BLOCK = 32 << 20
MAX_BLOCKS = 256
MAX_HEADER = 100_000_000  # safetensors' own limit

WHOLE_BUDGET = 2 << 30  # for each of the model and the data
_BUFFER = 4 << 20

# In the order in which transformers looks for them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_VOCABULARIES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.spm")


@dataclass(frozen=True)
class Fingerprint:
    size: int
    sample: str
    whole: str | None = None  # of every byte, where that was affordable

    @classmethod
    def of_file(cls, path: Path, whole: bool) -> "Fingerprint":
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = _spread(size)
            if path.suffix == ".safetensors":
                starts += _in_each_tensor(file)
            sample = xxhash.xxh3_64()
            for start in sorted(set(starts)):
                file.seek(start)
                sample.update(file.read(BLOCK))
        return cls(size, sample.hexdigest(), checksum(path, 0, size) if whole else None)

    @classmethod
    def of_bytes(cls, content: bytes) -> "Fingerprint":
        return cls(len(content), xxhash.xxh3_64_hexdigest(content))

    def matches(self, other: "Fingerprint") -> bool:
        comparable = self.whole and other.whole
        return (self.size, self.sample) == (other.size, other.sample) and (not comparable or self.whole == other.whole)


def checksum(path: Path, start: int, length: int) -> str:
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(length, _BUFFER)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while length and (count := file.readinto(buffer[:length])):
            digest.update(buffer[:count])
            length -= count
    return digest.hexdigest()


def sha256_of(path: str | Path, advance: Callable[[int], None] | None = None) -> str:
    """The SHA-256 of a file's content, in hexadecimal.

    Args:
        path: The file.
        advance: Told of each further amount of bytes read, for a progress bar.
    """
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            if advance:
                advance(len(block))
    return digest.hexdigest()


def affordable(sizes: Mapping[str, int]) -> set[str]:
    """The files that are read whole: the smallest, as far as the budget goes."""
    chosen, left = set(), WHOLE_BUDGET
    for name in sorted(sizes, key=lambda name: (sizes[name], name)):
        left -= sizes[name]
        if left >= 0:
            chosen.add(name)
    return chosen


def _spread(size: int) -> list[int]:
    """Evenly spaced blocks, the first and the last among them."""
    last = max(size - BLOCK, 0)
    gaps = min(size // BYTES_PER_BLOCK + 2, MAX_BLOCKS - 1)
    return [last * index // gaps for index in range(gaps + 1)]


def _in_each_tensor(file: BinaryIO) -> list[int]:
    """The header, and each tensor's middle and end. Fine-tuning changes a tensor throughout, or not at all."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER:
        return []
    try:
        header = json.loads(file.read(length))
        spans = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
        points = [int(point) for begin, end in spans for point in ((begin + end) // 2, max(end - BLOCK, begin))]
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return []  # loading it will say what is wrong with it
    return [*range(0, length, BLOCK), *(8 + length + point for point in points if 0 <= point < 1 << 60)]


def weight_files(folder: Path, names: Iterable[str] = MODEL_WEIGHTS) -> list[Path]:
    """The files that transformers would load, with their index first if there is one."""
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    try:
        shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        return [first, *(folder / shard for shard in shards)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return [first]


def model_files(folder: Path) -> list[Path]:
    """What decides the model. A README, or the same weights in another format, may differ."""
    configs = [path for path in (folder / "config.json", folder / "adapter_config.json") if path.is_file()]
    code = sorted(path for pattern in ("modeling_*.py", "configuration_*.py") for path in folder.glob(pattern))
    return [*configs, *code, *weight_files(folder), *weight_files(folder, ADAPTER_WEIGHTS)]


def tokenizer_files(folder: Path) -> list[Path]:
    vocabulary = ("tokenizer.json",) if (folder / "tokenizer.json").is_file() else _VOCABULARIES
    patterns = (*_TOKENIZER_SETTINGS, *vocabulary, "tokenization_*.py")
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
