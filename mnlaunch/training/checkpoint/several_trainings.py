"""Keeps apart the checkpoints of the trainings that one script runs in the same output_dir."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainingArguments

from mnlaunch.training.context import RankContext
from mnlaunch.training.process import this_rank


@contextmanager
def own_output_dir(args: TrainingArguments, context: RankContext, continues: bool) -> Iterator[None]:
    """Inside, a script's second training has output_dir/training-2 for its output_dir, and so on.

    A job resumes by default, so in a shared folder each training would take the other's checkpoint for its own.

    Args:
        continues: Whether the script asks for the newest checkpoint, and so goes on with the training before.
    """
    output_dir = args.output_dir
    folder = Path(output_dir).resolve()
    if this_rank.script and context.config.resumes_by_default and not (continues and this_rank.trainings[folder]):
        this_rank.trainings[folder] += 1
    number = this_rank.trainings[folder]
    if number > 1:
        args.output_dir = str(Path(output_dir, f"training-{number}"))
        context.mesh.say(f"This is the script's training {number}. Its checkpoints are in {args.output_dir}.")
    try:
        yield
    finally:
        args.output_dir = output_dir
