"""Saves and loads FSDP2's training state: the trained weights in fp32, the optimizer's state and the buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from mnlaunch.compat.torch.checkpoint_metadata import PICKLED_NAMES
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.unpickling import load_records, load_tensors
from mnlaunch.training.engines.fsdp2.blocks import BlockPlace, LoadPlanner, SavePlanner, ShardExtent, state_dict_of
from mnlaunch.training.engines.fsdp2.optimizer import ShardOptimizer
from mnlaunch.training.engines.fsdp2.sharding import local, rows_by_rank
from mnlaunch.training.model.tensor_parallel.splits import split_of

FOLDER = "fsdp2"  # inside a checkpoint
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Reader(dcp.FileSystemReader):
    """torch's reader, which would unpickle anything in `.metadata`. It reads the tensors safely itself."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return load_records(Path(self.path, ".metadata"), PICKLED_NAMES)


class TrainingState:
    """This rank's part of the training state, and its two formats on disk.

    A distributed checkpoint holds `model.NAME` and `optimizer.NAME.KEY` in their full shapes, so that any layout reads
    it. It needs Adam and shared storage. Otherwise each rank writes a file that only it, on the same layout, can read.

    Attributes:
        names: The parameter's name for each of the optimizer's tensors, in the optimizer's order.
    """

    def __init__(self, model: nn.Module, optimizer: ShardOptimizer) -> None:
        name_of: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.names = {shard: name_of[parameter] for shard, parameter in optimizer.parameter_of.items()}
        self._optimizer = optimizer
        # Those that belong to the model's state, such as a batch norm's statistics.
        state = model.state_dict(keep_vars=True)
        self._buffers = {name: value for name, value in state.items() if not isinstance(value, nn.Parameter)}

    def save_distributed(self, folder: Path) -> None:
        """All ranks must call it."""
        blocks = self._blocks(self._optimizer.state)
        with _as_os_error():
            dcp.save(state_dict_of(blocks), checkpoint_id=folder / FOLDER, planner=SavePlanner(blocks))

    def load_distributed(self, checkpoint: Path) -> None:
        """Each rank reads its own rows, whichever layout wrote them."""
        reader = _Reader(checkpoint / FOLDER)
        saved = reader.read_metadata().state_dict_metadata
        for shard, name in self.names.items():
            if getattr(saved.get(f"model.{name}"), "size", None) != self._extent(shard).full_shape:
                fix = "resume with the model and the adapter that wrote it."
                raise Failure(Finding("checkpoint-mismatch", f"{name} has another shape in {checkpoint}.", fix))

        self._optimizer.state.clear()
        states: dict[Tensor, dict[str, Tensor]] = {}
        for shard, name in self.names.items():
            if f"optimizer.{name}.step" in saved:  # a parameter that never had a gradient has no state
                moments = {key: torch.empty_like(shard) for key in _MOMENTS if f"optimizer.{name}.{key}" in saved}
                states[shard] = {"step": torch.zeros(()), **moments}
        blocks = self._blocks(states)
        with _as_os_error():
            dcp.load(state_dict_of(blocks), storage_reader=reader, planner=LoadPlanner(blocks), no_dist=True)

        by_number = {number: states[shard] for number, shard in enumerate(self.names) if shard in states}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": by_number})

    def save_per_rank(self, folder: Path) -> None:
        path = self._own_file(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": self._own_weights(), "optimizer": self._optimizer.state_dict()}, path)

    def load_per_rank(self, checkpoint: Path) -> None:
        saved = load_tensors(self._own_file(checkpoint))
        for name, tensor in self._own_weights().items():
            tensor.copy_(saved["model"][name])
        self._optimizer.load_state_dict(saved["optimizer"])

    def _own_file(self, checkpoint: Path) -> Path:
        return checkpoint / FOLDER / f"rank-{self._optimizer.mesh.rank}.pt"

    def _own_weights(self) -> dict[str, Tensor]:
        weights = {name: local(self._optimizer.parameter_of[shard]) for shard, name in self.names.items()}
        return weights | self._buffers

    def _extent(self, shard: Tensor) -> ShardExtent:
        """Where one of the optimizer's tensors lies in its full parameter."""
        mesh = self._optimizer.mesh
        parameter = self._optimizer.parameter_of[shard]
        rows_of_earlier_ranks = rows_by_rank(parameter.shape[0], mesh.shard.size)[: mesh.shard.rank]
        return ShardExtent(parameter.shape, sum(rows_of_earlier_ranks), split_of(parameter), mesh.tp.rank)

    def _blocks(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> dict[BlockPlace, Tensor]:
        """Views of the weights, of the optimizer's `states` and of the buffers, by their place in the full tensors."""
        blocks: dict[BlockPlace, Tensor] = {}
        for shard, name in self.names.items():
            extent = self._extent(shard)
            blocks.update(extent.blocks(f"model.{name}", local(self._optimizer.parameter_of[shard])))
            for key, value in states.get(shard, {}).items():
                value_extent = extent if key in _MOMENTS else ShardExtent(value.shape)
                blocks.update(value_extent.blocks(f"optimizer.{name}.{key}", value))
        for name, buffer in self._buffers.items():
            blocks.update(ShardExtent(buffer.shape).blocks(f"model.{name}", buffer))
        return blocks


@contextmanager
def _as_os_error() -> Iterator[None]:
    """torch raises any rank's failure on all of them, as something that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"On rank {rank}: {cause}") from cause
