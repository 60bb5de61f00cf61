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
    """A function of tensors, without a gradient, that runs compiled while `Kernel.compiles` is set.

    A kernel is called inside an autograd function, and has its gradient written out as another. The compiler so sees
    neither autograd nor modules nor ZeRO's parameters, each of which would have it compile again.

    Attributes:
        compiles: The switch for all kernels of the process. A failure of the compiler turns it off.
        function: The code, uncompiled.
        varying: For each of the first arguments, how many of its leading dimensions differ between calls.
    """

    compiles: ClassVar[bool] = False
    _falls_back: ClassVar[bool] = True

    def __init__(self, function: Callable[..., Any], varying: tuple[int, ...]) -> None:
        self.function = function
        self.varying = varying
        self._variants: dict[Hashable, Callable[..., Any]] = {}  # compiled, by what is fixed of the arguments

    @classmethod
    @contextmanager
    def on_trial(cls) -> Iterator[None]:
        """Inside, kernels are compiled, and the compiler's errors are raised. Afterwards they are not compiled."""
        cls.compiles = True
        cls._falls_back = False
        try:
            yield
        finally:
            cls.compiles = False
            cls._falls_back = True

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            if not Kernel.compiles or self._is_tiny(arguments):
                return self.function(*arguments)
            try:
                return self._run_compiled(arguments)
            except Exception as error:
                if not Kernel._falls_back or isinstance(error, torch.OutOfMemoryError):
                    raise
                results = self.function(*arguments)  # which raises if the fault was not the compiler's
                Kernel.compiles = False
                warn_of_fallback("Fused kernels are no longer compiled", f"One failed with {describe(error)}")
                return results

    def _is_tiny(self, arguments: tuple[Any, ...]) -> bool:
        """Whether a varying size is 0 or 1, for which torch would compile separately."""
        for value, dims in zip(arguments, self.varying, strict=False):
            if isinstance(value, Tensor) and min(value.shape[:dims], default=2) < 2:
                return True
        return False

    def _run_compiled(self, arguments: tuple[Any, ...]) -> Any:
        with_dims = list(zip_longest(arguments, self.varying, fillvalue=0))
        variant = tuple(_fixed_part(value, dims) for value, dims in with_dims)
        if variant not in self._variants:
            self._variants[variant] = compiled(_copy(self.function))
        marked = [_marked(value, dims) for value, dims in with_dims]
        return self._variants[variant](*marked)


def kernel(*varying: int) -> Callable[[Callable[..., Any]], Kernel]:
    """A decorator that makes a function a `Kernel`, with these numbers of `varying` dimensions."""
    return lambda function: Kernel(function, varying)


def warn_of_fallback(consequence: str, reason: str) -> None:
    """Logs the `kernels-fallback` warning: what now runs more slowly, and why."""
    message = f"{consequence}, which is slower. {reason.rstrip('.')}."
    fix = "remove the cause, or set `kernels: off` to skip this check."
    logger.warning(str(Finding("kernels-fallback", message, fix, "warning")))


def _fixed_part(value: Any, dims: int) -> Hashable:
    """What compiled code assumes of an argument whose first `dims` dimensions vary."""
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.shape[dims:]
    return value


def _marked(value: Any, dims: int) -> Any:
    """The argument, with its first `dims` dimensions marked for the compiler as varying."""
    if not isinstance(value, Tensor):
        return value
    tensor = value.contiguous().detach()  # of a view, the compiler would also fix the size of its base
    for dim in range(dims):
        mark_varying(tensor, dim)
    return tensor


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with a code object of its own. torch keeps at most eight variants with one, and tries each."""
    return FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
