"""A console that also keeps what it shows in a file, for `mnlaunch logs`."""

import contextlib
import queue
import threading
from collections.abc import Sequence
from pathlib import Path

from mnlaunch.findings import Finding, printable
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.logs import start_line

_BACKLOG = 100_000
_CLOSING_SECONDS = 5


class RecordedConsole(Console):
    """Holds its lines back until `record_in`, since output_dir may be another run's. A thread writes them."""

    def __init__(self, repeats_node_0: bool) -> None:
        super().__init__(repeats_node_0)
        self._lines: queue.Queue[str | None] = queue.Queue(_BACKLOG)
        self._writer: threading.Thread | None = None
        self._keep(start_line())

    def say(self, text: str, style: str = "") -> None:
        super().say(text, style)
        self._keep(printable(text))

    def show(self, findings: Sequence[Finding]) -> None:
        super().show(findings)
        for finding in findings:
            self._keep(str(finding))

    def record_in(self, path: Path) -> None:
        """Appends all that has been shown to this file, and all that follows."""
        if self._writer is None:
            self._writer = threading.Thread(target=self._write, args=(path,), daemon=True)
            self._writer.start()

    def end_record(self) -> None:
        """Waits a moment for the storage to take the last lines."""
        self._keep(None)
        if self._writer:
            self._writer.join(_CLOSING_SECONDS)

    def _keep(self, line: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self, path: Path) -> None:
        """The file is closed after each burst, which is when NFS passes it on. A full disk is the run's to report."""
        while True:
            lines = [self._lines.get()]
            while not self._lines.empty():
                lines.append(self._lines.get())
            with contextlib.suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.writelines(f"{line}\n" for line in lines if line is not None)
            if None in lines:
                return
