"""torch's collectives and process groups, under one name on every release."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from mnlaunch.compat.targets import Target

_WRAPPERS_OF_COLLECTIVES = ("torch.distributed.c10d_logger", "mnlaunch.compat.torch.collectives")

# torch 2.13 renamed these two, and warns at each call of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# The same goes for this one, which 2.16 has in public.
_TIMEOUT_NAME = "set_timeout" if hasattr(dist, "set_timeout") else "_set_pg_timeout"
_SET_TIMEOUT = Target(f"torch.distributed.distributed_c10d:{_TIMEOUT_NAME}", "timeout group")
_NORMS = Target("torch:_foreach_norm")
_DEFAULT_GROUP = Target("torch.distributed.distributed_c10d:_get_default_group", "")


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    _SET_TIMEOUT.get()(timedelta(seconds=seconds), group)


def norms(tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Each tensor's norm, with one kernel for them all. It is computed in `dtype`, if that is given."""
    return torch.stack(_NORMS.get()(tensors, 2, dtype=dtype))


@contextmanager
def watching_default_group(notice: Callable[[str, str], None]) -> Iterator[None]:
    """Inside, each call of torch.distributed that names no group goes to `notice(function, calling file)` first."""
    stock = _DEFAULT_GROUP.get()

    def default_group() -> dist.ProcessGroup:
        function = ""
        frame = inspect.currentframe()
        while frame and (frame := frame.f_back):
            module = frame.f_globals.get("__name__", "")
            is_function_mode = frame.f_code.co_name == "__torch_function__"  # which only passes the call on
            if module in _WRAPPERS_OF_COLLECTIVES or is_function_mode:
                continue
            if not module.startswith("torch."):
                _DEFAULT_GROUP.replace(stock)  # if `notice` raises, torch asks for the group again to log that
                notice(function, frame.f_code.co_filename)
                _DEFAULT_GROUP.replace(default_group)
                break
            function = frame.f_code.co_name
        return stock()

    _DEFAULT_GROUP.replace(default_group)
    try:
        yield
    finally:
        _DEFAULT_GROUP.replace(stock)
