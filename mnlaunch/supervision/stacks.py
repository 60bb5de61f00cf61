"""Gets the Python stack of a rank that is stuck, or stopped."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

STACK_SIGNAL = signal.SIGRTMIN + 7  # one that no script is likely to use

_SIGNAL_SECONDS = 1.5
_POLL_SECONDS = 0.02
_PY_SPY_SECONDS = 3


def stack_of(pid: int, dump: Path) -> list[str]:
    """The main thread's frames, innermost first. `dump` is where the rank's faulthandler writes all its threads."""
    with contextlib.suppress(OSError, psutil.Error, subprocess.TimeoutExpired):
        return _from_faulthandler(pid, dump) or _from_py_spy(pid, dump)
    return []


def frames_in(report: str) -> list[str]:
    """The frames in a report of faulthandler's, each as "file:line in function"."""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', report)
    return [f"{file}:{line} in {function}" for file, line, function in frames]


def _from_faulthandler(pid: int, dump: Path) -> list[str]:
    process = psutil.Process(pid)
    was_stopped = process.status() == psutil.STATUS_STOPPED
    os.truncate(dump, 0)
    process.send_signal(STACK_SIGNAL)
    if was_stopped:
        time.sleep(0.4)  # the ranks that wait for it are recorded before it moves
        process.resume()  # it handles the signal first thing when it wakes
    text = ""
    for _ in range(round(_SIGNAL_SECONDS / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        before = text
        text = dump.read_text(errors="replace")
        if text == before and "_run_module_as_main" in text:  # the main thread's outermost frame is written last
            break
    if was_stopped:
        process.suspend()
    main_thread = text.strip().rpartition("\n\n")[2]
    return frames_in(main_thread)


def _from_py_spy(pid: int, dump: Path) -> list[str]:
    """For a process that cannot take a signal: frozen, or inside a driver."""
    program = shutil.which("py-spy")
    if not program:
        return []
    command = [program, "dump", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    text = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PY_SPY_SECONDS).stdout
    with dump.open("a") as file:
        file.write(text)
    for thread in text.split("\nThread "):
        if re.match(rf"{pid}\b|.*MainThread", thread):
            frames = re.findall(r"^ +(\S+) \((.*:\d+)\)$", thread, re.M)
            return [f"{place} in {function}" for function, place in frames]
    return []
