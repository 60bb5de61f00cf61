"""Patches and private names of transformers' mixtures of experts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mnlaunch.compat.targets import Target

_MOE = "transformers.integrations.moe"
_GROUPED_MM = Target(f"{_MOE}:_grouped_mm", "input weight offs")
_HAS_KERNEL = Target(f"{_MOE}:_can_use_grouped_mm", "input weight offs")
_CONVERT = Target("transformers.core_model_loading:WeightConverter.convert", "layer_name", uses="materialize_tensors")
Target(f"{_MOE}:_grouped_linear", uses="_grouped_mm")
Target(f"{_MOE}:use_experts_implementation", uses="_apply_gate is_transposed has_bias")
Target("torch:_grouped_mm")

ALIGNMENT = 16  # bytes: torch's grouped kernel needs each matrix, and each of its rows, to start at a multiple

_LARGE = 1 << 28  # elements, which no buffer of a model has

# The conversions that fuse a checkpoint's experts, as each step's class and dimension.
_STACK = ("MergeModulelist", 0)
_CONCATENATE = ("Concatenate", 1)


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of consecutive rows by its own matrix, wherever the operands lie in memory.

    ZeRO keeps parameters as views into flat buffers, at any offset, and on a GPU torch's kernel refuses an operand that
    is not aligned. Such an operand is copied for the one product that reads it, in the forward and the backward pass.

    Args:
        rows: [rows, inputs], sorted by group.
        matrices: [groups, inputs, outputs].
        ends: [groups] of int32: the row at which each group ends.
    """
    stock, has_kernel = _stock_functions()
    if not has_kernel(rows, matrices, ends):
        return stock(rows, matrices, ends)  # a loop of ordinary products
    return _AlignedProduct.apply(rows.to(matrices.dtype), matrices, ends)


@cache
def align_grouped_products() -> None:
    """Makes transformers' own experts, which run wherever TP does not split them, multiply with `grouped_mm` above."""
    _stock_functions()  # before one of them is replaced

    def aligned_grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        return grouped_mm(input, weight, offs)

    # A compiled graph cannot branch on an address.
    _GROUPED_MM.replace(torch.compiler.disable(aligned_grouped_mm))


@cache
def _stock_functions() -> tuple[Callable[..., Tensor], Callable[..., bool]]:
    """transformers' grouped product, and its test of whether this device and release of torch have the kernel."""
    return _GROUPED_MM.get(), _HAS_KERNEL.get()


class _AlignedProduct(torch.autograd.Function):
    """torch's grouped product and its gradients, on aligned operands.

    Aligning before torch's own function would not do. Autograd would keep each layer's copy until the backward pass,
    and ZeRO-3 gathers a weight again for that pass, at another address.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        trains_matrices = ctx.needs_input_grad[1]
        ctx.save_for_backward(rows if trains_matrices else None, matrices, ends)
        return torch._grouped_mm(_aligned_rows(rows), _aligned_matrices(matrices), offs=ends)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, matrices, ends = ctx.saved_tensors
        d_outputs = _aligned_rows(d_outputs)
        d_rows = d_matrices = None
        if ctx.needs_input_grad[0]:
            d_rows = torch._grouped_mm(d_outputs, _aligned_matrices(matrices).mT, offs=ends)
        if ctx.needs_input_grad[1]:
            rows = _aligned_rows(rows)
            # The gradient gets the weight's own layout, so that it is accumulated without a copy.
            if _is_column_major(matrices):
                d_matrices = torch._grouped_mm(d_outputs.mT, rows, offs=ends).mT
            else:
                d_matrices = torch._grouped_mm(rows.mT, d_outputs, offs=ends)
        return d_rows, d_matrices, None


def _is_column_major(matrices: Tensor) -> bool:
    return matrices.stride(-2) == 1 and matrices.stride(-1) != 1


def _aligned_matrices(matrices: Tensor) -> Tensor:
    """The kernel takes these in either layout, so a copy keeps the one that they have."""
    if _is_column_major(matrices):
        return _aligned_rows(matrices.mT).mT
    return _aligned_rows(matrices)


def _aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if each of its rows is dense and starts at an aligned address, or else a copy that is so."""
    step = ALIGNMENT // tensor.itemsize
    width = tensor.shape[-1]
    *outer_strides, inner_stride = tensor.stride()
    has_dense_rows = inner_stride == 1 and outer_strides[-1] >= width
    has_aligned_strides = all(stride % step == 0 for stride in outer_strides)
    if has_dense_rows and has_aligned_strides and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    padding = -width % step
    padded = tensor.new_empty(*tensor.shape[:-1], width + padding)
    return padded[..., :width].copy_(tensor)


def activation(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Applies a family's own gated activation to the outputs of its experts' first projection."""
    return experts._apply_gate(gate_and_up)


class LargeExpertsOnMeta(TorchFunctionMode):
    """Inside, a large tensor of stacked experts is made on the meta device.

    accelerate's `init_empty_weights` allocates each parameter before it moves it there. One of DeepSeek-V3's has 30 GB,
    which a smaller host refuses although it would never be written.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.ndim == 3 and on_meta.numel() >= _LARGE:
                return on_meta
        return func(*args, **kwargs)


def take_unfused(parameter: Tensor) -> list[tuple[Tensor, ...]] | None:
    """Detaches and returns each expert's matrices from a placeholder of `experts_left_unfused`. Otherwise None."""
    return vars(parameter).pop("unfused", None)


@contextmanager
def experts_left_unfused() -> Iterator[None]:
    """Keeps `from_pretrained` from copying a checkpoint's per-expert matrices into one tensor a layer, on every rank.

    Inside, such a parameter loads as a placeholder that takes no memory, and `take_unfused` gives its memory-mapped
    matrices. The placeholder reads as NaN, so that it cannot be trained on by mistake.

    `register_checkpoint_conversion_mapping` cannot replace this patch, since it cannot be undone. It marks the model
    type as the user's for the life of the process, and remote code of that type then gets conversions that are not its
    own.
    """
    stock = _CONVERT.get()

    def convert(converter: Any, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        fuses_experts = steps in ([_STACK], [_STACK, _CONCATENATE])
        if not fuses_experts or kwargs.get("hf_quantizer"):
            return stock(converter, layer_name, *args, **kwargs)
        stored = converter.materialize_tensors()
        projections = [stored.get(pattern, []) for pattern in converter.source_patterns]
        if not _is_complete(projections):
            converter.collected_tensors.update(stored)  # transformers reports what is missing
            return stock(converter, layer_name, *args, **kwargs)
        return {layer_name: _placeholder(projections)}

    _CONVERT.replace(convert)
    try:
        yield
    finally:
        _CONVERT.replace(stock)


def _is_complete(projections: list[list[Tensor]]) -> bool:
    """Whether every projection has a matrix for each expert, and all of one shape."""
    expert_counts = {len(matrices) for matrices in projections}
    shapes: set[torch.Size] = set()
    for matrices in projections:
        shapes.update(matrix.shape for matrix in matrices)
    return len(expert_counts) == 1 and len(shapes) == 1


def _placeholder(projections: list[list[Tensor]]) -> nn.Parameter:
    """A parameter of the fused shape, [experts, the outputs of all projections, inputs]."""
    experts = len(projections[0])
    matrix = projections[0][0]
    shape = (experts, len(matrix) * len(projections), *matrix.shape[1:])
    placeholder = nn.Parameter(matrix.new_full((), torch.nan).expand(shape))
    vars(placeholder)["unfused"] = list(zip(*projections, strict=True))
    return placeholder
