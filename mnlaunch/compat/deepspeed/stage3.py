"""ZeRO-3's own gathering of weights, and how mnlaunch takes it over."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3, zero3_linear_wrap
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, free_param
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mnlaunch.compat.targets import Target

_OFFLOAD = "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
Target(f"{_OFFLOAD}._remove_module_hooks", "", uses="forward_hooks backward_hooks fwd_pre_hook")
Target(f"{_OFFLOAD}._register_deepspeed_module", "module")
Target(f"{_OFFLOAD}.empty_partition_cache", "", uses="partition_all_parameters")
Target(f"{_STAGE_3}._partition_all_parameters")
Target(f"{_STAGE_3}.checkpoint_event_prologue", "")
Target(f"{_STAGE_3}.checkpoint_event_epilogue", "", uses="persistent_parameters")
Target("deepspeed.runtime.zero.linear:LinearFunctionForZeroStage3.setup_context", "ctx inputs output")
Target("torch._C._nn:linear")
_REUSE_DISTANCE = "_PartitionedParameterCoordinator__max_reuse_dist_in_numel"
Target(
    "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator.__init__",
    uses=_REUSE_DISTANCE,
)


class Gatherer(Protocol):
    """What gathers a model's weights in ZeRO-3's place."""

    def add_hooks(self) -> list[RemovableHandle]: ...

    def gather_all(self) -> None: ...

    def release(self, parameters: Iterable[nn.Parameter]) -> None: ...


def is_missing(parameter: Any) -> bool:
    """Whether the rank holds only its shard of a parameter."""
    return parameter.ds_status is ZeroParamStatus.NOT_AVAILABLE


def set_gathered(parameter: Any, padded: Tensor) -> None:
    """Gives a parameter its full weight, from all ranks' shards end to end."""
    parameter.data = padded[: parameter.ds_numel].view(parameter.ds_shape)
    parameter.ds_status = ZeroParamStatus.AVAILABLE


def drop_gathered(parameter: nn.Parameter) -> None:
    """Leaves a parameter with only its shard."""
    if not is_missing(parameter):
        free_param(parameter)


def _offload_of(engine: DeepSpeedEngine) -> Any:
    """What hooks the modules. An engine that only runs forward has it in place of an optimizer."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)


def _remove_hooks(offload: Any) -> None:
    for hook in (*offload.forward_hooks, *offload.backward_hooks):
        hook.remove()
    offload.forward_hooks = []
    offload.backward_hooks = []


def hand_gathering_to(gatherer: Gatherer, engine: DeepSpeedEngine) -> None:
    """Removes ZeRO-3's four hooks on each module, and routes what frees the weights to `gatherer`."""
    offload = _offload_of(engine)
    optimizer = engine.optimizer

    def add_hooks(_model: nn.Module) -> None:
        offload.forward_hooks += gatherer.add_hooks()

    def release_all() -> None:
        gatherer.release(engine.module.parameters())

    _remove_hooks(offload)
    offload.fwd_pre_hook.remove()
    offload.persistent_parameters.clear()  # after each step it would gather them, with a collective for each
    offload.partition_all_parameters = release_all
    offload._register_deepspeed_module = add_hooks  # TRL removes the hooks while it generates, and then calls this
    add_hooks(engine.module)
    for parameter in engine.module.parameters():
        parameter.ds_persist = True
    if optimizer is offload:
        return

    trained = [parameter for group in optimizer.fp16_groups for parameter in group]
    optimizer._partition_all_parameters = lambda: gatherer.release(trained)  # a step changes no frozen weight
    optimizer.checkpoint_event_prologue = release_all
    backward: Callable[..., Tensor] = engine.backward

    def backward_with_weights(*args: Any, **kwargs: Any) -> Tensor:
        gatherer.gather_all()  # a script's `GatheredParameters` may have freed some since the forward pass
        return backward(*args, **kwargs)

    engine.backward = backward_with_weights


def gather_by_layer(engine: DeepSpeedEngine, layers: list[nn.Module]) -> None:
    """Makes ZeRO-3 gather and free each of these layers as one, with no hooks on the modules inside.

    They become its leaf modules only now that each gradient has a hook of its own. A leaf's one hook for all its
    gradients fires too early if the input needs no gradient.
    """
    offload = _offload_of(engine)
    layers = [layer for layer in layers if not z3_leaf_module(layer)]
    if not layers:
        return
    for layer in layers:
        set_z3_leaf_module(layer, True)
    _remove_hooks(offload)
    offload._register_deepspeed_module(engine.module)
    # It counts a leaf's way to its next use only up to the start of the backward pass, which is half of it.
    coordinator = offload.get_param_coordinator()
    setattr(coordinator, _REUSE_DISTANCE, getattr(coordinator, _REUSE_DISTANCE) // 2)
    destroy = offload.destroy

    def destroy_and_unmark() -> None:
        destroy()
        for layer in layers:
            set_z3_leaf_module(layer, False)
            for parameter in layer.parameters():
                vars(parameter).pop("ds_z3_leaf_module", None)

    offload.destroy = destroy_and_unmark


def speed_up_linear() -> None:
    """ZeRO-3 replaces torch's `linear` with a function in Python, which only weights that it frees have need of."""
    if torch.nn.functional.linear is zero3_linear_wrap:
        torch.nn.functional.linear = _linear


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if getattr(weight, "ds_persist", True):
        return torch._C._nn.linear(input, weight, bias)
    return _LinearOfFreedWeight.apply(input, weight, bias)


class _LinearOfFreedWeight(torch.autograd.Function):
    """DeepSpeed's function, without the `setup_context` for which torch inspects its signature at every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor | None) -> Tensor:
        output = LinearFunctionForZeroStage3.forward(*inputs)
        LinearFunctionForZeroStage3.setup_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return LinearFunctionForZeroStage3.backward(ctx, gradient)
