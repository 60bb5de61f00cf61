"""DeepSpeed behind the engine interface."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from deepspeed import DeepSpeedEngine
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.compat import cpu
from mnlaunch.compat.accelerate.accelerator import as_prepared, change_class, forget_deepspeed_plugin
from mnlaunch.compat.deepspeed import engine as patches
from mnlaunch.compat.deepspeed import reducing, stage3, waits
from mnlaunch.compat.deepspeed.checkpoints import read_files_with
from mnlaunch.compat.torch import distributed
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.planning.room import Room
from mnlaunch.training.accelerator import MeshAccelerator, PlanLoader
from mnlaunch.training.checkpoint.store import Storage
from mnlaunch.training.engines.base import OptimizerSummary, ShardingEngine, gather_state_dict, saved_tensors
from mnlaunch.training.engines.deepspeed import resharding, saved_state, zero
from mnlaunch.training.engines.deepspeed.kept_weights import KeptWeights
from mnlaunch.training.engines.deepspeed.parameter_groups import drop_idle_groups
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.mesh import Mesh, context_groups
from mnlaunch.training.monitoring.expert_load import expert_blocks

_ADAM_CLASSES = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")


class DeepSpeed(ShardingEngine):
    """ZeRO stages 0 to 3. accelerate calls `deepspeed.initialize`, and drives the backward pass and the step."""

    name = "deepspeed"
    wrapper_methods = patches.METHODS_THAT_READ_SHARDS

    def __init__(self, settings: EngineSettings, layout: Layout, args: TrainingArguments) -> None:
        forget_deepspeed_plugin()
        groups = {}  # without TP or CP, every axis but `tp` is the world
        if layout.tp > 1:
            tp_group, dp_group = patches.make_groups(layout.tp)
            groups = {"tp": tp_group, "batch": dp_group, "loss": dp_group, "shard": dp_group}
        groups |= context_groups(layout, args.ddp_timeout)
        self.mesh = Mesh(args.device, layout, args.process_index, groups)
        self.zero_stage = settings.zero_stage
        optimizer_in_config = args.deepspeed_plugin.deepspeed_config.get("optimizer", {}).get("type")
        self.optimizer_name = optimizer_in_config or str(args.optim.value)
        self._args = args
        self._engine: DeepSpeedEngine = None  # until `start`
        self._frozen: dict[nn.Module, DeepSpeedEngine] = {}
        self._room = Room()  # the trained model's

    def adapt_accelerator(self, accelerator: Accelerator, plan_loader: PlanLoader) -> None:
        accelerator = change_class(accelerator, MeshAccelerator)
        accelerator.mesh = self.mesh
        accelerator.plan_loader = plan_loader
        accelerator.full_state_dict = self.state_dict_gatherer(self._args)

    def shard(self, model: nn.Module, room: Room) -> None:
        self._room = room
        self._place(model)

    def _place(self, model: nn.Module) -> None:
        config = self._args.deepspeed_plugin.hf_ds_config
        zero.fill_sizes(config.config, model)
        # ZeRO-3 gathers a module's weights for its own forward, and adapters on experts are used outside theirs.
        for block in expert_blocks(model):
            set_z3_leaf_module(block, True)
        if self.mesh.tp.size > 1:  # without TP, `from_pretrained` or `deepspeed.initialize` places the weights
            saved_state.describe_splits(model)
            zero.place(model, config.config, self.mesh, config.dtype())
        elif self.zero_stage == 3 and zero.is_unsharded(model):  # DeepSpeed would first put all of it on the device
            zero.place(model, config.config, self.mesh, config.dtype())
        if cpu.wanted():
            cpu.tune()

    def shard_frozen(self, model: nn.Module, room: Room) -> nn.Module:
        self._place(model)
        self._frozen[model] = self._forward_only_engine(model, room)
        return self._frozen[model]

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        """Before training, an engine without an optimizer serves one evaluation.

        Trainer would start one that it cannot train with afterwards, and only at stage 3.
        """
        if trainer.deepspeed is not None:
            yield
            return
        engine = self._forward_only_engine(trainer.model, self._room)
        trainer.deepspeed = engine
        try:
            with as_prepared(trainer.accelerator, engine):
                yield
        finally:
            trainer.deepspeed = None
        engine.empty_partition_cache()
        engine.destroy()

    def _forward_only_engine(self, model: nn.Module, room: Room) -> DeepSpeedEngine:
        config = zero.forward_only(self._args.deepspeed_plugin.deepspeed_config)
        engine, *_ = deepspeed.initialize(model=model, config=config)
        if self.mesh.tp.size > 1:
            patches.skip_batch_check(engine)
        self._adapt_forward(engine, room)
        engine.eval()  # unlike a module's, it returns nothing
        return engine

    def _adapt_forward(self, engine: DeepSpeedEngine, room: Room) -> None:
        waits.stop_timing(engine)
        if self.zero_stage < 3:
            return
        stage3.speed_up_linear()
        bucket_size = engine.zero_prefetch_bucket_size()
        if room.keeps_gathered:
            stage3.hand_gathering_to(KeptWeights(engine.module, self.mesh.shard, bucket_size), engine)
        else:
            stage3.gather_by_layer(engine, zero.small_layers(engine.module, bucket_size))

    def blend(self, frozen: DeepSpeedEngine, model: nn.Module, share: float) -> None:
        frozen.empty_partition_cache()  # the weights that it keeps gathered would be stale
        super().blend(frozen, model, share)

    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        return getattr(parameter, "ds_tensor", parameter)

    def full_weights(
        self, model: nn.Module, keep: bool, spill_to: Path | None = None, with_base: bool = False
    ) -> dict[str, Tensor]:
        with zero.no_gather_in_flight(self._engine):
            return gather_state_dict(saved_tensors(model, with_base), partial(zero.gather_full, self.mesh, keep))

    def full_parameter(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        return zero.gather_on_device(self.mesh, parameter).to(dtype)

    def holding_only_shards(self, model: nn.Module) -> AbstractContextManager[None]:
        return zero.no_gather_in_flight(None if model in self._frozen else self._engine)

    def release(self, model: nn.Module) -> None:
        engine = self._frozen.pop(model, None)
        if engine is None and self._engine is not None:
            self.optimizer.state.clear()
            engine, self._engine = self._engine, None
        if engine is not None:
            engine.empty_partition_cache()
            engine.destroy()

    def adapt_optimizer(self, optimizer: Optimizer, scheduler: object) -> None:
        drop_idle_groups(optimizer, scheduler)

    def start(self, model: DeepSpeedEngine, optimizer: Optimizer, storage: Storage) -> None:
        if model is self._engine:  # a Trainer's second training
            return
        engine = self._engine = model  # accelerate has wrapped the model and the optimizer in one object
        mesh = self.mesh
        # transformers gives its time-out to the world alone, and NCCL's default for the other groups is 10 minutes.
        for group in {engine.data_parallel_group, mesh.tp.group}:
            if group is not None:
                distributed.set_timeout(group, self._args.ddp_timeout)
        if self.zero_stage == 3:
            zero.gather_for_dora(engine.module)
        self._adapt_forward(engine, self._room)
        if self.zero_stage:
            waits.wait_once_a_step(engine, mesh.tp.rank)
        else:
            patches.fix_stage_0(engine, mesh.tp.rank, mesh.tp.group)
        if self.zero_stage >= 2 and self._room.reduces_once:
            reducing.reduce_once_a_step(engine)
        if not storage.is_shared:
            patches.use_node_local_storage(engine, mesh.tp.size, mesh.shard.size, storage.first_rank)
        if mesh.tp.size > 1:
            patches.skip_batch_check(engine)  # the guard checks every batch, and pickles none

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.basic_optimizer

    def optimizer_summary(self) -> OptimizerSummary:
        engine = self._engine
        return OptimizerSummary(
            optimizer_steps=engine.global_steps - engine.skipped_steps,
            loss_scale=float(self._loss_scaler().cur_scale) if self._args.fp16 else 1.0,
            adam=type(self.optimizer).__name__ in _ADAM_CLASSES,
            parameters=[engine.param_names[parameter] for parameter in resharding.trained_parameters(engine)],
        )

    def stored_options(self) -> dict[str, Any]:
        options = {"optim": self.optimizer_name}
        if self._args.fp16:
            options["deepspeed.fp16"] = self._engine.config.get("fp16")
        return options

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), exclude_frozen_parameters=is_peft_model(self._engine.module))

    def load(self, checkpoint: Path, manifest: Manifest) -> None:
        engine = self._engine
        has_all_weights = not is_peft_model(engine.module)
        read_files_with(engine, saved_state.read_file)
        loaded, _ = engine.load_checkpoint(
            str(checkpoint), load_module_strict=has_all_weights, load_lr_scheduler_states=False
        )
        if loaded is None:
            message = f"{checkpoint} holds no DeepSpeed state."
            raise Failure(Finding("checkpoint-mismatch", message, "give it as model_name_or_path instead."))
        if hasattr(engine.optimizer, "clip_grad"):  # stages 1 and 2 bring back the checkpoint's
            engine.optimizer.clip_grad = engine.gradient_clipping()

    def load_resharded(self, checkpoint: Path, manifest: Manifest) -> None:
        engine = self._engine
        resharding.load(engine, self.mesh, checkpoint, manifest)
        engine.global_steps = manifest.step
        engine.skipped_steps = manifest.step - manifest.optimizer_steps
        if manifest.precision == "fp16" and self._args.fp16:
            self._loss_scaler().cur_scale = manifest.loss_scale

    def _loss_scaler(self) -> Any:
        optimizer = self._engine.optimizer
        return optimizer.loss_scaler if self.zero_stage else optimizer.loss_scale_config
