"""What a logged step cost: time, tokens a second, memory and MFU. It needs no collective and waits for no device."""

import contextlib
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.compat.trl.peak_flops import peak_flops
from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.shape import Shape
from mnlaunch.findings import Failure
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.precision import compute_dtype


def flops_per_token(shape: Shape, row_length: float, frozen: bool) -> float:
    """The FLOPs as MFU counts them: nothing recomputed, the experts that a token meets, and causal attention.

    Args:
        shape: The model's sizes.
        row_length: The mean number of tokens in a row.
        frozen: Whether only adapters train, so that the weights need no gradient.
    """
    head = shape.vocab * shape.hidden
    weights = shape.active_weights + head
    scores = shape.score_width * row_length
    products = 2 if frozen else 3  # forward, the input's gradient, the weight's gradient
    return 2 * (products * weights + 3 * scores)


class SpeedMeter(TrainerCallback):
    """Times the steps. A step's time has the wait for its data, and no evaluation or save.

    Args:
        mesh: This rank's place.
        config: The model's. Without one whose sizes are known, there is no MFU.
        frozen: Whether only adapters train.
        count_tokens: Gives how many tokens all ranks have trained on since step 1.
    """

    def __init__(
        self, mesh: Mesh, config: PreTrainedConfig | None, frozen: bool, count_tokens: Callable[[], int]
    ) -> None:
        self._mesh = mesh
        self._frozen = frozen
        self._count_tokens = count_tokens
        self._shape: Shape | None = None
        if isinstance(config, PreTrainedConfig) and not config.is_encoder_decoder:
            with contextlib.suppress(Failure):
                self._shape = shape_of(ModelConfig(config.to_dict()))
        self._step_began = time.monotonic()
        # Since the last report:
        self._seconds = 0.0
        self._steps = 0
        self._tokens_before = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step_began = time.monotonic()
        self._reset()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        now = time.monotonic()
        self._seconds += now - self._step_began
        self._steps += 1
        self._step_began = now

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step_began = time.monotonic()

    on_save = on_evaluate

    def report(self, args: TrainingArguments, state: TrainerState) -> dict[str, float]:
        """The metrics of the steps since the last report."""
        if not self._steps:
            return {}
        step_time = self._seconds / self._steps
        tokens = self._count_tokens() - self._tokens_before
        figures = {"step_time": step_time}
        if tokens > 0:
            figures["tokens_per_second"] = tokens / self._seconds
            if mfu := self._mfu(tokens, args):
                figures["mfu"] = mfu
        figures["peak_memory_gib"] = peak_bytes(self._mesh.device) / 2**30
        figures["seconds_left"] = round(step_time * max(state.max_steps - state.global_step, 0))
        self._reset()
        return figures

    def _mfu(self, tokens: int, args: TrainingArguments) -> float | None:
        peak = peak_flops(self._mesh.device, compute_dtype(args))
        if not self._shape or not peak:
            return None
        rows_of_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * self._mesh.batch.size
        row_length = tokens / (self._steps * rows_of_a_step)
        flops = tokens * flops_per_token(self._shape, row_length, self._frozen)
        return flops / self._seconds / (peak * self._mesh.world_size)

    def _reset(self) -> None:
        self._seconds = 0.0
        self._steps = 0
        self._tokens_before = self._count_tokens()


def peak_bytes(device: torch.device) -> int:
    """The most memory that this rank has used on its device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
