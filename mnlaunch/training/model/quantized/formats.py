"""Shards of bitsandbytes' and GPTQ's weights.

Both formats pack several inputs into one unit, a block or a word, and a shard need not end between two units. So each
shard holds all the units that its inputs lie in, and cuts the rest off when it is dequantized.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnlaunch.families.quantization import BNB_BLOCK
from mnlaunch.training.model.quantized.linear import QuantizedWeight

_WORD_BITS = 32


class FourBit(QuantizedWeight):
    """A shard in bitsandbytes' NF4 or FP4. Double-quantized scales span rows, so it keeps their values, in fp32.

    Attributes:
        codes: [outputs, blocks, bytes of a block], with two weights in a byte.
        scales: [outputs, blocks], as the bits of fp32 values.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, packed: Tensor, state: Any, outputs: slice, inputs: slice, device: torch.device) -> None:
        """Takes the `outputs` and `inputs` of a full weight, given as bitsandbytes' tensor and its QuantState."""
        from bitsandbytes.functional import dequantize_blockwise

        super().__init__()
        self.block = state.blocksize
        self.quant_type = state.quant_type
        blocks, self.inputs = _enclosing(inputs, self.block)
        all_outputs = state.shape[0]
        codes = packed.view(-1).view(torch.uint8).view(all_outputs, -1, self.block // 2)
        scales = state.absmax
        if state.nested:
            scales = dequantize_blockwise(scales, state.state2) + state.offset
        scales = scales.float().view(all_outputs, -1).view(torch.int32)
        self.keep(device, codes=codes[outputs, blocks], scales=scales[outputs, blocks])

    @classmethod
    def quantizing(
        cls,
        weight: Tensor,
        dtype: torch.dtype,
        settings: Mapping[str, Any],
        outputs: slice,
        inputs: slice,
        device: torch.device,
    ) -> "FourBit":
        """A shard of a plain weight. All of it is quantized, as in one process, since double quantization spans it."""
        from bitsandbytes.functional import quantize_4bit

        packed, state = quantize_4bit(
            weight.to(device, dtype),
            blocksize=BNB_BLOCK,
            compress_statistics=settings["bnb_4bit_use_double_quant"],
            quant_type=settings["bnb_4bit_quant_type"],
        )
        return cls(packed, state, outputs, inputs, device)

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], outputs: slice, inputs: slice, device: torch.device) -> "FourBit":
        """A shard of a layer in a quantized checkpoint, given that layer's `tensors` by name."""
        from bitsandbytes.functional import QuantState

        statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("weight.")}
        state = QuantState.from_dict(statistics, torch.device("cpu"))
        return cls(tensors["weight"], state, outputs, inputs, device)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        outputs, blocks, _ = self.codes.shape
        shape = torch.Size([outputs, blocks * self.block])
        scales = self.scales.view(torch.float32).view(-1)
        state = QuantState(scales, shape, blocksize=self.block, quant_type=self.quant_type, dtype=dtype)
        return dequantize_4bit(self.codes.view(-1, 1), state).view(shape)[:, self.inputs]


class Gptq(QuantizedWeight):
    """A shard in GPTQ's format. With act-order, a group's inputs lie anywhere, so it keeps each group that it uses.

    Attributes:
        words: [words, outputs], each of which packs several inputs.
        group: Each input's row in `zeros` and `scales`.
        zeros: [groups, outputs] of zero points.
        scales: The bytes of [groups, outputs] in `scale_dtype`.
    """

    words: Tensor
    group: Tensor
    zeros: Tensor
    scales: Tensor

    def __init__(
        self, tensors: Mapping[str, Tensor], zero_offset: int, outputs: slice, inputs: slice, device: torch.device
    ) -> None:
        """Takes the `outputs` and `inputs` of a layer's `tensors`, whose zero points are stored less `zero_offset`."""
        super().__init__()
        words = tensors["qweight"]
        group_of_input = tensors["g_idx"].long()
        self.bits = _WORD_BITS * len(words) // len(group_of_input)  # a checkpoint may give each layer its own
        rows, self.inputs = _enclosing(inputs, _WORD_BITS // self.bits)
        groups, own_group = group_of_input[inputs].unique(return_inverse=True)
        # The offset was taken from entire words, so a zero point of 0 has borrowed from its neighbour.
        word_offset = sum(zero_offset << shift for shift in range(0, _WORD_BITS, self.bits))
        packed_zeros = tensors["qzeros"][groups] + word_offset
        zeros = _unpacked(packed_zeros.t(), self.bits).t()
        scales = tensors["scales"][groups][:, outputs]
        self.scale_dtype = scales.dtype
        self.keep(
            device,
            words=words[rows, outputs],
            group=own_group.int(),
            zeros=zeros[:, outputs].to(torch.uint8),
            scales=scales.contiguous().view(torch.uint8),
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        steps = _unpacked(self.words, self.bits)[self.inputs] - self.zeros[self.group]
        scales = self.scales.view(self.scale_dtype)[self.group].float()
        return (steps * scales).to(dtype).t()


class _Enclosure(NamedTuple):
    """The units that hold some inputs, and where those inputs lie once the units are unpacked."""

    units: slice
    inputs: slice


def _enclosing(inputs: slice, unit_size: int) -> _Enclosure:
    first_unit = inputs.start // unit_size
    end_unit = -(-inputs.stop // unit_size)  # rounded up
    skipped = first_unit * unit_size
    return _Enclosure(slice(first_unit, end_unit), slice(inputs.start - skipped, inputs.stop - skipped))


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpacks words along the first dimension. A word's first value is in its lowest bits."""
    shifts = torch.arange(0, _WORD_BITS, bits, dtype=torch.int32, device=words.device)
    return ((words[:, None] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)
