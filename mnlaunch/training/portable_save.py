"""What a saved model gets beside the files that Trainer writes, so that it can be served as it is."""

from pathlib import Path

from torch import nn

from mnlaunch.artifacts import portable
from mnlaunch.training.inputs.files import folder_of_model
from mnlaunch.training.process import this_rank


def complete(folder: Path, model: nn.Module) -> None:
    """Call it on each rank that has written the model into `folder`."""
    portable.add_older_names(folder)
    base = folder_of_model(getattr(model, "config", None), this_rank.input_options)
    if base:
        portable.copy_processor_files(base, folder)
