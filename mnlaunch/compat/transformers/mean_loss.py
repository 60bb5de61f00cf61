"""Trainer hands any forward with **kwargs the step's token count, and trusts it to divide by that.

T5 and other older models ignore it and return their batch's mean, which Trainer then adds up over a step.
"""

import inspect
from collections.abc import Callable
from functools import cache

import torch


def ignores_count(model: torch.nn.Module) -> bool:
    """Whether the model's loss is its batch's mean, whatever token count it is given."""
    kind = type(model)
    return kind.__module__.startswith("transformers.") and _has_own_cross_entropy(kind.forward)


@cache
def _has_own_cross_entropy(forward: Callable[..., object]) -> bool:
    return "CrossEntropyLoss(" in inspect.getsource(forward)


def as_share(mean: torch.Tensor, labels: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """Turns a batch's `mean` loss into its part of the mean over the step's `count` tokens."""
    own = labels.ne(-100).sum()
    return torch.where(own > 0, mean, 0) * own / count
