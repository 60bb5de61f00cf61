"""Decides whether a save goes on in the background, sees it through, and says when it is too slow for a stop."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from accelerate.utils import is_peft_model
from torch import nn
from transformers import TrainerCallback

from mnlaunch.artifacts import snapshots
from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.cluster.limits import free_memory
from mnlaunch.configs.kubernetes.variables import POD_RETRIES
from mnlaunch.configs.sbatch import WARNING_VARIABLE
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.staged_save import StagedSave, is_full, write_failure
from mnlaunch.training.checkpoint.store import Store

logger = logging.getLogger("mnlaunch")

MODE_VARIABLE = "MNLAUNCH_SAVES"
SMALL_BYTES = 64 << 20  # a checkpoint below this is written in less time than it would wait for its name

_MODES = ("auto", "background", "blocking")
_STATE_BYTES = 12  # for each trained number: its fp32 copy and Adam's moments
_WRITE_ERRORS = ("file write failed", "unexpected pos", "I/O error")  # of torch.save and of safetensors
# transformers' own callbacks that define `on_save`, and the variable that makes each read the checkpoint there.
_READS_IF_SET = {
    "WandbCallback": "WANDB_LOG_MODEL",
    "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS",
    "TrackioCallback": "",
    "SwanLabCallback": "",
}


def bytes_of_rank(model: nn.Module, store: Store, zero_stage: int, only_model: bool) -> int:
    """An upper bound on what this rank writes, for an optimizer with no more state than Adam."""
    mesh, adapter = store.mesh, is_peft_model(model)
    saved = [parameter for parameter in model.parameters() if parameter.requires_grad or not adapter]
    weights = sum(_count(parameter) * parameter.element_size() for parameter in saved)
    whole_model = weights * mesh.tp.size * store.writer
    if only_model:
        return whole_model
    trained = sum(_count(parameter) for parameter in saved if parameter.requires_grad)
    state = trained * _STATE_BYTES // (mesh.shard.size if zero_stage else 1)
    # Below stage 3, one rank of each DP group writes the TP shard's weights, or one on each storage does.
    writes_weights = mesh.batch.rank == 0 or not store.shared
    frozen = sum(_count(parameter) * parameter.element_size() for parameter in saved if not parameter.requires_grad)
    module = frozen // mesh.batch.size if zero_stage == 3 else (weights + frozen) * writes_weights
    return whole_model + state + module


def _count(parameter: nn.Parameter) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))  # ZeRO-3 keeps no data between steps


def readers_of_checkpoints(callbacks: Iterable[TrainerCallback]) -> list[str]:
    """The callbacks that may look for the checkpoint's folder as soon as `on_save` is called."""
    names = []
    for callback in callbacks:
        kind = type(callback)
        if getattr(kind, "on_save", None) is TrainerCallback.on_save or kind.__module__.startswith("mnlaunch."):
            continue
        variable = _READS_IF_SET.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
        if variable is None or os.environ.get(variable, "false").lower() not in ("false", "0", "end", ""):
            names.append(kind.__name__)
    return names


