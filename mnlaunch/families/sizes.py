"""Reads a language model's sizes from its config.json.

Each public function but `with_experts` is the `read_shape` of some families in the catalog. It gets the config, and
then the family's TP blocks.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from mnlaunch.families.blocks import TPBlock
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.experts import Experts
from mnlaunch.families.shape import Latents, PerHead, Shape, Tensors


def llama(config: ModelConfig, attention: TPBlock, mlp: TPBlock, **fixed: bool) -> Shape:
    """A decoder with Llama's keys.

    Args:
        fixed: The switches that the family does not read from its config, among `qkv_bias`, `out_bias`, `mlp_bias` and
            `post_norms`.
    """
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    attention_bias = config.is_on("attention_bias")
    ffn_key = "intermediate_size"
    if config.experts and config.value("moe_intermediate_size"):
        ffn_key = "moe_intermediate_size"
    return Shape(
        config,
        attention,
        mlp,
        hidden,
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", max(1, hidden // heads)),
        ffn=config.size(ffn_key),
        vocab=config.size("vocab_size"),
        tied=config.is_on("tie_word_embeddings"),
        max_length=config.size("max_position_embeddings", 2048),
        attention_dropout=config.is_on("attention_dropout", 0.0),
        experts=config.experts,
        held_experts=config.experts,
        experts_per_token=config.size("num_experts_per_tok", 2) if config.experts else 0,
        qkv_bias=fixed.get("qkv_bias", attention_bias),
        out_bias=fixed.get("out_bias", attention_bias),
        mlp_bias=fixed.get("mlp_bias", config.is_on("mlp_bias")),
        post_norms=fixed.get("post_norms", False),
    )


def with_experts(shape: Shape, experts: Experts) -> Shape:
    """Adds what a family's description of its experts says to a shape in which every layer has only routed ones."""
    config = shape.config
    sparse_layers = experts.sparse_layers(config, shape.layers)
    if not shape.experts or not sparse_layers:
        return _with_dense_mlp(shape)
    if experts.shared:
        share = partial(replace, shared=experts.shared, shared_ffn=experts.shared.width(config))
        shape = share(shape, kinds=tuple(map(share, shape.kinds)))
    if sparse_layers == shape.layers:
        return shape
    assert not shape.kinds, "no family has both dense layers and several kinds of attention"
    sparse = replace(shape, layers=sparse_layers)
    dense = replace(_with_dense_mlp(shape), layers=shape.layers - sparse_layers)
    return replace(shape, kinds=(sparse, dense))


def _with_dense_mlp(shape: Shape) -> Shape:
    ffn = shape.config.size("intermediate_size")
    return replace(shape, ffn=ffn, experts=0, held_experts=0, shared=None, shared_ffn=0)


def qwen2_moe(config: ModelConfig, attention: TPBlock, mlp: TPBlock) -> Shape:
    """A decoder with a switch for the biases of its queries, keys and values."""
    return llama(config, attention, mlp, qkv_bias=config.is_on("qkv_bias", True), out_bias=False)


def glm4_moe(config: ModelConfig, attention: TPBlock, mlp: TPBlock) -> Shape:
    """A decoder with a switch for the norms of its queries and keys."""
    if not config.is_on("use_qk_norm"):
        attention = replace(attention, replicated=())
    return llama(config, attention, mlp, out_bias=False)


def latent_attention(config: ModelConfig, attention: TPBlock, mlp: TPBlock) -> Shape:
    """A decoder whose keys and values, and perhaps queries, are expanded from narrow latents that all heads share."""
    shape = llama(config, attention, mlp)
    latents = Latents(
        queries=config.count("q_lora_rank"),
        keys_and_values=config.size("kv_lora_rank"),
        rotary_key=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
    )
    head_dim = config.size("qk_nope_head_dim") + latents.rotary_key
    return replace(shape, kv_heads=shape.heads, head_dim=head_dim, latents=latents)


def qwen3_5(config: ModelConfig, attention: TPBlock, mlp: TPBlock, linear_attention: TPBlock) -> Shape:
    """A hybrid of layers with gated full attention and layers with linear attention."""
    shape = llama(config, attention, mlp, mlp_bias=False)
    interval = config.size("full_attention_interval", 4)
    full_layers = _has_full_attention(config, shape.layers, interval).count(True)
    queries_and_gates = PerHead(2 * shape.head_dim)
    outputs = (queries_and_gates, *shape.column_outputs[1:])
    full = replace(shape, layers=full_layers, outputs=outputs, gated_attention=True)

    # In the linear attention, a "head" is a value head, and a "KV head" has a query and a key.
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    taps = config.size("linear_conv_kernel_dim", 4)
    linear = replace(
        shape,
        attention=linear_attention,
        layers=shape.layers - full_layers,
        heads=config.size(linear_attention.heads_key),
        kv_heads=config.size(linear_attention.kv_heads_key),
        head_dim=value_dim,
        linear_key_dim=key_dim,
        qkv_bias=False,
        out_bias=False,
        outputs=(PerHead(value_dim, 2 * key_dim), PerHead(value_dim), PerHead(1), PerHead(1)),
        convolution=PerHead(taps * value_dim, taps * 2 * key_dim),
    )
    return replace(shape, kinds=(full, linear))


