"""Trainer hands any forward with **kwargs the step's token count, and trusts it to divide by that.

T5 and other older models ignore it and return their batch's mean, which Trainer then adds up over passes and DP ranks.
"""

import inspect
from functools import cache

import torch


@cache
def ignores_count(kind: type[torch.nn.Module]) -> bool:
    return kind.__module__.startswith("transformers.") and "CrossEntropyLoss(" in inspect.getsource(kind.forward)


def as_share(mean: torch.Tensor, labels: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """This batch's part of the mean over the whole step."""
    own = labels.ne(-100).sum()
    return torch.where(own > 0, mean, 0) * own / count
