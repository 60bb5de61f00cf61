"""Looks at the job's files on this node, and tries out its output folder."""

import contextlib
import errno
import math
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from mnlaunch.artifacts.fingerprints import sha256_of
from mnlaunch.artifacts.room import SaveSchedule
from mnlaunch.cluster.home_cache import home_cache_environment
from mnlaunch.cluster.shared_storage import Marker
from mnlaunch.findings import Failure, Finding
from mnlaunch.hub import HUB_NAME, HubModel
from mnlaunch.job.document import as_number
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.job.script import is_module

_INPUT_KEYS = ("model_name_or_path", "dataset_name", "eval_dataset_name")
_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|txt|arrow)(\.gz|\.zst)?", re.I)
_URL_OR_GLOB = re.compile(r"://|[*?]")


@dataclass(frozen=True)
class InputPath:
    """What one node found at a path that the job reads: the model, a data set or the script."""

    key: str  # in the job file
    path: str  # absolute
    readable: bool
    may_be_hub_name: bool = False
    weight_bytes: int = 0
    adapter_checkpoint_bytes: int | None = None  # for a model under PEFT; 0 where the size is not known
    saves: SaveSchedule | None = None  # for the model
    digest: str = ""  # of a script
    hub_problem: Finding | None = None  # why this node cannot get the model of that name


@dataclass(frozen=True)
class Output:
    """How one node fared when it wrote a file in output_dir."""

    path: str
    problem: str = ""  # empty if the write succeeded
    free_bytes: int = 0
    code: str = "path-unwritable"  # of the finding for `problem`


def inputs_of(job: Job) -> tuple[InputPath, ...]:
    """Look at each path that the job reads. This blocks for ever on a dead mount."""
    inputs = []
    for key in _INPUT_KEYS:
        name = job.train.get(key)
        if not isinstance(name, str) or not name or _URL_OR_GLOB.search(name):
            continue
        found = _named_input(key, name)
        if key == "model_name_or_path":
            found = replace(_with_model_sizes(found, job), saves=_save_schedule(job))
        inputs.append(found)
    if job.script_file:
        inputs.append(_script_input(job.script_file))
    return tuple(inputs)


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name))


def _named_input(key: str, name: str) -> InputPath:
    path = _absolute(name)
    return InputPath(
        key=f"train.{key}",
        path=path,
        readable=os.access(path, os.R_OK),
        may_be_hub_name=bool(HUB_NAME.fullmatch(name)) and not _DATA_FILE.fullmatch(name),
        weight_bytes=_weight_bytes(Path(path)),
    )


def _script_input(script: str) -> InputPath:
    if is_module(script):  # it was not found
        return InputPath("script", f"the module {script}", readable=False)
    path = _absolute(script)
    try:
        digest = sha256_of(Path(path))
    except OSError:
        return InputPath("script", path, readable=False)
    return InputPath("script", path, readable=True, digest=digest[:12])


def _with_model_sizes(model: InputPath, job: Job) -> InputPath:
    # A user's script may take any kind of name, so only the built-in trainer's is looked up on the hub.
    if not job.script:
        ranks_env = {**job.env, **home_cache_environment({**os.environ, **job.env})}
        hub_model = HubModel.of(job.train, ranks_env)
        if hub_model:
            model = _with_size_on_hub(model, hub_model)
    if as_bool(job.train.get("use_peft")):
        from mnlaunch.planning.fit import checkpoint_bytes  # slow to import, for the jobs that do not need it

        model = replace(model, adapter_checkpoint_bytes=round(checkpoint_bytes(job)))
    return model


def _save_schedule(job: Job) -> SaveSchedule:
    def positive(key: str) -> float | None:
        number = as_number(job.train.get(key))
        return number if number and 0 < number < math.inf else None

    strategy = job.train.get("save_strategy", "steps")
    return SaveSchedule(
        strategy=str(strategy or "no").lower(),  # YAML reads `no` as false
        save_steps=positive("save_steps") or SaveSchedule.save_steps,
        limit=int(positive("save_total_limit") or 0),
        only_model=bool(as_bool(job.train.get("save_only_model"))),
        steps=int(positive("max_steps") or 0),
        epochs=positive("num_train_epochs") or SaveSchedule.epochs,
    )


def _with_size_on_hub(model: InputPath, hub_model: HubModel) -> InputPath:
    """A warm cache costs no request."""
    if folder := hub_model.cached():
        return replace(model, weight_bytes=_weight_bytes(folder))
    try:
        return replace(model, weight_bytes=sum(hub_model.remote_files().values()))
    except Failure as failure:
        return replace(model, hub_problem=failure.findings[0])


def _weight_bytes(folder: Path) -> int:
    with contextlib.suppress(OSError):
        for pattern in ("*.safetensors", "pytorch_model*.bin"):
            size = sum(file.stat().st_size for file in folder.glob(pattern))
            if size:
                return size
    return 0


class OutputTrial:
    """Tries out output_dir. Each node writes a marker there, and those that see node 0's share its storage."""

    def __init__(self, output_dir: str) -> None:
        self.folder = Path(_absolute(output_dir))
        self._made_folders: list[Path] = []  # innermost first
        self._marker: Marker | None = None

    def write(self, name: str, keep: bool) -> Output:
        """Write this node's marker. With `keep` it stays until `clean`, for the other nodes to find."""
        try:
            self._made_folders = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self._marker = Marker(self.folder, name)
            self._marker.leave()
            if not keep:
                self._marker.remove()
            return Output(str(self.folder), free_bytes=shutil.disk_usage(self.folder).free)
        except OSError as problem:
            code = "disk-full" if problem.errno in (errno.ENOSPC, errno.EDQUOT) else "path-unwritable"
            return Output(str(self.folder), problem.strerror or str(problem), code=code)

    def sees(self, name: str) -> bool:
        """Whether another node's marker appears here."""
        return Marker(self.folder, name).becomes_visible()

    def clean(self) -> None:
        """Remove the marker, and the folders that were made for it."""
        if self._marker:
            with contextlib.suppress(OSError):
                self._marker.remove()
        for folder in self._made_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()
        self._made_folders = []
        self._marker = None
