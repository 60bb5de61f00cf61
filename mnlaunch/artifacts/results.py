"""Which entries of an output_dir are results, and how they are kept when new ones would replace them."""

import contextlib
import errno
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

METRICS = "metrics.jsonl"
SAMPLES = "mnlaunch/samples.jsonl"
TRACKING_ID = "mnlaunch/tracking-id"  # names the run in TensorBoard and in Weights & Biases
# What `push_to_hub` would publish with the model: the logs, the job, the cluster's addresses and earlier results.
PRIVATE = ("mnlaunch/*", ".partial*", "training-*/checkpoint-*")
CHECKPOINT = re.compile(r"checkpoint-\d+")
LATER_TRAINING = re.compile(r"training-([2-9]|[1-9]\d+)")  # of a script that trains several times
MODEL = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?")  # what from_pretrained looks for
WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_BESIDE_WEIGHTS = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja|training_args\.bin|trainer_state\.json"
    r"|(video_)?(pre)?processor_config\.json|mnlaunch-model\.json"
)


def entries(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    """The files and folders directly in `folder` whose names match."""
    return sorted(entry for entry in folder.iterdir() if pattern.fullmatch(entry.name))


def weights(folder: Path) -> list[Path]:
    """The weights directly in a folder. An index comes before its shards, so that none is left when they move."""
    return sorted(entries(folder, WEIGHTS), key=lambda path: not MODEL.fullmatch(path.name))


def beside_weights(folder: Path) -> list[Path]:
    """The config and the tokenizer of the weights directly in a folder. Empty if it has no weights."""
    return entries(folder, _BESIDE_WEIGHTS) if weights(folder) else []


def final_model(folder: Path) -> list[Path]:
    """The model directly in a folder, with its config and tokenizer. Empty if it has none, or a save was cut short."""
    if not entries(folder, MODEL):
        return []
    return weights(folder) + beside_weights(folder)


def holds(folder: Path, path: Path) -> bool:
    """Whether `path` is the folder's final model, or lies in one of its checkpoints."""
    path = path.resolve()
    if path == folder.resolve():
        return bool(final_model(folder))
    return any(path.is_relative_to(entry.resolve()) for entry in entries(folder, CHECKPOINT))


def new_stamp() -> str:
    """A name for `keep` that sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def keep(folder: Path, stamp: str, moved: Iterable[Path], copied: Iterable[Path] = ()) -> Path:
    """Moves or copies entries of a folder into its mnlaunch/replaced-STAMP/, and returns that folder."""
    aside = folder / "mnlaunch" / f"replaced-{stamp}"
    aside.mkdir(parents=True, exist_ok=True)
    for group, action in ((moved, os.rename), (copied, shutil.copy)):
        for entry in group:
            with contextlib.suppress(FileNotFoundError):  # on shared storage, another node was quicker
                action(entry, aside / entry.name)
    sync(*(entry for entry in aside.iterdir() if not entry.is_symlink()), aside, aside.parent, folder)
    return aside


def follow_umask(folder: Path) -> None:
    """Gives a folder's safetensors files the mode of a new file. safetensors lets only their owner read them."""
    private = [path for path in folder.glob("*.safetensors") if not path.is_symlink()]
    # A new file shows the umask, or a default ACL's mode, without setting the umask of the other threads.
    probe = folder / f".mode-{uuid.uuid4().hex[:8]}"
    with contextlib.suppress(OSError):  # some mounts have no modes
        probe.touch()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.unlink()
        for path in private:
            path.chmod(mode)


def sync(*paths: Path) -> None:
    """Waits until these files or folders are on storage."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
                raise
        finally:
            os.close(descriptor)
