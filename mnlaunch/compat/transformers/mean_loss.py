"""Trainer hands any forward with **kwargs the step's label count, and trusts it to divide by that.

Classifiers, and T5 and other older language models, ignore it and return their batch's mean. Trainer then adds those
means up, so that the loss and the gradient grow with the number of micro-batches and of ranks.
"""

import inspect
from collections.abc import Callable
from functools import cache

from torch import nn
from transformers import GenerationMixin


def may_ignore_count(model: nn.Module) -> bool:
    """Whether the model is one of transformers' whose loss must be asked for as a mean, without the count."""
    forward = type(model).forward
    if not forward.__module__.startswith("transformers."):
        return False
    return not isinstance(model, GenerationMixin) or _has_own_cross_entropy(forward)


@cache
def _has_own_cross_entropy(forward: Callable[..., object]) -> bool:
    return "CrossEntropyLoss(" in inspect.getsource(forward)
