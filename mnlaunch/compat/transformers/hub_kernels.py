"""transformers' kernels from the Hugging Face hub.

On a GPU, `from_pretrained` downloads them and puts them in the model unless it is told not to. A model that has them
looks for more whenever `train()` or `eval()` changes its mode. This module imports no library until it is called.
"""

import logging
import os
from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import wrapt

from mnlaunch.compat.hub import cache_only, is_offline
from mnlaunch.compat.targets import Target
from mnlaunch.findings import Failure, Finding

if TYPE_CHECKING:
    from torch import nn

_FROM_PRETRAINED = Target("transformers.modeling_utils:PreTrainedModel.from_pretrained", uses="use_kernels")
_KERNELIZE = Target("transformers.modeling_utils:kernelize", "model")
_REGISTER_MAPPING = Target("transformers.integrations.hub_kernels:register_kernel_mapping_transformers")

_SWITCH = "USE_HUB_KERNELS"
_BITSANDBYTES_KERNEL = "kernels-community/quantization-bitsandbytes"


def switched() -> bool | None:
    """What the user's USE_HUB_KERNELS says, as transformers reads it, or None if it is not set."""
    if _SWITCH not in os.environ:
        return None
    return os.environ[_SWITCH].upper() in ("1", "ON", "YES", "TRUE")


def unavailable(reason: str) -> Failure:
    """The failure of a job that asks for hub kernels and cannot have them."""
    message = f"The job asks for kernels from the hub, which are not in its cache and cannot be fetched: {reason}."
    fix = (
        "if attn_implementation is flash attention, install its package or set it to sdpa. If the job has use_kernels "
        f"or {_SWITCH}, remove that. Or run it once where the hub answers, with the same HF_HOME and kind of GPU."
    )
    return Failure(Finding("hub-unavailable", message, fix))


@cache
def make_opt_in() -> None:
    """Patches each library now if it has been imported, as by the fork server, or else when a script imports it."""
    wrapt.register_post_import_hook(lambda _: _turn_default_off(), "transformers.modeling_utils")
    wrapt.register_post_import_hook(lambda _: _explain_cache_misses(), "transformers.modeling_utils")
    wrapt.register_post_import_hook(_keep_bitsandbytes_off_the_hub, "kernels")


def load_layers(model: "nn.Module", device_type: str, *, must_exist: bool) -> None:
    """Loads the kernels that `use_kernels=True` gives this model's layers, for training and for evaluation.

    Args:
        model: It may be without weights. It is changed.
        device_type: The device that the real model will run on.
        must_exist: Whether a kernel with no build for this system is an error. transformers goes on without it.
    """
    from kernels import KernelizeFallback, Mode, kernelize

    _REGISTER_MAPPING.get()()
    fallback = KernelizeFallback.DEFAULT if must_exist else KernelizeFallback.ALL
    for mode in (Mode.TRAINING, Mode.INFERENCE):
        kernelize(model, mode=mode, device=device_type, use_fallback=fallback)


def _turn_default_off() -> None:
    """Makes `use_kernels=False` the default of `from_pretrained`, unless the user has set USE_HUB_KERNELS.

    Setting that variable to 0 would not do: transformers would then ignore a script's own `use_kernels=True`.
    """

    def from_pretrained(stock: Callable[..., Any], _model: object, args: tuple, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("use_kernels") is None and switched() is None:
            kwargs["use_kernels"] = kwargs.get("kernel_config") is not None
        return stock(*args, **kwargs)

    _FROM_PRETRAINED.wrap(from_pretrained)


def _explain_cache_misses() -> None:
    """A script's own `use_kernels=True` cannot be foreseen, so it may meet a rank that is offline."""
    stock = _KERNELIZE.get()

    @wraps(stock)
    def kernelize(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except ValueError as problem:
            if is_offline() and "offline mode" in str(problem):
                raise unavailable("this rank is offline") from problem
            raise

    _KERNELIZE.replace(kernelize)


def _keep_bitsandbytes_off_the_hub(kernels: Any) -> None:
    """PEFT imports bitsandbytes for any LoRA, and on recent CPUs that import downloads a kernel for CPU inference."""
    stock = kernels.get_kernel

    @wraps(stock)
    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if repo_id != _BITSANDBYTES_KERNEL or switched():
            return stock(repo_id, *args, **kwargs)
        with cache_only():
            return stock(repo_id, *args, **kwargs)

    kernels.get_kernel = get_kernel
    # It would warn that the kernel is missing, which no training uses.
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    log.addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))
