"""Shards of bitsandbytes' and GPTQ's weights. Each holds the whole blocks or words that its inputs lie in."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mnlaunch.families.quantization import BNB_BLOCK
from mnlaunch.training.model.quantized.linear import QuantizedWeight


def _enclosing(inputs: slice, size: int) -> tuple[slice, slice]:
    """The units of `size` inputs that hold these, and where these lie within them."""
    units = slice(inputs.start // size, -(-inputs.stop // size))
    return units, slice(inputs.start - units.start * size, inputs.stop - units.start * size)


class FourBit(QuantizedWeight):
    """NF4 or FP4. Double-quantized scales span rows, so a shard keeps their values, in fp32."""

    def __init__(self, packed: Tensor, state: Any, outputs: slice, inputs: slice, device: torch.device) -> None:
        from bitsandbytes.functional import dequantize_blockwise

        super().__init__()
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        self.block, self.quant_type = state.blocksize, state.quant_type
        blocks, self.inputs = _enclosing(inputs, self.block)
        codes = packed.view(-1).view(torch.uint8).view(state.shape[0], -1, self.block // 2)
        scales = scales.float().view(state.shape[0], -1).view(torch.int32)
        self.keep(device, codes=codes[outputs, blocks], scales=scales[outputs, blocks])

    @classmethod
    def quantizing(cls, weight: Tensor, dtype: torch.dtype, settings: Mapping[str, Any], *shard: Any) -> "FourBit":
        """The whole matrix is quantized, as one process would do it, since double quantization looks at all of it."""
        from bitsandbytes.functional import quantize_4bit

        options = {"quant_type": settings["bnb_4bit_quant_type"], "blocksize": BNB_BLOCK}
        nested = settings["bnb_4bit_use_double_quant"]
        return cls(*quantize_4bit(weight.to(shard[-1], dtype), compress_statistics=nested, **options), *shard)

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], *shard: Any) -> "FourBit":
        from bitsandbytes.functional import QuantState

        statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("weight.")}
        return cls(tensors["weight"], QuantState.from_dict(statistics, torch.device("cpu")), *shard)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size([len(self.codes), self.codes.shape[1] * self.block])
        scales = self.scales.view(torch.float32).view(-1)
        state = QuantState(scales, shape, blocksize=self.block, quant_type=self.quant_type, dtype=dtype)
        return dequantize_4bit(self.codes.view(-1, 1), state).view(shape)[:, self.inputs]


class Gptq(QuantizedWeight):
    """Each input names its group. With act-order those lie anywhere, so a shard keeps the groups that it names."""

    def __init__(
        self, tensors: Mapping[str, Tensor], zero_offset: int, outputs: slice, inputs: slice, device: torch.device
    ) -> None:
        super().__init__()
        words, group_of_input = tensors["qweight"], tensors["g_idx"].long()
        self.bits = 32 * len(words) // len(group_of_input)  # a checkpoint may give each layer its own
        rows, self.inputs = _enclosing(inputs, 32 // self.bits)
        groups, own_group = group_of_input[inputs].unique(return_inverse=True)
        # The offset was taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        offsets = zero_offset * sum(1 << shift for shift in range(0, 32, self.bits))
        zeros = _unpacked((tensors["qzeros"][groups] + offsets).t(), self.bits).t()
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
        return (steps * self.scales.view(self.scale_dtype)[self.group].float()).to(dtype).t()


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the first dimension. A word's first value is in its lowest bits."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[:, None] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)
