"""The private record in which a TRL trainer keeps its metrics until the next log. Each method's module declares it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Unread(Tensor):
    """A tensor of which TRL makes a metric, and never a loss. It stays on the device wherever TRL would read it.

    TRL writes its means as `values[mask].sum().item() / count if count > 0 else 0.0`. Each part of that would make the
    host wait between a forward and its backward pass.
    """

    @classmethod
    def of(cls, tensor: Tensor) -> "Unread":
        return tensor.detach().as_subclass(cls)

    def item(self) -> Any:
        return self

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            return torch.where(index, self, 0)  # which has the same sum
        return super().__getitem__(index)

    def __bool__(self) -> bool:
        return True

    def __truediv__(self, count: Any) -> Tensor:
        return torch.where(count > 0, super().__truediv__(count), 0)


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
