"""Reads a small text file, such as a job file, or says why it cannot be read."""

import json
from pathlib import Path

from mnlaunch.findings import Finding, UsageError

MAX_BYTES = 1 << 20
HAS_ZERO_BYTES = "not UTF-8 text: it has zero bytes, as UTF-16 and binary files do"


def read_bytes(path: str | Path) -> bytes:
    """The content of a file of at most MAX_BYTES. Raises UsageError for any other."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise unreadable(path, f"Cannot read it: {reason}.", "check the path.") from None
    if len(data) > MAX_BYTES:
        raise unreadable(path, f"It is larger than the limit of {MAX_BYTES >> 20} MiB.", "check the path.")
    return data


def read_text(path: str | Path) -> str:
    """The text of a small UTF-8 file, without a byte-order mark and with plain newlines."""
    return decode(read_bytes(path), path)


def read_job_text(path: str | Path) -> str:
    """As `read_text`, but a job file may also be in UTF-16 or UTF-32, as YAML and JSON allow."""
    data = read_bytes(path)
    return _decoded(data, json.detect_encoding(data), path)


def decode(data: bytes, path: str | Path) -> str:
    """The text of UTF-8 bytes, without a byte-order mark and with plain newlines.

    Args:
        data: The file's content.
        path: The file, for the finding.

    Raises:
        UsageError: The bytes are not UTF-8 text.
    """
    if b"\0" in data:  # valid UTF-8, but no text holds it
        raise unreadable(path, f"It is {HAS_ZERO_BYTES}.", "save it as UTF-8.")
    return _decoded(data, "utf-8-sig", path)


def _decoded(data: bytes, encoding: str, path: str | Path) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as problem:
        message = f"It is not UTF-8 text: byte 0x{problem.object[problem.start]:02x} is invalid."
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise unreadable(path, message, "save it as UTF-8.", line) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_mistake(problem: json.JSONDecodeError) -> str:
    """Why a text is not JSON. It names what people add to JSON, where the parser says only what it expected."""
    before = problem.doc[: problem.pos].rstrip()
    after = problem.doc[problem.pos :]
    if after.startswith("```"):
        return "it has a Markdown code fence"
    if after.startswith(("#", "//", "/*")):
        return "it has a comment"
    closes_after_comma = before.endswith(",") and after.startswith(("]", "}"))
    if closes_after_comma or after == ",":
        return "it has a trailing comma"
    return problem.msg


def unreadable(path: str | Path, message: str, fix: str, line: int | None = None) -> UsageError:
    """The error to raise for a file that cannot be read."""
    return UsageError(Finding("file-unreadable", message, fix, file=str(path), line=line))
