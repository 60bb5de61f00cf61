"""Turns findings into a command's verdict and exit status."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import typer

from mnlaunch.compat import versions
from mnlaunch.findings import Failure, Finding, ok, show


def conclude(findings: Sequence[Finding], as_json: bool = False, *, status: int = 1, **details: object) -> NoReturn:
    """Print a command's findings, and exit.

    Args:
        findings: All that the command has found. With no error among them, the exit status is 0.
        as_json: Print one JSON object in place of text.
        status: The exit status if there is an error. With 2, wrong usage, the text goes to stderr.
        **details: More fields of the JSON object.
    """
    if as_json:
        verdict = {"ok": ok(findings), "findings": [finding.to_dict() for finding in findings]}
        typer.echo(json.dumps(verdict | details))
    else:
        show(findings, err=status == 2)
    raise typer.Exit(0 if ok(findings) else status)


@contextmanager
def reporting(as_json: bool = False) -> Iterator[None]:
    """A context for a command's body, in which a Failure is printed as findings and ends the command."""
    try:
        with versions.explaining_imports():
            yield
    except Failure as failure:
        conclude(failure.findings, as_json, status=failure.exit_status)
