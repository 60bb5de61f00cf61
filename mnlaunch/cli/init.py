"""`mnlaunch init`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, UsageError, printable


def init(
    path: Annotated[Path, typer.Argument(metavar="JOB", help="Where to write it.")] = Path("job.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented job file."""
    from mnlaunch.configs.files import write_file

    with reporting():
        if path.exists() and not force:
            fix = "choose another name, or pass --force."
            raise UsageError(Finding("file-exists", "It exists already.", fix, file=str(path)))
        write_file(path, files("mnlaunch.job").joinpath("template.yaml").read_text())
        typer.echo(printable(f"Wrote {path}. Edit it, then: mnlaunch run {path}"))
