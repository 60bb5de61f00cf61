"""Runs a check before each `save_pretrained` of transformers' models and of PEFT's."""

import functools
from collections.abc import Callable
from typing import Any

from mnlaunch.compat.targets import Target

MODELS = Target("transformers.modeling_utils:PreTrainedModel.save_pretrained")
ADAPTERS = Target("peft.peft_model:PeftModel.save_pretrained")


def check_before(target: Target, check: Callable[[Any, dict[str, Any]], None]) -> None:
    """From now on, `check` is given the model and the keywords of each call of `MODELS` or `ADAPTERS`."""
    if target.replaced:
        return
    stock = target.get()

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        check(model, options)
        return stock(model, *args, **options)

    target.replace(save_pretrained)
