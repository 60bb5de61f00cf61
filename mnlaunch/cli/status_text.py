"""What `mnlaunch status` prints: a run with its curves, or a table that compares several."""

import json
import time
from collections.abc import Iterator
from datetime import timedelta

from rich.cells import cell_len, set_cell_size

from mnlaunch.cli.curves import curves_of, shown_metrics, sparkline
from mnlaunch.findings import printable
from mnlaunch.job.secrets import redact
from mnlaunch.supervision.metric_names import SPEED, method_metrics
from mnlaunch.supervision.status import RunStatus

_COLUMNS_FOR_VALUES = 26  # beside a curve, for its first and last values
_NARROWEST_CURVE = 10
_WIDEST_CELL = 32
_MOST_SETTINGS = 8

Row = list[str]


def run_lines(name: str, run: RunStatus, width: int) -> Iterator[str]:
    """One run's state, speed, checkpoints and curves, for a terminal of this width."""
    state = run.record.state
    yield f"{name}: {state}, step {_step(run)}" if run.record.step else f"{name}: {state}"
    if state in ("dead", "unfinished"):
        yield _silence_line(run)

    latest = run.history.latest
    speed = {name: latest[name] for name in SPEED if name in latest}
    if state != "running":
        speed.pop("seconds_left", None)
    if speed:
        yield "  ".join(SPEED[name](value) for name, value in speed.items())
    yield _history_line(run)
    if run.best:
        yield f"best checkpoint {_best(run)}"

    curves = curves_of(run.history)
    label_width = min(max(map(cell_len, curves), default=0), _WIDEST_CELL)
    curve_width = max(width - label_width - _COLUMNS_FOR_VALUES, _NARROWEST_CURVE)
    for label, curve in curves.items():
        values = list(curve.values())
        yield f"{_cell(label, label_width)} {sparkline(values, curve_width)}  {values[0]:.4g} → {latest[label]:.4g}"
    if run.verdict and state in ("running", "dead"):
        yield "An earlier attempt ended with:"


def _step(run: RunStatus) -> str:
    record = run.record
    step = record.step or 0
    return f"{step}/{record.total_steps}" if record.total_steps else str(step)


def _silence_line(run: RunStatus) -> str:
    record = run.record
    since = _duration(max(time.time() - record.updated, 0))
    if record.state == "unfinished":
        return f"Last saved {since} ago. Its files do not show whether it still runs."
    line = f"{record.host or 'Node 0'} has given no sign of life"
    if record.updated:
        line += f" for {since}"
    return f"{line}. Run the same command again to resume."


def _history_line(run: RunStatus) -> str:
    items = []
    if run.record.seconds:
        items.append(f"ran {_duration(run.record.seconds)}")
    if run.is_supervised:
        items.append(f"restarts {run.record.restarts}")
    if run.goodput is not None:
        items.append(f"goodput {run.goodput:.0%}")
    items.append(f"checkpoint {_checkpoint_step(run.checkpoint)}")
    return "  ".join(items)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _checkpoint_step(name: str | None) -> str:
    return name.rpartition("-")[2] if name else "none"


def _best(run: RunStatus) -> str:
    best = run.best
    if best is None:
        return "-"
    step = _checkpoint_step(best.name)
    return f"{step} ({best.metric} {best.value:.4g})" if best.metric else step


def comparison_lines(runs: dict[str, RunStatus], width: int) -> Iterator[str]:
    """A table with a column for each run, and then their main curves on one scale."""
    yield from _table([["", *runs], *_progress_rows(runs), *_metric_rows(runs), *_setting_rows(runs)], width)
    metrics = {name for run in runs.values() for name in run.history.latest}
    main = [name for name in method_metrics(metrics)[:1] if not name.endswith("mean_token_accuracy")]
    for metric in ("loss", *main):
        yield from _curves_on_one_scale(metric, runs, width)


def _progress_rows(runs: dict[str, RunStatus]) -> list[Row]:
    each = runs.values()
    rows = [
        ["state", *(run.record.state for run in each)],
        ["step", *map(_step, each)],
        ["ran", *(_duration(run.record.seconds) if run.record.seconds else "-" for run in each)],
        ["checkpoint", *(_checkpoint_step(run.checkpoint) for run in each)],
        ["best checkpoint", *map(_best, each)],
        ["verdict", *(_verdict_code(run) for run in each)],
    ]
    return [row for row in rows if set(row[1:]) != {"-"}]


def _verdict_code(run: RunStatus) -> str:
    errors = [finding.code for finding in run.verdict if finding.severity == "error"]
    return errors[0] if errors and run.record.state == "failed" else "-"


def _metric_rows(runs: dict[str, RunStatus]) -> list[Row]:
    latest = [run.history.latest for run in runs.values()]
    rows = []
    for name in shown_metrics([name for values in latest for name in values]):
        rows.append([name, *(f"{values[name]:.5g}" if name in values else "-" for values in latest)])
    return rows


def _setting_rows(runs: dict[str, RunStatus]) -> list[Row]:
    """The job keys in which the runs differ, among those whose job is on record."""
    settings = [run.settings() for run in runs.values()]
    known = [values for values in settings if values]
    rows = []
    for key in dict.fromkeys(key for values in known for key in values):
        if any(values.get(key) != known[0].get(key) for values in known):
            rows.append([key, *(_setting(values[key]) if key in values else "-" for values in settings)])
    if len(rows) > _MOST_SETTINGS:
        rows[_MOST_SETTINGS:] = [[f"and {len(rows) - _MOST_SETTINGS} more keys", *("" for _ in settings)]]
    return rows


def _setting(value: object) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))


def _table(rows: list[Row], width: int) -> Iterator[str]:
    """The rows in aligned columns. Those that the width has no room for go on below, after the first again."""
    widths = [min(max(map(cell_len, column)), _WIDEST_CELL) for column in zip(*rows, strict=True)]
    blocks = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[index] + 2 for index in blocks[-1])
        if len(blocks[-1]) > 1 and used + widths[column] > width:
            blocks.append([0])
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        if number:
            yield ""
        for row in rows:
            yield "  ".join(_cell(row[index], widths[index]) for index in block).rstrip()


def _cell(text: str, width: int) -> str:
    """The text in exactly this many columns. Of a longer one the end is kept, where paths and names differ."""
    text = printable(text).replace("\n", " ")
    if cell_len(text) > width:
        text = "…" + text[1 - width :]
    return set_cell_size(text, width)


def _curves_on_one_scale(metric: str, runs: dict[str, RunStatus], width: int) -> Iterator[str]:
    """A line for each run. Its length stands for the run's steps, and its heights compare with the others'."""
    curves = {name: curve for name, run in runs.items() if (curve := run.history.curve(metric))}
    if not curves:
        return
    values = [value for curve in curves.values() for value in curve.values()]
    scale = (min(values), max(values))
    last_step = max(max(curve) for curve in curves.values()) or 1
    label_width = min(max(map(cell_len, curves)), _WIDEST_CELL)
    full_width = max(width - label_width - 2, _NARROWEST_CURVE)
    yield ""
    yield f"{metric}, from {scale[0]:.4g} to {scale[1]:.4g}, up to step {last_step}"
    for name, curve in curves.items():
        columns = max(round(full_width * max(curve) / last_step), 1)
        points = list(curve.values())
        stretched = [points[column * len(points) // columns] for column in range(columns)]
        yield f"{_cell(name, label_width)}  {sparkline(max(points, stretched, key=len), columns, scale)}"
