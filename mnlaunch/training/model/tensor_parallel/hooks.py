"""How TP attaches to a module. Liger, hub kernels and torch.compile replace `forward`, and leave hooks alone.

No compiler traces into these hooks, so a compiled graph never holds a collective.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Keywords = dict[str, Any]


def before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Changes the module's first argument."""
    before_call(module, lambda args, kwargs: ((change(args[0]), *args[1:]), kwargs))


def before_call(module: nn.Module, change: Callable[[tuple, Keywords], tuple[tuple, Keywords] | None]) -> None:
    def hook(_module: nn.Module, args: tuple, kwargs: Keywords) -> tuple[tuple, Keywords] | None:
        return change(args, kwargs)

    module.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)


def after(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Changes the module's result, or the first of its results, before any other hook sees it."""

    def hook(_module: nn.Module, _args: tuple, outputs: Tensor | tuple) -> Tensor | tuple:
        return (change(outputs[0]), *outputs[1:]) if isinstance(outputs, tuple) else change(outputs)

    module.register_forward_hook(torch.compiler.disable(hook), prepend=True)


def on_entry(module: nn.Module, action: Callable[[], None]) -> None:
    before_call(module, lambda _args, _kwargs: action())


def on_exit(module: nn.Module, action: Callable[[], object]) -> None:
    """Also after an exception, which is how activation checkpointing cuts a recomputation short."""

    def hook(*_: object) -> None:
        action()

    module.register_forward_hook(torch.compiler.disable(hook), always_call=True)


def has_class_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is type(module).forward


def pin_forwards(model: nn.Module, pinned: list[nn.Module]) -> None:
    """For modules whose present `forward` alone is right for their shards: the caller puts it back before each use."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for module in pinned:
        caller = parents[module]
        while isinstance(caller, nn.ModuleDict | nn.ModuleList):
            caller = parents[caller]
        on_entry(caller, _restorer(module))


def _restorer(module: nn.Module) -> Callable[[], None]:
    forward = module.forward
    return lambda: vars(module).update(forward=forward)
