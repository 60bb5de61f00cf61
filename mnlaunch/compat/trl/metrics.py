"""The private record in which a TRL trainer keeps its metrics until the next log. Each method's module declares it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def diverting_metrics(trainer: Any) -> Iterator[dict[str, float]]:
    """Inside, TRL's loss adds nothing to the trainer's metrics. Afterwards, the dict has what it would have added."""
    diverted: dict[str, float] = {}
    recorded: dict[str, list[float]] = defaultdict(list)
    kept_metrics = trainer._metrics
    kept_tokens = trainer._total_train_tokens
    trainer._metrics = {"train": recorded, "eval": recorded}
    trainer._total_train_tokens = 0
    try:
        yield diverted
    finally:
        trainer._metrics = kept_metrics
        trainer._total_train_tokens = kept_tokens
    for name, values in recorded.items():
        diverted[name] = values[-1]


def record_metrics(trainer: Any, mode: str, metrics: dict[str, float], total_tokens: int) -> None:
    """Adds to what the trainer's next log of "train" or "eval" shows the mean of."""
    for name, value in metrics.items():
        trainer._metrics[mode][name].append(value)
    trainer._metrics[mode]["num_tokens"] = [total_tokens]
