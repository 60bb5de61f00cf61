"""Turns an nn.Linear into one whose weight is quantized, once PEFT has wrapped it and TP has split it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.families.quantization import ONLY_UNDER_LORA
from mnlaunch.families.regions import Unsplittable
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.splits import split_of


class QuantizedWeight(nn.Module, ABC):
    """One rank's shard, in buffers that hold integers: an engine neither casts, shards nor saves those."""

    def keep(self, device: torch.device, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            own = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            self.register_buffer(name, own, persistent=False)

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs], as an nn.Linear's weight."""


class _Fused(QuantizedWeight):
    """A shard of each of the projections that one layer fuses."""

    def __init__(self, parts: list[QuantizedWeight]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([part.dequantize(dtype) for part in self.parts])


# Makes the shard with these outputs and these inputs of a whole weight.
Source = Callable[[slice, slice, torch.device], QuantizedWeight]


def mark(layer: nn.Linear, source: Source) -> None:
    """Until `quantize_shards`, the weight is a stand-in of the right shape that takes no memory."""
    stand_in = torch.zeros((), dtype=layer.weight.dtype).expand(layer.weight.shape)
    layer.weight = nn.Parameter(stand_in, requires_grad=False)
    layer.quantized_source = source
    layer.product = partial(_product, layer)
    layer.forward = partial(_forward, layer)


def check_frozen(model: nn.Module) -> None:
    """The stand-in must never be trained, or read for an adapter's initial values."""
    layers, configs = _marked(model), getattr(model, "peft_config", {}).values()
    if layers and (not configs or any(config.use_dora for config in configs)):
        raise Unsplittable(ONLY_UNDER_LORA)
    for name, layer in layers.items():
        if layer.weight.requires_grad or "modules_to_save" in name:
            raise Unsplittable(f"{name} is quantized, and so cannot be trained itself")
    for config in configs if layers else ():
        if config.init_lora_weights not in (True, False, "gaussian"):
            raise Unsplittable(f"init_lora_weights={config.init_lora_weights} needs weights that are not quantized")


def quantize_shards(model: nn.Module, mesh: Mesh) -> None:
    for layer in _marked(model).values():
        split, extent = split_of(layer.weight), [[slice(0, layer.out_features)], [slice(0, layer.in_features)]]
        if split:
            extent[split.dim] = split.slices(mesh.tp.rank)
        sections, (inputs,) = extent
        parts = [layer.quantized_source(outputs, inputs, mesh.device) for outputs in sections]
        layer.quantized = parts[0] if len(parts) == 1 else _Fused(parts)
        stand_in = layer.weight.data
        del layer.weight, layer.quantized_source
        layer.weight = stand_in  # no longer a parameter, and there for whoever asks its shape


def _marked(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantized_source")}


def _product(layer: nn.Linear, inputs: Tensor) -> Tensor:
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    return _Product.apply(inputs.to(dtype), layer.quantized)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product = _product(layer, inputs)
    return product if layer.bias is None else product + layer.bias


class _Product(torch.autograd.Function):
    """Dequantizes again for the backward pass. Autograd would keep every layer's dequantized weight until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return inputs @ weight.dequantize(inputs.dtype).t()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight.dequantize(gradient.dtype), None
