"""FSDP2 behind the engine interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from transformers import TrainingArguments

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.compat import cpu
from mnlaunch.compat.accelerate import fsdp
from mnlaunch.compat.accelerate.accelerator import change_class
from mnlaunch.compat.torch.fsdp import add_up_in_fp32, forget_states
from mnlaunch.findings import Failure
from mnlaunch.job.layout import Layout
from mnlaunch.planning.room import Room
from mnlaunch.training.accelerator import PlanLoader
from mnlaunch.training.checkpoint.store import Storage
from mnlaunch.training.engines.base import OptimizerSummary, ShardingEngine, gather_state_dict, saved_tensors
from mnlaunch.training.engines.fsdp2.accelerator import FSDPAccelerator
from mnlaunch.training.engines.fsdp2.checkpoint import TrainingState
from mnlaunch.training.engines.fsdp2.gathering import gather_full, gather_on_device
from mnlaunch.training.engines.fsdp2.groups import make_groups
from mnlaunch.training.engines.fsdp2.optimizer import ShardOptimizer
from mnlaunch.training.engines.fsdp2.sharding import Sharder, gather_once, keeping_gathered, local, reshard
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.mesh import Mesh, context_groups
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.precision import compute_dtype
from mnlaunch.validation.options import QUANTIZED_WITHOUT_TP


class FSDP2(ShardingEngine):
    """torch's `fully_shard`, at stage 2 or 3. mnlaunch drives it itself, and accelerate sees an ordinary model."""

    name = "fsdp2"

    def __init__(self, settings: EngineSettings, layout: Layout, args: TrainingArguments) -> None:
        fsdp.hide_from_accelerate()
        groups = make_groups(args.device.type, layout.replicas, layout.dp_shard, layout.tp, args.ddp_timeout)
        by_axis = {"tp": groups.tp, "batch": groups.dp, "loss": groups.dp, "shard": groups.shard}
        by_axis |= context_groups(layout, args.ddp_timeout)
        self.mesh = Mesh(args.device, layout, args.process_index, by_axis)
        self.zero_stage = settings.zero_stage
        self.optimizer_name = str(args.optim.value)
        self._args = args
        self._sharder = Sharder(groups, args.device, compute_dtype(args), offloads=settings.offloads)
        args.bf16_full_eval = args.fp16_full_eval = False  # they would round the fp32 shards

    @property
    def places_weights(self) -> bool:
        return True

    def adapt_accelerator(self, accelerator: Accelerator, plan_loader: PlanLoader) -> None:
        self._accelerator = change_class(accelerator, FSDPAccelerator)
        self._accelerator.mesh = self.mesh
        self._accelerator.plan_loader = plan_loader
        self._accelerator.full_state_dict = self.state_dict_gatherer(self._args)
        self._accelerator.scales_loss = self._args.fp16
        fsdp.leave_precision_to_fsdp(accelerator)

    def shard(self, model: nn.Module, room: Room) -> None:
        self._model = model
        self._accelerator.replaced = self._shard(model, room)
        self._accelerator.units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._accelerator.keeps_gathered = not self._reshards(room)
        self._accelerator.reduces_once = room.reduces_once
        if room.reduces_once:
            for unit in self._accelerator.units:
                add_up_in_fp32(unit)
        if cpu.wanted():
            cpu.schedule_as_batch()

    def shard_frozen(self, model: nn.Module, room: Room) -> nn.Module:
        self._shard(model, room)
        if self.mesh.shard.size == 1:
            gather_once(model)
        return model

    def _reshards(self, room: Room) -> bool:
        """Whether a layer's weights are freed after each use. Stage 3 with room runs as stage 2 does."""
        return self.zero_stage == 3 and not room.keeps_gathered

    def _shard(self, model: nn.Module, room: Room) -> dict[Tensor, Tensor]:
        if self.mesh.tp.size == 1 and getattr(unwrapped(model), "is_quantized", False):
            raise Failure(QUANTIZED_WITHOUT_TP)
        replaced = self._sharder.shard(model, self._reshards(room))
        if hasattr(model, "generate"):
            vars(model)["generate"] = self._generating(model, self._reshards(room))
        return replaced

    def _generating(self, model: Any, reshards: bool) -> Callable[..., Any]:
        """`generate` for ranks with different prompts, which may finish after different numbers of tokens."""
        stock = model.generate

        @wraps(stock)
        def generate(*args: Any, **kwargs: Any) -> Any:
            if self.zero_stage == 3 and getattr(self._args, "ds3_gather_for_generation", False):
                with keeping_gathered(model) if reshards else nullcontext():
                    return stock(*args, **kwargs)
            # Each token gathers each layer. transformers knows that only of a model without an adapter.
            return stock(*args, **kwargs | {"synced_gpus": self.mesh.batch.size > 1})

        return generate

    def blend(self, frozen: nn.Module, model: nn.Module, share: float) -> None:
        reshard(frozen)
        reshard(model)
        super().blend(frozen, model, share)

    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        return local(parameter)

    def full_weights(
        self, model: nn.Module, keep: bool, spill_to: Path | None = None, with_base: bool = False
    ) -> dict[str, Tensor]:
        reshard(self._model)  # which may be the adapter around `model`
        reshard(model)
        return gather_state_dict(saved_tensors(model, with_base), partial(gather_full, self._sharder, keep, spill_to))

    def full_parameter(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        return gather_on_device(parameter, self._sharder, dtype)

    @contextmanager
    def holding_only_shards(self, model: nn.Module) -> Iterator[None]:
        reshard(model)
        yield

    def dtype_for_script(self, parameter: nn.Parameter, loaded: torch.dtype) -> torch.dtype:
        """Trained shards are in fp32 and frozen ones are not, which an ordinary model could not compute with."""
        return torch.promote_types(loaded, self._sharder.dtype) if loaded.is_floating_point else loaded

    def release(self, model: nn.Module) -> None:
        reshard(model)
        forget_states(model)
        if model is self._model and hasattr(self, "_optimizer"):
            self.optimizer.state.clear()

    def start(self, model: nn.Module, optimizer: Optimizer, storage: Storage) -> None:
        assert isinstance(optimizer, ShardOptimizer), "FSDPAccelerator has wrapped it"
        self._optimizer = optimizer
        self._state = TrainingState(self._model, optimizer)
        self._has_shared_storage = storage.is_shared

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer.optimizer

    @property
    def _is_adam(self) -> bool:
        return isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)

    def optimizer_summary(self) -> OptimizerSummary:
        return OptimizerSummary(
            optimizer_steps=self._optimizer.steps,
            loss_scale=self._optimizer.loss_scale,
            adam=self._is_adam,
            parameters=list(self._state.names.values()),
        )

    def stored_options(self) -> dict[str, Any]:
        return {"optim": self.optimizer_name}

    def save(self, folder: Path) -> None:
        if self._is_adam and self._has_shared_storage:
            self._state.save_distributed(folder)
        else:
            self._state.save_per_rank(folder)

    def load(self, checkpoint: Path, manifest: Manifest) -> None:
        reshard(self._model)
        if manifest.adam and manifest.shared_storage:
            self._state.load_distributed(checkpoint)
        else:
            self._state.load_per_rank(checkpoint)
        self._optimizer.steps = manifest.optimizer_steps
        if manifest.precision == "fp16" and self._args.fp16:
            self._optimizer.loss_scale = manifest.loss_scale

    def load_resharded(self, checkpoint: Path, manifest: Manifest) -> None:
        self.load(checkpoint, manifest)  # a distributed checkpoint reads the same on every layout
