"""`mnlaunch data`: checks and shows a job's data. Also the check of a sample that `submit` makes."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli.options import JobFile, Json, Overrides
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Failure, Finding, listed, ok, printable

if TYPE_CHECKING:
    from mnlaunch.data.preparing import Prepared
    from mnlaunch.data.preview import Bin, RenderedRow, SourceReading, Span
    from mnlaunch.job.schema import Job

Figures = dict[str, int | float | None]  # of one split, by their names in --json; None where one does not apply

LIBRARIES = ("torch", "transformers", "trl", "datasets")
_SPAN_CHARACTERS = 600
_BAR_COLUMNS = 40
_SHOWN_COLUMNS = 30


def data(
    job_file: JobFile,
    overrides: Overrides = None,
    as_json: Json = False,
    rows: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="How many rendered rows to show.")] = 3,
) -> None:
    """Check every row of the job's data, show what is trained on, and fill the cache that the ranks read."""
    from mnlaunch.cli.data_length import note_splits
    from mnlaunch.job.load import load_job
    from mnlaunch.validation.trl_trainers import unchecked_data
    from mnlaunch.validation.validate import validate

    with reporting(as_json):
        job = load_job(job_file, overrides or ())
        findings = validate(job)
        if unchecked := unchecked_data(job):
            conclude([*findings, unchecked], as_json, splits={}, sources=[], examples=[])
        global_batch = _global_batch(job)
        with as_on_a_rank(job):
            from mnlaunch.data.preview import histogram, preview

            result = preview(job, rows)
            findings += _change_findings(job)
        note_splits(job, result.splits)
        findings += result.findings + result.notes
        findings += _limits_of_the_check(job, result.splits.get("train"))

        figures = {name: _figures(split) for name, split in result.splits.items()}
        bins = {name: histogram(split.report.lengths) for name, split in result.splits.items()}
        if result.splits:
            figures["train"]["steps_per_epoch"] = _steps_per_epoch(job, result.splits["train"], global_batch)

        if not as_json:
            _show_readings(result.readings)
            _show_rows(result.rows)
            if result.splits:
                _show_histogram(bins["train"], result.splits["train"].fitting.max_length)
                _show_figures(figures)
                _show_success(findings)
        splits = {name: _split_json(figures[name], bins[name]) for name in result.splits}
        sources = [asdict(reading) for reading in result.readings]
        conclude(findings, as_json, splits=splits, sources=sources, examples=[_row_json(row) for row in result.rows])


def _change_findings(job: "Job") -> list[Finding]:
    if not (job.train.get("freeze") or job.train.get("special_tokens")):  # which spares other jobs the imports
        return []
    from mnlaunch.training.trainers.dry_run import change_findings

    return change_findings(job)


def _split_json(figures: Figures, bins: list["Bin"]) -> dict[str, object]:
    return {**figures, "lengths": [asdict(length_bin) for length_bin in bins]}


def _row_json(row: "RenderedRow") -> dict[str, object]:
    fields = asdict(row.place)
    fields["spans"] = [asdict(span) for span in row.spans]
    if row.rejected:
        fields["rejected_spans"] = [asdict(span) for span in row.rejected]
    return fields


def sample_findings(job: "Job") -> list[Finding]:
    """Check the first rows of a job's data, if the data and the libraries are on this machine.

    Returns:
        The warnings about those rows, or a note that says why they were not checked.

    Raises:
        Failure: The rows have an error.
    """
    from mnlaunch.data.paths import is_here
    from mnlaunch.job.mixture import sources_of

    def not_checked(reason: str) -> list[Finding]:
        fix = "run `mnlaunch data JOB` where the job's libraries and data are, so that no GPU waits for it."
        return [job.finding("data-not-checked", "train", f"The data was not checked: {reason}.", fix, "info")]

    if job.script:  # it reads the data in its own way
        return []
    for source in sources_of(job.train):
        if not is_here(source):
            return not_checked(f"{source.path} is not on this machine")
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        return not_checked(f"this Python lacks {', '.join(missing)}")
    with as_on_a_rank(job):
        import datasets

        from mnlaunch.data import preview

        datasets.disable_progress_bars()
        findings = preview.sample_findings(job) + _change_findings(job)
    if not ok(findings):
        raise Failure(*findings)
    return findings


@contextlib.contextmanager
def as_on_a_rank(job: "Job") -> Iterator[None]:
    """Give this process a rank's cache folders and no GPU, and send the libraries' output to stderr.

    The environment is restored afterwards, since `submit` hands its own on to the job.
    """
    original_environment = dict(os.environ)
    os.environ |= {name: value for name, value in job.env.items() if name.startswith(("HF_", "XDG_CACHE"))}
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    logger = logging.getLogger("mnlaunch")
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)
        os.environ.clear()
        os.environ |= original_environment


