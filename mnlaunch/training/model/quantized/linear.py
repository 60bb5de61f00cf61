"""Turns an nn.Linear into one whose weight is quantized, in two steps.

Loading calls `mark` on each such layer. Once PEFT has wrapped the layer and TP has split it, `quantize_shards` reads
this rank's shard.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.quantization import ONLY_UNDER_LORA
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.autocast import compute_dtype
from mnlaunch.training.model.tensor_parallel.hooks import set_forward
from mnlaunch.training.model.tensor_parallel.splits import split_of


class QuantizedWeight(nn.Module, ABC):
    """One rank's shard of a weight, in buffers that hold integers: an engine neither casts, shards nor saves those."""

    def keep(self, device: torch.device, **tensors: Tensor) -> None:
        """Copies the tensors to `device`, as buffers under their keywords."""
        for name, tensor in tensors.items():
            own = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            self.register_buffer(name, own, persistent=False)

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The shard as [outputs, inputs], like an nn.Linear's weight."""


class _Fused(QuantizedWeight):
    """A shard of each of the projections that one layer fuses."""

    def __init__(self, parts: list[QuantizedWeight]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([part.dequantize(dtype) for part in self.parts])


# Makes the shard with these outputs and these inputs of a full weight, on this device.
ShardReader = Callable[[slice, slice, torch.device], QuantizedWeight]


def mark(layer: nn.Linear, reader: ShardReader) -> None:
    """Marks a layer as quantized. Until `quantize_shards`, its weight is a placeholder that takes no memory."""
    placeholder = torch.zeros((), dtype=layer.weight.dtype).expand(layer.weight.shape)
    layer.weight = nn.Parameter(placeholder, requires_grad=False)
    vars(layer)["quantized_source"] = reader
    set_forward(layer, partial(_forward, layer))


def check_frozen(model: nn.Module) -> None:
    """Raises Unsplittable if a placeholder would be trained, or read for an adapter's initial values."""
    layers = _marked(model)
    if not layers:
        return
    configs = getattr(model, "peft_config", {}).values()
    if not configs or any(config.use_dora for config in configs):
        raise Unsplittable(ONLY_UNDER_LORA)
    for name, layer in layers.items():
        if layer.weight.requires_grad or "modules_to_save" in name:
            raise Unsplittable(f"{name} is quantized, and so cannot be trained itself")
    for config in configs:
        if config.init_lora_weights not in (True, False, "gaussian"):
            raise Unsplittable(f"init_lora_weights={config.init_lora_weights} needs weights that are not quantized")


def quantize_shards(model: nn.Module, mesh: Mesh) -> None:
    """Reads this rank's shard of each marked layer onto its device, as the layer's child `quantized`."""
    for layer in _marked(model).values():
        read = vars(layer).pop("quantized_source")
        split = split_of(layer.weight)
        fused_outputs = [slice(0, layer.out_features)]
        inputs = slice(0, layer.in_features)
        if split and split.dim == 0:
            fused_outputs = split.slices(mesh.tp.rank)
        elif split:
            (inputs,) = split.slices(mesh.tp.rank)
        parts = [read(outputs, inputs, mesh.device) for outputs in fused_outputs]
        layer.quantized = parts[0] if len(parts) == 1 else _Fused(parts)
        placeholder = layer.weight.data
        del layer.weight
        vars(layer)["weight"] = placeholder  # no longer a parameter, and there for whoever asks its shape


def is_marked(layer: nn.Module) -> bool:
    """Whether a layer waits for `quantize_shards`."""
    return "quantized_source" in vars(layer)


def is_quantized(layer: nn.Module) -> bool:
    """Whether `quantize_shards` has given this layer a quantized weight."""
    return hasattr(layer, "quantized")


def quantized_product(layer: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs of a quantized layer, without its bias."""
    return _Product.apply(inputs.to(compute_dtype(inputs)), layer.quantized)


def _marked(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers that wait for `quantize_shards`, by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and is_marked(layer)}


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    product = quantized_product(layer, inputs)
    return product if layer.bias is None else product + layer.bias


class _Product(torch.autograd.Function):
    """A product that dequantizes again for the backward pass. Autograd would keep every layer's weight until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return inputs @ weight.dequantize(inputs.dtype).t()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight.dequantize(gradient.dtype), None
