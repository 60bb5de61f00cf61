"""Counts the tensors of a multimodal model's other towers and their projectors, which TP does not split.

The catalog names a reader for each tower. It gets the tower's config, and the model's for the language model's width.
"""

from collections.abc import Callable, Mapping

from mnlaunch.families.config import ModelConfig
from mnlaunch.families.shape import Tensors, without_empty

Reader = Callable[[ModelConfig, ModelConfig], list[Tensors]]

_MAX_GUESSED_SIZE = 1 << 20


def tensors_of(config: ModelConfig, readers: Mapping[str, Reader]) -> tuple[Tensors, ...]:
    """The tensors of all the towers in `config`. A tower that has no reader counts as a plain transformer."""
    tensors = []
    for key, tower in config.towers().items():
        read = readers.get(key, _plain_transformer)
        tensors += read(tower, config)
    return tuple(without_empty(tensors))


def gemma3_vision(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """SigLIP, and a projector of one matrix and a norm."""
    width = tower.size("hidden_size", 768)
    return [
        *_siglip(tower, width=768, ffn=3072, layers=12, image=224, patch=16),
        (width * model.size("hidden_size"), 1),
        (width, 1),
    ]


def mistral3_vision(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """Pixtral, a patch merger, and a projector of two layers."""
    width = tower.size("hidden_size", 1024)
    layers = tower.size("num_hidden_layers", 24)
    pixels = tower.size("num_channels", 3) * tower.size("patch_size", 16) ** 2
    hidden = model.size("hidden_size")
    bias = model.is_on("multimodal_projector_bias")
    return [
        (pixels * width, 1),  # the patch embedding
        (width, 2 * layers + 2),  # norms
        (width * width, 4 * layers),  # attention
        (width * tower.size("intermediate_size", 4096), 3 * layers),  # MLPs
        ((width * model.size("spatial_merge_size", 2)) ** 2, 1),  # the merger
        *_linear(width, hidden, bias=bias),
        *_linear(hidden, hidden, bias=bias),
    ]


def qwen3_5_vision(tower: ModelConfig, _model: ModelConfig) -> list[Tensors]:
    """An encoder of patches in space and time, and a merger of two layers."""
    width = tower.size("hidden_size", 1152)
    pixels = tower.size("in_channels", 3) * tower.size("temporal_patch_size", 2) * tower.size("patch_size", 16) ** 2
    merged = width * tower.size("spatial_merge_size", 2) ** 2
    return [
        *_linear(pixels, width),
        (tower.size("num_position_embeddings", 2304) * width, 1),
        (width, 2),  # the merger's norm
        *_encoder(width, tower.size("intermediate_size", 4304), tower.size("depth", 27)),
        *_linear(merged, merged),
        *_linear(merged, tower.size("out_hidden_size", 3584)),
    ]


def gemma4_vision(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """An encoder with Gemma's layers, and a projector of one matrix."""
    width = tower.size("hidden_size", 768)
    layers = tower.size("num_hidden_layers", 16)
    head_dim = tower.size("head_dim", 64)
    return [
        (3 * tower.size("patch_size", 16) ** 2 * width, 1),  # the patch embedding
        (2 * tower.size("position_embedding_size", 10240) * width, 1),
        (width * head_dim * tower.size("num_attention_heads", 12), 2 * layers),  # queries and outputs
        (width * head_dim * tower.size("num_key_value_heads", 12), 2 * layers),  # keys and values
        (width * tower.size("intermediate_size", 3072), 3 * layers),  # MLPs
        (head_dim, 2 * layers),  # the norms of queries and keys
        (width, 4 * layers),  # the other norms
        (width * model.size("hidden_size"), 1),  # the projector
    ]


def gemma4_audio(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """Two subsampling convolutions, a conformer, and a projector."""
    width = tower.size("hidden_size", 1024)
    layers = tower.size("num_hidden_layers", 12)
    outputs = tower.size("output_proj_dims", 1536)
    first, second = 128, 32  # the channels of the 3 x 3 convolutions, in every published model
    return [
        *_linear(9, first),
        *_linear(9 * first, second),
        (first // 4 * second * width, 1),
        (width * width, 6 * layers),
        (2 * width * width, layers),
        (4 * width * width, 4 * layers),
        (width * tower.size("conv_kernel_size", 5), layers),
        (width // tower.size("num_attention_heads", 8), layers),
        (width, 9 * layers),
        *_linear(width, outputs),
        (outputs * model.size("hidden_size"), 1),
    ]


def phi4_vision(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """SigLIP, a projector of two layers, and two learned separators."""
    width = tower.size("hidden_size", 1152)
    hidden = model.size("hidden_size")
    return [
        *_siglip(tower, width=1152, ffn=4304, layers=27, image=448, patch=14),
        *_linear(width, hidden),
        *_linear(hidden, hidden),
        (width, 2),
    ]


def phi4_audio(tower: ModelConfig, model: ModelConfig) -> list[Tensors]:
    """Subsampling convolutions, a conformer whose convolutions are as wide as its layers, and two projectors."""
    width = tower.size("hidden_size", 1024)
    layers = tower.size("num_blocks", 24)
    hidden = model.size("hidden_size")
    ffn = tower.size("intermediate_size", 1536)
    channels = tower.size("nemo_conv_channels", 1024)
    halvings = tower.size("time_reduction", 8).bit_length() - 1
    bands = -(-tower.size("input_size", 80) // 2**halvings)  # rounded up
    distances = tower.size("bias_max_distance", 1000)
    if not tower.is_on("bias_symmetric"):
        distances *= 2
    return [
        # The subsampling.
        *_linear(9, channels, halvings),
        *_linear(channels, channels, max(0, halvings - 1)),
        *_linear(channels * bands, width),
        # The conformer.
        (distances * tower.size("num_attention_heads", 16), 1),
        *_linear(width, 2 * ffn, 2 * layers),
        *_linear(ffn, width, 2 * layers),
        *_linear(width, width, 6 * layers),
        *_linear(width, 2 * width, layers),
        *_linear(tower.size("kernel_size", 3), width, layers),
        (width, 12 * layers),
        # The projectors.
        *_linear(width * tower.size("downsample_rate", 1), hidden, 2),
        *_linear(hidden, hidden, 2),
    ]


def _plain_transformer(tower: ModelConfig, _model: ModelConfig) -> list[Tensors]:
    """A guess at an unknown tower, from whichever of the usual keys it has."""

    def first_of(*keys: str) -> int:
        for key in keys:
            value = tower.value(key)
            if type(value) is int and 0 < value < _MAX_GUESSED_SIZE:
                return value
        return 0

    width = first_of("embed_dim", "hidden_size", "d_model")
    ffn = first_of("intermediate_size", "encoder_ffn_dim") or 4 * width
    layers = first_of("num_hidden_layers", "depth", "encoder_layers", "num_layers")
    return _encoder(width, ffn, layers)


def _siglip(tower: ModelConfig, *, width: int, ffn: int, layers: int, image: int, patch: int) -> list[Tensors]:
    """A SigLIP vision encoder. The keyword arguments are the defaults for what its config leaves out."""
    width = tower.size("hidden_size", width)
    ffn = tower.size("intermediate_size", ffn)
    patch = tower.size("patch_size", patch)
    patches = (tower.size("image_size", image) // patch) ** 2
    tensors = [
        *_linear(tower.size("num_channels", 3) * patch**2, width),  # the patch embedding
        (patches * width, 1),  # positions
        (width, 2),  # the final norm
        *_encoder(width, ffn, tower.size("num_hidden_layers", layers)),
    ]
    if tower.is_on("vision_use_head", True):  # attention pooling
        tensors += [*_linear(width, width, 4), *_linear(width, ffn), *_linear(ffn, width), (width, 3)]
    return tensors


def _encoder(width: int, ffn: int, layers: int) -> list[Tensors]:
    """Transformer layers with biases, LayerNorms and a plain MLP."""
    return [
        *_linear(width, width, 4 * layers),
        *_linear(width, ffn, layers),
        *_linear(ffn, width, layers),
        (width, 4 * layers),
    ]


def _linear(inputs: int, outputs: int, copies: int = 1, bias: bool = True) -> list[Tensors]:
    tensors = [(inputs * outputs, copies)]
    if bias:
        tensors.append((outputs, copies))
    return tensors
