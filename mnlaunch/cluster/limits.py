"""The limits that this node puts on a job: CPUs, memory, shared memory, open files."""

import os
import resource
import shutil
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Limits:
    cpus: int
    memory_bytes: int
    shm_bytes: int  # free in /dev/shm
    open_files: int | None = None  # None: unlimited
    memlock_bytes: int | None = None


def read_limits() -> Limits:
    try:
        shm = shutil.disk_usage("/dev/shm").free
    except OSError:
        shm = 0
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = psutil.virtual_memory().total
    return Limits(cpus, memory, shm, _soft(resource.RLIMIT_NOFILE), _soft(resource.RLIMIT_MEMLOCK))


def _soft(limit: int) -> int | None:
    value = resource.getrlimit(limit)[0]
    return None if value == resource.RLIM_INFINITY else value
