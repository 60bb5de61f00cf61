"""Keeps compilers' caches on this node's own storage. On NFS, ranks that compile at once get `Stale file handle`."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}


def compile_cache_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that put each cache on local storage, unless the user has placed it or the node has no such storage."""
    unset = [name for name in _CACHES if not environ.get(name)]
    if not unset:
        return {}
    folder = local_cache_folder(environ)
    if folder is None:
        return {}
    return {name: str(folder / _CACHES[name]) for name in unset}


def local_cache_folder(environ: Mapping[str, str]) -> Path | None:
    """A private folder on this node's own storage, if it has any."""
    for place in (environ.get("SLURM_TMPDIR"), environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"):
        if place and _is_local_and_executable(Path(place).resolve()):
            with contextlib.suppress(OSError):
                return _private_folder(Path(place))
    return None


def _is_local_and_executable(place: Path) -> bool:
    """Triton loads what it compiles from the cache, which a noexec mount forbids."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # a later mount hides an earlier one
    return innermost.fstype in _LOCAL_FILE_SYSTEMS and "noexec" not in innermost.opts.split(",")


def _private_folder(place: Path) -> Path:
    """The same one for every run, so that a restart compiles nothing, unless someone else could write code into it."""
    folder = place / f"mnlaunch-cache-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    others_may_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not others_may_write:
        return folder
    return Path(tempfile.mkdtemp(prefix="mnlaunch-cache-", dir=place))
