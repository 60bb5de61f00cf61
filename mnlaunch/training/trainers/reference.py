"""A frozen second model that is split and sharded like the policy, such as DPO's reference."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from mnlaunch.compat.transformers import models
from mnlaunch.training.checkpoint.manager import CheckpointManager
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.model.prepare import prepare_model

FOLDER = "reference"  # inside a checkpoint, under sync_ref_model


class ReferenceModel:
    """Holds a trainer's reference, and shards it when it is first used: until then, a checkpoint may replace it.

    Attributes:
        model: The reference as TRL or the script has loaded it. None if there is none, as under LoRA.
    """

    def __init__(self) -> None:
        self.model: PreTrainedModel | None = None
        self._sharded: nn.Module | None = None
        self._context: RankContext | None = None

    def replace(self, model: PreTrainedModel | None) -> None:
        self.model = model
        self._sharded = None

    def shard_on_first_use(self, context: RankContext, args: TrainingArguments) -> None:
        """The trainer calls this once TRL's `__init__` is over. Before that, `sharded` gives None."""
        self._context = context
        self._args = args

    @torch.enable_grad()  # the kernels' check needs gradients, and the first use may be in an evaluation
    def sharded(self) -> nn.Module | None:
        """The module to call for the reference's forward pass. Its first call is a collective."""
        if self._sharded is None and self.model is not None and self._context:
            self._sharded = prepare_model(self.model, self._context, self._args, frozen=True)
            add_fused_lm_head(self.model)
        return self._sharded

    def blend(self, policy: nn.Module, share: float) -> None:
        """Moves the reference towards the policy by `share` of the way, shard by shard."""
        sharded = self.sharded()
        assert sharded is not None and self._context and isinstance(self._context.engine, ShardingEngine)
        self._context.engine.blend(sharded, policy, share)

    def save(self, folder: Path, manager: CheckpointManager) -> None:
        """Writes the reference as an ordinary model. All ranks must call it."""
        if self.model is None:
            return
        weights = manager.full_weights(self.model)
        if self._args.should_save:
            models.save_on_any_rank(self.model)
            self.model.save_pretrained(folder, state_dict=weights)


class SyncReference(TrainerCallback):
    """TRL's sync_ref_model. Its own callback would gather both models, and mix them on rank 0 alone."""

    def __init__(self, reference: ReferenceModel, policy: nn.Module) -> None:
        self._reference = reference
        self._policy = policy

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self._reference.blend(self._policy, args.ref_model_mixup_alpha)
