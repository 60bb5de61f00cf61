"""Finds a model's layers: the units whose weights an engine gathers together."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The modules that are gathered one by one. One that shares a parameter with another stays with the root."""
    uses = _uses(model)
    layers = []
    for layer in dict.fromkeys(_list_members(model)):
        own_uses = _uses(layer)
        if own_uses and all(count == uses[key] for key, count in own_uses.items()):
            layers.append(layer)
    return layers


def _list_members(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of ModuleLists that have a forward of their own."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _list_members(child)


def _uses(module: nn.Module) -> Counter[int]:
    """Under how many names the module has each parameter, by its id."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
