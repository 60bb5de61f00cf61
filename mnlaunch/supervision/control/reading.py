"""Reads a log in an output_dir that this machine sees."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from mnlaunch.findings import printable
from mnlaunch.runtime.tail import Tail
from mnlaunch.supervision.control.files import user_name
from mnlaunch.supervision.control.nodes import SILENCE_SECONDS, Node, Say, not_the_owner, on_storage
from mnlaunch.supervision.logs import Logs

_POLL_SECONDS = 0.25
_LONGEST_LINE = 1 << 16


def log_path(output_dir: Path, rank: int | None) -> Path:
    """A rank's log, or with None the copy of node 0's console."""
    logs = Logs(output_dir / "mnlaunch" / "logs")
    return logs.console if rank is None else logs.rank(rank)


def has_log(path: Path, is_ours: bool = False) -> bool:
    """Whether the log exists. Raises Failure if it is another user's, unless the run is known to be ours."""

    def owner() -> int | None:
        try:
            return path.stat().st_uid
        except (FileNotFoundError, NotADirectoryError):
            return None

    uid = on_storage(path.parent, owner)
    if uid not in (None, os.geteuid()) and not is_ours:
        raise not_the_owner(user_name(uid or 0), path.parent)
    return uid is not None


def still_running(output_dir: Path, nodes: Sequence[Node]) -> Callable[[], bool]:
    """A function that says whether the first of these nodes goes on."""

    def goes_on() -> bool:
        if not nodes:
            return False
        on_storage(output_dir, nodes[0].refresh)
        return not nodes[0].has_ended and nodes[0].silent_seconds < SILENCE_SECONDS

    return goes_on


def show_log(path: Path, goes_on: Callable[[], bool], emit: Say) -> bool:
    """Emits a log's lines, and those that are added for as long as `goes_on`. Returns whether the file ever existed."""
    tail = Tail(path)
    unfinished = ""
    is_last_look = False
    while not is_last_look:
        is_last_look = not goes_on()
        while text := on_storage(path.parent, tail.read):
            *lines, unfinished = (unfinished + text).split("\n")
            for line in lines:
                emit(_as_shown(line))
            unfinished = unfinished[-_LONGEST_LINE:]
        time.sleep(0 if is_last_look else _POLL_SECONDS)
    if unfinished:
        emit(_as_shown(unfinished))
    return on_storage(path.parent, partial(os.path.exists, path))


def _as_shown(line: str) -> str:
    """Of a line that redraws itself, such as a progress bar, only the last state."""
    return printable(line.rstrip("\r").rpartition("\r")[2])


def ranks_with_logs(output_dir: Path) -> list[int]:
    """The ranks whose logs this machine sees, in rising order."""
    folder = log_path(output_dir, None).parent
    names = on_storage(folder, lambda: [path.stem.removeprefix("rank-") for path in folder.glob("rank-*.log")])
    return sorted(int(name) for name in names if name.isdecimal())
