"""What `mnlaunch run` shows: one progress bar and the metrics on a terminal, and plain lines elsewhere."""

import contextlib
import io
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from mnlaunch.findings import Finding, printable, show
from mnlaunch.supervision.step_line import StepLines
from mnlaunch.supervision.verdict import Verdict

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BACKLOG = 100_000
_LONGEST_UNFINISHED_LINE = 1 << 16
_PLAIN_PROGRESS_SECONDS = 60
# Python's warnings, logging's, and those of torch, which begin with W and the date.
_WARNING = re.compile(r"\w*Warning:|\bWARNING\b|^(\[rank\d+\]:)?\[?W\d{4} ")
_TIME = re.compile(r"[-/\d]*[ T]\d\d:\d\d:\d\d[.,\d]*")
_WARNINGS_REMEMBERED = 10_000


class _RepeatedWarnings:
    """Recognises a warning that a script's output has shown before, whatever its time stamp."""

    def __init__(self) -> None:
        self.count = 0
        self._seen: set[str] = set()
        self._after_python_warning = False  # the last line was a repeated one

    def is_repeat(self, line: str) -> bool:
        """Takes every line of the output, in order."""
        after_python_warning = self._after_python_warning
        self._after_python_warning = False
        start = line[:1000]
        if not _WARNING.search(start):
            return after_python_warning and line.startswith("  ")  # Python quotes the code below its warning
        warning = _TIME.sub("", start)
        if warning in self._seen:
            self.count += 1
            self._after_python_warning = "Warning:" in line
            return True
        if len(self._seen) < _WARNINGS_REMEMBERED:
            self._seen.add(warning)
        return False


class _TimedStep(NamedTuple):
    step: int
    time: float


class Console:
    """A node's standard output during a run.

    It prints from a thread of its own: a paused terminal or a full pipe must not stop the supervision.

    Attributes:
        repeats_node_0: Whether to print what node 0 prints too. False where both write to one log.
        position: The last step and the number of steps, or zeros before training.
    """

    def __init__(self, repeats_node_0: bool = True) -> None:
        self.repeats_node_0 = repeats_node_0
        self.position = (0, 0)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a verdict must not be lost to the locale
            sys.stdout.reconfigure(errors="replace")
        self._rich = RichConsole(file=sys.stdout, soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._queue: queue.Queue[Callable[[], None]] = queue.Queue(_BACKLOG)
        self._bar: Progress | None = None
        self._first: _TimedStep | None = None  # of this attempt
        self._progress_shown = 0.0  # when a plain line last told the time that is left
        self._unfinished_line = ""
        self._step_lines = StepLines()
        self._repeats = _RepeatedWarnings()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            job = self._queue.get()
            with contextlib.suppress(OSError, SystemExit):  # rich exits on a closed pipe
                job()
            self._queue.task_done()

    def _later(self, job: Callable[[], None]) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(job)

    def say(self, text: str, style: str = "") -> None:
        """Prints a line, in a style of rich's."""
        self._later(lambda: self._rich.print(Text(printable(text), style)))

    def show(self, findings: Sequence[Finding]) -> None:
        """Prints findings."""
        self._later(lambda: show(findings))

    def announce(self, text: str, style: str = "") -> None:
        """Prints what every node knows, unless node 0 prints it into the same log."""
        if self.repeats_node_0:
            self.say(text, style)

    def show_verdict(self, verdict: Verdict) -> None:
        """Prints a verdict, unless node 0 prints it into the same log."""
        if self.repeats_node_0 or not verdict.relayed:
            self.show(verdict.findings)

    def echo(self, text: str) -> None:
        """Prints a script's own output, by whole lines. Of a line that redraws itself, only the last state is shown."""
        *lines, rest = (self._unfinished_line + text).split("\n")
        last_redraw = rest.rfind("\r", 0, -1) + 1  # a final \r may be the first half of \r\n
        self._unfinished_line = rest[last_redraw:][-_LONGEST_UNFINISHED_LINE:]
        for line in lines:
            last_state = line.rstrip("\r").rpartition("\r")[2]
            shown = _ANSI.sub("", last_state)
            if not self._repeats.is_repeat(shown):
                self.say(shown)

    def step(self, step: int, total: int) -> None:
        """Moves the progress bar. With no terminal, it prints a line now and then."""
        now = time.monotonic()
        self.position = (step, total)
        if self._rich.is_terminal:
            self._later(lambda: self._draw(step, total))
        elif self._first is None or step <= self._first.step:
            self._first = _TimedStep(step, now)
            self._progress_shown = now
        elif now - self._progress_shown > _PLAIN_PROGRESS_SECONDS:
            self._progress_shown = now
            pace = (now - self._first.time) / (step - self._first.step)
            left = timedelta(seconds=round(pace * (total - step)))
            self.say(f"step {step}/{total}  {pace:.3g} s a step, {left} left")

    def _draw(self, step: int, total: int) -> None:
        if self._bar is None:
            remaining = TimeRemainingColumn()
            columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), remaining)
            self._bar = Progress(*columns, console=self._rich, refresh_per_second=2, speed_estimate_period=3600)
            self._bar.add_task("", total=total, completed=step)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step, total=total)

    def metrics(self, step: int, values: dict[str, int | float]) -> None:
        """Prints those of a step's metrics that one row has room for."""
        _, total = self.position
        line = self._step_lines.line(step, total, values, self._rich.width, has_bar=self._rich.is_terminal)
        if line.endswith(" left"):
            self._progress_shown = time.monotonic()
        self.say(line)

    def end_attempt(self) -> None:
        """Prints what was held back, and stops the progress bar."""
        if self._unfinished_line:
            self.echo("\n")
        if self._repeats.count:
            self.say(f"Warnings were repeated {self._repeats.count} times. Rank 0's log has them all.")
        self._repeats.count = 0
        self._first = None
        self._later(self._stop_bar)

    def _stop_bar(self) -> None:
        bar = self._bar
        self._bar = None
        if bar:
            bar.stop()

    def flush(self) -> None:
        """Waits until everything has been printed."""
        self._queue.join()
