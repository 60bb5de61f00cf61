"""What a vision tower adds to a step on rows with images. TP does not split it, so each rank runs all of it."""

from dataclasses import dataclass

from mnlaunch.families.vision import VISION
from mnlaunch.planning.setup import FP32, TrainingSetup


@dataclass(frozen=True)
class _Tower:
    """A vision transformer's sizes. A patch is to it what a token is to the language model."""

    width: int
    ffn: int
    layers: int
    patch_values: int  # the numbers of one patch, as the processor gives them
    patches_per_token: int
    saved_widths: int

    @classmethod
    def of(cls, setup: TrainingSetup) -> "_Tower":
        model = setup.model.config
        vision = VISION[model.model_type]
        config = model.towers()["vision_config"]
        width = config.size("hidden_size", 1152)
        return cls(
            width=width,
            ffn=config.size("intermediate_size", 4 * width),
            layers=config.count("depth") or config.size("num_hidden_layers", 27),
            patch_values=3 * config.size("temporal_patch_size", 1) * config.size("patch_size", 16) ** 2,
            patches_per_token=vision.patches_per_token(model),
            saved_widths=vision.saved_widths,
        )

    @property
    def saved_by_a_layer(self) -> int:
        """The elements for each patch."""
        return self.saved_widths * self.width + 2 * self.ffn


def _most_patches(setup: TrainingSetup, tower: _Tower) -> int:
    """Of one micro-batch."""
    return setup.layout.micro_batch * setup.lengths.most_image_tokens * tower.patches_per_token


def saved(setup: TrainingSetup) -> float:
    """The bytes of a step's pixels, which are all on the device at once, and what a trained tower saves."""
    if not setup.has_images:
        return 0
    tower = _Tower.of(setup)
    per_patch: float = FP32 * tower.patch_values * setup.layout.accumulation
    if setup.trains_tower:
        per_layer = setup.recomputed * tower.width + (1 - setup.recomputed) * tower.saved_by_a_layer
        outside_layers = tower.patch_values + 3 * tower.width
        per_patch += setup.element * (tower.layers * per_layer + outside_layers)
    return _most_patches(setup, tower) * per_patch


def working(setup: TrainingSetup) -> float:
    """The bytes that come and go inside one of the tower's layers."""
    if not setup.has_images:
        return 0
    tower = _Tower.of(setup)
    per_patch = 2 * (tower.width + tower.ffn)  # the layer's own results, or their gradients
    if setup.trains_tower and setup.checkpointing:
        per_patch += tower.saved_by_a_layer
    return _most_patches(setup, tower) * setup.element * per_patch


def flops(setup: TrainingSetup) -> float:
    """The tower's work in an ordinary micro-batch. A row's patches are taken to be one image's, and see each other."""
    if not setup.has_images:
        return 0
    tower = _Tower.of(setup)
    patches = setup.lengths.image_tokens * tower.patches_per_token
    multiply_adds = tower.layers * tower.width * (4 * tower.width + 2 * tower.ffn + 2 * patches)
    passes = 3 + setup.recomputed if setup.trains_tower else 1
    return 2 * passes * multiply_adds * patches * setup.layout.micro_batch
