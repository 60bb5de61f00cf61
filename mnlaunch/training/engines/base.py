"""What a trainer asks of an engine. Every rank makes each call."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mnlaunch.compat.transformers.trainer import HookedTrainer
from mnlaunch.training.checkpoint.store import Store
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.sampler import MeshAccelerator


class Engine(ABC):
    name: str  # as in a job
    accelerator_class: type[MeshAccelerator] = MeshAccelerator
    mesh: Mesh
    zero_stage: int
    optimizer_name: str  # of the optimizer that will run, which the engine's config may choose
    may_spill = True  # whether `whole_weights` may keep them in files; not while a save must stay off the storage

    @property
    def places_weights(self) -> bool:
        """Whether `shard` takes a model that is still on the CPU, best memory-mapped, and leaves parts in it."""
        return self.mesh.tp.size > 1

    def adopt(self, trainer: HookedTrainer) -> None:
        """Called once the trainer has its Accelerator, and before `shard`."""
        trainer.accelerator.__class__ = self.accelerator_class
        trainer.accelerator.mesh, trainer.accelerator.trainer = self.mesh, trainer

    @abstractmethod
    def shard(self, model: nn.Module) -> None:
        """Take over a model that TP has split, before it has an optimizer."""

    @abstractmethod
    def shard_frozen(self, model: nn.Module) -> nn.Module:
        """As `shard`, for a second model that only runs forward, such as DPO's reference. Returns what to call.

        It may come before or after `start`. `local_shard` and `whole_weights` then work on `model` too.
        """

    def blend(self, frozen: nn.Module, model: nn.Module, share: float) -> None:
        """Move what `shard_frozen` returned towards the trained model, by `share` of the way."""
        for own, trained in zip(frozen.parameters(), model.parameters(), strict=True):
            shard = self.local_shard(own).detach()
            shard.lerp_(self.local_shard(trained).detach().to(shard), share)

    @abstractmethod
    def start(self, trainer: HookedTrainer, store: Store) -> None:
        """Called once accelerate has prepared the model and the optimizer. The calls below need it."""

    @property
    @abstractmethod
    def optimizer(self) -> Optimizer:
        """The torch optimizer that takes the steps."""

    @abstractmethod
    def manifest(self) -> dict[str, Any]:
        """For a checkpoint that is saved now: `optimizer_steps`, `parameters`, `adam`, and what else it needs."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Those of its settings that `load` would replace with the checkpoint's, by their names in a job."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write this rank's shards of the weights and of the optimizer's state. Each rank has a folder of its own."""

    @abstractmethod
    def load(self, checkpoint: Path) -> None:
        """Read what `save` wrote on this layout, except the schedule."""

    @abstractmethod
    def load_resharded(self, checkpoint: Path, manifest: dict[str, Any]) -> None:
        """Read what `save` wrote on another layout."""

    @abstractmethod
    def local_shard(self, parameter: nn.Parameter) -> Tensor:
        """What this rank keeps of a parameter between steps."""

    @abstractmethod
    def whole_weights(self, model: nn.Module, keep: bool) -> dict[str, Tensor]:
        """The ranks that `keep` them get the unsplit weights, or adapter, on the CPU. It works before `start` too."""
