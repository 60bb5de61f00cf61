"""`mnlaunch status`: shows how one job is doing, or compares several, from the files in their output_dirs."""

import json
import math
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Failure, Finding, UsageError, printable, show

if TYPE_CHECKING:
    from mnlaunch.job.schema import Job
    from mnlaunch.supervision.status import RunStatus

_SOURCES = "Job files, or their output_dirs. Several are compared."
_GOING_ON = ("queued", "running", "unfinished")
_LEAVING_SECONDS = 30  # from the end of a run until its job has left the queue
_CLEAR_SCREEN = "\x1b[2J\x1b[H"


def status(
    sources: Annotated[list[Path], typer.Argument(metavar="JOB|DIR...", help=_SOURCES, show_default=False)],
    watch: Annotated[
        bool, typer.Option("--watch", help="Show it again every few seconds, until every run has ended.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the curves as an image.")] = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show how a job is doing, or compare several. Exits with 1 if one has failed or is dead."""
    from mnlaunch.cli import curves
    from mnlaunch.runtime.processes import wait_until
    from mnlaunch.supervision.status import WRITE_SECONDS, has_started

    with reporting(as_json):
        folders = _folders(sources, overrides or [])
        if watch and not any(has_started(folder) or _is_queued(job) for folder, job in folders.items()):
            typer.echo(printable(f"Waiting for a run to start in {', '.join(map(str, folders))}."), err=True)
            wait_until(lambda: any(map(has_started, folders)), float("inf"), interval=1)
        while True:
            runs, not_started = _read(folders)
            is_ok = not not_started and all(map(_is_ok, runs.values()))
            if plot and (any(run.lines for run in runs.values()) or not watch):
                curves.plot({name: curves.curves_of(run.history) for name, run in runs.items()}, plot)
            if watch and not as_json and sys.stdout.isatty():
                typer.echo(_CLEAR_SCREEN, nl=False)
            if len(sources) == 1:
                _show_one(*next(iter(runs.items())), as_json)
            else:
                _show_several(runs, not_started, is_ok, as_json)
            is_going_on = not_started or any(run.record.state in _GOING_ON for run in runs.values())
            if not watch or not is_going_on:
                raise typer.Exit(0 if is_ok else 1)
            time.sleep(WRITE_SECONDS)


def _folders(sources: list[Path], overrides: list[str]) -> dict[Path, "Job | None"]:
    """The output_dir of each source, each once, with its job if the source is a job file."""
    from mnlaunch.job.load import load_job

    if overrides and all(source.is_dir() for source in sources):
        raise UsageError(Finding("invalid-value", "--set changes a job, and this is a folder.", "remove it."))
    folders: dict[Path, tuple[Path, Job | None]] = {}
    for source in sources:
        job = None if source.is_dir() else load_job(source, overrides)
        folder = Path(job.output_dir) if job else source
        folders.setdefault(folder.resolve(), (folder, job))
    return dict(folders.values())


def _is_queued(job: "Job | None", has_just_ended: bool = False) -> bool:
    """Whether Slurm holds a job that `submit` has queued for this job file. False if it does not answer."""
    from mnlaunch.launchers.slurm_queue import SlurmQueue

    if job is None or not job.slurm or not shutil.which("squeue"):
        return False
    try:
        submitted, _by_hand = SlurmQueue(job, os.environ).find(Path(job.output_dir).absolute())
    except Failure:
        return False
    # A job that is running with no sign of life is either starting, or the one that has just written its last status.
    states = ("PENDING", "CONFIGURING") if has_just_ended else ("PENDING", "CONFIGURING", "RUNNING")
    return any(queued.state in states for queued in submitted)


def _status_of(folder: Path, job: "Job | None") -> "RunStatus":
    """Slurm is asked only about a run that gives no sign of life."""
    from mnlaunch.supervision.status import RunStatus

    try:
        run = RunStatus.of(folder)
    except Failure:
        if job and _is_queued(job):
            return RunStatus.before_first_start(folder, job.name)
        raise
    has_just_ended = time.time() - run.record.updated < _LEAVING_SECONDS
    if run.record.state != "running" and _is_queued(job, has_just_ended):
        return run.as_queued()
    return run


def _read(folders: dict[Path, "Job | None"]) -> tuple[dict[str, "RunStatus"], list[Finding]]:
    """The runs by name, and a finding for each folder that has none. Raises those if no folder has a run."""
    runs = []
    not_started = []
    for folder, job in folders.items():
        try:
            runs.append(_status_of(folder, job))
        except Failure as failure:
            not_started += failure.findings
    if not runs:
        raise Failure(*not_started)
    job_names = [run.record.name or run.folder.resolve().name for run in runs]
    folder_names = [run.folder.resolve().name for run in runs]
    paths = [str(run.folder) for run in runs]
    names = next(names for names in (job_names, folder_names, paths) if len(set(names)) == len(runs))
    return dict(zip(names, runs, strict=True)), not_started


def _is_ok(run: "RunStatus") -> bool:
    return run.record.state not in ("failed", "dead")


def _show_one(name: str, run: "RunStatus", as_json: bool) -> None:
    from mnlaunch.cli.status_text import run_lines

    if as_json:
        typer.echo(json.dumps(_json_fields(run)))
        return
    typer.echo(printable("\n".join(run_lines(name, run, shutil.get_terminal_size().columns))))
    show(run.verdict)


def _show_several(runs: dict[str, "RunStatus"], not_started: list[Finding], is_ok: bool, as_json: bool) -> None:
    from mnlaunch.cli.status_text import comparison_lines

    if as_json:
        findings = [finding.to_dict() for finding in not_started]
        typer.echo(json.dumps({"ok": is_ok, "findings": findings, "runs": list(map(_json_fields, runs.values()))}))
        return
    typer.echo(printable("\n".join(comparison_lines(runs, shutil.get_terminal_size().columns))))
    show(not_started)


def _json_fields(run: "RunStatus") -> dict[str, object]:
    def finite(metrics: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    return {
        "ok": _is_ok(run),
        "findings": [finding.to_dict() for finding in run.verdict],
        **run.record.model_dump(),
        "output_dir": str(run.folder),
        "goodput": run.goodput,
        "checkpoint": run.checkpoint,
        "best_checkpoint": run.best._asdict() if run.best else None,
        "metrics": finite(run.lines[-1]) if run.lines else {},
        "latest": finite(run.history.latest),
    }
