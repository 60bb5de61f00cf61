"""Switches one tree of modules between its ordinary form and the form that TP, the kernels and the engine gave it.

They all change modules in place: attributes, classes and hooks. Both forms keep the same module objects, since a
script and TRL hold references to them. A switch moves no tensor, and needs no other rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from mnlaunch.compat.torch.modules import hook_tables

_ABSENT = object()
# Hooks are told apart by their package, since DeepSpeed's are removed and added again while it trains.
_SHARDING_PACKAGES = ("mnlaunch.", "deepspeed.", "torch.distributed.")


class Views:
    """The two forms of a model. It starts in the sharded one, which at first equals the ordinary one.

    Whatever was not changed inside `recording` belongs to both: buffers, `training`, the config, a script's hooks.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.is_sharded = True
        configs = [vars(module).get("config") for module in self.modules]
        owners = [*self.modules, *(config for config in configs if isinstance(config, PreTrainedConfig))]
        self._owners = {id(owner): owner for owner in owners}
        self._hook_tables = [table for module in self.modules for table in hook_tables(module)]
        # What the form that is not shown has.
        self._other_attributes: dict[tuple[int, str], Any] = {}
        self._other_classes: dict[nn.Module, type] = {}
        self._sharded_hooks: list[tuple[dict, dict]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Changes inside the block belong to the sharded form alone."""
        assert self.is_sharded
        attributes = {key: dict(vars(owner)) for key, owner in self._owners.items()}
        classes = {module: type(module) for module in self.modules}
        yield
        for key, before in attributes.items():
            after = vars(self._owners[key])
            for name in (before.keys() | after.keys()) - {"training"}:
                if before.get(name, _ABSENT) is not after.get(name, _ABSENT):
                    self._other_attributes.setdefault((key, name), before.get(name, _ABSENT))
        for module, kind in classes.items():
            if type(module) is not kind:
                self._other_classes.setdefault(module, kind)

    def set_ordinary_class(self, module: nn.Module, kind: type) -> None:
        """Gives a module another class in the ordinary form."""
        assert self.is_sharded
        self._other_classes[module] = kind

    def show(self, sharded: bool) -> None:
        """Puts the model into one form."""
        if sharded == self.is_sharded:
            return
        self.is_sharded = sharded
        for (key, name), value in self._other_attributes.items():
            attributes = vars(self._owners[key])
            self._other_attributes[key, name] = attributes.get(name, _ABSENT)
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
        for module, kind in self._other_classes.items():
            self._other_classes[module] = type(module)
            module.__class__ = kind
        if sharded:
            self._restore_hooks()
        else:
            self._hide_hooks()

    @contextmanager
    def showing(self, sharded: bool) -> Iterator[None]:
        """`show`, for the time of a block."""
        before = self.is_sharded
        self.show(sharded)
        try:
            yield
        finally:
            self.show(before)

    def _hide_hooks(self) -> None:
        self._sharded_hooks = []
        for table in self._hook_tables:
            hidden = [key for key, hook in table.items() if _is_for_sharding(hook)]
            if hidden:
                self._sharded_hooks.append((table, dict(table)))
            for key in hidden:
                del table[key]

    def _restore_hooks(self) -> None:
        """Puts them back in their old order. The script may have added or removed hooks of its own meanwhile."""
        for table, before in self._sharded_hooks:
            kept = {key: hook for key, hook in before.items() if key in table or _is_for_sharding(hook)}
            hooks = kept | table
            table.clear()
            table.update(hooks)


def _is_for_sharding(hook: object) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith(_SHARDING_PACKAGES)
