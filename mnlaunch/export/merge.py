"""Merges an adapter with PEFT's own arithmetic, one layer at a time, on a model that holds no weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from mnlaunch.artifacts.manifest import QuantizedBase
from mnlaunch.export.adapter import AttachedAdapter, config_of
from mnlaunch.export.precision import Survival
from mnlaunch.export.quantized import as_in_training, quantized_weights
from mnlaunch.export.weights import StoredWeights
from mnlaunch.findings import Failure, Finding

# The values of init_lora_weights that can be merged. The others, such as PiSSA,
# change the base weights as well when the adapter is made.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# Files and modules differ in these: GPT-2's files lack the prefix, and multimodal models have been rearranged.
_CONTAINERS = ("model", "transformer", "language_model")


def _refusal(message: str, fix: str = "merge it with PEFT's merge_and_unload, or pass --no-merge.") -> Failure:
    return Failure(Finding("export-failed", message, fix))


class _Wrapper(NamedTuple):
    """The PEFT module that has taken over a parameter, and the parameter's name inside the original module."""

    layer: BaseTunerLayer | ModulesToSaveWrapper
    inner_name: str


class Merger:
    """Gives a base model's tensors with an adapter merged into them.

    PEFT wraps a model whose weights are placeholders. Each layer's real weights are read only while it is merged.

    Args:
        adapter: The adapter's folder.
        base: The base model's folder.
        stored: The base model's weights.
        quantized: How they were quantized in training, if they were.

    Attributes:
        config_changes: The keys of the base's config that the merge changes. Complete once `tensors` has ended.
        is_classifier: Whether the merged model has the adapter's classification head in place of the base's head.
    """

    def __init__(self, adapter: Path, base: Path, stored: StoredWeights, quantized: QuantizedBase | None) -> None:
        self._stored = stored
        attached = AttachedAdapter(adapter, base, _mergeable_config(adapter))
        self.config_changes = attached.config_changes
        self.is_classifier = attached.is_classifier
        self._model = attached.model
        self._shapes = attached.shapes
        self._tied_to = {name: group for group in attached.tied_groups for name in group}

        # Where each parameter is in the base's files: under one key, or in several parts.
        self._keys = _stored_keys(self._model, stored)
        self._parts: dict[str, list[str]] = {}
        for name in self._shapes:
            if name not in self._keys:
                keys = _stored_parts(self._model, name)
                if keys and all(key in stored.meta for key in keys):
                    self._parts[name] = keys

        self._rounding: dict[str, Callable[[Tensor], Tensor]] = {}  # by key
        if quantized:
            for name, is_transposed in quantized_weights(self._model, quantized).items():
                for key in [self._keys[name]] if name in self._keys else self._parts.get(name, []):
                    self._rounding[key] = partial(as_in_training, settings=quantized, is_transposed=is_transposed)

        self._replaced = attached.attach()
        self._changed_groups = []
        for group in attached.tied_groups:
            if any(self._wrapper(name) or name in self._replaced for name in group):
                self._changed_groups.append(group)

    @property
    def changed_tensors(self) -> int:
        """How many parameters the adapter may change."""
        return sum(map(len, self._changed_groups))

    def tensors(self, survival: Survival) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor of the merged model, under the base's own keys. What the adapter changes is in fp32.

        `survival` is given each changed tensor.
        """
        left_out = {"lm_head.weight"} if self.is_classifier else set()
        for group in self._changed_groups:
            yield from self._merged_group(group, survival)
            for name in group:
                left_out.update(self._parts.get(name, ()))
                if name in self._keys:
                    left_out.add(self._keys[name])
        for key in self._stored.meta:
            if key not in left_out:
                yield key, self._read(key)

    def _read(self, key: str) -> Tensor:
        """One of the base's tensors, with the values that it had in training."""
        tensor = self._stored.read(key)
        return self._rounding[key](tensor) if key in self._rounding else tensor

    def _merged_group(self, names: list[str], survival: Survival) -> Iterator[tuple[str, Tensor]]:
        """Merges the names of one parameter. An adapter on only one of two tied weights unties them."""
        merged = {name: self._merged(name) for name in names}
        is_in_base = names[0] in self._parts or any(name in self._keys for name in names)
        is_new_head = self.is_classifier and not is_in_base
        if survival.dtype != "float32" and not is_new_head:
            for name, tensor in merged.items():
                survival.add(name, self._stored_value(name).nan_to_num_(0), tensor)

        still_tied = all(merged[name].equal(merged[names[0]]) for name in names[1:])
        # T5 always ties what its files leave out, and reads this key as whether to scale its output.
        if not still_tied and not hasattr(self._model.config, "scale_decoder_outputs"):
            self.config_changes["tie_word_embeddings"] = False
        for name, tensor in merged.items():
            if name in self._parts:
                keys = self._parts[name]
                is_of_experts = tensor.ndim == 3
                parts = tensor.flatten(0, 1).chunk(len(keys)) if is_of_experts else [tensor]
                for key, part in zip(keys, parts, strict=True):
                    yield key, part.clone()
            elif name in self._keys or not still_tied or is_new_head:
                yield self._keys.get(name, name), tensor

    def _wrapper(self, name: str) -> _Wrapper | None:
        """The PEFT module on the way to a parameter, or None if the adapter leaves the parameter alone."""
        module = self._model
        parts = name.split(".")
        for depth, part in enumerate(parts[:-1], 1):
            module = module.get_submodule(part)
            layer = getattr(module, "token_adapter", module)  # trainable tokens
            inner_name = ".".join(parts[depth:])
            if isinstance(layer, ModulesToSaveWrapper):
                return _Wrapper(layer, inner_name)
            if isinstance(layer, BaseTunerLayer) and "." not in inner_name:
                return _Wrapper(layer, inner_name)
        return None

    def _merged(self, name: str) -> Tensor:
        """One parameter's merged value, in fp32."""
        wrapper = self._wrapper(name)
        if wrapper is None:
            tensor = self._base(name)
        elif isinstance(wrapper.layer, ModulesToSaveWrapper):
            trained = wrapper.layer.modules_to_save["default"].get_parameter(wrapper.inner_name)
            tensor = trained.data.to(torch.float32, copy=True)
        else:
            prefix = name.removesuffix(wrapper.inner_name)
            tensor = self._merge_layer(wrapper.layer, prefix)[wrapper.inner_name]
        if not tensor.isfinite().all():
            message = f"The merged {name} is not finite, or the adapter lacks its new rows."
            raise _refusal(message, "use another checkpoint.")
        return tensor

    @torch.no_grad()
    def _merge_layer(self, layer: BaseTunerLayer, prefix: str) -> dict[str, Tensor]:
        """Puts the real weights into a layer, has PEFT merge it, and puts the placeholders back.

        `prefix` is the layer's name with its final dot. The result has the layer's parameters by their names inside it.
        """
        original = layer.get_base_layer()
        placeholders = dict(original.named_parameters(recurse=False))
        for name in placeholders:
            setattr(original, name, nn.Parameter(self._base(prefix + name), requires_grad=False))
        while isinstance(layer, BaseTunerLayer):  # one for each parameter that target_parameters names
            layer.merge()
            layer.merged_adapters.clear()
            layer = layer.base_layer
        merged = {name: getattr(original, name).data for name in placeholders}
        for name, placeholder in placeholders.items():
            setattr(original, name, placeholder)
        return merged

    def _base(self, name: str) -> Tensor:
        """One parameter's value before the merge, in fp32 and in the model's shape."""
        if name in self._replaced:
            return self._replaced[name].to(torch.float32, copy=True)
        return self._stored_value(name)

    def _stored_value(self, name: str) -> Tensor:
        """One parameter's value in the base's files, in fp32 and in the model's shape."""
        shape = self._shapes[name]
        other_shape = f"The base model's files hold {name} in another shape than the model does."
        if name in self._parts:
            stacked = torch.cat([self._read(key) for key in self._parts[name]]).float()
            if stacked.numel() != shape.numel():
                raise _refusal(other_shape)
            return stacked.view(shape)

        # Its own tensor where the files have one, as Flan-T5's have for the head, and else the one it is tied to.
        stored_names = [tied for tied in (name, *self._tied_to[name]) if tied in self._keys]
        if not stored_names:
            raise _refusal(f"The base model's files hold {name} in another form than the model does.")
        tensor = self._read(self._keys[stored_names[0]]).float()
        if tensor.shape == shape:
            return tensor
        if "vocab_size" not in self.config_changes or tensor.shape[1:] != shape[1:]:
            raise _refusal(other_shape)
        resized = torch.full(shape, torch.nan)  # the adapter must fill every new row
        resized[: len(tensor)] = tensor[: len(resized)]
        return resized


