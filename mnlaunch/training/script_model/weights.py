"""Pairs each of a script's parameters with the one that the engine trains, and fills the first from the second."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from mnlaunch.compat.torch.fsdp import accumulation_hooks, gradient_hooks
from mnlaunch.compat.torch.modules import copy_tables, parameter_table
from mnlaunch.compat.transformers.experts import take_unfused
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.model.quantized.linear import is_marked
from mnlaunch.training.script_model import placeholders
from mnlaunch.training.script_model.node_memory import bytes_of, share_on_nodes


@dataclass(eq=False)
class Weight:
    """One weight of a script's model.

    Attributes:
        own: The parameter in the ordinary form. It is a placeholder unless it has been filled.
        places: The modules that have it, each with its name there. A tied weight has several.
        loaded_dtype: What it had before the engine took it.
        quantized: For a quantized weight, which cannot be gathered, the parameter that the model came with.
        gathered: Its full values, once this rank has asked for them.
        checksum: Of the values that it was filled with.
        line: Of the script, where it was first used since then.
    """

    name: str
    own: nn.Parameter
    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    loaded_dtype: torch.dtype
    quantized: nn.Parameter | None = None
    gathered: Tensor | None = None
    checksum: int | None = None
    line: int | None = None

    @property
    def working(self) -> nn.Parameter:
        """The engine's parameter. The model must be in its sharded form."""
        module, name = self.places[0]
        return parameter_table(module)[name]

    @property
    def is_edited(self) -> bool:
        return self.checksum is not None and checksum(self.own) != self.checksum


def checksum(tensor: Tensor) -> int:
    """torch's own count of a tensor's edits would miss those through `.data`."""
    return xxhash.xxh3_64_intdigest(bytes_of(tensor))


def separate_weights(model: nn.Module, engine: ShardingEngine) -> list[Weight]:
    """Gives the model new parameters for the engine to take, so that the script's own never become shards."""
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((module, name))

    weights = []
    working = []
    for name, parameter in model.named_parameters():
        is_packed = type(parameter) is not nn.Parameter  # such as bitsandbytes' Params4bit
        if is_packed and not engine.shards_weights:
            continue  # it is frozen and full, so both forms have it
        shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))
        weight = Weight(name, parameter, places[parameter], shape, parameter.dtype)
        first_module, first_name = weight.places[0]
        if is_packed or (first_name == "weight" and is_marked(first_module)):
            weight.quantized = parameter

        is_engines_already = is_packed or hasattr(parameter, "ds_id")  # ZeRO-3 has sharded it while it was loaded
        working.append(parameter if is_engines_already else _twin(parameter, parameter.data, vars(parameter)))
        if is_engines_already or weight.quantized is not None:
            weight.own = _twin(parameter, placeholders.without_values(shape, parameter.dtype, parameter.device), {})
            put(weight.own, weight.places)
        else:  # the engine frees each weight as it takes it, and no other reference may keep it
            take_unfused(parameter)
            parameter.data = placeholders.without_values(shape, parameter.dtype, parameter.device)
        weights.append(weight)

    for module in model.modules():
        copy_tables(module)
    for weight, parameter in zip(weights, working, strict=True):
        put(parameter, weight.places)
    return weights


def put(parameter: nn.Parameter, places: list[tuple[nn.Module, str]]) -> None:
    for module, name in places:
        parameter_table(module)[name] = parameter


def _twin(parameter: nn.Parameter, data: Tensor, attributes: dict) -> nn.Parameter:
    twin = nn.Parameter(data, parameter.requires_grad)
    vars(twin).update(attributes)
    if parameter.requires_grad:
        for hook in gradient_hooks(parameter):
            twin.register_hook(hook)
    return twin


def empty_weight(
    weight: Weight, engine: ShardingEngine, on_use: placeholders.OnUse, on_gradient: Callable[[], None]
) -> None:
    """Makes the script's parameter a placeholder. The model must be in its sharded form."""
    dtype = weight.loaded_dtype
    device = engine.mesh.device
    if weight.quantized is None:
        dtype = engine.dtype_for_script(weight.working, weight.loaded_dtype)
    if not engine.shards_weights:
        device = weight.working.device
    placeholders.empty(weight.own, placeholders.without_values(weight.shape, dtype, device), on_use, on_gradient)
    weight.gathered = weight.checksum = weight.line = None


def gather_weights(
    weights: list[Weight], model: nn.Module, engine: ShardingEngine, ranks: Collection[int], fallback: Path
) -> None:
    """A collective that sets `gathered` on these ranks. The model must be in its sharded form.

    Where the engine shards no weights, it is no collective, and they share the engine's memory.
    """
    if not engine.shards_weights:
        for weight in weights:
            weight.gathered = weight.working.data
        return
    dtypes = [engine.dtype_for_script(weight.working, weight.loaded_dtype) for weight in weights]
    size = sum(weight.shape.numel() * dtype.itemsize for weight, dtype in zip(weights, dtypes, strict=True))

    def full_tensors() -> Iterator[Tensor]:
        for weight, dtype in zip(weights, dtypes, strict=True):
            yield engine.full_parameter(weight.working, dtype)

    with torch.inference_mode(False), torch.no_grad(), engine.holding_only_shards(model):
        shared = share_on_nodes(full_tensors(), size, engine.mesh, ranks, fallback)
    for weight, tensor in zip(weights, shared, strict=False):
        if weight.gathered is None:
            weight.gathered = tensor


def structure(model: nn.Module) -> list[tuple]:
    """Everything about the ordinary form, other than values, that the engine has built on."""
    modules: list[tuple] = [(name, id(module)) for name, module in model.named_modules()]
    parameters = [
        (name, id(each), each.shape, each.dtype, each.requires_grad, gradient_hooks(each), accumulation_hooks(each))
        for name, each in model.named_parameters(remove_duplicate=False)
    ]
    return modules + parameters
