"""A frozen reference that is split and sharded like the policy, for DPO, KTO, GRPO and RLOO."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from mnlaunch.compat.transformers import models
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.trainers.mixin import ParallelTrainer

FOLDER = "reference"  # inside a checkpoint, under sync_ref_model


class WithReference(ParallelTrainer):
    """Goes before TRL's trainer among a class's bases, and takes over its `ref_model`.

    The reference is sharded when it is first used: until then, a checkpoint may replace it.
    """

    _loaded_reference: PreTrainedModel | None = None  # as TRL or the script has loaded it. LoRA needs none.
    _sharded_reference: nn.Module | None = None
    _is_constructed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_constructed = True
        if self.checkpoint_manager and self.args.sync_ref_model:
            self.add_callback(SyncReference(self))

    @property
    def ref_model(self) -> nn.Module | None:
        """Under DeepSpeed or FSDP2, TRL's `__init__` finds None here, and so does not wrap the reference itself.

        The first use after that is a collective.
        """
        if self.checkpoint_manager is None:
            return self._loaded_reference
        if self._sharded_reference is None and self._loaded_reference is not None and self._is_constructed:
            self._sharded_reference = self.prepare_frozen(self._loaded_reference)
            add_fused_lm_head(self._loaded_reference, **self._head_options)
        return self._sharded_reference

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        self._loaded_reference = model
        self._sharded_reference = None

    @cached_property
    def _head_options(self) -> dict[str, Any]:
        """How the trainers that sample have TRL score the policy's tokens, and so the reference's too."""
        names = ("temperature", "cast_lm_head_to_fp32")
        return {name: getattr(self.args, name) for name in names if hasattr(self.args, name)}

    def prepare_second_models(self, checkpoint: Path | None) -> None:
        if checkpoint and self.args.sync_ref_model:
            self._resume_reference(checkpoint / FOLDER)
        if self._sharded_reference is None and self.ref_model is not None:
            self.mesh.say("The reference is a frozen second model, on the policy's layout.")

    def _resume_reference(self, folder: Path) -> None:
        if all(self.mesh.gather(folder.is_dir())):
            self.ref_model = self.load_reference(folder)
        else:
            self.mesh.say(
                f"{folder.parent.name} holds no reference model, so the reference starts from its first weights."
            )

    def load_reference(self, folder: Path) -> nn.Module:
        """Loads a checkpoint's reference as the first one was loaded."""
        options = {**(self.args.model_init_kwargs or {}), "device_map": None}
        options.pop("revision", None)
        options.pop("subfolder", None)
        options.setdefault("dtype", self.model.dtype)
        options.setdefault("trust_remote_code", self.args.trust_remote_code)
        return create_model_from_path(str(folder), **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A reference that follows the policy is a part of each checkpoint, as an ordinary model."""
        super().save_model(output_dir, _internal_call)
        is_resumable_checkpoint = _internal_call and not self.args.save_only_model
        if not (self.checkpoint_manager and self.args.sync_ref_model and is_resumable_checkpoint and output_dir):
            return
        reference = self._loaded_reference
        if reference is None:
            return
        weights = self.checkpoint_manager.full_weights(reference)
        if self.args.should_save:
            models.save_on_any_rank(reference)
            reference.save_pretrained(Path(output_dir, FOLDER), state_dict=weights)


class SyncReference(TrainerCallback):
    """TRL's sync_ref_model, shard by shard. Its own callback would gather both models, and mix them on rank 0 alone."""

    def __init__(self, trainer: WithReference) -> None:
        self._trainer = trainer

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps:
            return
        trainer = self._trainer
        assert isinstance(trainer.engine, ShardingEngine) and trainer.ref_model is not None
        trainer.engine.blend(trainer.ref_model, trainer.model, args.ref_model_mixup_alpha)
