"""Asks `bash -n`, which runs nothing, whether a script parses. tree-sitter's grammar is not exact enough for that."""

import re
import shutil
import subprocess
from functools import cache
from typing import NamedTuple

from mnlaunch.check.shell_syntax import MAX_SECONDS, Branch, Syntax
from mnlaunch.check.sources import SourceFile
from mnlaunch.findings import Finding, UsageError

_ERROR_LINE = re.compile(r"^[^:\n]*: line (\d+): ((?:syntax error|unexpected|conditional|expected).*)", re.M)
_OTHER_SHELL = re.compile(r"#![^\n]*\b(zsh|t?csh|m?ksh|fish|python[\d.]*|perl)\b")


class BashError(NamedTuple):
    """A syntax error, as bash reports it."""

    line: int
    text: str


def require_parsable(source: SourceFile, syntax: Syntax) -> None:
    """Raise UsageError if bash would meet a syntax error while it runs the script."""
    error = syntax_error(source.text)
    if not error or _exits_before(error, source, syntax):
        return
    last_line = source.text.rstrip().count("\n") + 1
    message = f"bash cannot parse it: {error.text}."
    fix = "look for a quote, a bracket or a block that is left open, here or above."
    raise UsageError(Finding("syntax-error", message, fix, file=source.file, line=min(error.line, last_line)))


def _exits_before(error: BashError, source: SourceFile, syntax: Syntax) -> bool:
    """Whether an unconditional `exit` comes first. bash reads a line at a time, so it never sees what follows."""
    depth = 0
    for statement in syntax.statements:
        if statement is Branch.OPEN:
            depth += 1
        elif statement is Branch.CLOSE:
            depth -= 1
        if isinstance(statement, Branch) or depth != 0:
            continue
        if statement.words[:1] == ["exit"] and statement.line < error.line:
            lines_that_run = source.text.split("\n")[: statement.line]
            return syntax_error("\n".join(lines_that_run)) is None
    return False


def syntax_error(text: str) -> BashError | None:
    """The first syntax error in a script. None also where there is no bash to ask, or it is for another shell."""
    bash = _bash()
    if not bash or _OTHER_SHELL.match(text):
        return None
    command = [bash, "--norc", "--noprofile"]
    if "extglob" in text:  # under -n, the script's own shopt has no effect
        command += ["-O", "extglob"]
    match = _ERROR_LINE.search(_output([*command, "-n"], text))
    if not match:
        return None
    return BashError(int(match[1]), match[2][:200])


@cache
def _bash() -> str | None:
    """The path of bash, if it is release 4 or later. macOS ships bash 3, which rejects what a cluster's accepts."""
    path = shutil.which("bash")
    if path and re.search(r"version ([4-9]|\d\d)\.", _output([path, "--version"])):
        return path
    return None


def _output(command: list[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={},
            timeout=MAX_SECONDS * 5,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr
