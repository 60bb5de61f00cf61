"""A checkpoint's manifest, mnlaunch.json: how the checkpoint was trained, and each file's size and checksums."""

import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator
from typing_extensions import TypedDict

from mnlaunch.artifacts.fingerprints import checksum
from mnlaunch.findings import first_lines

MANIFEST = "mnlaunch.json"
MODEL_RECORD = "mnlaunch-model.json"  # the manifest of a saved model. It lists no files, which users may edit
FORMAT = 1
# The version of how TP splits models. Raise it with any change to a family's split, or to which weights it trains.
SHARDS_VERSION = 2
PIECE = 256 << 20  # each piece of a file has its own checksum, so that many ranks can check one large file
THREADS = 4


class FileEntry(TypedDict):
    """One file of a checkpoint: its size in bytes, and the checksum of each piece."""

    size: int
    xxh3_64: list[str]


class QuantizedBase(BaseModel):
    """How bitsandbytes quantized a base model as it was loaded. With it, an export gets the same values again.

    Attributes:
        is_nested: Whether the scales were quantized too.
        dtype: That the weights were cast to first. None is their stored one.
        skipped: The modules that the job left unquantized. None is transformers' own choice.
    """

    kind: Literal["nf4", "fp4", "int8"]
    is_nested: bool = False
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    skipped: list[str] | None = None


class Manifest(BaseModel):
    """What mnlaunch.json holds. A default is the value for a manifest whose release did not write that field.

    Attributes:
        format: Of this file. Of a newer format, nothing else is read.
        shards: The `SHARDS_VERSION` of the release that split the model.
        shared_storage: Whether all nodes wrote to the same storage, so that any rank can read any shard.
        resumable: False if the checkpoint holds only weights.
        save_id: The same on every node for one save, and for no other.
        is_interim: Whether it was saved only because of the time since the last save. The next one replaces it.
        started_from: The checkpoint that `resume_from_checkpoint` named when the run began.
        rows: In the training set. None for a stream.
        num_tokens: Trained on so far.
        options: The trainer's options that decide what is learnt.
        changes: Each option that was changed on a resume, with its step and both values.
        inputs: The fingerprints of the model, the tokenizer, the data and the script. None if they were not recorded.
        optimizer_steps: `step`, less the steps that fp16 skipped.
        adam: Whether the optimizer's state is Adam's, which alone can be resharded.
        parameters: The names of the trained parameters, in the optimizer's order.
        files: By path inside the checkpoint. On node-local storage, only this storage's files.
    """

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    shards: int = 1

    engine: str = "deepspeed"
    tp: int = 1
    cp: int = 1
    dp: int = 1
    replicas: int = 1
    zero_stage: int = 0
    precision: str = "fp32"
    shared_storage: bool = True

    step: int = 0
    max_steps: int | None = None
    resumable: bool = True
    save_id: str = ""
    is_interim: bool = False
    started_from: str | None = None
    global_batch: int | None = None
    rows: int | None = None
    num_tokens: int = 0
    options: dict[str, Any] = {}
    changes: list[dict[str, Any]] = []
    inputs: dict[str, dict[str, Any]] | None = None
    quantized_base: QuantizedBase | None = None

    optimizer_steps: int = 0
    loss_scale: float = 1.0
    adam: bool = False
    parameters: list[str] = []

    files: dict[str, FileEntry] = {}

    @model_validator(mode="after")
    def _has_a_checksum_for_each_piece(self) -> Self:
        for name, entry in self.files.items():
            if len(entry["xxh3_64"]) != len(range(0, entry["size"], PIECE)):
                raise ValueError(f"{name} lacks a checksum")
        return self

    @property
    def is_from_newer_release(self) -> bool:
        return self.format > FORMAT or self.shards > SHARDS_VERSION

    def write(self, folder: Path, name: str = MANIFEST) -> None:
        (folder / name).write_text(json.dumps(self.model_dump(), indent=2) + "\n")


def manifest_of(folder: Path, name: str = MANIFEST) -> Manifest | None:
    """None for a checkpoint that something else wrote, or whose manifest is damaged."""
    try:
        fields = json.loads((folder / name).read_bytes())
        if fields["format"] > FORMAT:
            return Manifest(format=fields["format"])
        return Manifest.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def record_of(folder: Path) -> Manifest | None:
    """What a checkpoint or a saved model says of its training."""
    return manifest_of(folder) or manifest_of(folder, MODEL_RECORD)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by step, newest first."""
    by_step = {}
    for path in folder.glob("checkpoint-*"):
        name = re.fullmatch(r"checkpoint-([0-9]+)", path.name)
        if name and path.is_dir():
            by_step[int(name[1])] = path
    return dict(sorted(by_step.items(), reverse=True))


def is_resumable(checkpoint: Path) -> bool:
    """Whether a checkpoint is meant to hold more than weights. It may still be damaged."""
    if (checkpoint / MANIFEST).exists():
        manifest = manifest_of(checkpoint)
        return manifest is None or manifest.resumable
    has_deepspeed_state = any(checkpoint.glob("global_step*"))
    return has_deepspeed_state or not any(checkpoint.glob("*.safetensors"))


def describe(folder: Path) -> dict[str, FileEntry]:
    """The manifest's entries for the files under a folder."""
    sizes = {path: path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}
    pieces = {}
    with ThreadPoolExecutor(THREADS) as pool:
        for path, size in sizes.items():
            pieces[path] = [pool.submit(checksum, path, start, PIECE) for start in range(0, size, PIECE)]
    entries = {}
    for path, size in sizes.items():
        checksums = [piece.result() for piece in pieces[path]]
        entries[str(path.relative_to(folder))] = FileEntry(size=size, xxh3_64=checksums)
    return entries


def damage(
    checkpoint: Path, share: int = 0, shares: int = 1, only: Callable[[str], bool] | None = None
) -> dict[str, str]:
    """Compares a checkpoint's files with its manifest.

    Args:
        checkpoint: The folder.
        share: Which of the readers this is, from 0. It checks only its share of the pieces.
        shares: How many readers check the folder together.
        only: Picks the files to check, by name.

    Returns:
        What is wrong with each damaged file, by name.
    """
    manifest = manifest_of(checkpoint)
    if manifest is None:
        return {MANIFEST: "cannot be read"} if (checkpoint / MANIFEST).exists() else {}
    pieces: list[tuple[str, int]] = []
    for name in sorted(filter(only, manifest.files)):
        count = max(len(manifest.files[name]["xxh3_64"]), 1)  # an empty file has no piece, and must still exist
        pieces += [(name, index) for index in range(count)]
    checks = []
    with ThreadPoolExecutor(THREADS) as pool:
        for name, index in pieces[share::shares]:
            checks.append((name, pool.submit(_fault, checkpoint / name, manifest.files[name], index)))
    return {name: check.result() for name, check in checks if check.result()}


def _fault(path: Path, entry: FileEntry, piece: int) -> str:
    """What is wrong with one piece of a file, or "" if nothing is."""
    try:
        size = path.stat().st_size
        if size != entry["size"]:
            return f"has {size:,} bytes, and was saved with {entry['size']:,}"
        if size and checksum(path, piece * PIECE, PIECE) != entry["xxh3_64"][piece]:
            return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return ""


def damage_text(checkpoint: Path, faults: Mapping[str, str]) -> str:
    """What `damage` found, as lines for a message."""
    lines = [f"{checkpoint / name} {fault}." for name, fault in sorted(faults.items())]
    return "\n".join(first_lines(lines))
