"""transformers' kernels from the Hugging Face hub.

On a GPU, `from_pretrained` downloads them and puts them in the model unless it is told not to.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import wrapt

from mnlaunch.compat.targets import Target

_FROM_PRETRAINED = Target("transformers.modeling_utils:PreTrainedModel.from_pretrained", uses="use_kernels")


@cache
def make_opt_in() -> None:
    """Makes `use_kernels=False` the default of `from_pretrained`, unless the user has set USE_HUB_KERNELS.

    Setting that variable to 0 would not do: transformers would then ignore a script's own `use_kernels=True`.
    """

    def from_pretrained(stock: Callable[..., Any], _model: object, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_decided = kwargs.get("use_kernels") is not None or "USE_HUB_KERNELS" in os.environ
        if not is_decided:
            kwargs["use_kernels"] = kwargs.get("kernel_config") is not None
        return stock(*args, **kwargs)

    _FROM_PRETRAINED.get()
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel.from_pretrained", from_pretrained)
    _FROM_PRETRAINED.replaced = True
