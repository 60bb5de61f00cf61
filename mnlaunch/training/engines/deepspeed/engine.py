"""DeepSpeed behind the engine interface."""

from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
from accelerate.utils import is_peft_model
from deepspeed import DeepSpeedEngine
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments

from mnlaunch.compat import cpu
from mnlaunch.compat.deepspeed import engine as deepspeed_engine
from mnlaunch.compat.torch import distributed
from mnlaunch.compat.transformers import models
from mnlaunch.compat.transformers.trainer import HookedTrainer
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.store import Store
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.engines.deepspeed import resharding, zero
from mnlaunch.training.engines.weights import whole_state_dict
from mnlaunch.training.mesh import Mesh, launched_layout
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.monitoring.expert_load import expert_blocks


class DeepSpeed(Engine):
    name = "deepspeed"

    def __init__(self, args: TrainingArguments) -> None:
        config = args.deepspeed_plugin.deepspeed_config
        layout = launched_layout(args, tp=int(config.get("tensor_parallel", {}).get("autotp_size") or 1))
        groups = {}
        if layout.tp > 1:
            tp, dp = deepspeed_engine.make_groups(layout.tp)
            groups = {"tp": tp, "batch": dp, "loss": dp, "shard": dp}
        self.mesh = Mesh(args.device, layout, args.process_index, groups)
        self.zero_stage = int(config.get("zero_optimization", {}).get("stage", 0))
        self.optimizer_name = config.get("optimizer", {}).get("type") or str(args.optim.value)
        self._args = args
        self._engine: DeepSpeedEngine = None

    def shard(self, model: nn.Module) -> None:
        config = self._args.deepspeed_plugin.hf_ds_config
        zero.fill_sizes(config.config, model, self.mesh.tp.size)
        for block in expert_blocks(
            model
        ):  # adapters on experts are used outside their own forward, where ZeRO-3 gathers
            set_z3_leaf_module(block, True)
        if self.mesh.tp.size > 1:
            resharding.describe_splits(model)
            zero.place(model, config.config, self.mesh, config.dtype())
        if cpu.wanted():
            cpu.tune()

    def shard_frozen(self, model: nn.Module) -> nn.Module:
        self.shard(model)
        config = zero.forward_only(self._args.deepspeed_plugin.deepspeed_config)
        engine, *_ = deepspeed.initialize(model=model, config=config)
        if self.mesh.tp.size > 1:
            deepspeed_engine.skip_batch_check(engine)
        engine.eval()  # unlike a module's, it returns nothing
        return engine

    def blend(self, frozen: nn.Module, model: nn.Module, share: float) -> None:
        frozen.empty_partition_cache()  # ZeRO-3 keeps small weights gathered, and those copies would be stale
        super().blend(frozen, model, share)

    def start(self, trainer: HookedTrainer, store: Store) -> None:
        engine, mesh = trainer.deepspeed, self.mesh
        self._trainer, self._engine = trainer, engine
        # transformers gives its time-out to the world alone, and NCCL's default for the other groups is 10 minutes.
        for group in {engine.data_parallel_group, mesh.tp.group} - {None}:
            distributed.set_timeout(group, self._args.ddp_timeout)
        if not self.zero_stage:
            deepspeed_engine.fix_stage_0(engine)
        if not store.shared:
            deepspeed_engine.use_node_local_storage(engine, mesh.tp.size, mesh.batch.size, store.first_rank)
            models.save_on_any_rank(unwrapped(engine.module))
        if mesh.tp.size > 1:
            deepspeed_engine.skip_batch_check(engine)  # the guard checks every batch, and pickles none

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.basic_optimizer

    def manifest(self) -> dict[str, Any]:
        engine = self._engine
        return {
            "optimizer_steps": engine.global_steps - engine.skipped_steps,
            "loss_scale": self._loss_scaler().cur_scale if self._args.fp16 else 1,
            "adam": type(self.optimizer).__name__ in ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"),
            "parameters": [engine.param_names[parameter] for parameter in resharding.trained_parameters(engine)],
        }

    def options(self) -> dict[str, Any]:
        scaling = {"deepspeed.fp16": self._engine.config.get("fp16")} if self._args.fp16 else {}
        return {"optim": self.optimizer_name, **scaling}

    def save(self, folder: Path) -> None:
        self._trainer.save_optimizer_and_scheduler(str(folder))

    def load(self, checkpoint: Path) -> None:
        engine, strict = self._engine, not is_peft_model(self._engine.module)
        loaded, _ = engine.load_checkpoint(str(checkpoint), load_module_strict=strict, load_lr_scheduler_states=False)
        if loaded is None:
            message, fix = f"{checkpoint} holds no DeepSpeed state.", "give it as model_name_or_path instead."
            raise Failure(Finding("checkpoint-mismatch", message, fix))
        if hasattr(engine.optimizer, "clip_grad"):  # stages 1 and 2 bring back the checkpoint's
            engine.optimizer.clip_grad = engine.gradient_clipping()

    def load_resharded(self, checkpoint: Path, manifest: dict[str, Any]) -> None:
        engine = self._engine
        resharding.load(engine, self.mesh, checkpoint, manifest)
        engine.global_steps = manifest["step"]
        engine.skipped_steps = manifest["step"] - manifest["optimizer_steps"]
        if manifest["precision"] == "fp16" and self._args.fp16:
            self._loss_scaler().cur_scale = manifest["loss_scale"]

    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        return getattr(parameter, "ds_tensor", parameter)

    def whole_weights(self, model: nn.Module, keep: bool) -> dict[str, Tensor]:
        with zero.at_rest(self._engine):
            return whole_state_dict(model, partial(zero.gather_whole, self.mesh, keep))

    def _loss_scaler(self) -> Any:
        optimizer = self._engine.optimizer
        return optimizer.loss_scaler if self.zero_stage else optimizer.loss_scale_config
