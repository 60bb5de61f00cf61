"""Parameters that have a weight's shape and no values, and get them when they are first used."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

# Gives a placeholder its values, or raises. It returns the tensor to compute with.
OnUse = Callable[[nn.Parameter], Tensor]

# The attributes and methods of a tensor that say the same of a placeholder as of the weight.
SIZES = ("shape", "size", "ndim", "dim", "numel", "nelement", "nbytes", "__len__")
WITHOUT_VALUES = frozenset(
    {
        *SIZES,
        *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "is_quantized"),
        *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested"),
        *("requires_grad", "requires_grad_", "is_leaf", "retains_grad", "grad_fn"),
        *("register_hook", "_backward_hooks", "__hash__"),
        *("register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"),
    }
)


class Placeholder(nn.Parameter):
    """The class that a script's parameter has while the engine holds its weight.

    Attributes:
        on_use: What to call before its values are used.
        on_gradient: What to call before its gradient is used.
    """

    on_use: OnUse
    on_gradient: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(function)
        if name == "grad":
            args[0].on_gradient()
        if name == "grad" or name in WITHOUT_VALUES:
            return nn.Parameter.__torch_function__(function, types, args, kwargs)
        args, kwargs = recursively_apply(_use, (args, kwargs), test_type=is_placeholder)
        return nn.Parameter.__torch_function__(function, types, args, kwargs)

    def __deepcopy__(self, memo: dict) -> Any:
        return _use(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _use(self).__reduce_ex__(protocol)


def operation_name(function: Any) -> str:
    """The name of the function, method or attribute for which torch has called `__torch_function__`."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", name)
    return name


def is_placeholder(value: object) -> bool:
    return type(value) is Placeholder


def _use(placeholder: Placeholder) -> Tensor:
    return placeholder.on_use(placeholder)


def without_values(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes no memory. It holds NaN, so that code which gets past `Placeholder` cannot look right."""
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def empty(parameter: nn.Parameter, data: Tensor, on_use: OnUse, on_gradient: Callable[[], None]) -> None:
    """Makes a parameter a placeholder, in place. `data` is from `without_values`."""
    fill(parameter, data)
    vars(parameter).update(on_use=on_use, on_gradient=on_gradient)
    parameter.__class__ = Placeholder


def fill(parameter: nn.Parameter, data: Tensor) -> None:
    """Makes a placeholder an ordinary parameter, in place."""
    parameter.__class__ = nn.Parameter
    vars(parameter).pop("on_use", None)
    vars(parameter).pop("on_gradient", None)
    parameter.grad = None
    parameter.data = data
