"""The limits that this node puts on a job: CPUs, memory, shared memory, open files."""

import math
import os
import re
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")

_CAP_IPC_LOCK = 1 << 14


@dataclass(frozen=True)
class Limits:
    """What this process and its children may use."""

    cpus: int
    memory_bytes: int
    shm_bytes: int  # free in /dev/shm
    open_files: int | None = None  # None: unlimited
    memlock_bytes: int | None = None


def read_limits() -> Limits:
    """The limits on this process, from the machine, its cgroups and its ulimits."""
    try:
        shm = shutil.disk_usage("/dev/shm").free
    except OSError:
        shm = 0
    memlock = None if _may_lock_any_amount() else _soft_limit(resource.RLIMIT_MEMLOCK)
    return Limits(usable_cpus(), usable_memory(), shm, _soft_limit(resource.RLIMIT_NOFILE), memlock)


def _may_lock_any_amount() -> bool:
    """A pod cannot raise the limit, so it gets CAP_IPC_LOCK. That does not count inside a user namespace."""
    effective = re.search(r"^CapEff:\s*([0-9a-f]+)", read_kernel_file(PROC / "status"), re.M)
    maps_every_user = _numbers(PROC / "uid_map") == [0, 0, 2**32 - 1]
    return bool(effective and int(effective[1], 16) & _CAP_IPC_LOCK) and maps_every_user


def usable_cpus() -> int:
    """How many CPUs this process can keep busy.

    Slurm pins a job to cores. Docker and Kubernetes leave it every core, and a quota of time on them.
    """
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period] if quota and period:
                counts.append(math.ceil(quota / period))
    return min(counts)


def usable_memory() -> int:
    """The bytes of memory that this process may have: the machine's, or the least limit of its cgroups."""
    sizes = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        sizes += _memory_limits(folder)
    return min(sizes)


def free_memory() -> int:
    """What this process could still take. A cgroup counts the page cache as used, but gives it up when it must."""
    sizes = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        used = sum(_numbers(folder / "memory.current") + _numbers(folder / "memory.usage_in_bytes"))
        held = used - _page_cache(folder)
        sizes += [limit - held for limit in _memory_limits(folder)]
    return max(min(sizes), 0)


def _memory_limits(cgroup: Path) -> list[int]:
    return _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory.limit_in_bytes")


def _page_cache(cgroup: Path) -> int:
    stats = dict(line.split() for line in read_kernel_file(cgroup / "memory.stat").splitlines())
    cached = 0
    for name in ("active_file", "inactive_file"):
        cached += int(stats.get(f"total_{name}", stats.get(name, 0)))  # in v1, only the total counts the children
    return cached


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of their ancestors, whose limits bind it too."""
    paths: dict[str, PurePosixPath] = {}
    for line in read_kernel_file(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))  # v2 lists no controller
    for line in read_kernel_file(PROC / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, file_system, _, options = line.split(" ")
        if file_system == "cgroup2":
            own = paths.get("")
        elif file_system == "cgroup" and controller in options.split(","):
            own = paths.get(controller)
        else:
            continue
        # A container sees only its own part of the tree.
        if own and own.is_relative_to(root):
            inner = own.relative_to(root)
            for part in (inner, *inner.parents):
                yield Path(mount_point, part)


def _numbers(path: Path) -> list[int]:
    """The numbers in a file, without `max` and -1, which mean no limit."""
    return [int(word) for word in read_kernel_file(path).split() if word.isdecimal()]


def read_kernel_file(path: Path) -> str:
    """The text of a file under /proc or /sys. Empty where this kernel or container has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _soft_limit(limit: int) -> int | None:
    value = resource.getrlimit(limit)[0]
    return None if value == resource.RLIM_INFINITY else value
