"""Before a training's first step, moves aside the results in output_dir that it would replace or be mixed up with."""

import logging
from pathlib import Path

from torch import nn
from transformers import TrainingArguments

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import checkpoints_in
from mnlaunch.training.checkpoint import final_model
from mnlaunch.training.process import this_rank

logger = logging.getLogger("mnlaunch")

_trained_in: set[Path] = set()  # the output folders of this process's trainings so far


def is_first_training_in(folder: Path) -> bool:
    """Notes that a training begins in this folder, and returns whether it is the process's first there."""
    is_first = folder.resolve() not in _trained_in
    _trained_in.add(folder.resolve())
    return is_first


def checkpoints_after(folder: Path, start: Path | None) -> list[Path]:
    """The folder's checkpoints that a training from `start` does not follow from. None starts at step 1."""
    later = []
    for path in checkpoints_in(folder).values():  # newest first
        if start and path.resolve() == start.resolve():
            break
        later.append(path)
    return later


def move_aside(folder: Path, stamp: str, checkpoints: list[Path], model: nn.Module, *, resumed: bool) -> None:
    """Moves these checkpoints and the final model to the folder's mnlaunch/replaced-STAMP/, and copies the metrics.

    What `model` was loaded from stays, since a restart needs it. One rank on each storage calls this.

    Args:
        resumed: Whether the training goes on from the folder's newest checkpoint, and so keeps the metrics' lines.
    """
    if not folder.is_dir():
        return
    loaded_from = getattr(getattr(model, "config", None), "name_or_path", "")
    source = Path(loaded_from).resolve() if loaded_from else None
    moved = [path for path in checkpoints if not (source and source.is_relative_to(path.resolve()))]
    if source != folder.resolve():
        moved += results.weights(folder)
    # `mnlaunch run` has made sure that any metrics are this job's own.
    metrics = folder / results.METRICS
    loses_metrics = not resumed and not this_rank.heartbeat and metrics.is_file() and metrics.stat().st_size > 0
    if not moved and not loses_metrics:
        return
    # The rest is only copied: a script may have saved its tokenizer already, and the metrics go on.
    copied = {*results.beside_weights(folder), metrics}
    logger.info(f"The earlier results are now in {results.keep(folder, stamp, moved, copied)}")
    final_model.allow_replacing(copied if source != folder.resolve() else ())


def move_aside_without_engine(args: TrainingArguments, model: nn.Module, requested: str | bool | None) -> None:
    """The same for one process or plain DDP, where Trainer finds and writes its own checkpoints.

    Args:
        requested: Trainer's `resume_from_checkpoint`.
    """
    folder = Path(args.output_dir)
    if not is_first_training_in(folder) or not args.should_save:
        return
    if requested is True:
        if checkpoints_in(folder):  # or else Trainer refuses
            move_aside(folder, results.new_stamp(), [], model, resumed=True)
    elif not requested:
        move_aside(folder, results.new_stamp(), checkpoints_after(folder, None), model, resumed=False)
    elif Path(requested).is_dir():
        move_aside(folder, results.new_stamp(), checkpoints_after(folder, Path(requested)), model, resumed=False)