def _mergeable_config(adapter: Path) -> peft.PeftConfig:
    """PEFT's config for an adapter. Raises Failure for one that cannot be merged here."""
    config = config_of(adapter)
    if config.peft_type != "LORA":
        kind = peft.PeftType(config.peft_type).value
        raise _refusal(f"This adapter is of the type {kind}, and only LoRA and its variants are merged.")
    if config.init_lora_weights not in _PLAIN_STARTS or config.layer_replication:
        raise _refusal("This adapter's init_lora_weights or layer_replication changed the base model too.")
    return config


def _stored_parts(model: nn.Module, name: str) -> list[str]:
    """The keys whose tensors, concatenated, are a parameter that transformers renames or fuses from the experts'.

    They are found by saving a small tensor of counting numbers in its place. Any other conversion gives none.
    """
    shape = model.get_parameter(name).shape
    is_of_experts = len(shape) == 3
    marker = torch.arange(shape[0] * 4).view(-1, 2, 2) if is_of_experts else torch.arange(4).view(2, 2)
    try:
        saved = revert_weight_conversion(model, {name: marker})
    except (RuntimeError, ValueError, IndexError):
        return []
    if any(part.shape[1:] != (2,) for part in saved.values()):
        return []
    if not is_of_experts and len(saved) > 1:
        return []
    keys = sorted(saved, key=lambda key: saved[key].flatten().tolist())
    joined = torch.cat([saved[key] for key in keys])
    return keys if joined.equal(marker.view(-1, 2)) else []


def _stored_keys(model: transformers.PreTrainedModel, stored: StoredWeights) -> dict[str, str]:
    """Each parameter's key in the files, where it has one: its own name, or the only key with the same core."""

    def core(name: str) -> tuple[str, ...]:
        return tuple(part for part in name.split(".") if part not in (*_CONTAINERS, model.base_model_prefix))

    by_core = defaultdict(list)
    for key in stored.meta:
        by_core[core(key)].append(key)
    keys = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        candidates = [name] if name in stored.meta else by_core[core(name)]
        if len(candidates) == 1:
            keys[name] = candidates[0]
    return keys
