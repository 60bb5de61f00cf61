"""Where a script turns TRL's ModelConfig into an adapter's config, which is the only sign of what it means by it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from mnlaunch.compat.targets import Target

_GET_PEFT_CONFIG = Target("trl.trainer.utils:get_peft_config", "model_args")


def before_get_peft_config(check: Callable[[Any], None]) -> None:
    """From now on, `get_peft_config` first calls `check` with its ModelConfig."""
    if _GET_PEFT_CONFIG.replaced:
        return
    stock = _GET_PEFT_CONFIG.get()

    @wraps(stock)
    def checked(model_args: Any) -> Any:
        check(model_args)
        return stock(model_args)

    _GET_PEFT_CONFIG.replace(checked)
    for package in ("trl", "trl.trainer"):  # each keeps the names that were imported from it, as a warm rank has done
        vars(sys.modules[package]).pop("get_peft_config", None)
