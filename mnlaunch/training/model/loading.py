"""Loads the model, after finding out from its config alone whether the job can train it.

`name` is a folder or a hub name, and `options` are the keyword arguments of `from_pretrained`.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import set_zero3_state
from transformers.utils import cached_file
from trl.trainer.utils import create_model_from_path

from mnlaunch.compat.transformers import models
from mnlaunch.compat.transformers.experts import LargeExpertsOnMeta, experts_left_unfused
from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.quantization import check_quantized
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.context import RankContext
from mnlaunch.training.model.quantized.loading import fill_skeleton, quantization_of, quantize_later, require_library
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from mnlaunch.validation.model import encoder_decoder_refusal
from mnlaunch.validation.options import QUANTIZED_WITHOUT_TP

_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say where a model's files are, which its config and its tokenizer need too."""
    return {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}


def read_config(name: str, options: dict[str, Any]) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(name, **hub_options(options))
    except (OSError, ValueError) as problem:
        message = f"Cannot read the config of {name}: {str(problem).splitlines()[0]}"
        fix = "give a folder with config.json or a hub name; a gated model needs HF_TOKEN."
        raise Failure(Finding("path-missing", message, fix)) from None


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuses an encoder-decoder that the built-in SFT cannot train."""
    refusal = encoder_decoder_refusal(config.model_type) if config.is_encoder_decoder else None
    if refusal:
        raise Failure(refusal)


def check_model(config: PreTrainedConfig, options: dict[str, Any], context: RankContext) -> PreTrainedModel | None:
    """Refuses a model that this layout cannot train, before any weight is read.

    Returns:
        The model's skeleton for `load_mapped`, if the engine places the weights itself. Otherwise None.
    """
    check_architecture(config)
    if not context.engine.places_weights:
        if options.get("attn_implementation"):
            _checked_skeleton(config, options)
        return None
    _check_quantization(config, options, context)
    skeleton = _checked_skeleton(config, options)
    mesh = context.mesh
    if mesh.tp.size > 1:
        family, _ = plan_split(skeleton, mesh.layout, context.config.sequence_parallel)
        if not family.tested:
            message = f"{config.model_type} is split by its transformers TP plan. Prove it: mnlaunch verify JOB"
            mesh.say(message, logging.WARNING)
    return skeleton


def _check_quantization(config: PreTrainedConfig, options: dict[str, Any], context: RankContext) -> None:
    quantization = quantization_of(config, options)
    if not quantization:
        return
    if context.mesh.tp.size == 1:
        raise Failure(QUANTIZED_WITHOUT_TP)
    with _refusing_unsplittable(config):
        check_quantized(quantization, config.model_type, ModelConfig(config.to_dict()).experts)
    require_library(quantization)


def _checked_skeleton(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    """Building a model is what shows that the attention that the job asks for is not installed."""
    try:
        return skeleton_of(config, options)
    except (ImportError, ValueError, OSError) as problem:
        if not options.get("attn_implementation"):
            raise
        reason = str(problem).splitlines()[0]
        message = f"attn_implementation is {options['attn_implementation']}, which cannot be used here: {reason}"
        fix = "install it on every node, or set attn_implementation to sdpa."
        raise Failure(Finding("attention-unavailable", message, fix)) from None


def skeleton_of(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    """The model with its parameters on the meta device. Its buffers are real."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    dtype = options.get("dtype", "float32")
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, config.dtype)  # "auto" is the config's
    settings = {"dtype": dtype, "attn_implementation": options.get("attn_implementation")}
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    with init_empty_weights(include_buffers=False), LargeExpertsOnMeta(), set_zero3_state():
        if architecture is not None:
            return models.from_config(architecture, config, **settings)
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=options.get("trust_remote_code", False), **settings)


def load_mapped(name: str, options: dict[str, Any], skeleton: PreTrainedModel) -> PreTrainedModel:
    """The full model on the CPU, at almost no cost: in the files' own dtype, the weights stay memory-mapped.

    A node's ranks share those pages, and each later copies out and casts only its own shard.

    Args:
        name: The model.
        options: For `from_pretrained`.
        skeleton: `skeleton_of` the same model, which has its computed buffers in the dtype that was asked for.
    """
    config = read_config(name, options)
    quantization = quantization_of(config, options)
    options = {key: value for key, value in options.items() if key != "quantization_config"}
    is_stored_quantized = bool(vars(config).pop("quantization_config", None))
    config.dtype = None  # "auto" then follows the files, and not a config that may disagree with them

    # `from_pretrained` applies options to a config only if it reads that config itself.
    overrides = {}
    for key, value in options.items():
        if key not in ("dtype", "attn_implementation") and hasattr(config, key):
            overrides[key] = value
    config.update(overrides)

    if is_stored_quantized:
        folder = Path(cached_file(name, "config.json", **hub_options(options))).parent
        with _refusing_unsplittable(config):
            return fill_skeleton(skeleton_of(config, options), folder, quantization)

    other_options = {key: value for key, value in options.items() if key not in overrides}
    with experts_left_unfused():
        model = create_model_from_path(name, **other_options | {"config": config, "dtype": "auto", "device_map": None})
    _restore_computed_buffers(model, skeleton)
    if quantization:
        with _refusing_unsplittable(config):
            quantize_later(model, quantization, skeleton.dtype)
    return model


def _restore_computed_buffers(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Buffers that no file holds, such as an embedding's scale, were rounded to the files' dtype."""
    stored = model.state_dict().keys()
    for path, buffer in model.named_buffers():
        if path not in stored and buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = skeleton.get_buffer(path)


@contextmanager
def _refusing_unsplittable(config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except Unsplittable as reason:
        message = f"This {config.model_type} model cannot be split: {reason}."
        raise Failure(Finding("tp-unsupported", message, "set parallel.tp to 1.")) from None
