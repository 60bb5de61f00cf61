"""`ImageTraining`: all that an SFT trainer does differently because its rows have images."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mnlaunch.data.image_tokens import ImageInputs
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.images import tower
from mnlaunch.training.images.steps import TowerSteps
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.towers import freeze, tower_parameters

_ZERO_GRADIENT = (
    "This step has no image. One process would leave the vision tower as it is. An optimizer from DeepSpeed's config "
    "or from a script gets a gradient of zero for it instead, so its weight decay and its momentum still move it."
)


class ImageTraining:
    """Prepares a model's vision tower, before TP and the engine get the model.

    Args:
        model: With any adapter. It is changed in place.
        inputs: The model's way to take images.
        context: This rank's.
        freezes: Whether the tower, with any adapter on it, stays as it is.
    """

    def __init__(self, model: nn.Module, inputs: ImageInputs, context: RankContext, freezes: bool) -> None:
        self._model = unwrapped(model)
        self._mesh = context.mesh
        self._steps: TowerSteps | None = None
        self._has_warned = False

        tower.freeze_unused_modules(self._model)
        if freezes:
            freeze(tower_parameters(self._model))
        is_trained = any(parameter.requires_grad for parameter in tower_parameters(self._model))
        self._mesh.say(f"The rows have images. The vision tower is {'trained' if is_trained else 'frozen'}.")
        if not is_trained:
            tower.run_without_gradients(self._model)

        engine = context.engine
        if isinstance(engine, ShardingEngine) and (is_trained or engine.shards_weights):
            tower.BlankImage(self._model, inputs).attach()
            self._steps = TowerSteps() if is_trained else None

    def adapt_optimizer(self, optimizer: Optimizer) -> None:
        """Takes the optimizer that the Trainer has just made."""
        if self._steps:
            self._steps.attach(optimizer, set(tower_parameters(self._model)))

    def begin_step(self, batches: Sequence[dict[str, Any]], real_rows: Sequence[int | None]) -> None:
        """A collective that takes this rank's micro-batches of a step, and how many real rows each has."""
        if self._steps is None:
            return
        own = [batch for batch, rows in zip(batches, real_rows, strict=True) if rows != 0 and "pixel_values" in batch]
        (count,) = self._mesh.sum_over_loss_axis([len(own)])
        self._steps.has_images = count > 0
        if batches and not count and not self._steps.is_attached and not self._has_warned:
            self._has_warned = True
            self._mesh.say(_ZERO_GRADIENT, logging.WARNING)
