"""Decides whether a save goes on in the background, sees it through, and says when it is too slow for a stop."""

import logging
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accelerate.utils import is_peft_model
from torch import nn
from transformers import TrainerCallback

from mnlaunch.artifacts import snapshots
from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.artifacts.room import SaveSchedule
from mnlaunch.cluster.limits import free_memory
from mnlaunch.configs.kubernetes.names import POD_RETRIES
from mnlaunch.configs.rank import VARIABLES, RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.staged_save import StagedSave, is_full, write_failure
from mnlaunch.training.checkpoint.store import CheckpointStore

SMALL_BYTES = 64 << 20  # a checkpoint below this is written in less time than it would wait for its name

_STATE_BYTES = 12  # for each trained number: its fp32 copy and Adam's moments
_WRITE_ERRORS = ("file write failed", "unexpected pos", "I/O error")  # of torch.save and of safetensors
# transformers' own callbacks that define `on_save`: those that never read the checkpoint there, and those that do only
# if a variable asks them to.
_NEVER_READ = ("TrackioCallback", "SwanLabCallback")
_READ_IF_SET = {"WandbCallback": "WANDB_LOG_MODEL", "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS"}


def bytes_of_rank(model: nn.Module, store: CheckpointStore, zero_stage: int, only_model: bool) -> int:
    """An upper bound on what this rank writes of a checkpoint, for an optimizer with no more state than Adam."""
    mesh = store.mesh
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if is_peft_model(model):  # its base is not saved
        frozen = []
    weight_bytes = _bytes(trained) + _bytes(frozen)

    full_model = weight_bytes * mesh.tp.size if store.is_writer else 0
    if only_model:
        return full_model

    optimizer = sum(map(_count, trained)) * _STATE_BYTES
    if zero_stage > 0:
        optimizer //= mesh.shard.size

    # The engine's own copy of the weights. Below stage 3, one rank of each DP group writes it, or one on each storage.
    if zero_stage == 3:
        engine_weights = _bytes(frozen) // mesh.shard.size
    elif mesh.rank < mesh.tp.size or not store.storage.is_shared:
        engine_weights = weight_bytes + _bytes(frozen)
    else:
        engine_weights = 0
    return full_model + optimizer + engine_weights


def _count(parameter: nn.Parameter) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))  # ZeRO-3 keeps no data between steps


def _bytes(parameters: Iterable[nn.Parameter]) -> int:
    return sum(_count(parameter) * parameter.element_size() for parameter in parameters)


def readers_of_checkpoints(callbacks: Iterable[TrainerCallback]) -> list[str]:
    """The names of the callbacks that may look for the checkpoint's folder as soon as `on_save` is called."""
    return [type(callback).__name__ for callback in callbacks if _may_read_checkpoint(type(callback))]


def _may_read_checkpoint(kind: type) -> bool:
    if getattr(kind, "on_save", None) is TrainerCallback.on_save or kind.__module__.startswith("mnlaunch."):
        return False
    if kind.__module__.startswith("transformers."):
        if kind.__name__ in _NEVER_READ:
            return False
        if variable := _READ_IF_SET.get(kind.__name__):
            return os.environ.get(variable, "").lower() not in ("false", "0", "end", "")
    return True


def window_warning(save: float, step: float, window: float, background: bool) -> Finding | None:
    """The warning for a job that could not save in the time between its stop signal and its end.

    Args:
        save: The seconds that a save took.
        step: The seconds of the longest step.
        window: The seconds that the scheduler allows.
        background: Whether saves overlap with steps.
    """
    # The signal may come just after a step has begun, and while the save before it is still being written.
    before_the_save = max(step, save) if background else step
    needed = before_the_save + save
    if needed <= window:
        return None
    message = (
        f"A save took {save:.0f} s, and a step {step:.0f} s, so stopping can take {needed:.0f} s. "
        f"The job is given {window:.0f} s after its signal, so it may lose the steps since its last checkpoint."
    )
    enough = 60 * (math.floor(needed * 1.5 / 60) + 1)
    in_a_pod = POD_RETRIES in os.environ
    fix = f"set kubernetes.grace_seconds to {enough}." if in_a_pod else f"set slurm.signal to USR1@{enough}."
    return Finding("save-too-slow", message, fix, "warning")


class _RankNeeds(NamedTuple):
    """What one rank brings to the choice between a background and a blocking save."""

    host: str
    size: int  # bytes that it would hold in host memory
    room: float  # bytes that its host can spare
    readers: list[str]
    must_block: bool
    blocks_if_small: bool


