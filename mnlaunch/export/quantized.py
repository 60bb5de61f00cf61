"""A base's weights as a QLoRA adapter saw them in training: quantized by bitsandbytes, and dequantized again."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from mnlaunch.artifacts.manifest import QuantizedBase
from mnlaunch.compat.transformers import models
from mnlaunch.families.quantization import BNB_BLOCK
from mnlaunch.findings import Failure, Finding


def quantized_weights(model: PreTrainedModel, settings: QuantizedBase) -> dict[str, bool]:
    """The names of the weights that transformers quantizes. Each is True if it is stored as [inputs, outputs]."""
    if not find_spec("bitsandbytes"):
        message = "The adapter was trained on a base that bitsandbytes had quantized, and that is not installed."
        raise Failure(Finding("install-missing", message, "pip install bitsandbytes, or pass --no-merge."))
    skipped = HfQuantizer.get_modules_to_not_convert(model, settings.skipped, models.kept_in_fp32(model))
    weights = {}
    for name, layer in model.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, skipped):
            weights[f"{name}.weight"] = type(layer) is Conv1D
    return weights


def as_in_training(weight: Tensor, settings: QuantizedBase, is_transposed: bool) -> Tensor:
    """One of those weights, with the values that the forward pass used."""
    from bitsandbytes import functional

    if is_transposed:
        return as_in_training(weight.t().contiguous(), settings, is_transposed=False).t().contiguous()
    if settings.dtype:
        weight = weight.to(getattr(torch, settings.dtype))
    if settings.kind == "int8":
        codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
        return functional.int8_vectorwise_dequant(codes, scales).to(weight.dtype)
    packed, state = functional.quantize_4bit(
        weight, blocksize=BNB_BLOCK, compress_statistics=settings.is_nested, quant_type=settings.kind
    )
    return functional.dequantize_4bit(packed, state).view(weight.shape)
