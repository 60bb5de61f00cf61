"""What `verify` tells a process that runs the script, and what that process reports back."""

import inspect
import os
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from pydantic import BaseModel, ConfigDict

import mnlaunch
from mnlaunch.findings import Finding

HUB = "pushed-to-the-hub"  # the folder under a run's `files` for what the script pushes


class Plan(BaseModel):
    """One run of the script.

    Attributes:
        script: The job's `script`.
        script_file: The file that it stands for.
        flags: The script's command line, as the real job would give it in fp32.
        folder: Where this run's output goes.
        models: Where the shrunken models are. All runs share it.
        temporary: The folder for temporary files.
        real_output: The real job's output_dir.
        real_global_batch: The rows in a step of the real job.
        is_reference: Whether this is one stock process, and not a rank of the layout.
        cuts_rows: Whether the script gets only the first rows of each data set that it loads.
    """

    script: str
    script_file: str
    flags: list[str]
    folder: Path
    models: Path
    temporary: Path
    real_output: Path
    real_global_batch: int
    tp: int
    global_batch: int
    micro_batch: int
    accumulation: int
    is_reference: bool
    cuts_rows: bool = True

    @property
    def files(self) -> Path:
        """What the script writes to /some/path goes to files/some/path."""
        return self.folder / "files"

    @property
    def record_file(self) -> Path:
        return self.folder / "record.json"


class Logged(BaseModel):
    """The numbers of one call of a Trainer's `log` or `predict`. The script's Trainers are numbered from 1."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    trainer: int
    step: int
    values: dict[str, float]


class Record(BaseModel):
    """What one run of the script did.

    Attributes:
        stated_batches: The micro-batch and the accumulation that the script asked for, before `verify` set its own.
        switched_off: The script's options that need a GPU or a server, and that it ran without.
        has_cut_rows: Whether a data set was longer than what the script got of it.
        is_fenced: Whether the kernel kept the script's writes inside the run's folders.
        blocked: What the script was kept from doing.
        failure: Why the script ended early.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    logs: list[Logged] = []
    trainers: int = 0
    stated_batches: list[tuple[int, int]] = []
    switched_off: set[str] = set()
    has_cut_rows: bool = False
    is_fenced: bool = False
    blocked: list[Finding] = []
    failure: list[Finding] = []

    @classmethod
    def read(cls, plan: Plan) -> "Record":
        if not plan.record_file.exists():
            return cls()
        return cls.model_validate_json(plan.record_file.read_bytes())

    def write(self, plan: Plan) -> None:
        if os.environ.get("RANK", "0") == "0":
            plan.record_file.write_text(self.model_dump_json())


_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<")
_OWN_FOLDER = str(Path(mnlaunch.__file__).parent) + os.sep


def is_installed(file: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed(file)


def is_users(file: str) -> bool:
    """Whether this source file is the user's own: neither Python's, nor mnlaunch's, nor an installed package's."""
    return not (is_installed(file) or is_standard_library(file) or file.startswith(_OWN_FOLDER))


def callers() -> list[FrameType]:
    """The frames that led here, innermost first, without those of `verify` itself."""
    here = str(Path(__file__).parent)
    frames = [frame for frame, _line in traceback.walk_stack(inspect.currentframe())]
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(here)]


def unsupported(message: str, fix: str) -> Finding:
    """A finding that `verify` cannot run the script, at the innermost line of the user's code that is running."""
    place: dict[str, Any] = {}
    for frame in callers():
        if is_users(frame.f_code.co_filename):
            place = {"file": frame.f_code.co_filename, "line": frame.f_lineno}
            break
    return Finding("verify-unsupported", message, fix, **place)
