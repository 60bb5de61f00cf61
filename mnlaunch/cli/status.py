"""`mnlaunch status`: shows how a job is doing, from the files in its output_dir."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, UsageError, printable, show

if TYPE_CHECKING:
    from mnlaunch.cli.curves import Curves
    from mnlaunch.supervision.status import RunStatus

_SOURCE = "A job file, or its output_dir."
_CLEAR_SCREEN = "\x1b[2J\x1b[H"
_COLUMNS_BESIDE_CURVE = 44  # for its name, and its first and last values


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
            run = RunStatus.of(folder)
            name = run.record.name or folder.absolute().name
            is_ok = run.record.state not in ("failed", "dead")
            if plot and (run.lines or not watch):
                curves.plot(_curves(run), name, plot)
            if as_json:
                typer.echo(json.dumps({"ok": is_ok, **_json_fields(run)}))
            else:
                if watch and sys.stdout.isatty():
                    typer.echo(_CLEAR_SCREEN, nl=False)
                typer.echo(printable("\n".join(_text_lines(name, run))))
                show(run.verdict)
            if not watch or run.record.state != "running":
                raise typer.Exit(0 if is_ok else 1)
            time.sleep(WRITE_SECONDS)


def _curves(run: "RunStatus") -> "Curves":
    """The losses, any reward and one measure of speed, as far as they have been logged."""
    speed = "tokens_per_second" if run.curve("tokens_per_second") else "step_time"
    curves = {name: run.curve(name) for name in ("reward", "eval_reward", "loss", "eval_loss", speed)}
    return {name: curve for name, curve in curves.items() if curve}


def _latest_metrics(run: "RunStatus") -> dict[str, Any]:
    return dict(run.lines[-1]) if run.lines else {}


def _json_fields(run: "RunStatus") -> dict[str, object]:
    return {
        "findings": [finding.to_dict() for finding in run.verdict],
        **run.record.model_dump(),
        "goodput": run.goodput,
        "checkpoint": run.checkpoint,
        "metrics": _latest_metrics(run),
    }


def _text_lines(name: str, run: "RunStatus") -> Iterator[str]:
    from mnlaunch.cli.curves import sparkline
    from mnlaunch.supervision.console import speed_items

    state = run.record.state
    yield _headline(name, run)
    if state == "dead":
        yield _silence_line(run)

    metrics = _latest_metrics(run)
    if state != "running":
        metrics.pop("seconds_left", None)
    if speed := speed_items(metrics):
        yield "  ".join(speed)
    yield _history_line(run)

    width = max(shutil.get_terminal_size().columns - _COLUMNS_BESIDE_CURVE, 10)
    for label, curve in _curves(run).items():
        values = list(curve.values())
        yield f"{label:<18}{sparkline(values, width)}  {values[0]:.5g} → {values[-1]:.5g}"
    if run.verdict and state in ("running", "dead"):
        yield "An earlier attempt ended with:"


def _headline(name: str, run: "RunStatus") -> str:
    record = run.record
    line = f"{name}: {record.state}"
    if record.step:
        line += f", step {record.step}"
        if record.total_steps:
            line += f"/{record.total_steps}"
    return line


def _silence_line(run: "RunStatus") -> str:
    record = run.record
    line = f"{record.host or 'Node 0'} has given no sign of life"
    if record.updated:
        line += f" for {timedelta(seconds=round(time.time() - record.updated))}"
    return f"{line}. Run the same command again to resume."


def _history_line(run: "RunStatus") -> str:
    items = []
    if run.record.seconds:
        items.append(f"ran {timedelta(seconds=round(run.record.seconds))}")
    items.append(f"restarts {run.record.restarts}")
    if run.goodput is not None:
        items.append(f"goodput {run.goodput:.0%}")
    checkpoint_step = run.checkpoint.rpartition("-")[2] if run.checkpoint else "none"
    items.append(f"checkpoint {checkpoint_step}")
    return "  ".join(items)
