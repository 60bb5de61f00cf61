"""A function of tensors that is compiled once for all layers and lengths, or runs as it is written."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor

from mnlaunch.compat.torch.compiler import compiled, mark_varying
from mnlaunch.findings import Finding
from mnlaunch.training.model.kernels.check import describe

logger = logging.getLogger("mnlaunch")


class Kernel:
    """`varying`: for each of the first arguments, how many of its leading dimensions differ between calls.

    A kernel is called inside an autograd function, and has its gradient written out as another. The compiler so sees
    neither autograd nor modules nor ZeRO's parameters, each of which would have it compile again.
    """

    compiles: ClassVar[bool] = False
    _falls_back: ClassVar[bool] = True

    def __init__(self, function: Callable[..., Any], varying: tuple[int, ...]) -> None:
        self.function, self._varying = function, varying
        self._variants: dict[Hashable, Callable[..., Any]] = {}

    @classmethod
    @contextmanager
    def on_trial(cls) -> Iterator[None]:
        """Inside, kernels are compiled, and the compiler's errors are raised. Afterwards they are not compiled."""
        cls.compiles, cls._falls_back = True, False
        try:
            yield
        finally:
            cls.compiles, cls._falls_back = False, True

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            return self._run(arguments)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        pairs = list(zip_longest(arguments, self._varying, fillvalue=0))
        varying_sizes = (size for value, dims in pairs if isinstance(value, Tensor) for size in value.shape[:dims])
        if not Kernel.compiles or min(varying_sizes) < 2:  # torch would compile for sizes 0 and 1 separately
            return self.function(*arguments)
        variant = tuple(_fixed_part(value, dims) for value, dims in pairs)
        try:
            if variant not in self._variants:
                self._variants[variant] = compiled(_copy(self.function))
            return self._variants[variant](*(_marked(value, dims) for value, dims in pairs))
        except Exception as error:
            if not Kernel._falls_back or isinstance(error, torch.OutOfMemoryError):
                raise
            results = self.function(*arguments)  # which raises if the fault was not the compiler's
            Kernel.compiles = False
            warn_of_fallback("Fused kernels are no longer compiled", f"One failed with {describe(error)}")
            return results


def kernel(*varying: int) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: Kernel(function, varying)


def warn_of_fallback(consequence: str, reason: str) -> None:
    message = f"{consequence}, which is slower. {reason.rstrip('.')}."
    fix = "remove the cause, or set `kernels: off` to skip this check."
    logger.warning(str(Finding("kernels-fallback", message, fix, "warning")))


def _fixed_part(value: Any, dims: int) -> Hashable:
    return (value.dtype, value.device, value.shape[dims:]) if isinstance(value, Tensor) else value


def _marked(value: Any, dims: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    tensor = value.contiguous().detach()  # of a view, the compiler would also fix the size of its base
    for dim in range(dims):
        mark_varying(tensor, dim)
    return tensor


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch keeps at most eight variants with a function's code, and tries their conditions one by one."""
    return FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
