"""The model families that the built-in SFT trains on images, and what differs between them."""

from collections.abc import Callable
from dataclasses import dataclass

from mnlaunch.families.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How one family takes images.

    Attributes:
        label: Its name in a message.
        marker_keys: The keys of its config that have the ids of the tokens before and after an image's own.
        types_input: The model's input that is 1 at each of an image's tokens.
        has_fixed_size: Whether its processor gives every image one size, and so one number of tokens.
        is_bidirectional: Whether an image's tokens all see each other, which flash attention cannot express.
        linears: The names of the tower's linear layers, which LoRA can adapt.
        unused_modules: A pattern for the tower's modules whose results the model throws away.
        saved_widths: How many tensors of the tower's width one of its layers saves for the backward pass.
        patches_per_token: How many of the tower's patches become one token, given the model's config.
    """

    label: str
    marker_keys: tuple[str, str]
    types_input: str
    has_fixed_size: bool = False
    is_bidirectional: bool = False
    linears: tuple[str, ...]
    unused_modules: str = ""
    saved_widths: int
    patches_per_token: Callable[[ModelConfig], int]


def _gemma3_patches(model: ModelConfig) -> int:
    tower = model.towers()["vision_config"]
    patches = (tower.size("image_size", 224) // tower.size("patch_size", 16)) ** 2
    return max(patches // model.size("mm_tokens_per_image", 256), 1)


def _qwen_patches(model: ModelConfig) -> int:
    return model.towers()["vision_config"].size("spatial_merge_size", 2) ** 2


_QWEN3_5 = Vision(
    label="Qwen3.5",
    marker_keys=("vision_start_token_id", "vision_end_token_id"),
    types_input="mm_token_type_ids",
    linears=("qkv", "proj", "linear_fc1", "linear_fc2"),
    saved_widths=11,  # its rotary embedding saves more
    patches_per_token=_qwen_patches,
)

# By model type.
VISION = {
    "gemma3": Vision(
        label="Gemma 3",
        marker_keys=("boi_token_id", "eoi_token_id"),
        types_input="token_type_ids",
        has_fixed_size=True,
        is_bidirectional=True,
        linears=("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"),
        unused_modules="*vision_tower*.head",
        saved_widths=8,  # both norms' inputs and outputs, and attention's queries, keys, values and output
        patches_per_token=_gemma3_patches,
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}
