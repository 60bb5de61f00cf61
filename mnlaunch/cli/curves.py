"""The curves of runs, as lines of text or as an image."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from mnlaunch.findings import Failure, Finding, UsageError, listed, printable
from mnlaunch.supervision.history import History
from mnlaunch.supervision.metric_names import custom_metrics, is_loss, method_metrics

Curves = dict[str, dict[int, float]]  # by name and step

_BLOCKS = "▁▂▃▄▅▆▇█"
_LINE_STYLES = ("-", "--", ":")  # for runs beyond the ten colours
_MOST_OF_A_SORT = 5  # of losses, and of a script's own metrics
_MOST_PANELS_IN_A_COLUMN = 4


def shown_metrics(names: Sequence[str]) -> list[str]:
    """Those of the logged metrics that get a curve: losses, the method's, a script's, the optimizer's, and speed."""
    names = list(dict.fromkeys(names))
    losses = sorted((name for name in names if is_loss(name) and name != "train_loss"), key=len)
    speed = "tokens_per_second" if "tokens_per_second" in names else "step_time"
    shown = [*losses[:_MOST_OF_A_SORT], *method_metrics(names), *custom_metrics(names)[:_MOST_OF_A_SORT]]
    return shown + [name for name in ("learning_rate", "grad_norm", speed) if name in names]


def curves_of(history: History) -> Curves:
    """A run's curves, as far as they have been logged."""
    curves = {name: history.curve(name) for name in shown_metrics(list(history.latest))}
    return {name: curve for name, curve in curves.items() if curve}


def sparkline(values: Sequence[float], width: int, scale: tuple[float, float] | None = None) -> str:
    """The values as a line of at most `width` blocks. Each block's height is the mean of its share of the values.

    `scale` gives the values of the lowest and the tallest block. By default they are the line's own.
    """
    columns = min(width, len(values))
    means = []
    for column in range(columns):
        start = column * len(values) // columns
        end = (column + 1) * len(values) // columns
        means.append(fmean(values[start:end]))

    lowest, highest = scale or (min(means), max(means))
    means = [min(max(mean, lowest), highest) for mean in means]  # rounding may have left the scale
    span = highest - lowest
    if not span:
        return _BLOCKS[0] * columns
    tallest = len(_BLOCKS) - 1
    return "".join(_BLOCKS[round((mean - lowest) / span * tallest)] for mean in means)


def plot(runs: dict[str, Curves], path: Path) -> None:
    """Write an image with a panel for each metric and a line for each run, in the format that the suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Failure(Finding("library-missing", "--plot needs matplotlib.", "pip install matplotlib")) from None
    metrics = shown_metrics([name for curves in runs.values() for name in curves])
    if not metrics:
        raise Failure(Finding("path-missing", "No step has been logged yet.", "wait for the first one."))

    columns = 1 if len(metrics) <= _MOST_PANELS_IN_A_COLUMN else 2
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(4 + 4 * columns, 2.2 * rows + 0.8), layout="constrained")
    figure.suptitle(printable(listed(list(runs))), parse_math=False)
    lines = {}
    for index, metric in enumerate(metrics):
        panel = figure.add_subplot(rows, columns, index + 1, sharex=figure.axes[0] if index else None)
        for number, (name, curves) in enumerate(runs.items()):
            if curve := curves.get(metric):
                style = f"C{number % 10}{_LINE_STYLES[number // 10 % len(_LINE_STYLES)]}"
                marker = "." if len(curve) < 50 else None
                (lines[name],) = panel.plot(list(curve), list(curve.values()), style, marker=marker)
        panel.set_title(printable(metric), fontsize="medium", parse_math=False)
        panel.grid(alpha=0.3)
        if index >= len(metrics) - columns:
            panel.set_xlabel("step")
    if len(runs) > 1:
        legend = figure.legend(lines.values(), map(printable, lines), loc="outside lower center", ncols=4)
        for text in legend.get_texts():
            text.set_parse_math(False)

    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(Finding("invalid-value", "It is no image's name.", "end it in .png or .svg.", file=str(path)))
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        message = f"Cannot write it: {error.strerror}."
        raise Failure(Finding("path-unwritable", message, "choose a writable folder.", file=str(path))) from None
