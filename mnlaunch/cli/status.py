"""`mnlaunch status`."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, UsageError, printable, show

if TYPE_CHECKING:
    from mnlaunch.cli.curves import Curves
    from mnlaunch.supervision.status import RunStatus

_SOURCE = "A job file, or its output_dir."
_CLEAR_SCREEN = "\x1b[2J\x1b[H"


def status(
    source: Annotated[Path, typer.Argument(metavar="JOB|DIR", help=_SOURCE, show_default=False)],
    watch: Annotated[
        bool, typer.Option("--watch", help="Show it again every few seconds, until the run ends.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the curves as an image.")] = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show how a job is doing, from any terminal that sees its folder. Exits with 1 if it has failed or is dead."""
    from mnlaunch.cli import curves
    from mnlaunch.job.load import load_job
    from mnlaunch.runtime.processes import wait_until
    from mnlaunch.supervision.status import WRITE_SECONDS, RunStatus, has_started

    with reporting(as_json):
        if source.is_dir() and overrides:
            raise UsageError(Finding("invalid-value", "--set changes a job, and this is a folder.", "remove it."))
        folder = source if source.is_dir() else Path(load_job(source, overrides or ()).output_dir)
        if watch and not has_started(folder):
            typer.echo(printable(f"Waiting for a run to start in {folder}."), err=True)
            wait_until(lambda: has_started(folder), float("inf"), interval=1)
        while True:
            now = RunStatus.of(folder)
            name, ok = now.record.name or folder.absolute().name, now.record.state not in ("failed", "dead")
            if plot and (now.lines or not watch):
                curves.plot(_curves(now), name, plot)
            if as_json:
                typer.echo(json.dumps({"ok": ok, **_facts(now)}))
            else:
                if watch and sys.stdout.isatty():
                    typer.echo(_CLEAR_SCREEN, nl=False)
                typer.echo(printable("\n".join(_lines(name, now))))
                show(now.verdict)
            if not watch or now.record.state != "running":
                raise typer.Exit(0 if ok else 1)
            time.sleep(WRITE_SECONDS)


def _curves(status: "RunStatus") -> "Curves":
    speed = "tokens_per_second" if status.curve("tokens_per_second") else "step_time"
    return {name: curve for name in ("loss", "eval_loss", speed) if (curve := status.curve(name))}


def _facts(status: "RunStatus") -> dict[str, object]:
    facts = {"findings": [finding.to_dict() for finding in status.verdict], **status.record.model_dump()}
    latest = status.lines[-1] if status.lines else {}
    return facts | {"goodput": status.goodput, "checkpoint": status.checkpoint, "metrics": latest}


def _lines(name: str, status: "RunStatus") -> Iterator[str]:
    from mnlaunch.cli.curves import sparkline
    from mnlaunch.supervision.console import speed_items

    record, is_running = status.record, status.record.state == "running"
    steps = f", step {record.step}" + (f"/{record.total_steps}" if record.total_steps else "") if record.step else ""
    yield f"{name}: {record.state}{steps}"
    if record.state == "dead":
        since = f" for {timedelta(seconds=round(time.time() - record.updated))}" if record.updated else ""
        yield f"{record.host or 'Node 0'} has given no sign of life{since}. Run the same command again to resume."
    latest = status.lines[-1] if status.lines else {}
    if speed := speed_items({key: value for key, value in latest.items() if is_running or key != "seconds_left"}):
        yield "  ".join(speed)
    facts = [f"ran {timedelta(seconds=round(record.seconds))}"] * bool(record.seconds) + [f"restarts {record.restarts}"]
    facts += [] if status.goodput is None else [f"goodput {status.goodput:.0%}"]
    yield "  ".join([*facts, f"checkpoint {status.checkpoint.rpartition('-')[2] if status.checkpoint else 'none'}"])
    width = max(shutil.get_terminal_size().columns - 44, 10)
    for label, curve in _curves(status).items():
        values = list(curve.values())
        yield f"{label:<18}{sparkline(values, width)}  {values[0]:.5g} → {values[-1]:.5g}"
    if status.verdict and record.state in ("running", "dead"):
        yield "An earlier attempt ended with:"
