"""Loads a quantized base for TP. transformers would put all of it on each rank's device."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from mnlaunch.artifacts.fingerprints import weight_files
from mnlaunch.compat.transformers import models
from mnlaunch.families.quantization import ONLY_LINEAR_LAYERS, check_blocks, gptq_format, method_of
from mnlaunch.families.regions import Unsplittable
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.model.quantized.formats import FourBit, Gptq
from mnlaunch.training.model.quantized.linear import mark


def quantization_of(config: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's own settings come first, as for transformers. Empty if nothing is quantized."""
    from transformers import BitsAndBytesConfig

    if stored := getattr(config, "quantization_config", None):
        return dict(stored)
    asked = options.get("quantization_config")
    if isinstance(asked, dict) and method_of(asked) == "bitsandbytes":
        asked = BitsAndBytesConfig.from_dict(asked)
    return dict(asked if isinstance(asked, dict) else asked.to_dict()) if asked else {}


def require_library(settings: Mapping[str, Any]) -> None:
    if method_of(settings) == "bitsandbytes" and not find_spec("bitsandbytes"):
        message = "The base is quantized with bitsandbytes, which is not installed."
        raise Failure(Finding("install-missing", message, "pip install bitsandbytes, on every node."))


def quantize_later(model: PreTrainedModel, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Marks the layers that transformers would quantize while it loads them in `dtype`."""
    if method_of(settings) != "bitsandbytes":
        raise Unsplittable("GPTQ needs a checkpoint that is quantized already")
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, settings["llm_int8_skip_modules"], models.kept_in_fp32(model)
    )
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and should_convert_module(name, skipped):
            _mark(model, layer, partial(FourBit.quantizing, layer.weight.data, dtype, settings), blocks=True)


def fill_skeleton(skeleton: PreTrainedModel, folder: Path, settings: Mapping[str, Any]) -> PreTrainedModel:
    """Gives a model without weights those of a quantized checkpoint, memory-mapped."""
    tensors = _mapped(folder)
    by_module: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        module, weight, statistic = key.partition(".weight.")
        module, name = (module, f"weight.{statistic}") if weight else key.rsplit(".", 1) if "." in key else ("", key)
        by_module.setdefault(module, {})[name] = tensor
    for name, layer in skeleton.named_modules():
        own = by_module.get(name, {})
        if "weight.absmax" in own:
            _mark(skeleton, layer, partial(FourBit.stored, own), blocks=True)
            del tensors[f"{name}.weight"]
        elif "qweight" in own:
            # The first format stores each zero point less one. Without act-order, old checkpoints have no g_idx.
            group_size = settings["group_size"] if settings.get("group_size", -1) > 0 else layer.in_features
            own.setdefault("g_idx", torch.arange(layer.in_features) // group_size)
            _mark(skeleton, layer, partial(Gptq, own, int(gptq_format(settings) == "gptq")), blocks=False)
            if layer.bias is None and "bias" in own and own["bias"].any():
                raise Unsplittable(f"{name} has a bias in the checkpoint, and none in the model")
    skeleton.load_state_dict(tensors, strict=False, assign=True)
    skeleton.tie_weights()
    if missing := [name for name, parameter in skeleton.named_parameters() if parameter.is_meta]:
        raise Unsplittable(f"its checkpoint has no {missing[0]} under that name")
    return skeleton.eval()


def _mark(model: PreTrainedModel, layer: nn.Module, source: Any, *, blocks: bool) -> None:
    if type(layer) is not nn.Linear or layer is model.get_output_embeddings():
        raise Unsplittable(ONLY_LINEAR_LAYERS)
    if blocks:
        check_blocks(layer.in_features)
    mark(layer, source)


def _mapped(folder: Path) -> dict[str, Tensor]:
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    if not files or not all(file.exists() for file in files):
        raise Unsplittable("its quantized weights are not in model.safetensors or its shards")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}
