"""Private names of torch's compiler, and the options that differ between its releases."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mnlaunch.compat.targets import Target

Target("torch._dynamo:maybe_mark_dynamic", "t index")

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # for these few kernels, each rank would start a pool of up to 32 processes
    "triton.mix_order_reduction": False,  # it is chosen by the number of tokens, and so would compile again
    "deterministic": True,  # TP peers then pick the same reductions, and their copies of an activation stay equal
}
# Releases without `deterministic` time several ways to reduce on each rank, unless they are left only one.
_NO_TUNING = {"triton.autotune_pointwise": False, "dynamic_scale_rblock": False}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function as one graph, or raises. The first call fixes each size that is not marked as varying."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=inductor_options())


def inductor_options() -> dict[str, Any]:
    """The options that kernels are compiled with, of those that this release of torch has."""
    known = torch._inductor.list_options()
    wanted = dict(_OPTIONS)
    if "deterministic" not in known:
        wanted |= _NO_TUNING
    return {name: value for name, value in wanted.items() if name in known}


def mark_varying(tensor: Tensor, dim: int) -> None:
    """Tells the compiler that this dimension of an argument differs between calls."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
