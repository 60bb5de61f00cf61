"""DPO's reference: a frozen model that is split and sharded like the policy, or log-probabilities computed once."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import DPOConfig
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from mnlaunch.compat.transformers import models
from mnlaunch.compat.trl.dpo import HookedDPOTrainer, without_model_hash
from mnlaunch.data.splits import Rows
from mnlaunch.training.engines import engine_of
from mnlaunch.training.model.kernels.setup import use_kernels
from mnlaunch.training.model.loading import load_mapped, read_config, skeleton_of
from mnlaunch.training.model.tensor_parallel.parallelize import parallelize
from mnlaunch.training.trainer import sequence_parallel
from mnlaunch.training.trl_trainer import TRLTrainer, loading_options, maps_weights

FOLDER = "reference"  # in a checkpoint, under sync_ref_model
COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


class ReferenceTrainer(HookedDPOTrainer, TRLTrainer):
    """Under an engine, TRL does not see the reference until its `__init__` is over. Without one, it is TRL's."""

    train_dataset: Rows
    eval_dataset: Rows | dict[str, Rows] | None
    _reference: nn.Module | None = None
    _sharded: nn.Module | None = None  # what the engine made of it
    _is_built = False
    _policy_is_ready = False  # whether the engine can run it

    def __init__(
        self,
        model: str | nn.Module,
        ref_model: nn.Module | None = None,
        args: DPOConfig | None = None,
        *more: Any,
        prepares_data: bool = False,
        **kwargs: Any,
    ) -> None:
        has_engine = args is not None and engine_of(args) is not None
        if args is not None:
            args.method = "dpo"
        self._loading = loading_options(args, kwargs) if isinstance(args, DPOConfig) else {}
        policy = self.load(model, args, kwargs, prepares_data)
        is_mapped = not isinstance(policy, str)
        if isinstance(model, str) and is_mapped and args is not None and ref_model is None:
            has_other_reference = kwargs.get("peft_config") is not None or args.precompute_ref_log_probs
            ref_model = None if has_other_reference else _load(model, self._loading, args)
        with without_model_hash() if has_engine else nullcontext():
            super().__init__(policy, ref_model, args, *more, **kwargs)
        self._is_built = True
        if self.engine and self.args.sync_ref_model:
            self.add_callback(_Sync(self))

    @property
    def ref_model(self) -> nn.Module | None:
        """It is sharded on first use, since a checkpoint may replace it before then."""
        if not self.engine or self._reference is None:
            return self._reference
        if self._is_built and self._sharded is None:
            self._sharded = self._shard(self._reference)
        return self._sharded

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        self._reference, self._sharded = model, None

    @torch.enable_grad()  # the kernels' check needs gradients, and the first use may be in an evaluation
    def _shard(self, model: nn.Module) -> nn.Module:
        model.requires_grad_(False).eval()
        if self.mesh.tp.size > 1:
            parallelize(model, self.mesh, sequence_parallel(self.args))
        use_kernels(model, self.args, self.mesh)
        add_fused_lm_head(model)
        return self.engine.shard_frozen(model)

    def hook_prepare_for_training(
        self, max_steps: int, dataloader: DataLoader, resume: str | None, **kwargs: Any
    ) -> tuple[nn.Module, DataLoader]:
        model, dataloader = super().hook_prepare_for_training(max_steps, dataloader, resume, **kwargs)
        if not self.engine:
            return model, dataloader
        if resume and self.args.sync_ref_model:
            self._resume_reference(Path(resume, FOLDER))
        self._prepare_reference()
        return model, self.get_train_dataloader() if self.precompute_ref_logps else dataloader

    def load_checkpoint_state(self, checkpoint: Path) -> None:
        if self.precompute_ref_logps:
            self._prepare_reference()  # while the policy still has its first weights
        super().load_checkpoint_state(checkpoint)

    def _prepare_reference(self) -> None:
        if self._policy_is_ready:
            return
        self._policy_is_ready = True
        if self.ref_model is not None:  # which shards it
            self.say("The reference is a frozen second model, on the policy's layout.")
        if not self.precompute_ref_logps:
            return
        args, evaluation = self.args, self.eval_dataset
        size = args.precompute_ref_batch_size or args.per_device_train_batch_size
        self.train_dataset = self.hook_precompute_ref_logps(self.train_dataset, "train", size)
        size = args.precompute_ref_batch_size or args.per_device_eval_batch_size
        if isinstance(evaluation, dict):
            self.eval_dataset = {
                name: self.hook_precompute_ref_logps(rows, name, size) for name, rows in evaluation.items()
            }
        elif evaluation is not None:
            self.eval_dataset = self.hook_precompute_ref_logps(evaluation, "eval", size)

    def hook_precompute_ref_logps(self, dataset: Rows, name: str, batch_size: int) -> Rows:
        """TRL would wrap the policy in a second engine, and pass the results on through a file on rank 0's disk."""
        if not self.engine or not isinstance(dataset, Dataset):  # TRL refuses a stream
            return super().hook_precompute_ref_logps(dataset, name, batch_size)
        if not self._policy_is_ready:
            return dataset
        self.say(f"Computing the reference's log-probabilities of {len(dataset):,} {name} rows.")
        model, last = self.ref_model or self.model_wrapped, len(dataset) - 1
        model.eval()
        parts = []
        for start in range(0, len(dataset), batch_size * self.mesh.batch.size):
            own = start + self.mesh.batch.rank * batch_size
            rows = [dataset[min(index, last)] for index in range(own, own + batch_size)]
            batch = send_to_device(self.data_collator(rows), self.mesh.device)
            pairs = torch.stack(self.compute_ref_log_probs(model, batch), dim=1)
            parts.append(self.accelerator.gather(pairs).float().cpu())
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)  # progress, to supervision
        dataset = dataset.remove_columns([column for column in COLUMNS if column in dataset.column_names])
        for column, values in zip(COLUMNS, torch.cat(parts)[: len(dataset)].unbind(1), strict=True):
            dataset = dataset.add_column(column, values.tolist())
        return dataset

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.precompute_ref_logps and not self._policy_is_ready and self.engine:  # `evaluate` before `train`
            log_probs = self.compute_ref_log_probs(self.ref_model or model, inputs)
            inputs = {**inputs, **dict(zip(COLUMNS, log_probs, strict=True))}
        return super().compute_loss(model, inputs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A reference that follows the policy is a part of each checkpoint."""
        super().save_model(output_dir, _internal_call)
        if not (self.engine and self.args.sync_ref_model and _internal_call and output_dir):
            return
        if self.args.save_only_model or self._reference is None:
            return
        weights = self.engine.whole_weights(self._reference, self.args.should_save)
        if self.args.should_save:
            models.save_on_any_rank(self._reference)
            self._reference.save_pretrained(Path(output_dir, FOLDER), state_dict=weights)

    def _resume_reference(self, folder: Path) -> None:
        if not all(self.mesh.gather(folder.is_dir())):
            self.say(f"{folder.parent.name} holds no reference model, so the reference starts from its first weights.")
            return
        options = {key: value for key, value in self._loading.items() if key not in ("revision", "subfolder")}
        self.ref_model = _load(str(folder), {"dtype": self.model.dtype, **options}, self.args)


def _load(name: str, options: dict[str, Any], args: TrainingArguments) -> nn.Module:
    if maps_weights(args):
        return load_mapped(name, options, skeleton_of(read_config(name, options), options))
    return create_model_from_path(name, **{**options, "device_map": None})


class _Sync(TrainerCallback):
    """sync_ref_model, shard by shard. TRL's own callback gathers both models, and mixes them on rank 0 alone."""

    def __init__(self, trainer: ReferenceTrainer) -> None:
        self._trainer = trainer

    def on_step_end(self, args: DPOConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer = self._trainer
        if state.global_step % args.ref_model_sync_steps == 0:
            trainer.engine.blend(trainer.ref_model, trainer.model, args.ref_model_mixup_alpha)
