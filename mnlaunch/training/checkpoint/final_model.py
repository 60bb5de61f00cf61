"""Saves a model outside a checkpoint: all or nothing, synced, and without writing over anyone's files."""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from mnlaunch.artifacts import results
from mnlaunch.training.checkpoint import model_card

logger = logging.getLogger("mnlaunch")

# The files that this process has saved, or has kept a copy of, by `_identity`. Only these are ever written over.
_replaceable: set[tuple[int, int, int]] = set()


@contextmanager
def all_or_nothing(folder: Path, args: TrainingArguments) -> Iterator[Path]:
    """Gives the folder to save a model in. At the end its files move to `folder`, with the weights last.

    So whenever `folder` has weights, the whole model is on storage. It is no collective, and on a rank that writes no
    model it does nothing.
    """
    if not args.should_save:
        yield folder
        return
    staging = folder / f".partial-model-{args.process_index}"
    shutil.rmtree(staging, ignore_errors=True)  # of a run that was killed
    staging.mkdir(parents=True)
    try:
        card = model_card.generated_text(folder)
        if card:  # PEFT adds its part to the card that it finds
            (staging / model_card.NAME).write_bytes(card)
        yield staging
        if card is None:
            (staging / model_card.NAME).unlink(missing_ok=True)
        model_card.sign(staging)
        results.follow_umask(staging)
        results.sync(*staging.rglob("*"))
        _make_room(folder, staging)
        _move_in(folder, staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def copying_model(checkpoint: Path, folder: Path) -> Iterator[None]:
    """Inside, Trainer may copy a checkpoint's model and tokenizer into `folder`, as it does for a push to the hub."""
    namesakes = [folder / path.name for path in results.final_model(checkpoint) if path.name != TRAINER_STATE_NAME]
    kept = [path for path in namesakes if os.path.lexists(path) and not _loses_nothing(path, checkpoint / path.name)]
    if kept:
        _keep(folder, kept, ())
    yield
    allow_replacing(namesakes)


def _keep(folder: Path, moved: list[Path], copied: Iterable[Path]) -> None:
    aside = results.keep(folder, results.new_stamp(), moved, copied)
    logger.info(f"To make room for the model, these are now in {aside}: {', '.join(path.name for path in moved)}")


def allow_replacing(paths: Iterable[Path]) -> None:
    """Lets a later save write over these files, as long as they stay as they are now."""
    _replaceable.update(_identity(path) for path in paths if path.exists())


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _make_room(folder: Path, staging: Path) -> None:
    """Clears away the earlier model, weights first, and whatever else has the name of a new file."""
    kinds = {_is_adapter(path) for path in results.weights(staging)}
    weights = [path for path in results.weights(folder) if _is_adapter(path) in kinds]  # an adapter may join its base
    namesakes = [folder / name for name in sorted(os.listdir(staging)) if name != model_card.NAME]
    others = [path for path in namesakes if os.path.lexists(path) and path not in weights]

    kept = [path for path in weights if _identity(path) not in _replaceable]
    copied = results.final_model(folder) if kept else []  # so that the kept weights still load
    kept += [path for path in others if not _loses_nothing(path, staging / path.name)]
    if kept:
        _keep(folder, kept, set(copied) - set(kept))

    for path in weights:
        path.unlink(missing_ok=True)
    for path in others:
        if path.is_dir() and not path.is_symlink():  # as PEFT writes for a second adapter
            shutil.rmtree(path)
    results.sync(folder)


def _is_adapter(weights: Path) -> bool:
    return weights.name.startswith("adapter_")


def _loses_nothing(old: Path, new: Path) -> bool:
    return _identity(old) in _replaceable or (old.is_file() and filecmp.cmp(old, new, shallow=False))


def _move_in(folder: Path, staging: Path) -> None:
    """The file that `from_pretrained` looks for comes last, once all other names are on storage."""
    last = results.entries(staging, results.MODEL)
    first = [path for path in staging.iterdir() if path not in last]
    for group in (first, last):
        for path in group:
            path.replace(folder / path.name)
        results.sync(folder)
        allow_replacing(folder / path.name for path in group)
