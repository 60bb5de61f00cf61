"""A rank's part of a checkpoint as files in host memory, from where a thread can copy it to storage."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

MEMORY = Path("/dev/shm")

_PREFIX = "mnlaunch-snapshot-"
_COPY_BYTES = 16 << 20


class Snapshot:
    """The files that `write` puts in a folder in host memory.

    They are kept open and deleted at once, so that their memory is freed when the process ends, however it ends.
    """

    def __init__(self, write: Callable[[Path], None]) -> None:
        self._files: dict[Path, BinaryIO] = {}
        # The folder gets its visible name only once it is locked, so that `remove_abandoned` leaves it alone.
        unlocked = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=MEMORY))
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, _lock(unlocked))
            folder = unlocked.rename(MEMORY / unlocked.name.removeprefix("."))
            undo.callback(shutil.rmtree, folder)
            write(folder)
            for path in folder.rglob("*"):
                if path.is_file():
                    self._files[path.relative_to(folder)] = path.open("r+b")

    def move_to(self, folder: Path) -> None:
        """Copies the files into `folder`. Each one's memory is free as soon as it is copied."""
        try:
            for name, source in self._files.items():
                _copy(source, folder / name)
                source.truncate(0)  # a data worker that was forked meanwhile has it open too
        finally:
            for source in self._files.values():
                source.close()


def _copy(source: BinaryIO, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o777 if os.fstat(source.fileno()).st_mode & stat.S_IXUSR else 0o666
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as target:
        shutil.copyfileobj(source, target, _COPY_BYTES)


def _lock(folder: Path) -> int:
    """Locks a folder until the returned descriptor is closed. Raises OSError if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def remove_abandoned() -> None:
    """Removes the folders of this user's ranks that were killed while they filled them."""
    for folder in MEMORY.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.geteuid():
                os.close(_lock(folder))
                shutil.rmtree(folder)


def free_bytes() -> int:
    """The room that there is for snapshots."""
    return shutil.disk_usage(MEMORY).free if os.access(MEMORY, os.W_OK) else 0
