"""Loads the model, after finding out from its config alone whether the job can train it."""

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
    TrainingArguments,
)
from transformers.modeling_utils import set_zero3_state
from transformers.utils import cached_file
from trl.trainer.utils import create_model_from_path

from mnlaunch.compat.transformers import models
from mnlaunch.compat.transformers.experts import experts_left_unfused
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.quantization import check_quantized
from mnlaunch.families.regions import Unsplittable
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.engines import engine_of
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.quantized.loading import fill_skeleton, quantization_of, quantize_later, require_library
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from mnlaunch.training.trainer import check_optimizer, sequence_parallel
from mnlaunch.validation.model import encoder_decoder_refusal
from mnlaunch.validation.options import QUANTIZED_WITHOUT_TP

logger = logging.getLogger("mnlaunch")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    keys = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token")
    return {key: options[key] for key in keys if options.get(key) is not None}


def read_config(name: str, options: dict[str, Any]) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(name, **hub_options(options))
    except (OSError, ValueError) as problem:
        message = f"Cannot read the config of {name}: {str(problem).splitlines()[0]}"
        fix = "give a folder with config.json or a hub name; a gated model needs HF_TOKEN."
        raise Failure(Finding("path-missing", message, fix)) from None


def check_architecture(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder and (refusal := encoder_decoder_refusal(config.model_type)):
        raise Failure(refusal)


def check_model(name: str, args: TrainingArguments, options: dict[str, Any], mesh: Mesh) -> PreTrainedModel | None:
    """Refuse what cannot be trained. Returns the model without weights, where one had to be built."""
    check_optimizer(args)
    config = read_config(name, options)
    check_architecture(config)
    attention = options.get("attn_implementation")
    engine = engine_of(args)
    places_weights = engine is not None and engine.places_weights
    if not places_weights and not attention:
        return None
    if places_weights and (quantization := quantization_of(config, options)):
        if mesh.tp.size == 1:
            raise Failure(QUANTIZED_WITHOUT_TP)
        with _refusing(config):
            check_quantized(quantization, config.model_type, ModelConfig(config.to_dict()).experts)
        require_library(quantization)
    try:
        skeleton = skeleton_of(config, options)
    except (ImportError, ValueError, OSError) as problem:
        if not attention:
            raise
        message = f"attn_implementation is {attention}, which cannot be used here: {str(problem).splitlines()[0]}"
        fix = "install it on every node, or set attn_implementation to sdpa."
        raise Failure(Finding("attention-unavailable", message, fix)) from None
    if mesh.tp.size > 1 and not plan_split(skeleton, mesh.layout, sequence_parallel(args))[0].tested and mesh.rank == 0:
        logger.warning(f"{config.model_type} is split by its transformers TP plan. Prove it: mnlaunch verify JOB")
    return skeleton


def skeleton_of(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    dtype = options.get("dtype", "float32")
    dtype = getattr(torch, dtype, config.dtype) if isinstance(dtype, str) else dtype
    settings = {"dtype": dtype, "attn_implementation": options.get("attn_implementation")}
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    with init_empty_weights(include_buffers=False), set_zero3_state():
        if architecture is not None:
            return models.from_config(architecture, config, **settings)
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=options.get("trust_remote_code", False), **settings)


def load_mapped(name: str, options: dict[str, Any], skeleton: PreTrainedModel) -> PreTrainedModel:
    """The whole model on the CPU, at almost no cost: in the files' own dtype, the weights stay memory-mapped.

    A node's ranks share those pages, and each later copies out and casts only its own shard.
    """
    config = read_config(name, options)
    quantization = quantization_of(config, options)
    options = {key: value for key, value in options.items() if key != "quantization_config"}
    is_stored_quantized = bool(vars(config).pop("quantization_config", None))
    config.dtype = None  # "auto" then follows the files, and not a config that may disagree with them
    overrides = {
        key: options[key] for key in options if key not in ("dtype", "attn_implementation") and hasattr(config, key)
    }
    config.update(overrides)
    if is_stored_quantized:
        folder = Path(cached_file(name, "config.json", **hub_options(options))).parent
        with _refusing(config):
            return fill_skeleton(skeleton_of(config, options), folder, quantization)
    rest = {key: value for key, value in options.items() if key not in overrides}
    with experts_left_unfused():
        model = create_model_from_path(name, **{**rest, "config": config, "dtype": "auto", "device_map": None})
    stored = model.state_dict().keys()
    # Computed buffers, such as an embedding's scale, were rounded to that dtype.
    for path, buffer in model.named_buffers():
        if path not in stored and buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = skeleton.get_buffer(path)
    if quantization:
        with _refusing(config):
            quantize_later(model, quantization, skeleton.dtype)
    return model


@contextmanager
def _refusing(config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except Unsplittable as reason:
        message = f"This {config.model_type} model cannot be split: {reason}."
        raise Failure(Finding("tp-unsupported", message, "set parallel.tp to 1.")) from None
