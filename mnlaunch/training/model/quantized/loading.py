"""Loads a quantized base for TP. transformers would put all of it on each rank's device."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from mnlaunch.artifacts.fingerprints import weight_files
from mnlaunch.artifacts.manifest import QuantizedBase
from mnlaunch.compat.transformers import models
from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.quantization import ONLY_LINEAR_LAYERS, check_blocks, gptq_format, method_of
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.model.quantized.formats import FourBit, Gptq
from mnlaunch.training.model.quantized.linear import ShardReader, mark


def quantization_of(config: PreTrainedConfig | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which a model is quantized, or none. As for transformers, a checkpoint's own come first.

    Args:
        options: The keywords for `from_pretrained`.
    """
    from transformers import BitsAndBytesConfig

    if stored := getattr(config, "quantization_config", None):
        return dict(stored)
    asked = options.get("quantization_config")
    if isinstance(asked, dict):
        if method_of(asked) != "bitsandbytes":
            return dict(asked)
        asked = BitsAndBytesConfig.from_dict(asked)  # for its defaults
    return dict(asked.to_dict()) if asked else {}


def quantized_base(model: nn.Module, args: TrainingArguments) -> QuantizedBase | None:
    """How bitsandbytes has quantized a trainer's model, for a manifest. None if it has not."""
    config = getattr(model, "config", None)
    options = getattr(args, "model_init_kwargs", None) or {}
    if stored := getattr(config, "quantization_config", None):  # transformers has loaded it
        settings = stored if isinstance(stored, dict) else stored.to_dict()
        dtype = getattr(config, "dtype", None)
    else:
        settings = quantization_of(config, options)
        dtype = options.get("dtype")
    if not settings or method_of(settings) != "bitsandbytes":
        return None
    dtype_name = str(dtype).removeprefix("torch.")
    return QuantizedBase.model_validate(
        {
            "kind": "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4"),
            "is_nested": bool(settings.get("bnb_4bit_use_double_quant")),
            "dtype": dtype_name if dtype_name in ("bfloat16", "float16", "float32") else None,
            "skipped": settings.get("llm_int8_skip_modules"),
        }
    )


def require_library(settings: Mapping[str, Any]) -> None:
    """Raises Failure if the format needs a library that is not installed."""
    if method_of(settings) == "bitsandbytes" and not find_spec("bitsandbytes"):
        message = "The base is quantized with bitsandbytes, which is not installed."
        raise Failure(Finding("install-missing", message, "pip install bitsandbytes, on every node."))


def quantize_later(model: PreTrainedModel, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Marks the layers that transformers would quantize while it loads them in `dtype`. Raises Unsplittable."""
    if method_of(settings) != "bitsandbytes":
        raise Unsplittable("GPTQ needs a checkpoint that is quantized already")
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, settings["llm_int8_skip_modules"], models.kept_in_fp32(model)
    )
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and should_convert_module(name, skipped):
            _mark(model, layer, partial(FourBit.quantizing, layer.weight.data, dtype, settings), blocks=True)


def fill_skeleton(skeleton: PreTrainedModel, folder: Path, settings: Mapping[str, Any]) -> PreTrainedModel:
    """Gives a model without weights those of the quantized checkpoint in `folder`, memory-mapped.

    Raises:
        Unsplittable: If the checkpoint lacks a weight, or has a quantized one that TP cannot split.
    """
    tensors = _map_files(folder)
    by_module = _by_module(tensors)
    for name, layer in skeleton.named_modules():
        own = by_module.get(name, {})
        if "weight.absmax" in own:
            _mark(skeleton, layer, partial(FourBit.stored, own), blocks=True)
            del tensors[f"{name}.weight"]
        elif "qweight" in own:
            _mark(skeleton, layer, _gptq_reader(own, layer.in_features, settings), blocks=False)
            if layer.bias is None and "bias" in own and own["bias"].any():
                raise Unsplittable(f"{name} has a bias in the checkpoint, and none in the model")
    skeleton.load_state_dict(tensors, strict=False, assign=True)
    skeleton.tie_weights()
    for name, parameter in skeleton.named_parameters():
        if parameter.is_meta:
            raise Unsplittable(f"its checkpoint has no {name} under that name")
    return skeleton.eval()


def _gptq_reader(tensors: dict[str, Tensor], inputs: int, settings: Mapping[str, Any]) -> ShardReader:
    """What makes shards of one layer, which has these `tensors` and this many `inputs`."""
    if "g_idx" not in tensors:  # old checkpoints without act-order have none
        group_size = settings.get("group_size", -1)
        if group_size <= 0:
            group_size = inputs
        tensors["g_idx"] = torch.arange(inputs) // group_size
    zero_offset = 1 if gptq_format(settings) == "gptq" else 0  # the first format stores each zero point less one
    return partial(Gptq, tensors, zero_offset)


def _mark(model: PreTrainedModel, layer: nn.Module, reader: ShardReader, *, blocks: bool) -> None:
    """Marks a layer if TP can split it. `blocks` says whether its format has bitsandbytes' blocks."""
    if type(layer) is not nn.Linear or layer is model.get_output_embeddings():
        raise Unsplittable(ONLY_LINEAR_LAYERS)
    if blocks:
        check_blocks(layer.in_features)
    mark(layer, reader)


def _map_files(folder: Path) -> dict[str, Tensor]:
    """A checkpoint's tensors by key, memory-mapped."""
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    if not files or not all(file.exists() for file in files):
        raise Unsplittable("its quantized weights are not in model.safetensors or its shards")
    tensors = {}
    for file in files:
        tensors.update(load_file(file))
    return tensors


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """A checkpoint's tensors by the name of their module, and then by their name within it."""
    by_module: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if ".weight." in key:  # bitsandbytes' statistics, such as `weight.absmax`
            module, _, statistic = key.partition(".weight.")
            name = f"weight.{statistic}"
        else:
            module, _, name = key.rpartition(".")
        by_module.setdefault(module, {})[name] = tensor
    return by_module
