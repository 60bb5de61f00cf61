"""`mnlaunch export`: writes a checkpoint or an adapter as one ordinary model folder."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from mnlaunch.cli.options import Json, Overrides
from mnlaunch.cli.output import conclude, reporting

_SOURCE = "A job file, its output_dir, a checkpoint-N folder, or any model or adapter folder."
_BASE = "Where the base model is now, a folder or a hub name. By default, where it was in training."
_DTYPE = "bfloat16, float16, float32, or auto: as stored, but float32 if that would lose an adapter's update."
_OTHER_BASE = "Merge even into a model that the adapter was not trained on, or into a QLoRA base unquantized."


def export(
    source: Annotated[Path, typer.Argument(metavar="JOB|DIR", help=_SOURCE, show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    dtype: Annotated[str, typer.Option(help=_DTYPE)] = "auto",
    merge: Annotated[bool, typer.Option(help="Merge an adapter into its base model.")] = True,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help=_BASE)] = None,
    allow_other_base: Annotated[bool, typer.Option("--allow-other-base", help=_OTHER_BASE)] = False,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Also about the memory needed.")] = "5GB",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint or an adapter as one ordinary model folder."""
    from mnlaunch.export.request import Request

    with reporting(as_json):
        request = Request.of(source, out, dtype, merge, base, max_shard_size, overrides or (), allow_other_base)
        with contextlib.redirect_stdout(sys.stderr):  # the libraries print
            from mnlaunch.compat.transformers import hub_kernels

            hub_kernels.make_opt_in()  # or importing PEFT asks the hub for a kernel
            from mnlaunch.export.model import write_model

            report = write_model(request, lambda text: typer.echo(text, err=True))
        if not as_json:
            typer.echo(f"✓ Exported {request.source} to {out}: {report.bytes / 1e9:.2f} GB of {report.dtype}.")
            if report.update_kept is not None:
                typer.echo(f"  It keeps {report.update_kept:.1%} of the adapter's update.")
        conclude(
            [*request.findings, *report.findings],
            as_json,
            source=str(request.source),
            out=str(out),
            files=report.files,
            dtype=report.dtype,
            merged=report.merged,
            update_kept=report.update_kept,
            bytes=report.bytes,
        )
