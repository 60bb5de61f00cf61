"""The quantized bases that TP can split: bitsandbytes' 4-bit formats and GPTQ, frozen under LoRA.

Throughout, `settings` is a model config's `quantization_config`.
"""

from collections.abc import Mapping
from typing import Any

from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.catalog import family_named

BNB_BLOCK = 64  # weights that share a scale
ONLY_LINEAR_LAYERS = "quantized weights can be split only in the linear layers of a dense decoder's blocks"
ONLY_UNDER_LORA = "quantized weights can be split only when they are frozen under plain LoRA (use_peft)"
FROM_FP8 = (
    "train a bf16 copy: load the model once with quantization_config=FineGrainedFP8Config(dequantize=True), and give "
    "the folder that save_pretrained writes"
)

_BNB_SCALE_BYTES = 4
_GPTQ_GROUP_BYTES = 3  # a 16-bit scale and a zero point


def method_of(settings: Mapping[str, Any]) -> str:
    """The quantization method, in lower case. Old bitsandbytes checkpoints name none."""
    method = settings.get("quant_method") or "bitsandbytes"
    return str(getattr(method, "value", method)).lower()  # transformers' own objects hold an enum


def gptq_format(settings: Mapping[str, Any]) -> str:
    """The layout of a GPTQ checkpoint, such as "gptq" or "gptq_v2"."""
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def check_quantized(settings: Mapping[str, Any], model_type: str, experts: int) -> None:
    """Raises Unsplittable unless TP can split this format, in a model of this type with this many experts."""
    method = method_of(settings)
    if method == "bitsandbytes":
        if not _is_4_bit(settings):
            raise Unsplittable("of bitsandbytes' formats, only the 4-bit ones can be split")
    elif method == "gptq":
        _check_gptq(settings)
    elif method == "fp8":
        raise Unsplittable(f"its weights are stored in fp8, so {FROM_FP8}")
    else:
        raise Unsplittable(f"its weights are quantized with {method:.40}, and only GPTQ and bitsandbytes can be split")
    if settings.get("lm_head") or experts > 1 or not family_named(model_type).splits_quantized:
        raise Unsplittable(ONLY_LINEAR_LAYERS)


def _check_gptq(settings: Mapping[str, Any]) -> None:
    if settings.get("bits") not in (2, 4, 8) or gptq_format(settings) not in ("gptq", "gptq_v2"):
        raise Unsplittable("GPTQ weights can be split only with 2, 4 or 8 bits, in the formats gptq and gptq_v2")
    if not str(settings.get("pack_dtype", "int32")).endswith("int32"):
        raise Unsplittable("GPTQ weights can be split only if they are packed in int32")


def check_blocks(inputs: int) -> None:
    """Raises Unsplittable unless a matrix with this many inputs has a whole number of bitsandbytes' blocks a row."""
    if inputs % BNB_BLOCK:
        raise Unsplittable(f"bitsandbytes' blocks of {BNB_BLOCK} weights straddle its rows of {inputs}")


def bytes_per_weight(settings: Mapping[str, Any]) -> float | None:
    """The memory of one weight, with its share of the scales and zero points. None if the format's is not known."""
    method = method_of(settings)
    if method == "bitsandbytes":
        return 0.5 + _BNB_SCALE_BYTES / BNB_BLOCK if _is_4_bit(settings) else 1
    bits = settings.get("bits")
    group_size = settings.get("group_size", 128)
    if method not in ("gptq", "awq") or bits not in (2, 3, 4, 8) or not isinstance(group_size, int):
        return None
    size = bits / 8
    if group_size > 0:  # otherwise a group is an entire row
        size += _GPTQ_GROUP_BYTES / group_size
    return float(size)


def _is_4_bit(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))
