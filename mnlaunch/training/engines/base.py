"""The interface between a trainer and its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.findings import Failure
from mnlaunch.planning.room import Room
from mnlaunch.training.accelerator import GatherStateDict, PlanLoader
from mnlaunch.training.checkpoint.store import Storage
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.towers import is_in_adapter
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_checks import running_line
from mnlaunch.validation.options import optimizer_finding


class Engine(ABC):
    """What every trainer has, with or without sharding.

    Every method but `local_shard` is a collective: all ranks must call it, in the same order.

    Attributes:
        mesh: This rank's place, with the process groups that the engine has made.
        zero_stage: What is sharded: 0 nothing, 1 the optimizer's state, 2 also the gradients, 3 also the weights.
        optimizer_name: The optimizer that will run, which the engine's config may choose.
    """

    mesh: Mesh
    zero_stage: int
    optimizer_name: str

    @property
    def places_weights(self) -> bool:
        """Whether `shard` takes a model that is still on the CPU, and copies only this rank's slices to the device.

        Such a model is best loaded memory-mapped. Afterwards, its parameters are not the full weights.
        """
        return self.mesh.tp.size > 1

    def check_optimizer(self, name: str) -> None:
        """Refuses an optimizer that looks at a full weight matrix, if each rank would show it only a part."""
        refusal = optimizer_finding(name)
        if refusal and (self.mesh.tp.size > 1 or self.zero_stage > 0):
            raise Failure(replace(refusal, file=this_rank.script, line=running_line()))

    @abstractmethod
    def adapt_accelerator(self, accelerator: Accelerator, plan_loader: PlanLoader) -> None:
        """Turns the Trainer's new Accelerator into this engine's subclass of it. It comes before `shard`."""

    @abstractmethod
    def shard(self, model: nn.Module, room: Room) -> None:
        """Takes over the model to train. TP has split it, and it has no optimizer yet."""

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Inside, the trainer's model can run forward, even before its training has started."""
        return nullcontext()

    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        """What this rank keeps of a parameter between steps."""
        return parameter


@dataclass(frozen=True)
class OptimizerSummary:
    """What a checkpoint's manifest says of the optimizer. See `Manifest` for the fields."""

    optimizer_steps: int
    loss_scale: float
    adam: bool
    parameters: list[str]


class ShardingEngine(Engine):
    """An engine that shards the training state, and so must also save it, load it and gather it again.

    Attributes:
        name: As in a job's `parallel.engine`.
        wrapper_methods: If the engine wraps a model in a module of its own, that module's methods that read the shards.
    """

    name: str
    wrapper_methods: tuple[str, ...] = ()

    @property
    def shards_weights(self) -> bool:
        """Whether a rank's parameters are only parts of the weights."""
        return self.places_weights or self.zero_stage == 3

    @abstractmethod
    def shard_frozen(self, model: nn.Module, room: Room) -> nn.Module:
        """As `shard`, for a second model that only runs forward, such as DPO's reference.

        It may come before or after `start`. `local_shard` and `full_weights` then work on `model` too.

        Returns:
            The module to call for a forward pass, which may wrap `model`.
        """

    def blend(self, frozen: nn.Module, model: nn.Module, share: float) -> None:
        """Moves what `shard_frozen` returned towards the trained model, by `share` of the way."""
        for frozen_parameter, trained in zip(frozen.parameters(), model.parameters(), strict=True):
            shard = self.local_shard(frozen_parameter).detach()
            shard.lerp_(self.local_shard(trained).detach().to(shard), share)

    @abstractmethod
    def full_weights(
        self, model: nn.Module, keep: bool, spill_to: Path | None = None, with_base: bool = False
    ) -> dict[str, Tensor]:
        """Gathers the unsharded weights, or the adapter, for `save_pretrained`. It works before `start` too.

        Args:
            model: The trained model, or one that `shard_frozen` was given.
            keep: Whether this rank wants them, on the CPU. The other ranks get an empty dict.
            spill_to: A folder in whose files the engine may hold them, to spare host memory.
            with_base: Whether to gather a PEFT model's frozen weights too.
        """

    @abstractmethod
    def full_parameter(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        """Gathers one weight on every rank's device. Call it inside `holding_only_shards`."""

    @abstractmethod
    def holding_only_shards(self, model: nn.Module) -> AbstractContextManager[None]:
        """Inside, the model has none of the weights that a forward pass has gathered."""

    def dtype_for_script(self, parameter: nn.Parameter, loaded: torch.dtype) -> torch.dtype:
        """The dtype in which a script gets back a weight that it gave the engine as `loaded`."""
        return parameter.dtype

    @abstractmethod
    def release(self, model: nn.Module) -> None:
        """Gives up a model, and frees its optimizer's state. `shard` may be called again afterwards."""

    def state_dict_gatherer(self, args: TrainingArguments) -> GatherStateDict | None:
        """What `accelerator.get_state_dict` is to call. None where accelerate's own gives the full weights."""
        if not self.places_weights:
            return None
        return lambda model: self.full_weights(model, args.should_save, Path(args.output_dir), with_base=True)

    def adapt_optimizer(self, optimizer: Optimizer, scheduler: object) -> None:
        """Makes a script's own optimizer, and its schedule if it has one, fit for this engine. It is no collective."""

    @abstractmethod
    def start(self, model: nn.Module, optimizer: Optimizer, storage: Storage) -> None:
        """Takes the model and the optimizer as accelerate has prepared them. The methods below need this first."""

    @property
    @abstractmethod
    def optimizer(self) -> Optimizer:
        """The torch optimizer that takes the steps, without the engine's wrappers."""

    @abstractmethod
    def optimizer_summary(self) -> OptimizerSummary:
        """For a checkpoint that is saved now."""

    @abstractmethod
    def stored_options(self) -> dict[str, Any]:
        """The engine's settings that its saved state belongs to, by their names in a job."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes this rank's shards of the weights and of the optimizer's state. Each rank has a folder of its own."""

    @abstractmethod
    def load(self, checkpoint: Path, manifest: Manifest) -> None:
        """Reads what `save` wrote on this same layout."""

    @abstractmethod
    def load_resharded(self, checkpoint: Path, manifest: Manifest) -> None:
        """Reads what `save` wrote on another layout."""


def saved_tensors(model: nn.Module, with_base: bool = False) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` needs, as this rank has them: all of a model's, or a PEFT model's adapter."""
    tensors = model.state_dict(keep_vars=True)
    if with_base or not is_peft_model(model):
        return tensors
    adapters = set(cast(Any, model).peft_config)  # a frozen one is saved too, such as DPO's "ref"
    saved = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, nn.Parameter) or is_in_adapter(tensor) or adapters.intersection(name.split(".")):
            saved[name] = tensor
    return saved


def gather_state_dict(tensors: dict[str, Tensor], gather: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
    """The full weights, from this rank's shards.

    Args:
        tensors: What `saved_tensors` gives for a sharded model.
        gather: A collective that returns one full tensor, or None on a rank that keeps none.
    """
    state: dict[str, Tensor] = {}
    gathered: dict[int, Tensor | None] = {}
    for name, value in tensors.items():
        if id(value) not in gathered:  # tied weights stay one tensor
            gathered[id(value)] = gather(value)
        full = gathered[id(value)]
        if full is not None:
            state[name] = full
    return state