def window_warning(save: float, step: float, window: float, background: bool) -> Finding | None:
    """The signal may come just after a step has begun, and while the save before it is still being written."""
    needed = max(step, save if background else 0) + save
    if needed <= window:
        return None
    message = (
        f"A save took {save:.0f} s, and a step {step:.0f} s, so stopping can take {needed:.0f} s. "
        f"The job is given {window:.0f} s after its signal, so it may lose the steps since its last checkpoint."
    )
    enough = 60 * (int(needed * 1.5) // 60 + 1)
    in_a_pod = POD_RETRIES in os.environ
    fix = f"set kubernetes.grace_seconds to {enough}." if in_a_pod else f"set slurm.signal to USR1@{enough}."
    return Finding("save-too-slow", message, fix, "warning")


class Saver:
    """Every rank makes each call. At most one save is under way."""

    def __init__(self, store: Store) -> None:
        self._store, self._mesh = store, store.mesh
        self._mode = os.environ.get(MODE_VARIABLE, "auto").lower()
        if self._mode not in _MODES:
            message = f"{MODE_VARIABLE} is {self._mode!r:.80}."
            raise Failure(Finding("invalid-value", message, f"use one of {', '.join(_MODES)}."))
        self._pending: StagedSave | None = None
        self._background, self._copy_seconds = False, 0.0
        self._step_began: float | None = None
        self._step_seconds = 0.0  # the longest, after the first
        self._warned: set[str] = set()

    def choose_background(self, size: int, readers: list[str], must_block: bool) -> bool:
        """`size` and the rest are this rank's; the answer is the same on all."""
        snapshots.remove_abandoned()
        room = min(snapshots.free_bytes() * 0.8, free_memory() * 0.5)
        must_block |= self._mode == "blocking"
        own = [os.uname().nodename, size, room, readers, must_block, self._mode == "auto"]
        hosts, sizes, rooms, all_readers, musts, automatic = zip(*self._mesh.gather(own), strict=True)
        if any(musts) or (any(automatic) and sum(sizes) < SMALL_BYTES):
            return False
        if names := sorted({name for found in all_readers for name in found}):
            message = f"Training waits for each save, since {', '.join(names)} may read the checkpoint at once."
            self._warn(Finding("save-blocking", message, severity="info"))
            return False
        needs: Counter[str] = Counter()
        for host, rank_size in zip(hosts, sizes, strict=True):
            needs[host] += rank_size
        for host, host_room in zip(hosts, rooms, strict=True):
            if needs[host] > host_room:
                message = (
                    f"Training waits for this save. To write it in the background, {host} needs "
                    f"{needs[host] / 1e9:.2f} GB of host memory, and can spare {host_room / 1e9:.2f} GB."
                )
                fix = f"give the job more memory, or a larger {snapshots.MEMORY} (Docker's --shm-size)."
                self._warn(Finding("save-blocking", message, fix, "warning", (host,)))
                return False
        return True

    def save(
        self, write: Callable[[Path], None], manifest: Manifest, limit: int | None, best: int | None, background: bool
    ) -> None:
        """`write` puts this rank's files into a folder, and may make collective calls."""
        step, began = manifest["step"], time.monotonic()
        own = self._store.staging_folder()
        if background:
            fill: Callable[[], None] = partial(self._snapshot(write, step).move_to, own)
        else:
            self._write_directly(write, own, step)
            fill = _nothing
        self._background, self._copy_seconds = background, time.monotonic() - began
        stages = self._store.commit(own, fill, manifest, limit, best)
        self._pending = StagedSave(stages, self._mesh, step, self._store.folder, background=background)
        if not background:
            self.finish()

    def _snapshot(self, write: Callable[[Path], None], step: int) -> snapshots.Snapshot:
        try:
            return snapshots.Snapshot(write)
        except Exception as problem:
            if not _is_write_error(problem, snapshots.MEMORY):
                raise
            message = f"The save of step {step} could not be copied to {snapshots.MEMORY}: {problem}"
            fix = f"set {MODE_VARIABLE}=blocking under `env`, and run again. Older checkpoints are intact."
            raise Failure(Finding("save-failed", message, fix, nodes=(os.uname().nodename,))) from problem

    def _write_directly(self, write: Callable[[Path], None], folder: Path, step: int) -> None:
        try:
            folder.mkdir(parents=True)
            write(folder)
        except Exception as problem:
            if not _is_write_error(problem, self._store.folder):
                raise
            raise Failure(write_failure(problem, step, self._store.folder)) from problem

    def after_step(self) -> None:
        """It makes a collective call only while a save is under way."""
        if self._step_began is not None:
            self._step_seconds = max(self._step_seconds, time.monotonic() - self._step_began)
        self._advance(to_the_end=False)

    def before_step(self) -> None:
        self._step_began = time.monotonic()

    def finish(self) -> None:
        self._advance(to_the_end=True)

    def _advance(self, to_the_end: bool) -> None:
        pending, self._pending = self._pending, None  # one that fails is over
        if pending and not pending.advance(to_the_end=to_the_end):
            self._pending = pending
        elif pending and (window := os.environ.get(WARNING_VARIABLE, "")).isdecimal():
            seconds = self._copy_seconds + pending.seconds
            self._warn(window_warning(seconds, self._step_seconds, int(window), self._background))

    def _warn(self, finding: Finding | None) -> None:
        if finding and finding.code not in self._warned and self._mesh.rank == 0:
            self._warned.add(finding.code)
            logger.warning(finding)


def _nothing() -> None:
    pass


def _is_write_error(problem: Exception, folder: Path) -> bool:
    names_a_write = any(words in str(problem) for words in _WRITE_ERRORS)
    return isinstance(problem, OSError) or names_a_write or is_full(problem, folder)
