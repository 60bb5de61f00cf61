"""The engine of a launch with neither DeepSpeed nor FSDP2."""

from accelerate import Accelerator
from torch import nn
from transformers import TrainingArguments

from mnlaunch.compat.accelerate.accelerator import change_class
from mnlaunch.job.layout import Layout
from mnlaunch.planning.room import Room
from mnlaunch.training.accelerator import MetricsAccelerator, PlanLoader
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.mesh import Mesh


class SingleProcess(Engine):
    """One process, or each process of plain DDP, holds the full model.

    Nothing is sharded, so the stock Trainer places the model, deals the batches and writes its own checkpoints.
    """

    zero_stage = 0

    def __init__(self, layout: Layout, args: TrainingArguments) -> None:
        self.mesh = Mesh(args.device, layout, args.process_index)
        self.optimizer_name = str(args.optim.value)

    def adapt_accelerator(self, accelerator: Accelerator, plan_loader: PlanLoader) -> None:
        change_class(accelerator, MetricsAccelerator)

    def shard(self, model: nn.Module, room: Room) -> None:
        """There is nothing to shard."""