class Saver:
    """Runs the saves of one run, at most one at a time.

    A background save first writes its files to host memory, and training goes on while a thread copies them out.
    Every method is a collective: all ranks must call it, in the same order.
    """

    def __init__(self, store: CheckpointStore, config: RankConfig) -> None:
        self._store = store
        self._mesh = store.mesh
        self._config = config
        self._pending: StagedSave | None = None
        self._was_in_background = False
        self._blocked_seconds = 0.0  # that training waited for the pending save's files
        self._step_began: float | None = None
        self._longest_step = 0.0  # in seconds, after the first
        self._warned_codes: set[str] = set()

    def check_room(self, schedule: SaveSchedule, model_bytes: int, checkpoint_bytes: int) -> None:
        """Warns if the checkpoints will fill the disk. Preflight cannot tell where the data decides the steps.

        Args:
            model_bytes: What `bytes_of_rank` gives for the model alone.
            checkpoint_bytes: And for a full checkpoint.
        """
        by_rank = self._mesh.exchange([schedule.peak_bytes(model_bytes, checkpoint_bytes)])
        needed = sum(by_rank[rank][0] for rank in self._store.storage.ranks)
        free = shutil.disk_usage(self._store.folder).free if self._mesh.rank == 0 else math.inf
        if 0 < free < needed:  # some mounts report no size
            message = (
                f"output_dir has {free / 1e9:.1f} GB free. It will hold {schedule.most_at_once} checkpoints at once, "
                f"and need up to {needed / 1e9:.1f} GB."
            )
            fix = "free some space, or keep fewer checkpoints with save_total_limit."
            self._warn_once(Finding("disk-full", message, fix, "warning"))

    def choose_background(self, size: int, readers: list[str], must_block: bool) -> bool:
        """Whether the next save goes on in the background. The arguments are this rank's; all get the same answer.

        Args:
            size: What `bytes_of_rank` gives.
            readers: What needs the checkpoint's folder at once.
            must_block: Whether the trainer cannot go on during the save.
        """
        snapshots.remove_abandoned()
        own = _RankNeeds(
            host=os.uname().nodename,
            size=size,
            room=min(snapshots.free_bytes() * 0.8, free_memory() * 0.5),
            readers=readers,
            must_block=must_block or self._config.saves == "blocking",
            blocks_if_small=self._config.saves == "auto",
        )
        ranks = [_RankNeeds(*row) for row in self._mesh.gather(own)]
        if any(rank.must_block for rank in ranks):
            return False
        if any(rank.blocks_if_small for rank in ranks) and sum(rank.size for rank in ranks) < SMALL_BYTES:
            return False
        obstacle = _has_readers(ranks) or _lacks_memory(ranks)
        self._warn_once(obstacle)
        return obstacle is None

    def save(
        self, write: Callable[[Path], None], manifest: Manifest, limit: int | None, best: int | None, background: bool
    ) -> None:
        """Saves one checkpoint. See `CheckpointStore.commit` for `manifest`, `limit` and `best`.

        Args:
            write: Puts this rank's files into a folder. It may make collective calls.
            background: What `choose_background` has said.
        """
        began = time.monotonic()
        own = self._store.staging_folder()
        fill: Callable[[], None]
        if background:
            fill = partial(self._write_to_memory(write, manifest.step).move_to, own)
        else:
            self._write_to_storage(write, own, manifest.step)
            fill = _do_nothing
        self._was_in_background = background
        self._blocked_seconds = time.monotonic() - began

        stages = self._store.commit(own, fill, manifest, limit, best)
        self._pending = StagedSave(stages, self._mesh, manifest.step, self._store.folder, background=background)
        if not background:
            self.finish()

    def _write_to_memory(self, write: Callable[[Path], None], step: int) -> snapshots.Snapshot:
        try:
            return snapshots.Snapshot(write)
        except Exception as problem:
            if not _is_write_error(problem, snapshots.MEMORY):
                raise
            message = f"The save of step {step} could not be copied to {snapshots.MEMORY}: {problem}"
            fix = f"set {VARIABLES['saves']}=blocking under `env`, and run again. Older checkpoints are intact."
            raise Failure(Finding("save-failed", message, fix, nodes=(os.uname().nodename,))) from problem

    def _write_to_storage(self, write: Callable[[Path], None], folder: Path, step: int) -> None:
        try:
            folder.mkdir(parents=True)
            write(folder)
        except Exception as problem:
            if not _is_write_error(problem, self._store.folder):
                raise
            raise Failure(write_failure(problem, step, self._store.folder)) from problem

    def before_step(self) -> None:
        self._step_began = time.monotonic()

    def after_step(self) -> None:
        """Takes a background save as far as it has come. It communicates only while one is under way."""
        if self._step_began is not None:
            self._longest_step = max(self._longest_step, time.monotonic() - self._step_began)
        self._advance(to_the_end=False)

    def finish(self) -> None:
        """Waits until the last save is complete."""
        self._advance(to_the_end=True)

    def _advance(self, to_the_end: bool) -> None:
        pending = self._pending
        if pending is None:
            return
        self._pending = None  # a save that fails is over
        if not pending.advance(to_the_end=to_the_end):
            self._pending = pending
        elif self._config.seconds_to_stop is not None:
            seconds = self._blocked_seconds + pending.seconds
            window = self._config.seconds_to_stop
            self._warn_once(window_warning(seconds, self._longest_step, window, self._was_in_background))

    def _warn_once(self, finding: Finding | None) -> None:
        if finding and finding.code not in self._warned_codes:
            self._warned_codes.add(finding.code)
            self._mesh.say(finding, logging.WARNING)


def _has_readers(ranks: list[_RankNeeds]) -> Finding | None:
    names = sorted({name for rank in ranks for name in rank.readers})
    if not names:
        return None
    message = f"Training waits for each save, since {', '.join(names)} may read the checkpoint at once."
    return Finding("save-blocking", message, severity="info")


def _lacks_memory(ranks: list[_RankNeeds]) -> Finding | None:
    needed_by_host: Counter[str] = Counter()
    for rank in ranks:
        needed_by_host[rank.host] += rank.size
    for rank in ranks:
        needed = needed_by_host[rank.host]
        if needed > rank.room:
            message = (
                f"Training waits for this save. To write it in the background, {rank.host} needs "
                f"{needed / 1e9:.2f} GB of host memory, and can spare {rank.room / 1e9:.2f} GB."
            )
            fix = f"give the job more memory, or a larger {snapshots.MEMORY} (Docker's --shm-size)."
            return Finding("save-blocking", message, fix, "warning", (rank.host,))
    return None


def _do_nothing() -> None:
    pass


def _is_write_error(problem: Exception, folder: Path) -> bool:
    names_a_write = any(words in str(problem) for words in _WRITE_ERRORS)
    return isinstance(problem, OSError) or names_a_write or is_full(problem, folder)
