"""Saves and loads the trained weights in fp32 and the optimizer's state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines.fsdp2.optimizer import ShardOptimizer
from mnlaunch.training.engines.fsdp2.pieces import Holding, LoadPlanner, Place, SavePlanner, state_dict_of
from mnlaunch.training.engines.fsdp2.sharding import local, rows_by_rank
from mnlaunch.training.model.tensor_parallel.splits import split_of

FOLDER = "fsdp2"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Those that belong to the model's state, such as a batch norm's statistics."""
    saved = model.state_dict(keep_vars=True)
    return {name: value for name, value in saved.items() if not isinstance(value, nn.Parameter)}


@dataclass(frozen=True)
class TrainingState:
    names: Mapping[Tensor, str]  # of the optimizer's tensors, in its order
    buffers: Mapping[str, Tensor]
    optimizer: ShardOptimizer

    def save(self, folder: Path) -> None:
        """As a distributed checkpoint with `model.NAME` and `optimizer.NAME.KEY`. It needs Adam."""
        blocks = self._blocks(self.optimizer.state)
        with _as_os_error():
            dcp.save(state_dict_of(blocks), checkpoint_id=folder / FOLDER, planner=SavePlanner(blocks))

    def load(self, checkpoint: Path) -> None:
        """Each rank reads its own rows, whichever layout wrote them."""
        reader = dcp.FileSystemReader(checkpoint / FOLDER)
        saved = reader.read_metadata().state_dict_metadata
        self.optimizer.state.clear()
        states: dict[Tensor, dict[str, Tensor]] = {}
        for rows, name in self.names.items():
            if f"optimizer.{name}.step" in saved:  # a parameter that never had a gradient has no state
                moments = {key: torch.empty_like(rows) for key in _MOMENTS if f"optimizer.{name}.{key}" in saved}
                states[rows] = {"step": torch.zeros(()), **moments}
        blocks = self._blocks(states)
        for rows, name in self.names.items():
            if getattr(saved.get(f"model.{name}"), "size", None) != self._holding(rows).whole_shape:
                fix = "resume with the model and the adapter that wrote it."
                raise Failure(Finding("checkpoint-mismatch", f"{name} has another shape in {checkpoint}.", fix))
        with _as_os_error():
            dcp.load(state_dict_of(blocks), storage_reader=reader, planner=LoadPlanner(blocks), no_dist=True)
        by_number = {number: states[rows] for number, rows in enumerate(self.names) if rows in states}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": by_number})

    def save_own(self, folder: Path) -> None:
        """In a file that only this rank of this layout reads: for node-local storage, and any optimizer but Adam."""
        path = self._own_file(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": self._own_weights(), "optimizer": self.optimizer.state_dict()}, path)

    def load_own(self, checkpoint: Path) -> None:
        saved = torch.load(self._own_file(checkpoint), map_location="cpu", weights_only=True)
        for name, tensor in self._own_weights().items():
            tensor.copy_(saved["model"][name])
        self.optimizer.load_state_dict(saved["optimizer"])

    def _own_file(self, checkpoint: Path) -> Path:
        return checkpoint / FOLDER / f"rank-{self.optimizer.mesh.rank}.pt"

    def _own_weights(self) -> dict[str, Tensor]:
        return {**{name: local(self.optimizer.sharded[rows]) for rows, name in self.names.items()}, **self.buffers}

    def _holding(self, rows: Tensor) -> Holding:
        mesh, parameter = self.optimizer.mesh, self.optimizer.sharded[rows]
        shards = mesh.shard.size
        first_row = sum(rows_by_rank(parameter.shape[0], shards)[: mesh.shard.rank])
        return Holding(parameter.shape, first_row, split_of(parameter), mesh.tp.rank)

    def _blocks(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> dict[Place, Tensor]:
        blocks: dict[Place, Tensor] = {}
        for rows, name in self.names.items():
            holding = self._holding(rows)
            blocks.update(holding.blocks(f"model.{name}", local(self.optimizer.sharded[rows])))
            for key, value in states.get(rows, {}).items():
                of_value = holding if key in _MOMENTS else Holding(value.shape)
                blocks.update(of_value.blocks(f"optimizer.{name}.{key}", value))
        for name, buffer in self.buffers.items():
            blocks.update(Holding(buffer.shape).blocks(f"model.{name}", buffer))
        return blocks


@contextmanager
def _as_os_error() -> Iterator[None]:
    """torch raises any rank's failure on all of them, as something that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"On rank {rank}: {cause}") from cause
