"""A step's metrics as one row of the terminal. metrics.jsonl and rank 0's log have those that find no room."""

import math
from collections.abc import Mapping

from rich.cells import cell_len, set_cell_size

from mnlaunch.findings import printable
from mnlaunch.supervision.metric_names import METHOD_METRICS, SPEED, custom_metrics, is_loss, method_metrics

_GAP = "  "
_SHORT_NAMES = {"grad_norm": "grad", "learning_rate": "lr", **METHOD_METRICS}
_DIGITS = {"learning_rate": 2}


class StepLines:
    """Formats the steps of one run. Each item keeps the widest room it has needed, so the lines form columns."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def line(self, step: int, total: int, values: Mapping[str, float], width: int, has_bar: bool) -> str:
        """The most important of the values that fit in `width` columns.

        Args:
            has_bar: Whether a progress bar shows the time that is left.
        """
        head = f"step {step}/{total}".ljust(len(f"step {total}/{total}"))
        room = width - len(head)
        items = {}
        for name in _by_importance(values, has_bar):
            text = _item(name, values[name])
            self._widths[name] = max(self._widths.get(name, 0), cell_len(text))
            needed = len(_GAP) + self._widths[name]
            if needed <= room:
                room -= needed
                items[name] = set_cell_size(text, self._widths[name])
        shown = [text for name, text in items.items() if name not in SPEED]
        shown += [items[name] for name in SPEED if name in items]
        return _GAP.join([head, *shown]).rstrip()[:width]


def _by_importance(values: Mapping[str, float], has_bar: bool) -> list[str]:
    losses = [name for name in values if is_loss(name)]
    own = method_metrics(values)
    time_left = [] if has_bar else ["seconds_left"]
    # A method that has a margin or a reward is judged by it. The accuracy of tokens only repeats the loss.
    main = [name for name in own[:1] if name != "mean_token_accuracy"]
    names = [*losses, *main, "grad_norm", "learning_rate", *time_left, "step_time", "tokens_per_second"]
    names += [*own, *custom_metrics(values), *SPEED, "epoch", "train_runtime", "eval_runtime"]
    return [name for name in dict.fromkeys(names) if name in values]


def _item(name: str, value: float) -> str:
    if not math.isfinite(value):  # under its full name, by which `explain` finds it
        return _one_line(f"{name} {value}")
    if name in SPEED:
        return SPEED[name](value)
    base = name.removeprefix("eval_")
    label = name.removesuffix(base) + _SHORT_NAMES.get(base, base)
    digits = 4 if is_loss(name) else _DIGITS.get(name, 3)
    number = f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.{digits}g}"
    return _one_line(f"{label} {number}")


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
