"""accelerate's functions that span all processes. TRL and scripts import them by name, so no subclass reaches them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from mnlaunch.compat.targets import Target

_OPERATIONS = "accelerate.utils.operations"
_GATHER = Target(f"{_OPERATIONS}:_gpu_gather", "tensor")
_GATHER_OBJECT = Target(f"{_OPERATIONS}:_gpu_gather_object", "object")
_REDUCE = Target(f"{_OPERATIONS}:reduce", "tensor reduction scale")
_REDUCE_ALIASES = (Target("accelerate.utils:reduce"), Target("accelerate.accelerator:reduce"))
_SPLIT = Target("accelerate.state:PartialState.split_between_processes", uses="num_processes process_index")
Target(f"{_OPERATIONS}:gather", uses="_gpu_gather")
Target(f"{_OPERATIONS}:gather_object", uses="_gpu_gather_object")


class Processes(Protocol):
    """Some of the processes, with accelerate's operations over them."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def gather(self, tensor: Any) -> Any: ...

    def gather_object(self, object: Any) -> list[Any]: ...

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any: ...


def redirect(current: Callable[[], Processes | None]) -> None:
    """From now on, the functions span the processes that `current()` gives. If it gives None, they span all."""
    if _GATHER.replaced:
        return

    def call(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processes = current()
        function = stock if processes is None else getattr(processes, name)
        return function(*args, **kwargs)

    _GATHER.replace(partial(call, "gather", _GATHER.get()))
    _GATHER_OBJECT.replace(partial(call, "gather_object", _GATHER_OBJECT.get()))
    reduce = partial(call, "reduce", _REDUCE.get())
    for target in (_REDUCE, *_REDUCE_ALIASES):
        target.replace(reduce)

    stock_split = _SPLIT.get()

    @contextmanager
    def split_between_processes(state: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if processes := current():
            state = SimpleNamespace(num_processes=processes.size, process_index=processes.rank, device=state.device)
        with stock_split(state, *args, **kwargs) as own:
            yield own

    _SPLIT.replace(split_between_processes)
