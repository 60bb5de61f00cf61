"""How TP attaches to a module. Liger, hub kernels and torch.compile replace `forward`, and leave hooks alone.

No compiler traces into these hooks, so a compiled graph never holds a collective.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Keywords = dict[str, Any]


def before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Changes the module's first argument in each call."""

    def change_first(args: tuple, kwargs: Keywords) -> tuple[tuple, Keywords]:
        return (change(args[0]), *args[1:]), kwargs

    before_call(module, change_first)


def before_call(module: nn.Module, change: Callable[[tuple, Keywords], tuple[tuple, Keywords] | None]) -> None:
    """Gives `change` the arguments of each call. It returns new ones, or None to keep them."""

    def hook(_module: nn.Module, args: tuple, kwargs: Keywords) -> tuple[tuple, Keywords] | None:
        return change(args, kwargs)

    module.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)


def after(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Changes the module's result, or the first of its results, before any other hook sees it."""

    def hook(_module: nn.Module, _args: tuple, outputs: Tensor | tuple) -> Tensor | tuple:
        if isinstance(outputs, tuple):
            return (change(outputs[0]), *outputs[1:])
        return change(outputs)

    module.register_forward_hook(torch.compiler.disable(hook), prepend=True)


def on_entry(module: nn.Module, action: Callable[[], None]) -> None:
    """Runs `action` before each call."""
    before_call(module, lambda _args, _kwargs: action())


def on_exit(module: nn.Module, action: Callable[[], object]) -> None:
    """Runs `action` after each call, even one that raises: that is how checkpointing cuts a recomputation short."""

    def hook(*_: object) -> None:
        action()

    module.register_forward_hook(torch.compiler.disable(hook), always_call=True)


def has_class_forward(module: nn.Module) -> bool:
    """Whether the module still runs its class's `forward`, and not one that was set on it."""
    return getattr(module.forward, "__func__", None) is type(module).forward


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives this one module another `forward`."""
    vars(module)["forward"] = forward


def pin_forwards(model: nn.Module, pinned: list[nn.Module]) -> None:
    """Protects modules whose present `forward` alone is right for their shards.

    A kernel library may replace it at any time, so the module that calls each one puts it back first.
    """
    parents: dict[nn.Module, nn.Module] = {}
    for parent in model.modules():
        parents.update(dict.fromkeys(parent.children(), parent))
    for module in pinned:
        caller = parents[module]
        while isinstance(caller, nn.ModuleDict | nn.ModuleList):  # containers are never called
            caller = parents[caller]
        on_entry(caller, partial(set_forward, module, module.forward))
