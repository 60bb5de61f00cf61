"""Removes from the data cache what no job has used for a long time."""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path

UNUSED_DAYS = 30
HASHES = "hashes"  # the folder of `KnownHashes`, whose notes are pruned one by one
DOWNLOADS = "downloads"  # the notes on downloaded data sets stay: they are tiny, and nodes with no internet need them

_IN_USE = ".in-use"

# The file that this process keeps open and locked in each entry that it uses. Closing it would drop the lock.
_held: dict[Path, int] = {}


def mark_in_use(entry: Path) -> None:
    """Notes that an entry was used now, and keeps it from being pruned for as long as this process lives."""
    with contextlib.suppress(OSError):  # a cache that is read-only, or has no locks
        if entry in _held:  # it may have been filled again since
            os.close(_held.pop(entry))
        _held[entry] = os.open(entry / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
        os.utime(entry)
        fcntl.lockf(_held[entry], fcntl.LOCK_SH | fcntl.LOCK_NB)


def prune(root: Path) -> None:
    """Removes the entries, lock files and remembered hashes that were last used over UNUSED_DAYS ago."""
    oldest_kept = time.time() - UNUSED_DAYS * 24 * 3600
    for path in [*root.iterdir(), *root.glob(f"{HASHES}/*")]:
        if path.name in (HASHES, DOWNLOADS):
            continue
        with contextlib.suppress(OSError):  # another process has removed it, or it is another user's
            if path.lstat().st_mtime >= oldest_kept:
                continue
            if not path.is_dir():
                path.unlink()
            elif not _is_in_use(path):
                shutil.rmtree(path)


def _is_in_use(entry: Path) -> bool:
    """Whether a process has the entry's files mapped. On NFS, removing them would crash it."""
    if entry in _held:
        return True
    try:
        with open(entry / _IN_USE, "r+b") as mark:
            fcntl.lockf(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # it has no mark, or the file system has no locks
        pass
    return False
