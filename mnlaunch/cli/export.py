"""`mnlaunch export`: writes a checkpoint or an adapter as one ordinary model folder."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from mnlaunch.cli.options import Json, Overrides
from mnlaunch.cli.output import conclude, reporting

_SOURCE = "A job file, its output_dir, a checkpoint-N folder, or any model or adapter folder."
_BASE = "The adapter's base model, a folder or a hub name. By default, the one that it was trained on."


def export(
    source: Annotated[Path, typer.Argument(metavar="JOB|DIR", help=_SOURCE, show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    dtype: Annotated[str, typer.Option(help="auto (as stored), bfloat16, float16 or float32.")] = "auto",
    merge: Annotated[bool, typer.Option(help="Merge an adapter into its base model.")] = True,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help=_BASE)] = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Also about the memory needed.")] = "5GB",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint or an adapter as one ordinary model folder."""
    from mnlaunch.export.request import Request

    with reporting(as_json):
        request = Request.of(source, out, dtype, merge, base, max_shard_size, overrides or ())
        with contextlib.redirect_stdout(sys.stderr):  # the libraries print
            from mnlaunch.export.model import write_model

            report = write_model(request, lambda text: typer.echo(text, err=True))
        if not as_json:
            typer.echo(f"✓ Exported {request.source} to {out}: {report.bytes / 1e9:.2f} GB of {report.dtype}.")
        conclude(
            [*request.findings, *report.findings],
            as_json,
            source=str(request.source),
            out=str(out),
            files=report.files,
            dtype=report.dtype,
            merged=report.merged,
            bytes=report.bytes,
        )
