"""Reads Python's tracebacks out of a log, in which ranks may print theirs at once, each behind its own label."""

import re
from typing import NamedTuple

from mnlaunch.explain.catalogue import Pattern

EXCEPTION = Pattern(
    r"(?:^|[\]:|)>] {0,3}|\d:\d\d:\d\d[\d.,+:Z]{0,16}\s{1,3})"  # after a label, a quote mark or a time stamp
    r"((?:\w+\.){0,12}(?:(?:[A-Z]\w{0,60})?(?:Error|Exception)(?:: .*|$)"
    r"|[a-z]{2,30}(?:error|exception): .*)|(?:Runtime|Value|Import)Error:$|what\(\): .*)"
)
FRAME = re.compile(rb'"([^"]{1,500})", line (\d+)(?:, in (\S+)|\s*$)')
# The line that ends a traceback, whatever its exception is called.
_LAST_LINE = re.compile(rb"(?:\w+\.){0,12}[A-Z]\w{2,60}(?:: .*)?")


def label_of(line: bytes, exception: str) -> bytes:
    """What a launcher put before the exception, and so before the other lines of its traceback."""
    return line.partition(exception.encode()[:8])[0]


def _rows_above(before: bytes, label: bytes) -> list[bytes]:
    """The last lines that have this label, without it."""
    return [row.removeprefix(label) for row in before.splitlines()[-400:] if row.startswith(label) and row.strip()]


def traceback_rows(exception: str, line: bytes, before: bytes) -> list[bytes]:
    """What the process that raised the exception in `line` printed above it."""
    return _rows_above(before, label_of(line, exception).rstrip())


def last_frame(before: bytes, line: bytes) -> str | None:
    """The innermost frame of the traceback that this line ends, among those with the same rank's label."""
    label = re.match(rb".{0,80}?\[rank\d+\]:", line)
    for row in reversed(_rows_above(before, label[0] if label else b"")):
        if frame := FRAME.search(row):
            path, number, function = (part.decode(errors="replace") for part in frame.groups(b""))
            return f"{path}:{number}, in {function}" if function else f"{path}:{number}"
        if b"Error: " in row and label:
            break
    return None


def with_assertion(exception: str, line: bytes, before: bytes) -> str:
    """The exception; if it is an AssertionError with no message, with the statement that failed."""
    if exception.rstrip(": ") != "AssertionError":
        return exception
    rows = [row.strip() for row in traceback_rows(exception, line, before) if row.strip(b" ^~")]
    if rows and rows[-1].startswith(b"assert "):
        return f"AssertionError, from `{rows[-1].decode(errors='replace')}`"
    return exception


class TracebackEnd(NamedTuple):
    """The exception that ends a traceback, and how far below the heading it stands."""

    exception: str
    lines_below: int


def end_of_traceback(heading: bytes, below: bytes) -> TracebackEnd | None:
    """Find an exception whose name does not end in Error, such as StopIteration, which the scan would pass over.

    Args:
        heading: The line that begins the traceback.
        below: The log after it, starting with its line end.
    """
    label = heading.partition(b"Traceback")[0]
    previous = b""
    complete_lines = below.split(b"\n")[1:-1]
    for lines_below, line in enumerate(complete_lines, 1):
        row = line.removeprefix(label).rstrip()
        is_unindented = line.startswith(label) and row[:1] not in (b"", b" ", b"\t")
        if not is_unindented:
            previous = row
            continue
        text = row.decode(errors="replace")
        is_read_anyway = EXCEPTION.search(text) or re.search("Interrupt|Exit", text)
        if previous and _LAST_LINE.fullmatch(row) and not is_read_anyway:
            return TracebackEnd(text, lines_below)
        return None
    return None
