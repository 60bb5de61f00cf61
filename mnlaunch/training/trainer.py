"""A transformers Trainer that trains what one process would, on any mix of TP and ZeRO or FSDP2."""

import math
import os
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from mnlaunch.compat import startup
from mnlaunch.compat.transformers import mean_loss
from mnlaunch.compat.transformers.loop import LOOP_METHODS
from mnlaunch.findings import Failure
from mnlaunch.training.engines import engine_of, mesh_of
from mnlaunch.training.model.kernels.setup import adapt_options, use_kernels
from mnlaunch.training.model.tensor_parallel.parallelize import parallelize
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tiled_mlp import tile_mlps
from mnlaunch.training.model.towers import freeze_on_text
from mnlaunch.training.monitoring.expert_load import ExpertLoad
from mnlaunch.training.monitoring.guard import Guard, GuardAudit
from mnlaunch.training.monitoring.layer_debug import LayerWatch
from mnlaunch.training.monitoring.speed import Speed
from mnlaunch.training.resumable import ResumableTrainer
from mnlaunch.validation.options import optimizer_finding

_STOCK_LOOP = ("mnlaunch.", "transformers.")


def sequence_parallel(args: TrainingArguments) -> bool:
    return bool(getattr(args, "sequence_parallel", False) or os.environ.get("MNLAUNCH_SEQUENCE_PARALLEL"))


def mlp_tiles(args: TrainingArguments) -> int:
    return max(1, getattr(args, "mlp_tiles", 1), int(os.environ.get("MNLAUNCH_MLP_TILES", 1)))


def check_optimizer(args: TrainingArguments) -> None:
    engine = engine_of(args)
    if (
        engine
        and (engine.mesh.tp.size > 1 or engine.zero_stage)
        and (refusal := optimizer_finding(engine.optimizer_name))
    ):
        raise Failure(refusal)


class ParallelTrainer(ResumableTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        startup.check()
        super().__init__(*args, **kwargs)
        self.args.eval_use_gather_object &= self.mesh.tp.size == 1  # it would gather each row once per TP rank
        self._micro_step = 0
        self._watch: LayerWatch | None = None
        self.check_script()
        check_optimizer(self.args)
        freeze_on_text(unwrapped(self.model), self.data_collator)
        self._expert_load = ExpertLoad(self.model, self.mesh)
        if self.mesh.tp.size > 1:
            parallelize(self.model, self.mesh, sequence_parallel(self.args))
        adapt_options(self.args, self.accelerator, self.mesh)
        use_kernels(self.model, self.args, self.mesh)
        if self.engine and self.engine.places_weights:
            for model in {self.model, unwrapped(self.model)}:
                model.save_pretrained = partial(self._save_whole, model, model.save_pretrained)
        tile_mlps(self.model, mlp_tiles(self.args))
        if self.engine:
            self.engine.shard(self.model)
        self.guard = Guard(self.mesh, self.args, self.engine)
        # At tp 1 a script may run the steps its own way, and so go without the guard.
        own_loop = any(not getattr(self, name).__module__.startswith(_STOCK_LOOP) for name in LOOP_METHODS)
        self.add_callback(GuardAudit(self.guard, required=self.mesh.tp.size > 1 or not own_loop))
        config = getattr(self.model, "config", None)
        self._speed = Speed(self.mesh, config, is_peft_model(self.model), self._tokens_so_far)
        self.add_callback(self._speed)

    def _tokens_so_far(self) -> int:
        """TRL's trainers count them, and others do with include_num_input_tokens_seen."""
        return int(getattr(self, "tokens_seen", self.state.num_input_tokens_seen))

    def check_script(self) -> None:
        """Replaced for a user's own script, to stop it before the model is split."""

    def _save_whole(self, model: nn.Module, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A script's own `model.save_pretrained(folder)` would save one rank's parts."""
        if kwargs.get("state_dict") is None:
            kwargs["state_dict"] = self.engine.whole_weights(model, self.args.should_save)
        if self.args.should_save:
            save(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self.engine = engine_of(self.args)  # type: ignore[assignment]
        self.mesh = mesh_of(self.args)
        super().create_accelerator_and_postprocess()
        if self.engine:
            self.engine.adopt(self)

    def hook_move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self.engine:
            super().hook_move_model_to_device(model, device)

    def get_tp_size(self) -> int:
        return self.mesh.tp.size if self.mesh.tp.size > 1 else int(super().get_tp_size())

    def hook_get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Tensor | None:
        # Stock divides by tp, for the duplicates that MeshAccelerator.gather has already left out.
        count = super().hook_get_num_items_in_batch(*args, **kwargs)
        return count if count is None or self.mesh.tp.size == 1 else (count * self.mesh.tp.size).round()

    def hook_prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple[nn.Module, DataLoader]:
        prepared = super().hook_prepare_for_training(*args, **kwargs)
        self.guard.start(self.model, self.state.global_step)
        if os.environ.get("MNLAUNCH_DEBUG_LAYERS", "").lower() in ("1", "true", "yes", "on"):
            self._watch = LayerWatch(self.model, self.mesh)
        return prepared

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | None]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self.guard.check_batches(batches, self.state.global_step + 1)
        self._micro_step = 0
        return batches, count

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        own_loss = self.label_smoother is None and self.compute_loss_func is None
        if num_items_in_batch is None or not own_loss or not mean_loss.ignores_count(unwrapped(self.model).__class__):
            return result
        loss = mean_loss.as_share(result[0] if return_outputs else result, inputs["labels"], num_items_in_batch)
        return (loss, result[1]) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if self.engine:
            # Alike in a TP group, unlike between DP ranks, and the same after a resume.
            place = (self.args.seed, self.state.global_step, self._micro_step, self.mesh.batch.rank)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
        self._micro_step += 1
        with self._expert_load.counting(inputs):
            loss = super().training_step(model, inputs, *args, **kwargs)
        self.guard.add_loss(loss)
        if self._watch:
            self._watch.check(self.state.global_step + 1)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._expert_load.report() | self._speed.report(self.args, self.state))
        super().log(logs, *args, **kwargs)

    def hook_get_grad_norm(self, *args: Any, **kwargs: Any) -> Tensor | float | None:
        # After a skipped step DeepSpeed still holds the norm of an earlier one, or none.
        return math.inf if self.accelerator.optimizer_step_was_skipped else super().hook_get_grad_norm(*args, **kwargs)

    def hook_maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: float | None, *args: Any, **kwargs: Any) -> None:
        step, control = self.state.global_step, self.control
        is_new = step != self.guard.checked_step  # also called at the end of an epoch, with no new step
        if is_new:
            thorough = control.should_save or control.should_training_stop
            self.guard.check_step(step, grad_norm, scaled=self.args.fp16, thorough=thorough)
            self.guard.checked_step = step
        if control.should_evaluate or not is_new:
            self.guard.finish_step()
        super().hook_maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
