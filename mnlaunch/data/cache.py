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

from mnlaunch.artifacts.fingerprints import full_hash
from mnlaunch.artifacts.known_hashes import FileVersion, KnownHashes
from mnlaunch.artifacts.results import sync
from mnlaunch.data import pruning
from mnlaunch.data.progress import LINE_SECONDS
from mnlaunch.findings import Failure, Finding

logger = logging.getLogger("mnlaunch")

IDLE_SECONDS = 600.0  # a process that writes nothing for this long is waited for no longer

_CHECKSUMS = "checksums.json"  # in each entry: the hash of each of its other files
_ANNOUNCED_BYTES = 2 << 30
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

    @property
    def hashes(self) -> KnownHashes:
        """The hashes of the large files that processes with this cache have read."""
        return KnownHashes(self.root / pruning.HASHES)

    def folder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """The folder of that name, with its files as `fill` wrote them. It is filled if it is absent or damaged."""
        folder = self.root / name
        if not self._is_intact(folder):
            with self.lock(name):
                exists = name in os.listdir(self.root)  # listing it also makes NFS forget that it was absent
                if not exists or not self._is_intact(folder):
                    if exists:
                        logger.info(f"{folder} has lost or damaged files, so it is made again.")
                    pruning.prune(self.root)
                    self._fill(folder, fill)
        pruning.mark_in_use(folder)
        return folder

    def _is_intact(self, folder: Path) -> bool:
        try:
            recorded = json.loads((folder / _CHECKSUMS).read_bytes())
            return all(self.digest(folder / name) == value for name, value in recorded.items())
        except (OSError, ValueError, AttributeError, Failure):
            return False

    def _fill(self, folder: Path, fill: Callable[[Path], None]) -> None:
        """Fills a draft folder, and renames it once its files are on storage."""
        for old in self._drafts(folder.name):  # of a process that was killed
            if _are_idle([old]):
                shutil.rmtree(old, ignore_errors=True)
        draft = self._new_draft(folder)
        damaged = self._new_draft(folder)
        try:
            draft.mkdir()
            fill(draft)
            self._seal(draft)
            if self._is_intact(folder):  # where locks do not work, another process may have been quicker
                return
            with contextlib.suppress(FileNotFoundError):
                folder.rename(damaged)
            with contextlib.suppress(OSError):
                draft.rename(folder)
            folder.stat()
        except OSError as problem:
            raise self._unwritable(problem) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(damaged, ignore_errors=True)

    def _new_draft(self, folder: Path) -> Path:
        return self.root / f"{folder.name}.partial-{secrets.token_hex(4)}"

    def _seal(self, draft: Path) -> None:
        """Puts a draft's files on storage, with their checksums beside them."""
        checksums = {}
        for path in sorted(draft.glob("[!.]*")):  # NFS keeps a deleted file that is still mapped as .nfs*
            sync(path)
            file = FileVersion.of(path)
            checksums[path.name] = full_hash(path)
            if file.is_large:  # nothing else writes it, so it need not have settled
                self.hashes.put(file.identity, checksums[path.name])
        (draft / _CHECKSUMS).write_text(json.dumps(checksums))
        sync(draft / _CHECKSUMS)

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
            with contextlib.suppress(OSError):
                os.utime(descriptor)  # or an old lock file could be pruned while it is held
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
            file = FileVersion.of(path)
            if known := self.hashes.of_file(file):
                return known
            is_read_only = self.root.is_dir() and not os.access(self.root, os.W_OK)
            if not file.is_large or not file.is_settled or is_read_only:  # no note will come to wait for
                return full_hash(path)
            with self.lock(f"hash-{file.identity}"):
                if file.size > _ANNOUNCED_BYTES and not self.hashes.of_file(file):
                    logger.info(f"Hashing {path}: {file.size / 1e9:.1f} GB.")
                return self.hashes.hash(path)
        except OSError as problem:
            raise _unreadable(path, problem) from None

    def _unwritable(self, problem: OSError) -> Failure:
        message = f"Cannot write the data cache in {self.root}: {problem.strerror or problem}."
        fix = "free some space there, or set HF_DATASETS_CACHE under `env` to a large, writable folder."
        return Failure(Finding("data-cache-unwritable", message, fix))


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
