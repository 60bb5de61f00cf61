"""Folders of prepared data, named by their inputs' content. Of the processes on one storage, one fills each."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import datasets

from mnlaunch.artifacts.fingerprints import sha256_of
from mnlaunch.data.progress import LINE_SECONDS, progress
from mnlaunch.findings import Failure, Finding

logger = logging.getLogger("mnlaunch")

IDLE_SECONDS = 600.0  # a process that writes nothing for this long is waited for no longer
REMEMBERED_BYTES = 16 << 20  # a smaller file is hashed each time

_POLL_SECONDS = 0.2


def key_of(*inputs: object) -> str:
    """A name for a cache entry, from everything that decides its content."""
    return hashlib.sha256(json.dumps([_code_version(), *inputs], sort_keys=True, default=str).encode()).hexdigest()[:32]


@cache
def _code_version() -> list[str]:
    """Another version of this package, or of a library, may make other tokens of the same rows."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return [hashlib.sha256(code).hexdigest(), *map(version, ("datasets", "transformers", "tokenizers", "trl"))]


@dataclass(frozen=True)
class Cache:
    """The folder of prepared data, which all the processes on one storage share."""

    root: Path

    @classmethod
    def default(cls) -> "Cache":
        """The one inside the cache of `datasets`, so that HF_DATASETS_CACHE moves both."""
        return cls(Path(datasets.config.HF_DATASETS_CACHE, "mnlaunch"))

    def folder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """The folder of that name, which `fill` makes if no process has. It appears complete or not at all."""
        folder = self.root / name
        if folder.is_dir():
            return folder
        with self.lock(name):
            if name not in os.listdir(self.root):  # listing it also makes NFS forget that it was absent
                self._fill(folder, fill)
        return folder

    def _fill(self, folder: Path, fill: Callable[[Path], None]) -> None:
        """Fills a draft folder, and renames it once its files are on storage."""
        for old in self._drafts(folder.name):  # of a process that was killed
            if _are_idle([old]):
                shutil.rmtree(old, ignore_errors=True)
        draft = self.root / f"{folder.name}.partial-{secrets.token_hex(4)}"
        try:
            draft.mkdir()
            fill(draft)
            for path in draft.glob("[!.]*"):  # NFS keeps a deleted file that is still mapped as .nfs*
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # where locks do not work, another process may have been quicker
                draft.rename(folder)
            folder.stat()
        except OSError as problem:
            raise self._unwritable(problem) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Holds the lock file of an entry, so that one process makes it while the others wait.

        It is not a barrier, whose time-out a large data set would pass. Going on without it only repeats work.
        """
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.root / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as problem:
            raise self._unwritable(problem) from None
        try:
            self._acquire(descriptor, name)
            yield
        finally:
            os.close(descriptor)

    def _acquire(self, descriptor: int, name: str) -> None:
        """Waits for the lock for as long as its holder keeps writing."""
        start = time.time()
        will_say = os.environ.get("LOCAL_RANK", "0") == "0"
        while time.time() - start < IDLE_SECONDS or not _are_idle(self._drafts(name)):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not passed on by fork
                return
            except (BlockingIOError, PermissionError):
                if will_say and time.time() - start > LINE_SECONDS:
                    logger.info("Waiting for another process, which is preparing the same data.")
                    will_say = False
                time.sleep(_POLL_SECONDS)
            except OSError:  # a file system without locks
                return
        logger.warning(f"The process that holds {self.root / name}.lock makes no progress, so this one goes on.")

    def _drafts(self, name: str) -> list[Path]:
        return list(self.root.glob(f"{name}.partial-*"))

    def digest(self, path: Path) -> str:
        """The hash of a file's content. A large file is read once for each storage, and again when it was touched."""
        try:
            stat = path.stat()
        except OSError as problem:
            raise _unreadable(path, problem) from None
        if stat.st_size < REMEMBERED_BYTES:
            return _digest(path)
        stamp = key_of(path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

        def fill(folder: Path) -> None:
            (folder / "sha256").write_text(_digest(path))

        return (self.folder(f"digest-{stamp}", fill) / "sha256").read_text()

    def _unwritable(self, problem: OSError) -> Failure:
        message = f"Cannot write the data cache in {self.root}: {problem.strerror or problem}."
        fix = "free some space there, or set HF_DATASETS_CACHE under `env` to a large, writable folder."
        return Failure(Finding("data-cache-unwritable", message, fix))


def _digest(path: Path) -> str:
    try:
        with progress("Hashing the data", path.stat().st_size) as advance:
            return sha256_of(path, advance)
    except OSError as problem:
        raise _unreadable(path, problem) from None


def _unreadable(path: Path, problem: OSError) -> Failure:
    code = "path-missing" if isinstance(problem, FileNotFoundError) else "file-unreadable"
    return Failure(Finding(code, f"Cannot read it: {problem.strerror}.", "check the path.", file=str(path)))


def _are_idle(folders: list[Path]) -> bool:
    """Whether nothing in these folders has been written for IDLE_SECONDS."""
    last_write = 0.0
    try:
        for folder in folders:
            for path in (folder, *folder.iterdir()):
                last_write = max(last_write, path.stat().st_mtime)
    except OSError:  # a file has just gone
        return False
    return time.time() - last_write > IDLE_SECONDS
