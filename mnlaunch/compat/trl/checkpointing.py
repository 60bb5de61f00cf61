"""TRL pauses activation checkpointing for a forward pass without gradients, and cannot restore all its options.

It hands `every_n_layers` and `offload` on to torch's `checkpoint`, which fails on them in the next forward pass.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mnlaunch.compat.targets import Target

_PAUSE = Target("trl.models.utils:disable_gradient_checkpointing", "model gradient_checkpointing_kwargs")


def keep_options_across_pauses() -> None:
    """From now on, the trainers that have been imported leave each layer's checkpointing as they found it."""
    stock = _PAUSE.get()
    for name, module in list(sys.modules.items()):
        is_a_user = name.startswith("trl.") and name != "trl.models.utils"
        if is_a_user and vars(module).get("disable_gradient_checkpointing") is stock:
            vars(module)["disable_gradient_checkpointing"] = _paused


@contextmanager
def _paused(model: nn.Module, gradient_checkpointing_kwargs: dict[str, Any] | None = None) -> Iterator[None]:
    checkpointed = [vars(module) for module in model.modules() if vars(module).get("gradient_checkpointing")]
    for attributes in checkpointed:
        attributes["gradient_checkpointing"] = False
    try:
        yield
    finally:
        for attributes in checkpointed:
            attributes["gradient_checkpointing"] = True
