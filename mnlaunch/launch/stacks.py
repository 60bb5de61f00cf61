"""Gets the Python stack of a rank that is stuck, or stopped."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

STACK_SIGNAL = signal.SIGRTMIN + 7  # one that no script is likely to use


def stack_of(pid: int, dump: Path) -> list[str]:
    """The main thread's frames, innermost first. `dump` is where the rank's faulthandler writes all its threads."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return _from_faulthandler(pid, dump) or _from_py_spy(pid, dump)
    return []


def _from_faulthandler(pid: int, dump: Path) -> list[str]:
    os.truncate(dump, 0)
    os.kill(pid, STACK_SIGNAL)
    os.kill(pid, signal.SIGCONT)  # a stopped process handles the signal first thing when it wakes
    text = ""
    for _ in range(20):
        time.sleep(0.1)
        before, text = text, dump.read_text(errors="replace")
        if text and text == before:
            break
    main_thread = text.strip().rpartition("\n\n")[2]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
    return [f"{file}:{line} in {function}" for file, line, function in frames]


def _from_py_spy(pid: int, dump: Path) -> list[str]:
    """For a process that cannot take a signal: frozen, or inside a driver."""
    if not (program := shutil.which("py-spy")):
        return []
    command = [program, "dump", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    text = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=3).stdout
    with dump.open("a") as file:
        file.write(text)
    main_thread = next((part for part in text.split("\nThread ") if re.match(rf"{pid}\b|.*MainThread", part)), "")
    return [f"{place} in {function}" for function, place in re.findall(r"^ +(\S+) \((.*:\d+)\)$", main_thread, re.M)]
