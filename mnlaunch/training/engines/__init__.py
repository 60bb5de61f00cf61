"""Engines shard the model over the data-parallel ranks, and step the optimizer. The launch's config chooses one."""

from transformers import TrainingArguments

from mnlaunch.job.layout import Layout
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.engines.single_process import SingleProcess
from mnlaunch.training.launch import EngineSettings


def make_engine(settings: EngineSettings, layout: Layout, args: TrainingArguments) -> Engine:
    """All ranks must call it: an engine makes the process groups. Only the chosen engine's library is imported."""
    if settings.name == "deepspeed":
        from mnlaunch.training.engines.deepspeed.engine import DeepSpeed

        return DeepSpeed(settings, layout, args)
    if settings.name == "fsdp2":
        from mnlaunch.training.engines.fsdp2.engine import FSDP2

        return FSDP2(settings, layout, args)
    return SingleProcess(layout, args)
