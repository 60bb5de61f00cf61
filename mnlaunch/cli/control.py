"""`mnlaunch stop`, `save` and `logs`: act on a job that has been launched, wherever it runs."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Failure, Finding, UsageError, printable, show

# Text, since typer would look at a Path itself, and wait for ever on a dead mount.
_Source = Annotated[str, typer.Argument(metavar="JOB|DIR", help="The job file, or its output_dir.", show_default=False)]
_Timeout = Annotated[float, typer.Option(min=1, max=1e6, metavar="SECONDS", help="The wait for a step and a save.")]
_SAVE_SECONDS = 1800


def stop(
    source: _Source,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a new checkpoint.")] = False,
    timeout: _Timeout = _SAVE_SECONDS,
    overrides: options.Overrides = None,
) -> None:
    """Save a checkpoint and end the job, or cancel it in the queue. Nothing restarts it; launching it again resumes."""
    with reporting():
        _deliver(source, overrides, action="stop-now" if now else "stop", timeout=timeout)


def save(source: _Source, timeout: _Timeout = _SAVE_SECONDS, overrides: options.Overrides = None) -> None:
    """Save a checkpoint of a running job after its present step, and let it go on."""
    with reporting():
        _deliver(source, overrides, action="save", timeout=timeout)


def logs(
    source: _Source,
    rank: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show all that this rank printed.", show_default=False)
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    overrides: options.Overrides = None,
) -> None:
    """Show what a job has printed on node 0, or one rank's log, wherever it was launched."""
    try:
        _deliver(source, overrides, action="logs", rank=rank, follow=follow)
    except Failure as failure:
        show(failure.findings, err=True)  # standard output is the log alone
        raise typer.Exit(failure.exit_status) from None


def relay(order: str) -> None:
    """The far end of stop, save and logs, which those start on a node."""
    from mnlaunch.supervision.control.orders import serve

    serve(order)


def _deliver(source: str, overrides: list[str] | None, **fields: Any) -> None:
    from mnlaunch.configs.sbatch_options import given_options
    from mnlaunch.job.load import load_job
    from mnlaunch.supervision.control.nodes import on_storage
    from mnlaunch.supervision.control.orders import Order, Output
    from mnlaunch.supervision.control.routes import deliver

    job = None
    if on_storage(Path(source), lambda: os.path.isdir(source)):
        if overrides:
            raise UsageError(Finding("invalid-value", "--set changes a job, and this is a folder.", "remove it."))
        order = Order(output_dir=source, job_name=None, **fields)
    else:
        job = load_job(source, overrides or (), trains=False, divides=False)
        working_folder = str(given_options(job).get("chdir", ""))
        output_dir = Path(working_folder, job.output_dir).absolute()
        order = Order(output_dir=str(output_dir), job_name=job.name, **fields)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a log must not be lost to the locale
        sys.stdout.reconfigure(errors="replace")
    output = Output(lambda text: typer.echo(printable(text)), lambda text: typer.echo(printable(text), err=True))
    try:
        deliver(order, job, os.environ, output)
    except KeyboardInterrupt:
        if order.action != "logs":
            typer.echo("\nA request that the run has taken is still carried out.", err=True)
        raise typer.Exit(130) from None
