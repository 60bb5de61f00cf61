"""torch's collectives and process groups, under one name on every release."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from mnlaunch.compat.targets import Target

# torch 2.13 renamed these two, and warns at each call of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# The same goes for this one, which 2.16 has in public.
_TIMEOUT_NAME = "set_timeout" if hasattr(dist, "set_timeout") else "_set_pg_timeout"
_SET_TIMEOUT = Target(f"torch.distributed.distributed_c10d:{_TIMEOUT_NAME}", "timeout group")
_NORMS = Target("torch:_foreach_norm")


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    _SET_TIMEOUT.get()(timedelta(seconds=seconds), group)


def norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each tensor's norm, with one kernel for them all."""
    return torch.stack(_NORMS.get()(tensors))
