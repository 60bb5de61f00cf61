"""torch.distributed's store, and a way to run code before a script's collectives."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from mnlaunch.compat.targets import Target

_DEFAULT_STORE = Target("torch.distributed.distributed_c10d:_get_default_store", "")
_COLLECTIVES = (
    *("barrier", "broadcast", "all_reduce", "reduce", "gather", "all_gather", "all_gather_into_tensor"),
    *("all_gather_single", "broadcast_object_list", "gather_object", "all_gather_object"),
    *("monitored_barrier", "scatter", "scatter_object_list", "all_to_all_single"),
)


def default_store() -> dist.Store:
    """The key-value store through which the ranks found each other."""
    return _DEFAULT_STORE.get()()


def watch_world(before_collective: Callable[[], None], workers: dist.ProcessGroup | None) -> Callable[[], None]:
    """Calls `before_collective` before each collective that all ranks make, and puts off the end of the process group.

    Args:
        workers: Under TP, the group to which accelerate's collectives go. Each rank then makes them in its own.

    Returns:
        A function that undoes this, and destroys the process group if that was asked for meanwhile.
    """
    names = [name for name in (*_COLLECTIVES, "destroy_process_group") if hasattr(dist, name)]
    stock = {name: getattr(dist, name) for name in names}
    is_destroyed = False

    def watched(name: str) -> Callable[..., Any]:
        function = stock[name]
        position = list(inspect.signature(function).parameters).index("group")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_destroyed
            group = args[position] if len(args) > position else kwargs.get("group")
            is_world = group is None or group is dist.group.WORLD
            if name != "destroy_process_group" and (is_world or group is workers):
                before_collective()
            elif is_world:
                is_destroyed = True
                return None
            return function(*args, **kwargs)

        return call

    def undo() -> None:
        vars(dist).update(stock)
        if is_destroyed:
            dist.destroy_process_group()

    vars(dist).update({name: watched(name) for name in names})
    return undo
