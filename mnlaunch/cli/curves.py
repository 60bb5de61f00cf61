"""A run's curves, as a line of text or as an image."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from mnlaunch.findings import Failure, Finding, UsageError

Curves = dict[str, dict[int, float]]  # by name and step

_BLOCKS = "▁▂▃▄▅▆▇█"


def sparkline(values: Sequence[float], width: int) -> str:
    """The values as a line of at most `width` blocks. Each block's height is the mean of its share of the values."""
    columns = min(width, len(values))
    means = []
    for column in range(columns):
        start = column * len(values) // columns
        end = (column + 1) * len(values) // columns
        means.append(fmean(values[start:end]))

    lowest = min(means)
    span = max(means) - lowest
    if not span:
        return _BLOCKS[0] * columns
    tallest = len(_BLOCKS) - 1
    return "".join(_BLOCKS[round((mean - lowest) / span * tallest)] for mean in means)


def plot(curves: Curves, title: str, path: Path) -> None:
    """Write an image with one panel for each curve, in the format that the path's suffix names."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Failure(Finding("library-missing", "--plot needs matplotlib.", "pip install matplotlib")) from None
    if not curves:
        raise Failure(Finding("path-missing", "No step has been logged yet.", "wait for the first one."))

    figure = Figure(figsize=(8, 2.2 * len(curves) + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for panel, (name, curve) in zip(panels, curves.items(), strict=True):
        panel.plot(list(curve), list(curve.values()), marker="." if len(curve) < 50 else None)
        panel.set_ylabel(name)
        panel.grid(alpha=0.3)
    panels[-1].set_xlabel("step")

    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UsageError(Finding("invalid-value", "It is no image's name.", "end it in .png or .svg.", file=str(path)))
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        message = f"Cannot write it: {error.strerror}."
        raise Failure(Finding("path-unwritable", message, "choose a writable folder.", file=str(path))) from None
