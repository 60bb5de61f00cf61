"""Where a job that travels on standard input came from, so that a node's findings point into the user's file.

It is a comment above the job's text.
"""

import json
import re

from pydantic import TypeAdapter, ValidationError

from mnlaunch.job.document import Document, KeyPath
from mnlaunch.job.schema import Job

STANDARD_INPUT = "/dev/stdin"

_COMMENT = re.compile(r'# From ("(?:[^"\\\n]|\\.)*")(?: (\[.*\]))?\n')
_MOST_KEYS = 1000
_ON_COMMAND_LINE = 0  # in place of a line


def origin_comment(job: Job, *, with_lines: bool) -> str:
    """The comment, or nothing for a job that no file holds.

    Args:
        with_lines: Whether to say where each key was set. That is no use in a queue, while the file may be edited.
    """
    if not job.file:
        return ""
    if not with_lines:
        return f"# From {json.dumps(job.file)}\n"
    places = sorted(job._source.lines.items(), key=lambda place: len(place[0]))[:_MOST_KEYS]
    places += [(path, _ON_COMMAND_LINE) for path in job._overridden]
    return f"# From {json.dumps(job.file)} {json.dumps(places, separators=(',', ':'))}\n"


def restore_origin(document: Document, text: str) -> None:
    """Gives a document that was read from standard input the file and the lines that its comment states."""
    comment = _COMMENT.match(text)
    if document.file != STANDARD_INPUT or not comment:
        return
    try:
        file = json.loads(comment[1])
        places = TypeAdapter(list[tuple[KeyPath, int]]).validate_python(json.loads(comment[2] or "[]"))
    except (ValueError, ValidationError, RecursionError):  # someone's own comment
        return
    document.file = file
    document.lines = {path: line for path, line in places if line != _ON_COMMAND_LINE}
    document.overridden = {path for path, line in places if line == _ON_COMMAND_LINE}
