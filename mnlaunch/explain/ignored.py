"""Exceptions that Python prints and then carries on from, as in an atexit callback or a destructor."""

import re
from collections import Counter

from mnlaunch.explain.catalogue import Pattern

HEADING = Pattern(r"Exception ignored (in|on|while)|--- Logging error ---|, in _run_finalizers$")
CHAINING = Pattern("During handling of the above exception|The above exception was the direct cause")

_SPAN = 1 << 14  # bytes, from a heading to its exception
_LABEL = re.compile(rb"(?: *\d+: |[\w.-]{1,64}\d[\w.-]{0,64}: )?(?:\[\w{1,20}\]:)?")


class Ignored:
    """Follows the ignored exceptions of one log, so that their tracebacks are not taken for failures.

    Ranks print at once, so it counts, for each rank's label, the headings that still await their exception.
    """

    def __init__(self) -> None:
        self._awaited: Counter[bytes] = Counter()
        self._last_was_ignored: set[bytes] = set()
        self._since = -1  # the offset of the first heading
        self._until = -1  # the offset at which the last heading stops counting

    def heading(self, line: bytes, offset: int) -> None:
        """Note a line that announces an ignored exception."""
        if offset > self._until:
            self._awaited.clear()
        if self._since < 0:
            self._since = offset
        self._awaited[_label(line)] += 1
        self._until = offset + _SPAN

    def chained(self, line: bytes, offset: int) -> None:
        """Note a line that chains two exceptions. If the first was ignored, so is the second."""
        if offset <= self._until and _label(line) in self._last_was_ignored:
            self.heading(line, offset)

    def near(self, offset: int) -> bool:
        """Whether a line there may belong to an ignored exception."""
        return self._since <= offset <= self._until

    def covers(self, line: bytes, offset: int, ends_traceback: bool) -> bool:
        """Whether this line of a traceback belongs to an ignored exception."""
        if offset > self._until:
            return False
        label = _label(line)
        covered = self._awaited[label] > 0
        if ends_traceback and covered:
            self._awaited[label] -= 1
            self._last_was_ignored.add(label)
        elif ends_traceback:
            self._last_was_ignored.discard(label)
        return covered


def _label(line: bytes) -> bytes:
    found = _LABEL.match(line)
    return found[0] if found else b""
