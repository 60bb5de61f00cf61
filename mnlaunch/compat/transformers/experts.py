"""Patches and private names of transformers' mixtures of experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.compat.targets import Target

Target("transformers.integrations.moe:_grouped_mm", "input weight offs")
_CONVERT = Target("transformers.core_model_loading:WeightConverter.convert", "layer_name", uses="materialize_tensors")
Target("transformers.integrations.moe:use_experts_implementation", uses="_apply_gate is_transposed has_bias")

_STACK, _CONCATENATE = ("MergeModulelist", 0), ("Concatenate", 1)


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """transformers knows which devices and releases of torch have the kernel, and loops on the others."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, matrices, ends)


def activation(experts: nn.Module, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


@contextmanager
def experts_left_unfused() -> Iterator[None]:
    """`from_pretrained` would copy a checkpoint's per-expert matrices into one tensor a layer, on every rank.

    Inside, such a parameter is a stand-in that takes no memory. Its `unfused` has each expert's memory-mapped
    matrices, to be concatenated. It reads as NaN, so that it cannot be trained on by mistake.
    """
    stock = _CONVERT.get()

    def convert(converter: Any, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([_STACK], [_STACK, _CONCATENATE]) or kwargs.get("hf_quantizer"):
            return stock(converter, layer_name, *args, **kwargs)
        stored = converter.materialize_tensors()
        projections = [stored.get(pattern, []) for pattern in converter.source_patterns]
        if len({(len(each), matrix.shape) for each in projections for matrix in each}) != 1 or not all(projections):
            converter.collected_tensors.update(stored)  # an incomplete checkpoint, which transformers reports
            return stock(converter, layer_name, *args, **kwargs)
        first = projections[0][0]
        shape = (len(projections[0]), len(first) * len(projections), *first.shape[1:])
        stand_in = nn.Parameter(first.new_full((), torch.nan).expand(shape))
        stand_in.unfused = list(zip(*projections, strict=True))
        return {layer_name: stand_in}

    _CONVERT.replace(convert)
    try:
        yield
    finally:
        _CONVERT.replace(stock)
