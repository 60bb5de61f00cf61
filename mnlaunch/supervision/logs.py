"""Where a run's logs lie, and how to write and read them."""

import os
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

FOLDER_VARIABLE = "MNLAUNCH_LOGS"
_START = "--- mnlaunch: started"
_TAIL_BYTES = 1 << 15


@dataclass(frozen=True)
class Logs:
    """The paths in a run's log folder. No two nodes write one file, so the folder may be shared or not."""

    folder: Path

    @property
    def console(self) -> Path:
        """All that node 0's `mnlaunch run` shows. It has no suffix, so `explain` does not take a verdict for a log."""
        return self.folder / "console"

    def rank(self, rank: int) -> Path:
        """All that a rank prints."""
        return self.folder / f"rank-{rank}.log"

    def launcher(self, node: int) -> Path:
        """All that a node's `accelerate launch` prints."""
        return self.folder / f"launcher-{node}.log"

    def stack(self, rank: int) -> Path:
        """The stacks of a rank's threads at the latest stall."""
        return self.folder / f"stack-{rank}.txt"

    @property
    def flight_recorder_prefix(self) -> Path:
        """The start of the flight records' paths, to which torch appends the rank."""
        return self.folder / "flight-recorder" / "rank_"


def write_output_to(log: str | Path) -> None:
    """Send this process's stdout and stderr, its libraries' and its children's to the end of `log`."""
    sys.stdout.flush()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    print(start_line(), flush=True)


def start_line() -> str:
    """What sets this process's lines apart from the earlier ones in a log."""
    return f"{_START} {datetime.now().astimezone():%F %T %z}, pid {os.getpid()}"


def tail(log: Path) -> str:
    """The end of what the latest process wrote."""
    try:
        with log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    if _START not in text:
        return text
    latest = text.rpartition(_START)[2]
    return latest.partition("\n")[2]  # without the rest of the line that marks the start
