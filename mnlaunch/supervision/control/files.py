"""The two files through which a command and one node of a run talk, in output_dir/mnlaunch/control/.

Their names are new for each process, so a request can only ever reach the process that it was meant for. The node
makes both, and only its user can write them. They are written in place and at one length, which needs no free space,
and opened anew for each read, which is what makes NFS show news.
"""

import errno
import os
import pwd
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from mnlaunch.supervision.lease import Beat

Action = Literal["save", "stop", "stop-now"]
Model = TypeVar("Model", bound=BaseModel)

_FILE_BYTES = 1 << 13


class Request(BaseModel):
    """What a command asks of a node.

    Attributes:
        action: "heard" says that the command has read the answer to its stop, so that the node may exit.
        slurm_job: A Slurm job that holds nothing but this run, and is to be cancelled once that has stopped.
    """

    id: str
    action: Action | Literal["heard"]
    slurm_job: str = ""


class Answer(BaseModel):
    """How a request turned out, in a sentence."""

    ok: bool
    text: str


class NodeState(BaseModel):
    """What a node says of itself.

    Attributes:
        job: The job's name.
        user: The id of the user that it runs as.
        scheduler: Empty if none started it.
        answers: By the ids of the latest requests. None while one is being carried out.
    """

    format: Literal[1] = 1
    job: str
    node: int
    user: int
    scheduler: Literal["", "slurm", "kubernetes"] = ""
    beat: Beat
    answers: dict[str, Answer | None] = {}


def control_folder(output_dir: Path) -> Path:
    return output_dir / "mnlaunch" / "control"


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


@dataclass(frozen=True)
class ControlFiles:
    """One process's pair of files. Every method may block on the storage.

    Attributes:
        state: Holds a `NodeState`.
    """

    state: Path

    @classmethod
    def all_in(cls, output_dir: Path) -> list["ControlFiles"]:
        """Those of the running nodes, and of any that were killed. Raises PermissionError for a private folder."""
        folder = control_folder(output_dir)
        try:
            return [cls(folder / name) for name in sorted(os.listdir(folder)) if name.endswith(".state")]
        except (FileNotFoundError, NotADirectoryError):
            return []

    @property
    def request(self) -> Path:
        return self.state.with_suffix(".request")

    def create(self) -> int:
        """Makes both files, and returns their owner as the storage shows it."""
        self.remove()
        self.state.parent.mkdir(parents=True, exist_ok=True)
        for path, mode in ((self.request, 0o600), (self.state, 0o644)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(b" " * _FILE_BYTES)
        return self.request.stat().st_uid

    def remove(self) -> None:
        self.state.unlink(missing_ok=True)
        self.request.unlink(missing_ok=True)

    def read_state(self) -> NodeState | None:
        """None while it is being written. Raises FileNotFoundError once the node has ended."""
        return _read(NodeState, self.state, owner=None)

    def write_state(self, state: NodeState) -> None:
        _write(self.state, state)

    def read_request(self, owner: int) -> Request | None:
        """Raises PermissionError if another user, who may write in the folder, has put a file in its place."""
        return _read(Request, self.request, owner)

    def write_request(self, request: Request | None) -> None:
        """With None, takes back a request that has not been read."""
        _write(self.request, request)


def _read(model: type[Model], path: Path, owner: int | None) -> Model | None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if owner not in (None, os.fstat(file.fileno()).st_uid):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        first_line = file.readline(_FILE_BYTES)
    try:
        return model.model_validate_json(first_line)
    except ValidationError:
        return None


def _write(path: Path, content: BaseModel | None) -> None:
    line = content.model_dump_json() if content else ""
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        file.write(f"{line}\n".encode().ljust(_FILE_BYTES))
