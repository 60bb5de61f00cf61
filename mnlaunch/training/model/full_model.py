"""Gives the full weights to the calls that save a sharded model.

They come from the Trainer, from methods that a script overrides, and from users of the Python API. Everywhere else, a
script has the model's ordinary form: see `mnlaunch.training.script_model`.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainingArguments

from mnlaunch.training.engines.base import ShardingEngine, saved_tensors
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import split_of
from mnlaunch.training.model.towers import save_with_adapter
from mnlaunch.training.process import this_rank
from mnlaunch.training.script_checks import refusal

Method = Callable[..., Any]


class FullModel:
    """Stands in for the methods of a model that would take this rank's shards for its weights.

    Each of them gathers, so all ranks must call it. Where the weights are full anyway, as inside DeepSpeed's
    `GatheredParameters`, the stock method runs.
    """

    def __init__(self, engine: ShardingEngine, args: TrainingArguments) -> None:
        self._engine = engine
        self._args = args

    def attach(self, model: Any) -> None:
        """Replaces the methods. It comes before the engine shards the model."""
        base = unwrapped(model)
        for module in {model, base}:
            if hasattr(module, "save_pretrained"):
                module.save_pretrained = partial(self._save_pretrained, module, module.save_pretrained)
            if this_rank.script:
                module.state_dict = partial(self._state_dict, module, module.state_dict)
        if not is_peft_model(model):
            return

        tuner = model.base_model  # a PeftModel hands these calls on to it
        for name in ("merge_and_unload", "unload"):
            if hasattr(tuner, name):
                setattr(tuner, name, partial(self._unload, model, name, getattr(tuner, name)))
        if this_rank.script and _peft_may_save_embeddings(base):
            for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
                if layer is not None:
                    save_with_adapter(layer)

    def _save_pretrained(self, model: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        should_save = self._args.should_save
        with_base = kwargs.get("save_embedding_layers") is True  # PEFT then takes them from among the frozen weights
        own = saved_tensors(model, with_base)
        # DeepSpeed's own gathering gives the script a state dict on rank 0, and None on the other ranks.
        is_given = kwargs.get("state_dict") is not None or ("state_dict" in kwargs and not engine.places_weights)
        gathers = not is_given and _has_shards(own)
        if gathers:
            kwargs["state_dict"] = engine.full_weights(model, should_save, Path(self._args.output_dir), with_base)

        if should_save:
            _check_sizes(kwargs.get("state_dict") or own, model)
        elif gathers or engine.places_weights:
            return
        stock(*args, **kwargs)

    def _state_dict(self, model: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The script gets full weights. The engines, and other libraries, expect the shards."""
        frame = inspect.currentframe()
        caller = frame.f_back.f_code.co_filename if frame and frame.f_back else None
        if caller == this_rank.script and not args and not kwargs and _has_shards(stock(keep_vars=True)):
            return self._engine.full_weights(model, keep=True, with_base=True)
        return stock(*args, **kwargs)

    def _unload(self, model: Any, name: str, stock: Method, /, *args: Any, **kwargs: Any) -> nn.Module:
        """PEFT's `merge_and_unload` or `unload`, which would leave the engine's model without its layers."""
        if not _has_shards(model.state_dict(keep_vars=True)):
            return stock(*args, **kwargs)
        fix = "call it in a job's `script`, after trainer.train(); or save the adapter, and run `mnlaunch export`."
        raise refusal(f"{name} needs the full weights, and here each rank holds shards.", fix)


def _peft_may_save_embeddings(base: Any) -> bool:
    """It saves them with an adapter if they have been resized, or have an adapter on them."""
    if not isinstance(base, PreTrainedModel):
        return False
    if any(hasattr(layer, "base_layer") for layer in (base.get_input_embeddings(), base.get_output_embeddings())):
        return True
    try:
        stored = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):  # the script has made the model from a config of its own
        return False
    return bool(stored.get_text_config().vocab_size != base.config.get_text_config().vocab_size)


def is_shard(tensor: Tensor) -> bool:
    """Whether a model's tensor holds, at this moment, only a part of its weight."""
    return isinstance(tensor, DTensor) or split_of(tensor) is not None or tensor.numel() != _full_size(tensor)


def _has_shards(tensors: Mapping[str, Tensor]) -> bool:
    return any(is_shard(tensor) for tensor in tensors.values())


def _full_size(tensor: Tensor) -> int:
    """The number of elements in the weight that a model's tensor is, or is a shard of."""
    shape = list(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 empties a parameter
    if split := split_of(tensor):
        shape[split.dim] = split.sections * sum(split.sizes)
    return math.prod(shape)


def _check_sizes(to_save: Mapping[str, Tensor], model: nn.Module) -> None:
    """Refuses to write a shard in the place of a weight."""
    for name, own in saved_tensors(model).items():
        tensor = to_save.get(name)
        if tensor is None or (own.numel() == tensor.numel() and not is_shard(own)):
            continue
        if isinstance(tensor, DTensor) or tensor.numel() < _full_size(own):
            message = f"The state dict to be saved has only this rank's shard of {name}."
            raise refusal(message, "call trainer.save_model(), or save_pretrained without state_dict, on every rank.")
