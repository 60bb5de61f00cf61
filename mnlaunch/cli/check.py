"""`mnlaunch check`: finds the faults in anyone's launch files."""

import os
from collections import Counter
from typing import Annotated

import typer

from mnlaunch.cli.options import Json, Overrides
from mnlaunch.cli.output import conclude
from mnlaunch.findings import ok, show


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="The files, in any order.", show_default=False)],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check job, accelerate, DeepSpeed and sbatch files against each other. Nothing in them is run."""
    from mnlaunch.check.report import check_files

    report = check_files(files, overrides or ())
    has_bad_path = any(not os.path.exists(file) or os.path.isdir(file) for file in files)
    failure_status = 2 if report.invalid_job or has_bad_path else 1
    if as_json:
        conclude(report.findings, as_json, status=failure_status, files=report.files)

    show(report.findings)
    severities = Counter(finding.severity for finding in report.findings)
    files_read = _counted(len(report.files), "file")
    errors = _counted(severities["error"], "error")
    warnings = _counted(severities["warning"], "warning")
    typer.echo(f"{files_read} read: {errors}, {warnings}.")
    raise typer.Exit(0 if ok(report.findings) else failure_status)


def _counted(count: int, noun: str) -> str:
    """As in "no errors", "1 error" and "2 errors"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count or 'no'} {noun}s"
