"""Forks processes, waits for them, and leaves none behind. Linux only."""

import contextlib
import ctypes
import os
import runpy
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

import psutil

KILL_SECONDS = 60  # a killed process can stay this long inside the GPU's driver

# From linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def fork() -> int:
    """`os.fork` without Python's warning of other threads: those of OpenBLAS and Arrow's allocator survive forks."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def run_module(module: str, arguments: list[str]) -> NoReturn:
    """Go on as `python -m MODULE ARGUMENTS`."""
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)  # it was imported only for what it imports
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit()


def name_process(name: str) -> None:
    """Sets the name that `ps -e` and `top` show, of up to 15 characters. A fork has its parent's command line."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def end_with_parent(parent: int, signum: int = signal.SIGKILL) -> None:
    """Has the kernel send this process `signum` when its parent, whose pid is `parent`, ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signum))
    if os.getppid() != parent:  # it ended before the request was made
        os.kill(os.getpid(), signum)


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, even those in a session of their own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def wait_until(condition: Callable[[], object], timeout: float, interval: float = 0.02) -> bool:
    """Polls `condition` for up to `timeout` seconds, and returns whether it came true."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
    return True


def reap() -> dict[int, int]:
    """Collects the children that have ended, and returns their return codes by process id."""
    returncodes = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            returncodes[pid] = os.waitstatus_to_exitcode(wait_status)
    return returncodes


def is_alive(pid: int) -> bool:
    """Whether any thread of the process still runs. A process shows as a zombie once its main thread has ended."""
    try:
        process = psutil.Process(pid)
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def kill_descendants(pid: int | None = None) -> None:
    """Kills all descendants of `pid`, or of this process, and waits until they are gone.

    That process must adopt orphans, or those whose parent dies first would escape.
    """
    ancestor = psutil.Process(pid)

    def none_left() -> bool:
        descendants = []
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants = [process for process in ancestor.children(recursive=True) if is_alive(process.pid)]
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return not descendants

    wait_until(none_left, KILL_SECONDS)
    if pid is None:
        reap()


def exit_status(returncode: int) -> int:
    """A return code as a shell reports it: 128 + N for signal N."""
    return 128 - returncode if returncode < 0 else returncode