def gemma4(config: ModelConfig, attention: TPBlock, mlp: TPBlock, layer_embedding_width: int = 0) -> Shape:
    """A decoder whose last layers may reuse earlier keys and values, and whose layers may each have an embedding.

    Args:
        layer_embedding_width: The type's default for `hidden_size_per_layer_input`.
    """
    shape = _with_dense_mlp(llama(config, attention, mlp, post_norms=True))
    has_full_attention = _has_full_attention(config, shape.layers, 6)
    has_full_attention[-1] = True
    first_sharing = shape.layers - config.count("num_kv_shared_layers")
    counts = Counter((full, index >= first_sharing) for index, full in enumerate(has_full_attention))
    kinds = []
    for (full, shares_kv), count in counts.items():
        kind = replace(shape, layers=count)
        if full:
            kind = _gemma4_full_attention(kind)
        if shares_kv:
            kind = _gemma4_shared_kv(kind)
        kinds.append(kind)

    hidden, layers = shape.hidden, shape.layers
    unsplit: list[Tensors] = []
    idle = 0
    if width := config.count("hidden_size_per_layer_input", layer_embedding_width):
        vocabulary = config.size("vocab_size_per_layer_input", 262_144)
        unsplit += [
            (vocabulary * layers * width, 1),  # the layers' embeddings
            (hidden * layers * width, 1),  # a projection of the main embedding to the same size
            (width, 1),  # its norm
            (hidden * width, 2 * layers),  # each layer's gate and projection
            (hidden, layers),  # and its norm
        ]
    if config.is_on("enable_moe_block"):  # beside the MLP
        experts = config.size("num_experts")
        matrix = hidden * config.size("moe_intermediate_size")
        unsplit += [
            (experts * 2 * matrix, layers),  # the gate and up projections
            (experts * matrix, layers),  # the down projections
            (experts * hidden, layers),  # the router
            (experts, layers),  # a scale for each expert
            (hidden, 4 * layers),  # three norms, and the router's scale
        ]
        idle_experts = max(0, experts - config.size("top_k_experts"))
        idle = idle_experts * 3 * matrix * layers
    return replace(shape, kinds=tuple(kinds), unsplit=tuple(unsplit), idle_unsplit=idle)


def _gemma4_full_attention(shape: Shape) -> Shape:
    """These layers have wider heads, and may use their keys as their values."""
    config = shape.config
    # transformers reads the published keys, and saves the same as per_layer_config. The last layer is always full.
    per_layer = config.value("per_layer_config")
    last_layer = {}
    if isinstance(per_layer, dict) and per_layer:
        last_layer = list(per_layer.values())[-1]
    saved = ModelConfig(last_layer if isinstance(last_layer, dict) else {}, config.file)
    shape = replace(shape, head_dim=saved.size("head_dim", config.size("global_head_dim", 512)))
    if not config.is_on("attention_k_eq_v"):
        return shape
    kv_heads = saved.size("num_key_value_heads", config.size("num_global_key_value_heads", shape.kv_heads))
    without_values = replace(shape.attention, columns=shape.attention.columns[:2])
    return replace(shape, kv_heads=kv_heads, attention=without_values)


def _gemma4_shared_kv(shape: Shape) -> Shape:
    """These layers project and normalize only their queries, and may have a wider MLP."""
    block = shape.attention
    queries_only = replace(block, columns=block.columns[:1], replicated=block.replicated[:1])
    ffn = 2 * shape.ffn if shape.config.is_on("use_double_wide_mlp") else shape.ffn
    return replace(shape, attention=queries_only, ffn=ffn)


def _has_full_attention(config: ModelConfig, layers: int, interval: int) -> list[bool]:
    """For each layer, whether it has full attention: as `layer_types` says, or else the last of every `interval`."""
    listed = config.value("layer_types")
    if isinstance(listed, list) and len(listed) == layers:
        return [kind == "full_attention" for kind in listed]
    return [(index + 1) % interval == 0 for index in range(layers)]


def gpt2(config: ModelConfig, attention: TPBlock, mlp: TPBlock) -> Shape:
    """A decoder with learned positions, LayerNorms, biases and a plain MLP."""
    hidden = config.size("n_embd")
    heads = config.size("n_head")
    positions = config.size("n_positions", 1024)
    return Shape(
        config,
        attention,
        mlp,
        hidden,
        layers=config.size("n_layer"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=config.size("n_inner", 4 * hidden),
        vocab=config.size("vocab_size"),
        tied=config.is_on("tie_word_embeddings", True),
        gated=False,
        mlp_saved=4,  # gelu_new is written out in Python, and each of its steps keeps a tensor
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        positions=positions,
        max_length=positions,
        dropout=config.is_on("resid_pdrop", 0.1),
        attention_dropout=config.is_on("attn_pdrop", 0.1),
    )


def t5(config: ModelConfig, attention: TPBlock, mlp: TPBlock) -> Shape:
    """An encoder-decoder with a learned attention bias, and a plain or gated MLP."""
    layers = config.size("num_layers")
    heads = config.size("num_heads")
    dropout = config.is_on("dropout_rate", 0.1)
    gated = str(config.value("feed_forward_proj", "relu")).startswith("gated")
    return Shape(
        config,
        attention,
        mlp,
        config.size("d_model"),
        layers=config.size("num_decoder_layers", layers),
        heads=heads,
        kv_heads=heads,
        head_dim=config.size("d_kv", 64),
        ffn=config.size("d_ff"),
        vocab=config.size("vocab_size"),
        tied=config.is_on("tie_word_embeddings", True),
        gated=gated,
        mlp_saved=6 if gated else 1,
        encoder_layers=layers,
        position_buckets=config.size("relative_attention_num_buckets", 32),
        dropout=dropout,
        attention_dropout=dropout,
        mlp_dropout=dropout,
    )
