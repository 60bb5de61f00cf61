"""What mnlaunch adds to Trainer's own checkpoints, in a launch with neither DeepSpeed nor FSDP2."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from torch import nn
from transformers import TrainerState, TrainingArguments

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import MODEL_RECORD, Manifest
from mnlaunch.methods import MethodSpec
from mnlaunch.training import inputs
from mnlaunch.training.checkpoint.resuming import recorded_options
from mnlaunch.training.checkpoint.timer import SaveTimer
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.quantized.loading import quantized_base
from mnlaunch.training.precision import precision_of


class StockCheckpoints:
    """Gives one process, or plain DDP, saves by the clock, and a record of its inputs beside each saved model.

    Attributes:
        timer: A callback that the trainer must have.
    """

    def __init__(self, args: TrainingArguments, mesh: Mesh) -> None:
        self.timer = SaveTimer(mesh)
        self._args = args
        self._mesh = mesh
        self._interim: Path | None = None  # the newest checkpoint, if only the timer asked for it
        self._model_record: Manifest | None = None

    def start(self, model: nn.Module, method: MethodSpec | None, found: inputs.Inputs) -> None:
        """Call it before each training, with what that trains on."""
        self._interim = None
        self._model_record = Manifest(
            engine="none",
            dp=self._mesh.world_size,
            precision=precision_of(self._args),
            resumable=False,
            options=recorded_options(self._args, model, method),
            inputs={name: asdict(each.fingerprint) for name, each in found.items()},
            quantized_base=quantized_base(model, self._args),
        )

    def save(self, write: Callable[[], None], state: TrainerState) -> None:
        """A collective that calls `write`, Trainer's own save. An interim checkpoint goes once the next is on storage.

        It does not count against save_total_limit.
        """
        args = self._args
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        is_interim = self.timer.is_extra and state.best_global_step != state.global_step
        replaced = self._interim if self._interim != checkpoint else None
        self.timer.note_save(state.global_step)

        limit = args.save_total_limit
        if is_interim:
            args.save_total_limit = None
        elif replaced and limit:
            args.save_total_limit = limit + 1
        try:
            write()
        finally:
            args.save_total_limit = limit

        self._interim = checkpoint if is_interim else None
        if replaced:
            self._mesh.barrier()
        if replaced and args.should_save and checkpoint.is_dir():
            results.sync(*checkpoint.rglob("*"), checkpoint, checkpoint.parent)
            shutil.rmtree(replaced, ignore_errors=True)

    def record_training(self, folder: Path, step: int, max_steps: int) -> None:
        """Notes beside a saved model what it was trained on, if it has been. It is no collective."""
        if self._args.should_save and self._model_record:
            self._model_record.model_copy(update={"step": step, "max_steps": max_steps}).write(folder, MODEL_RECORD)
