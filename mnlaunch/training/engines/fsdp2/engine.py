"""FSDP2 behind the engine interface."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.trainer import SCHEDULER_NAME

from mnlaunch.artifacts.manifest import manifest_of
from mnlaunch.compat import cpu, fsdp
from mnlaunch.compat.transformers import models
from mnlaunch.compat.transformers.trainer import HookedTrainer
from mnlaunch.findings import Failure
from mnlaunch.training.checkpoint.store import Store
from mnlaunch.training.engines.base import Engine
from mnlaunch.training.engines.fsdp2 import launch
from mnlaunch.training.engines.fsdp2.accelerator import FSDPAccelerator
from mnlaunch.training.engines.fsdp2.checkpoint import TrainingState, buffers_of
from mnlaunch.training.engines.fsdp2.gathering import gather_whole
from mnlaunch.training.engines.fsdp2.sharding import Sharder, local, reshard
from mnlaunch.training.engines.weights import whole_state_dict
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.validation.options import QUANTIZED_WITHOUT_TP


class FSDP2(Engine):
    name = "fsdp2"
    accelerator_class = FSDPAccelerator

    def __init__(self, args: TrainingArguments) -> None:
        fsdp.hide_from_accelerate()
        layout = launch.layout_of(args)
        groups = launch.make_groups(args.device.type, layout.replicas, layout.dp_shard, layout.tp, args.ddp_timeout)
        self.mesh = Mesh(
            args.device,
            layout,
            args.process_index,
            {"tp": groups.tp, "batch": groups.dp, "loss": groups.dp, "shard": groups.shard},
        )
        self.zero_stage = 3 if launch.reshards_after_forward() else 2
        self.optimizer_name = str(args.optim.value)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
        self._sharder = Sharder(groups, args.device, dtype, self.zero_stage == 3, launch.offloads())
        self._args = args
        args.bf16_full_eval = args.fp16_full_eval = False  # they would round the fp32 shards

    @property
    def places_weights(self) -> bool:
        return True

    def adopt(self, trainer: HookedTrainer) -> None:
        super().adopt(trainer)
        self._trainer, self._accelerator = trainer, trainer.accelerator
        fsdp.leave_precision_to_fsdp(trainer.accelerator)

    def shard(self, model: nn.Module) -> None:
        self._model = model
        self._accelerator.replaced = self._shard(model)
        self._accelerator.units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._accelerator.keeps_gathered = self.zero_stage == 2
        if cpu.wanted():
            cpu.schedule_as_batch()

    def shard_frozen(self, model: nn.Module) -> nn.Module:
        self._shard(model)
        return model

    def _shard(self, model: nn.Module) -> dict[Tensor, Tensor]:
        if self.mesh.tp.size == 1 and getattr(unwrapped(model), "is_quantized", False):
            raise Failure(QUANTIZED_WITHOUT_TP)
        return self._sharder.shard(model)

    def blend(self, frozen: nn.Module, model: nn.Module, share: float) -> None:
        reshard(frozen)
        reshard(model)
        super().blend(frozen, model, share)

    def start(self, trainer: HookedTrainer, store: Store) -> None:
        optimizer = self._accelerator.shard_optimizer
        name_of = {parameter: name for name, parameter in self._model.named_parameters()}
        names = {rows: name_of[parameter] for rows, parameter in optimizer.sharded.items()}
        self._state, self._store = TrainingState(names, buffers_of(self._model), optimizer), store
        if not store.shared:
            models.save_on_any_rank(unwrapped(self._model))

    @property
    def optimizer(self) -> Optimizer:
        return self._state.optimizer.optimizer

    @property
    def _is_adam(self) -> bool:
        return isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)

    def manifest(self) -> dict[str, Any]:
        return {
            "optimizer_steps": self._state.optimizer.steps,
            "loss_scale": self._state.optimizer.loss_scale,
            "adam": self._is_adam,
            "parameters": list(self._state.names.values()),
        }

    def options(self) -> dict[str, Any]:
        return {"optim": self.optimizer_name}

    def save(self, folder: Path) -> None:
        self._save_schedule(folder)
        if self._is_adam and self._store.shared:
            self._state.save(folder)
        else:
            self._state.save_own(folder)

    def _save_schedule(self, folder: Path) -> None:
        if self._store.writer:
            torch.save(self._trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)

    def load(self, checkpoint: Path) -> None:
        self.load_resharded(checkpoint, manifest_of(checkpoint) or {})

    def load_resharded(self, checkpoint: Path, manifest: dict[str, Any]) -> None:
        reshard(self._model)
        if manifest["adam"] and manifest["shared_storage"]:
            self._state.load(checkpoint)
        else:
            self._state.load_own(checkpoint)
        self._state.optimizer.steps = manifest["optimizer_steps"]
        if manifest["precision"] == "fp16" and self._args.fp16:
            self._state.optimizer.loss_scale = manifest["loss_scale"]

    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        return local(parameter)

    def whole_weights(self, model: nn.Module, keep: bool) -> dict[str, Tensor]:
        reshard(self._model)  # which may be the adapter around `model`
        reshard(model)
        folder = Path(self._args.output_dir) if self.may_spill else None
        return whole_state_dict(model, partial(gather_whole, self._sharder, keep, folder))
