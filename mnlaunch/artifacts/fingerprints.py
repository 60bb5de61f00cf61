"""Hashes files, and finds those that decide a model or a tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

# Checkpoints hold fingerprints, so a change to which blocks are read would make every input look changed.
BLOCK = 16 << 10
BYTES_PER_BLOCK = 32 << 20
MAX_BLOCKS = 256
MAX_HEADER = 100_000_000  # safetensors' own limit
PIECE_BYTES = 2 << 30  # a larger file is hashed in pieces, which several threads and ranks can read at once

THREADS = 4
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
    """What identifies a file's content. Checkpoints store these fields.

    Attributes:
        size: Its bytes.
        sample: A hash of blocks from all over it, and from each tensor of a safetensors file. It is ready at once.
        whole: A hash of every byte. None until it has been read, and for large files in checkpoints of release 0.1.
    """

    size: int
    sample: str
    whole: str | None = None

    @classmethod
    def of_file(cls, path: Path, whole: bool) -> "Fingerprint":
        """Reads a file's sample, and with `whole` all of it too."""
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = _spread(size)
            if path.suffix == ".safetensors":
                starts += _in_each_tensor(file)
            sample = xxhash.xxh3_64()
            for start in sorted(set(starts)):
                file.seek(start)
                sample.update(file.read(BLOCK))
        return cls(size, sample.hexdigest(), full_hash(path) if whole else None)

    @classmethod
    def of_bytes(cls, content: bytes) -> "Fingerprint":
        return cls(len(content), xxhash.xxh3_64_hexdigest(content))

    def matches(self, other: "Fingerprint") -> bool:
        """Whether both stand for the same content, as far as both have read it."""
        if self.size != other.size or self.sample != other.sample:
            return False
        if self.whole and other.whole:
            return self.whole == other.whole
        return True


def checksum(path: Path, start: int, length: int) -> str:
    """The XXH3 hash of `length` bytes of a file from `start` on, or of those up to its end."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(length, _BUFFER, os.fstat(file.fileno()).st_size + 1)))
        file.seek(start)
        while length:
            count = file.readinto(buffer[:length])
            if not count:
                break
            digest.update(buffer[:count])
            length -= count
    return digest.hexdigest()


def piece_starts(size: int) -> range:
    """The offset of each piece of a file of this size. An empty file has one piece."""
    return range(0, max(size, 1), PIECE_BYTES)


def piece_hash(path: Path, start: int) -> str:
    return checksum(path, start, PIECE_BYTES)


def joined(piece_hashes: Sequence[str]) -> str:
    """The hash of a file from those of its pieces, in order."""
    if len(piece_hashes) == 1:
        return piece_hashes[0]
    return xxhash.xxh3_64_hexdigest("".join(piece_hashes).encode())


def full_hash(path: Path) -> str:
    """The hash of every byte of a file."""
    starts = piece_starts(path.stat().st_size)
    if len(starts) == 1:
        return piece_hash(path, 0)
    with ThreadPoolExecutor(THREADS) as pool:
        return joined(list(pool.map(lambda start: piece_hash(path, start), starts)))


def sha256_of(path: str | Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _spread(size: int) -> list[int]:
    """The offsets of evenly spaced blocks, the first and the last among them."""
    last = max(size - BLOCK, 0)
    gaps = min(size // BYTES_PER_BLOCK + 2, MAX_BLOCKS - 1)
    return [last * index // gaps for index in range(gaps + 1)]


def _in_each_tensor(file: BinaryIO) -> list[int]:
    """The offsets of a safetensors file's header, and of each tensor's middle and end.

    Fine-tuning changes a tensor throughout, or not at all.
    """
    header_length = int.from_bytes(file.read(8), "little")
    if header_length > MAX_HEADER:
        return []
    points = []
    try:
        for name, entry in json.loads(file.read(header_length)).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                points += [int((begin + end) // 2), int(max(end - BLOCK, begin))]
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return []  # loading it will say what is wrong with it
    data_start = 8 + header_length
    in_tensors = [data_start + point for point in points if 0 <= point < 1 << 60]
    return [*range(0, header_length, BLOCK), *in_tensors]


def weight_files(folder: Path, names: Iterable[str] = MODEL_WEIGHTS) -> list[Path]:
    """The first of `names` that a folder has, as transformers would load it. An index is followed by its shards."""
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None:
        return []
    if first.suffix != ".json":
        return [first]
    try:
        shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        return [first, *(folder / shard for shard in shards)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return [first]


def model_files(folder: Path) -> list[Path]:
    """The files that decide a model: its config, code and weights. A README, or another format, may differ."""
    configs = [path for path in (folder / "config.json", folder / "adapter_config.json") if path.is_file()]
    code = sorted([*folder.glob("modeling_*.py"), *folder.glob("configuration_*.py")])
    return [*configs, *code, *weight_files(folder), *weight_files(folder, ADAPTER_WEIGHTS)]


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that decide a tokenizer. Beside tokenizer.json, the other forms of the vocabulary are not read."""
    vocabulary = ("tokenizer.json",) if (folder / "tokenizer.json").is_file() else _VOCABULARIES
    found: set[Path] = set()
    for pattern in (*_TOKENIZER_SETTINGS, *vocabulary, "tokenization_*.py"):
        found.update(folder.glob(pattern))
    return sorted(path for path in found if path.is_file())