def _limits_of_the_check(job: "Job", train: "Prepared | None") -> list[Finding]:
    from mnlaunch.methods import METHODS

    findings = []
    if job.script:
        method = METHODS[job.method].label
        message = f"This shows the data as the built-in {method} reads it. The script may do otherwise."
        findings.append(job.finding("data-not-checked", "script", message, "", "info"))
    if train and train.is_sample:
        message = f"Of a stream, only the first {train.report.counts.rows:,} rows are checked and counted beforehand."
        findings.append(job.finding("data-not-checked", "train.dataset_streaming", message, "", "info"))
    return findings


def _global_batch(job: "Job") -> int | None:
    from mnlaunch.job.load import layout_of

    cluster = job.cluster
    if cluster.nodes and cluster.procs_per_node:
        return layout_of(job, cluster.nodes, cluster.procs_per_node).global_batch
    return job.batch.global_


def _is_packed_while_training(split: "Prepared") -> bool:
    """Whether this is a stream with packing. Its packed sequences cannot be counted beforehand."""
    return bool(split.fitting.packing and split.split.streaming)


def _figures(split: "Prepared") -> Figures:
    counts = split.report.counts
    figures: Figures = {**asdict(counts), "pack_length": None, "packing_efficiency": None}
    if not split.fitting.images:
        del figures["images"], figures["image_tokens"]
    if not split.fitting.packing:
        return figures
    figures["pack_length"] = split.sequence_length
    if counts.sequences and not _is_packed_while_training(split):
        figures["packing_efficiency"] = counts.tokens / (counts.sequences * split.sequence_length)
    else:
        figures["sequences"] = None
    return figures


def _steps_per_epoch(job: "Job", train: "Prepared", global_batch: int | None) -> int | None:
    from mnlaunch.planning.duration import steps_per_epoch

    if not global_batch or train.is_sample or _is_packed_while_training(train):
        return None
    return steps_per_epoch(job, train.report.counts.sequences, global_batch)


def _show_readings(readings: list["SourceReading"]) -> None:
    for reading in readings:
        columns = f" ({listed(reading.columns, _SHOWN_COLUMNS)})" if reading.columns else ""
        template = "applied" if reading.chat_template else "not applied"
        typer.secho(printable(reading.file), bold=True)
        typer.echo(printable(f"  Read as {reading.form}{columns}. The chat template is {template}."))
        if reading.unused_columns:
            typer.echo(printable(f"  Unused columns: {listed(reading.unused_columns, _SHOWN_COLUMNS)}."))
        typer.echo()


def _show_rows(rows: list["RenderedRow"]) -> None:
    for row in rows:
        place = row.place
        where = f"{place.file}:{place.line}" if place.line else place.file
        typer.secho(printable(f"{where}, row {place.row}   (trained tokens are in ⟦ ⟧)"), bold=True)
        if row.rejected:
            typer.echo(f"chosen:\n{_styled(row.spans)}\nrejected:\n{_styled(row.rejected)}\n")
        else:
            typer.echo(_styled(row.spans) + "\n")


def _styled(spans: list["Span"]) -> str:
    """A row's text, with the trained spans marked by brackets as well as colour, which a pipe loses."""
    parts = []
    for span in spans:
        text = printable(_shortened(span.text))
        if span.trained:
            parts.append(typer.style(f"⟦{text}⟧", fg="green"))
        else:
            parts.append(typer.style(text, dim=True))
    return "".join(parts)


def _shortened(text: str) -> str:
    """The start and end of a long text. One that is only a little too long is kept."""
    half = _SPAN_CHARACTERS // 2
    if len(text) <= _SPAN_CHARACTERS + half:
        return text
    return f"{text[:half]} … {len(text) - _SPAN_CHARACTERS:,} characters … {text[-half:]}"


def _show_histogram(bins: list["Bin"], max_length: int | None) -> None:
    if not bins:
        return
    typer.secho("Training rows by their length in tokens", bold=True)
    most_rows = max(length_bin.rows for length_bin in bins)
    for length_bin in bins:
        bar = "█" * math.ceil(length_bin.rows * _BAR_COLUMNS / most_rows)
        line = f"{length_bin.shortest:>7} to {length_bin.longest:<7} {length_bin.rows:>11,} {bar}"
        if max_length and length_bin.shortest > max_length:
            line += f"  over max_length ({max_length})"
        typer.echo(line.rstrip())
    typer.echo()


def _show_figures(figures: dict[str, Figures]) -> None:
    """A table with a column for each split."""
    typer.secho(_table_line("", figures), bold=True)
    for key in figures["train"]:
        cells = [_cell(split.get(key)) for split in figures.values()]
        if any(cells):
            typer.echo(_table_line(key.replace("_", " "), cells))
    if figures["train"]["steps_per_epoch"] is None:
        typer.echo("The steps per epoch need batch.global or the cluster's size, and rows that can be counted.")
    typer.echo()


def _table_line(label: str, cells: Iterable[str]) -> str:
    return (label.ljust(20) + "".join(cell.rjust(15) for cell in cells)).rstrip()


def _cell(value: int | float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.1%}"
    return f"{value:,}"


def _show_success(findings: list[Finding]) -> None:
    if not findings:
        typer.echo("✓ The data can be trained on.")
    elif ok(findings):
        typer.echo("✓ The data can be trained on. See the notes below.")
