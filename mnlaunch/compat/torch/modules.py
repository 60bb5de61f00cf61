"""The private tables in which an nn.Module keeps its parameters, children and hooks."""

from typing import Any

from torch import nn

from mnlaunch.compat.targets import Target

_INPUT_HOOK_TABLES = ("_forward_pre_hooks", "_backward_hooks")
_CALL_HOOK_TABLES = (*_INPUT_HOOK_TABLES, "_forward_hooks", "_backward_pre_hooks")
_HOOK_TABLES = (
    *_CALL_HOOK_TABLES,
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
Target("torch.nn:Module.__init__", uses=" ".join(("_parameters", "_modules", *_HOOK_TABLES)))


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The module's hooks of each kind, by the ids of their handles and in the order of their calls."""
    return [vars(module)[name] for name in _HOOK_TABLES]


def call_hooks(module: nn.Module) -> list[Any]:
    """The hooks of the module's forward and backward pass."""
    return [hook for name in _CALL_HOOK_TABLES for hook in vars(module)[name].values()]


def input_hooks(module: nn.Module) -> list[Any]:
    """Those among them that are for its inputs, or for their gradients."""
    return [hook for name in _INPUT_HOOK_TABLES for hook in vars(module)[name].values()]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Writing to it runs no hook and no check."""
    return module._parameters


def copy_tables(module: nn.Module) -> None:
    """Gives a module new tables of its parameters and children, so that the old ones stay as they are."""
    for name in ("_parameters", "_modules"):
        vars(module)[name] = dict(vars(module)[name])
