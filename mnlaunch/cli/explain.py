"""`mnlaunch explain`: finds the first cause in the logs of a failed run."""

import sys
from typing import Annotated

import typer

from mnlaunch.cli.options import Json
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Finding, UsageError

Logs = Annotated[
    list[str] | None,
    typer.Argument(metavar="LOG", help="Log files or folders of them. None, or -, reads standard input."),
]


def explain(logs: Logs = None, as_json: Json = False) -> None:
    """Find the first cause in the logs of a failed run."""
    from mnlaunch.explain.sources import STDIN
    from mnlaunch.explain.verdict import explain_logs

    with reporting(as_json):
        if not logs and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError(Finding("file-unreadable", "No log was given.", "name a log file, or pipe one in."))
        findings, details = explain_logs(logs or [STDIN])
        conclude(findings, as_json, **details)
