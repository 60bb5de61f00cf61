"""Shows how far a long pass over the data is: as a bar on a terminal, and as a line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger("mnlaunch")

FIRST_LINE_SECONDS = 2.0
LINE_SECONDS = 15.0
_REDRAW_SECONDS = 0.2


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows the progress of the `with` block. One that is soon over shows nothing.

    Args:
        label: What is being done.
        total: The amount to do, in any unit.

    Yields:
        A function to call with each further amount done.
    """
    # No thread redraws the bar, since the tokenizing processes are forked from this one.
    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    start = time.monotonic()
    done = 0
    due = start + FIRST_LINE_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, due
        done += amount
        now = time.monotonic()
        if now < due or not done:
            return
        if sys.stderr.isatty():
            bar.start()
            bar.update(task, completed=done, refresh=True)
            due = now + _REDRAW_SECONDS
        else:
            share = min(done / max(total, 1), 1)
            left = timedelta(seconds=round((now - start) * (1 - share) / share))
            logger.info(f"{label}: {share:.0%}, {left} left")
            due = now + LINE_SECONDS

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
