"""Lets a TRL trainer that is given its models by name map their files, where it would read them on every rank."""

from functools import partial
from typing import Any

from torch import nn
from transformers import TrainingArguments
from trl.trainer.utils import create_model_from_path

from mnlaunch.compat.trl.modules import replacing
from mnlaunch.training.model.loading import load_mapped, read_config, skeleton_of
from mnlaunch.training.trainers.mixin import ParallelTrainer


class LoadsMapped(ParallelTrainer):
    """Goes before TRL's trainer among a class's bases. Host memory then does not grow with the ranks on a node."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = [each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)]
        # DoRA's magnitudes are computed from the weights as they are loaded, so those cannot wait to be cast.
        uses_dora = getattr(kwargs.get("peft_config"), "use_dora", False)
        can_map = bool(arguments) and not uses_dora and self.create_context(arguments[0]).engine.places_weights
        with replacing(type(self), "create_model_from_path", partial(_load, can_map)):
            super().__init__(*args, **kwargs)


def _load(can_map: bool, name: str, **options: Any) -> nn.Module:
    if not can_map:
        return create_model_from_path(name, **options)
    return load_mapped(name, options, skeleton_of(read_config(name, options), options))
