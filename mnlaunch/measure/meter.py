"""Times a few steps of a trainer, and notes its device's peak memory."""

import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mnlaunch.measure.measurement import Peak

WARM_UP_STEPS = 2  # the first compiles and makes the optimizer's state; ZeRO-3 prefetches once it has traced a step
TIMED_STEPS = 2


def clock() -> float:
    """The time once the device has done all its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({platform.machine()})"


def forget_loading() -> None:
    """Resets the peak of resident memory.

    On a CPU the pages of the model's files count as resident, though the kernel may drop them.
    """
    if not torch.cuda.is_available():
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> Peak:
    """On a GPU, that of torch's allocator. On a CPU, the resident memory of the whole process."""
    if torch.cuda.is_available():
        return Peak(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    return Peak(resident_peak(os.getpid()))


def resident_peak(pid: int) -> int:
    """A process's peak resident bytes, without mapped files such as the libraries, which a node's ranks share."""
    status = Path(f"/proc/{pid}/status").read_text()

    def kibibytes(field: str) -> int:
        return int(status.partition(f"{field}:")[2].split()[0])

    return (kibibytes("VmHWM") - kibibytes("RssFile")) * 1024


class StepTimer(TrainerCallback):
    """Times each micro-batch, and ends the training once it has its steps. A step that fp16 skips does not count."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._marks: list[float] = []
        self.steps: list[list[float]] = []  # the seconds of each micro-batch; the last includes the optimizer

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        forget_loading()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._marks = [clock()]

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._marks.append(clock())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        ends = [*self._marks[1:], clock()]
        if not self._trainer.accelerator.optimizer_step_was_skipped:
            self.steps.append([end - start for start, end in zip(self._marks, ends, strict=True)])
        if self.is_done:
            control.should_training_stop = True

    @property
    def is_done(self) -> bool:
        return len(self.steps) >= WARM_UP_STEPS + TIMED_STEPS

    def step_seconds(self, micro_batches: float) -> float:
        """The time of a step with this many micro-batches, which may be more than were run."""
        timed = self.steps[WARM_UP_STEPS:]
        return statistics.mean((micro_batches - 1) * seconds[0] + seconds[-1] for seconds in timed)
