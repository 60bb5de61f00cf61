"""The one type for everything that can be wrong, and its one printer."""

import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

_MARKS = {"error": "✗", "warning": "!", "info": "·"}
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Finding:
    """What is wrong, where, and how to fix it. Codes are stable, and each has a line in finding_codes.yaml."""

    code: str
    message: str
    fix: str = ""
    severity: Severity = "error"
    nodes: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None

    def to_dict(self) -> dict[str, Any]:
        place = {"file": self.file, "line": self.line} if self.file else {}
        fields = {"code": self.code, "severity": self.severity, "nodes": list(self.nodes)}
        return {**fields, "message": self.message, "fix": self.fix, **place}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        return cls(**{**data, "nodes": tuple(data.get("nodes", ()))})

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        where = ", ".join(filter(None, [place, *self.nodes]))
        body = self.message + (f"\nFix: {self.fix}" if self.fix else "")
        head = f"{_MARKS[self.severity]} {self.code}   {where}".rstrip()
        return printable("\n  ".join([head, *body.split("\n")]))


class Failure(Exception):
    """A check or the run failed. The command prints the findings, with no traceback."""

    exit_status = 1

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = list(findings)


class UsageError(Failure):
    """Wrong usage, or an invalid job file."""

    exit_status = 2


def ok(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)


def show(findings: Iterable[Finding], *, err: bool = False) -> None:
    import typer  # a rank needs it only when it fails

    stream = sys.stderr if err else sys.stdout
    if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
        stream.reconfigure(errors="replace")  # a finding must not be lost to the locale
    for finding in findings:
        head, _, body = str(finding).partition("\n")
        typer.echo(f"{typer.style(head, fg=_COLOURS[finding.severity], bold=True)}\n{body}", stream)


def printable(text: str) -> str:
    """Spell out control characters, so that a file's or a peer's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def nearest(name: str, valid: Iterable[str], *, surely: bool = False) -> str | None:
    """The valid name that a misspelt one most likely means; with `surely`, one so close that it must have been."""
    spelling = name[:200].strip().lower().replace("-", "_")
    matches = get_close_matches(spelling, list(valid), n=1, cutoff=0.85 if surely else 0.6)
    return matches[0] if matches else None


def listed(names: Sequence[object], most: int = 5) -> str:
    """Names for a message, as "a, b and c". Past the first `most` they are counted: "a, b and 3 more"."""
    words = [str(name) for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most} more")
    if len(words) <= 1:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def first_lines(lines: Sequence[str], most: int = 5) -> list[str]:
    """The first `most` lines for a message, and then one that counts the rest."""
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"And {len(lines) - most} more."]
