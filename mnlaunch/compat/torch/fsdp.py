"""Private names and version differences of torch's FSDP2."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mnlaunch.compat import cpu
from mnlaunch.compat.targets import Target

_STATES = Target("torch.distributed._composable_state:_module_state_mapping")
Target("torch:Tensor.register_hook", "hook", uses="_backward_hooks")
Target("torch:Tensor.register_post_accumulate_grad_hook", "hook", uses="_post_accumulate_grad_hooks")
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"
Target("torch.distributed.fsdp:FSDPModule._get_fsdp_state", "")
Target(f"{_FULLY_SHARD}._fsdp_param_group:FSDPParamGroup.post_backward", uses="fsdp_params reduce_grads")
Target(f"{_FULLY_SHARD}._fsdp_param:FSDPParam.init_unsharded_param", uses="_unsharded_param")


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has been given."""
    return list((parameter._backward_hooks or {}).values())


def accumulation_hooks(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    """What `register_post_accumulate_grad_hook` has been given."""
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def forget_states(model: nn.Module) -> None:
    """Takes a model's modules out of FSDP2's registry, which would refuse to shard them a second time."""
    states = _STATES.get()
    for module in model.modules():
        states.pop(module, None)


def keep_identity(model: nn.Module, dtype: torch.dtype) -> None:
    """Gives a sharded model back its class's name, and makes it report `dtype`.

    `fully_shard` renames the class, and transformers tells by that name whether to shift the labels. The dtype is what
    a saved config states, and would otherwise be that of the fp32 shards.
    """
    sharded = type(model)
    original = sharded.__bases__[-1]
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "dtype": dtype}
    model.__class__ = type(original.__name__, sharded.__bases__, {**vars(sharded), **names})


def add_up_in_fp32(unit: FSDPModule) -> None:
    """Keeps the sums of a unit's unreduced 16-bit gradients in fp32, and rounds them once, to be reduced in 16 bits.

    FSDP2 has one dtype for both: it would either round after each micro-batch, or send twice the bytes.
    """
    state: Any = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        group.post_backward = partial(_add_up_first, group, {}, group.post_backward)


@torch.no_grad()
def _add_up_first(group: Any, sums: dict[Any, Tensor], post_backward: Callable[..., None], *args: Any) -> None:
    for held in group.fsdp_params:
        gathered = getattr(held, "_unsharded_param", None)  # None until the unit has run
        if gathered is None or gathered.dtype == torch.float32:
            continue
        if gathered.grad is not None and held in sums:
            sums[held] += gathered.grad
            gathered.grad = None
        elif gathered.grad is not None and not group.reduce_grads:
            sums[held] = gathered.grad.float()
            gathered.grad = None
        if group.reduce_grads and held in sums:
            gathered.grad = sums.pop(held).to(gathered.dtype)
    post_backward(*args)


def reduce_over_gloo(module: FSDPModule) -> None:
    """gloo cannot average, and its reduce-scatter is an all-reduce. torch 2.8 cannot be given another."""
    module.set_force_sum_reduction_for_comms(True)
    if hasattr(module, "set_custom_reduce_scatter"):
        module.set_custom_reduce_scatter(cast(Any, _AllToAllReduceScatter()))


class _AllToAllReduceScatter:
    """FSDP2's `ReduceScatter`, which cannot be the base class, since torch 2.8 lacks it."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> dist.Work | None:
        return cpu.reduce_scatter(output_tensor, input_tensor, op, group, async_op)
