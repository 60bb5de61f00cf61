"""Stops what `outputs.py` cannot redirect: other changes of files, network connections, and other programs.

It guards against an ordinary script's side effects, and is no sandbox for a hostile one. Python's audit events cover
Python code. Landlock, where the kernel has it, also covers the files that native code and child processes write.
"""

import ctypes
import os
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding
from mnlaunch.verify.script.plan import callers, is_installed, is_standard_library, unsupported

# For each audit event that changes a file: where in its arguments each path is, and the folder that it starts from.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, 1)],
    "sqlite3.connect": [(0, None)],
}
_FOLLOW_LINKS = ("open", "os.chmod", "os.chown", "os.truncate", "os.utime", "sqlite3.connect")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
# These start compilers, and programs that describe the machine.
_MAY_START_PROGRAMS = (
    *("torch", "triton", "deepspeed", "cpuinfo", "accelerate", "transformers", "bitsandbytes"),
    *("numpy", "joblib", "multiprocess", "setuptools", "mnlaunch"),
)
_UNLESS_VERIFYING = "skip that line while the variable MNLAUNCH_VERIFY is set."


class Fence:
    """Raises PermissionError where the script would reach outside its run.

    Args:
        writable: The folders in which files may change.
        report: Gets a finding for each attempt, since the script may catch the error.
    """

    def __init__(self, writable: list[Path], report: Callable[[Finding], None]) -> None:
        self._writable = writable
        self._report = report
        self._own_names = (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname())

    def install(self) -> bool:
        """Raises the fence, for the rest of this process. Returns whether the kernel enforces it too."""
        has_landlock = _restrict_writes(self._writable)
        sys.addaudithook(self._audit)
        return has_landlock

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITE_FLAGS:
                self._check_change(event, args[0], None)
        elif event in _CHANGES:
            for path, folder in _CHANGES[event]:
                self._check_change(event, args[path], None if folder is None else args[folder])
        elif event in ("socket.connect", "socket.sendto"):
            if args[0].family != socket.AF_UNIX:
                self._block(f"verify allows no network connection, and the script opens one to {args[1][0]}.")
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            if args[0] not in self._own_names:
                self._block(f"verify allows no network connection, and the script opens one to {args[0]}.")
        elif event in _STARTS and not _may_start_program():
            self._block("verify cannot tell what another program writes or sends, and the script starts one.")

    def _check_change(self, event: str, name: Any, folder_descriptor: int | None) -> None:
        if isinstance(name, int) or name == ":memory:":  # a file that is open already, or none
            return
        path = Path(os.fsdecode(name))
        if folder_descriptor is not None and folder_descriptor >= 0:
            path = f"/proc/self/fd/{folder_descriptor}" / path
        if event in _FOLLOW_LINKS:
            path = Path(os.path.realpath(path))
        else:
            path = Path(os.path.realpath(path.parent), path.name)
        if not any(path.is_relative_to(folder) for folder in self._writable):
            self._block(f"The script changes {path} with {event}, which verify cannot redirect.")

    def _block(self, message: str) -> None:
        self._report(unsupported(message, _UNLESS_VERIFYING))
        raise PermissionError(message)


def _may_start_program() -> bool:
    """Whether a training library is starting it, or an installed package that is being imported."""
    frames = [frame for frame in callers() if not is_standard_library(frame.f_code.co_filename)]
    if not frames:
        return True
    package = frames[0].f_globals.get("__name__", "").partition(".")[0]
    if package in _MAY_START_PROGRAMS:
        return True
    for frame in frames:
        is_import = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        if is_import and is_installed(frame.f_code.co_filename):
            return True
    return False


# From linux/landlock.h. The system calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_MAKE_AND_REFER = sum(1 << bit for bit in range(4, 14))  # REFER, for renames, came with version 2
_TRUNCATE = 1 << 14  # version 3
_PR_SET_NO_NEW_PRIVS = 38


def _restrict_writes(writable: list[Path]) -> bool:
    """Has the kernel refuse this thread, and all that it starts, any write elsewhere. False if it cannot."""
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < 2:
        return False
    rights = _WRITE_FILE | _REMOVE_MAKE_AND_REFER
    if version >= 3:
        rights |= _TRUNCATE

    handled = struct.pack("=Q", rights)
    ruleset = libc.syscall(_CREATE_RULESET, handled, len(handled), 0)
    for folder in filter(Path.is_dir, writable):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    has_worked = libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return bool(has_worked)
