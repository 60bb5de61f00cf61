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


def flops_per_token(shape: Shape, row_length: float, frozen: bool) -> float:
    """As MFU counts them: nothing recomputed, the experts that a token meets, and attention to earlier tokens only."""
    attention, mlp = (
        sum(linear.inputs * linear.outputs * linear.copies for linear in linears)
        for linears in (shape.attention_linears, shape.mlp_linears)
    )
    weights = attention + mlp * shape.expert_use + shape.vocab * shape.hidden
    scores = shape.attentions * shape.heads * shape.head_dim * row_length
    products = 2 if frozen else 3  # forward, the input's gradient, the weight's gradient
    return 2 * (products * weights + 3 * scores)


class Speed(TrainerCallback):
    """A step's time runs from the end of the one before, so it has the wait for data, and no evaluation or save."""

    def __init__(self, mesh: Mesh, config: PreTrainedConfig | None, frozen: bool, tokens: Callable[[], int]) -> None:
        """`frozen`: only adapters train. `tokens`: how many all ranks have trained on, since step 1."""
        self._mesh, self._frozen, self._tokens = mesh, frozen, tokens
        self._shape: Shape | None = None
        if isinstance(config, PreTrainedConfig) and not config.is_encoder_decoder:
            with contextlib.suppress(Failure):  # a model whose sizes are not known gets no MFU
                self._shape = shape_of(ModelConfig(config.to_dict()))
        self._since, self._seconds, self._steps, self._tokens_before = time.monotonic(), 0.0, 0, 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._since, self._seconds, self._steps, self._tokens_before = time.monotonic(), 0.0, 0, self._tokens()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        before, self._since = self._since, time.monotonic()
        self._seconds += self._since - before
        self._steps += 1

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._since = time.monotonic()

    on_save = on_evaluate

    def report(self, args: TrainingArguments, state: TrainerState) -> dict[str, float]:
        """Of the steps since the last report."""
        if not self._steps:
            return {}
        step_time, tokens = self._seconds / self._steps, self._tokens() - self._tokens_before
        figures = {"step_time": step_time}
        if tokens > 0:
            figures["tokens_per_second"] = tokens / self._seconds
            if self._shape and (peak := peak_flops(self._mesh.device, args)):
                rows = (
                    self._steps
                    * args.per_device_train_batch_size
                    * args.gradient_accumulation_steps
                    * self._mesh.batch.size
                )
                flops = tokens * flops_per_token(self._shape, tokens / rows, self._frozen)
                figures["mfu"] = flops / self._seconds / (peak * self._mesh.batch.size * self._mesh.tp.size)
        figures["peak_memory_gib"] = peak_bytes(self._mesh.device) / 2**30
        figures["seconds_left"] = round(step_time * max(state.max_steps - state.global_step, 0))
        self._seconds, self._steps, self._tokens_before = 0.0, 0, self._tokens()
        return figures


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
