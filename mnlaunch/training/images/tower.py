"""Keeps the ranks in step through a vision tower that only some micro-batches have a use for."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from mnlaunch.data.image_tokens import ImageInputs
from mnlaunch.families.vision import VISION
from mnlaunch.training.mesh import Mesh, to_device
from mnlaunch.training.model.tensor_parallel import collectives, hooks
from mnlaunch.training.model.tensor_parallel.splits import split_of
from mnlaunch.training.model.towers import freeze, tower_parameters

_BLANK_SIZE = (64, 64)


def freeze_unused_modules(model: PreTrainedModel) -> None:
    """One process never updates a module whose result is thrown away. An engine would decay its weights."""
    pattern = VISION[model.config.model_type].unused_modules
    for name, module in model.named_modules():
        if pattern and fnmatchcase(name, pattern):
            freeze(module.parameters())


def run_without_gradients(model: PreTrainedModel) -> None:
    """For a frozen tower. Activation checkpointing would give its input a gradient, and so a backward pass."""
    backbone = model.base_model
    vars(backbone)["get_image_features"] = torch.no_grad()(backbone.get_image_features)


def average_gradients_over_tp(model: nn.Module, mesh: Mesh) -> None:
    """Keeps the TP ranks' copies of a trained vision tower equal. Call it before an engine shards the model.

    Each rank computes the tower's full gradient, but a GPU's kernels add up in no fixed order, and Adam would turn the
    differences into steps.
    """
    if not isinstance(model, PreTrainedModel) or model.config.model_type not in VISION:
        return
    for parameter in tower_parameters(model):
        if parameter.requires_grad and split_of(parameter) is None:
            parameter.register_hook(partial(_mean, mesh))


def _mean(mesh: Mesh, gradient: Tensor) -> Tensor:
    return collectives.all_reduce(gradient / mesh.tp.size, mesh.tp.group)


class BlankImage:
    """Runs the tower on a blank image in each forward pass that has no image, and adds nothing to the result.

    The engines gather the tower's weights and reduce its gradients in collectives, which every rank must join. The
    blank image enters at the point where real ones do, so the order of those collectives is the same. It takes no
    token, so the loss, the counts of tokens and the language model's work stay as they are.
    """

    def __init__(self, model: PreTrainedModel, inputs: ImageInputs) -> None:
        self._backbone = model.base_model
        self._decoder = model.get_decoder()
        self._pixels = inputs.pixels_of([Image.new("RGB", _BLANK_SIZE, "gray")])
        self._is_needed = False

    def attach(self) -> None:
        """Call it before the engine adds its own hooks."""
        hooks.before_call(self._backbone, self._note_inputs)
        hooks.before_call(self._decoder, self._add_blank)

    def _note_inputs(self, _args: tuple, kwargs: hooks.Keywords) -> None:
        is_generating = bool(kwargs.get("use_cache"))
        self._is_needed = kwargs.get("pixel_values") is None and not is_generating

    def _add_blank(self, args: tuple, kwargs: hooks.Keywords) -> tuple[tuple, hooks.Keywords] | None:
        if not self._is_needed:
            return None
        self._is_needed = False
        embeddings = kwargs["inputs_embeds"]
        pixels = {name: to_device(value, embeddings.device) for name, value in self._pixels.items()}
        pixels["pixel_values"] = pixels["pixel_values"].to(embeddings.dtype)
        encode: Callable[..., Any] = self._backbone.get_image_features
        features = encode(**pixels, return_dict=True).pooler_output[0]
        nothing = features[:0].sum().to(embeddings.dtype)  # unlike a product with zero, it is never NaN
        return args, kwargs | {"inputs_embeds": embeddings + nothing}
