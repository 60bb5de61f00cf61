"""One distinct error in a log, and what the lines around its first occurrence say about it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mnlaunch.explain.catalogue import Signature
from mnlaunch.explain.lines import CUT_OFF, MAX_LINE, OWN_FINDING, UNKNOWN, by_frame, by_next_line, own_finding
from mnlaunch.explain.origin import Origin
from mnlaunch.explain.own_code import raised_in_own_code
from mnlaunch.explain.tracebacks import EXCEPTION, end_of_traceback, last_frame, with_assertion


class LogPosition(NamedTuple):
    """Where a line lies among all the logs."""

    file_number: int
    offset: int


@dataclass(eq=False)
class LogEvent:
    """One error, however often and by however many ranks it was printed."""

    signature: Signature
    key: str | bytes  # the same for the same error in another file
    text: str  # empty for a verdict that mnlaunch printed, whose signature holds its words
    file: str
    line: int
    position: LogPosition
    stamp: str | None
    frame: str | None = None  # the last line of the traceback that names a file
    raised: bool = True  # false for a warning, and for an unknown error that was only logged
    survived: bool = False  # the run was seen to finish after it
    superseded: bool = False  # another attempt began after it
    exception: bool = False
    origin: Origin = field(default_factory=Origin)


def refine(event: LogEvent, line: bytes, above: bytes, below: bytes) -> None:
    """Improve a new event, which was classified by its line alone, with the lines around it.

    Args:
        line: The event's line, without its line end.
        above: The log before that line.
        below: The log after it, starting with its line end.
    """
    if own := OWN_FINDING.search(event.text):
        event.signature = own_finding(own[1], below[:MAX_LINE])
        event.text = ""
    elif exception := EXCEPTION.search(event.text):
        _refine_exception(event, exception[1], line, above, below[: 2 * MAX_LINE])
    elif event.signature is CUT_OFF:
        end = end_of_traceback(line, below)
        if end:
            event.signature = UNKNOWN
            event.line += end.lines_below
            event.text = end.exception
            event.exception = True


def _refine_exception(event: LogEvent, exception: str, line: bytes, above: bytes, below: bytes) -> None:
    event.frame = last_frame(above, line)
    continued = by_next_line(exception, line, below) if event.signature is UNKNOWN else None
    if continued:
        event.signature, exception = continued
    elif event.signature.kind == "unknown":
        event.signature = by_frame(event.text, event.frame or "", event.signature) or event.signature
    if event.signature is UNKNOWN and event.frame:
        event.signature = raised_in_own_code(exception, line, above) or UNKNOWN
    event.text = with_assertion(exception, line, above)
