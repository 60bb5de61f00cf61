"""Estimates the bytes of one micro-batch's activations and logits, with transformers' layers and SDPA."""

from dataclasses import replace

from mnlaunch.families.shape import Latents, Linear, Shape
from mnlaunch.planning import shared_attention
from mnlaunch.planning.setup import FP32, TrainingSetup

# TRL's loss holds the logits of this many tokens, for this many words of the vocabulary, at once.
TRL_TILE_TOKENS = 4096
TRL_TILE_VOCABULARY = 32768
# The logits that the vocabulary-parallel loss holds at once.
CUDA_CHUNK = 1 << 26
CPU_CHUNK = 1 << 22
# The tokens that transformers' linear attention takes at once.
LINEAR_ATTENTION_CHUNK = 64


def logits(setup: TrainingSetup) -> float:
    """What the loss holds."""
    shard = setup.shard
    tokens = setup.own_tokens
    # A logit comes in the job's precision, and then twice in fp32: the softmax and its gradient.
    per_logit = setup.element + 2 * FP32
    if setup.holds_logits:
        return per_logit * tokens * setup.model.vocab
    if setup.layout.tp > 1:
        chunk = CUDA_CHUNK if setup.cuda else CPU_CHUNK
        return per_logit * min(tokens * shard.vocab, chunk) + FP32 * tokens * shard.hidden

    tile = min(tokens, TRL_TILE_TOKENS) * min(shard.vocab, TRL_TILE_VOCABULARY)
    # TRL adds up the gradients of the hidden states, and of a trained head, in fp32.
    gradient_rows = tokens if setup.lora else tokens + shard.vocab
    return (setup.element + FP32) * tile + FP32 * gradient_rows * shard.hidden


def saved(setup: TrainingSetup) -> float:
    """What the forward pass saves for the backward pass, the loss aside."""
    model = setup.model
    # Outside the layers, the sequence is not split: the last norm, what it passes on, and the dropouts at both ends.
    per_element = _norm_element(setup) + setup.element
    if model.dropout:
        per_element += 2 * _mask_element(setup)
    outside = per_element * model.hidden
    if model.encoder_layers:
        outside *= 2
    if setup.has_router_loss:  # it keeps each router's logits and their softmax, whatever is recomputed
        outside += 2 * setup.element * model.mixtures * model.experts

    if_checkpointed = 0 if setup.offloads_activations else model.blocks * _stream(setup, setup.element)
    if_not = 0.0
    for kind in setup.shard.layer_kinds:
        if_not += kind.attentions * _attention(setup, kind) + kind.blocks * _saved_mlp(setup, kind)
    return setup.own_tokens * (setup.recomputed * if_checkpointed + (1 - setup.recomputed) * if_not + outside)


def layer_input(setup: TrainingSetup) -> float:
    """What checkpointing saves of one layer."""
    return setup.own_tokens * _stream(setup, setup.element)


def working(setup: TrainingSetup) -> float:
    """What the backward pass adds while it is inside one layer: the gradients, and the layer if it is recomputed."""
    return setup.own_tokens * max(_working(setup, kind) for kind in setup.shard.layer_kinds)


def _working(setup: TrainingSetup, shard: Shape) -> float:
    """The same for one token, in one kind of layer."""
    inner_gradients = setup.element * 2 * shard.active_ffn
    if setup.mlp_tiles > 1:  # one tile is recomputed at a time, so attention's gradients may be the larger
        one_tile = (inner_gradients + _mlp(setup, shard)) / setup.mlp_tiles
        inner_gradients = max(one_tile, _attention_gradients(setup, shard))
    per_token = inner_gradients + setup.element * 2 * shard.hidden
    if setup.checkpointing:
        attentions = 2 if shard.encoder_layers else 1
        per_token += attentions * _attention(setup, shard) + _saved_mlp(setup, shard)
    return per_token


def _attention_gradients(setup: TrainingSetup, shard: Shape) -> float:
    """Those of the queries, keys, values and output. Flash attention has a key's for each query head at first."""
    return max(setup.element * 4 * shard.heads * shard.head_dim, _attended(setup, shard))


def _attended(setup: TrainingSetup, shard: Shape) -> float:
    """The queries, keys, values and output, on the rank of a CP group that has the most."""
    by_rank = shared_attention.blocks(shard, setup.layout.cp, setup.length)
    return setup.element * 2 * max(each.queries + each.keys for each in by_rank)


# The bytes that are saved for one element.


def _norm_element(setup: TrainingSetup) -> int:
    if setup.model.layer_norm:  # it keeps its input alone
        return setup.element
    return _rms_norm_element(setup)


def _rms_norm_element(setup: TrainingSetup) -> int:
    """RMSNorm keeps its input in fp32, and for a trained weight the normalised value. Fused, it keeps its input."""
    if setup.fused:
        return setup.element
    if setup.lora:
        return FP32
    return FP32 + setup.element


def _mask_element(setup: TrainingSetup) -> int:
    """A dropout's mask: CUDA's fused kernel keeps a byte, the CPU's a number."""
    return 1 if setup.cuda else setup.element


# The bytes that are saved for one token. `shard` is one of the kinds of layer in the largest shard.


def _stream(setup: TrainingSetup, element: float) -> float:
    """A tensor of the residual stream, which sequence parallelism splits."""
    size = element * setup.model.hidden
    return size / setup.layout.tp if setup.sequence_parallel else size


def _norms(setup: TrainingSetup) -> float:
    """The norm before an attention or an MLP, and the one after it where the model has that too."""
    one_norm = _stream(setup, _norm_element(setup))
    return 2 * one_norm if setup.model.post_norms else one_norm


def _inputs(setup: TrainingSetup, linears: list[Linear], saved_anyway: bool = False) -> float:
    """What projections that share one input keep of it. With `saved_anyway`, its producer keeps it already."""
    width = linears[0].inputs
    shared = 0 if saved_anyway else setup.element * width
    lora = setup.lora
    if not lora:
        return shared
    adapted = len([linear for linear in linears if lora.adapts(linear)])
    if not adapted:
        return 0
    low_rank = adapted * setup.element * lora.rank
    if lora.dropout:  # each adapter has its own copy, with its mask
        return adapted * (setup.element + _mask_element(setup)) * width + low_rank
    return shared + low_rank


def _block_frame(setup: TrainingSetup, columns: list[Linear]) -> float:
    """What an attention and an MLP both have: the norms, the input of the first projections, and the last dropout."""
    total = _norms(setup) + _inputs(setup, columns)
    if setup.shard.dropout:
        total += _stream(setup, _mask_element(setup))
    return total


def _attention(setup: TrainingSetup, shard: Shape) -> float:
    if shard.latents:
        return _latent_attention(setup, shard, shard.latents)
    if shard.linear_key_dim:
        return _linear_attention(setup, shard)
    queries = shard.heads * shard.head_dim
    keys = shard.kv_heads * shard.head_dim
    *columns, row = shard.attention_linears
    total = _block_frame(setup, columns)
    if shard.attention.replicated or shard.attention.norms_across_heads:  # the norms of queries and keys
        total += _rms_norm_element(setup) * (queries + keys)
    if shard.gated_attention:  # the gate, and its product with the attention's result
        total += 2 * setup.element * queries

    if _keeps_scores(setup, shard):
        return total + FP32 * (3 * queries + _scores(setup, shard)) + _inputs(setup, [row])
    # SDPA keeps its queries, keys, values and output, and one log-sum-exp for each head.
    total += _attended(setup, shard)
    return total + FP32 * shard.heads + _inputs(setup, [row], saved_anyway=setup.layout.cp == 1)


def _latent_attention(setup: TrainingSetup, shard: Shape, latents: Latents) -> float:
    """It saves no less than other attention: in training, every head's keys and values are expanded."""
    *projections, row = shard.attention_linears
    expanding = projections[1::2] if latents.queries else projections[-1:]  # each follows its compressor
    total = _block_frame(setup, [linear for linear in projections if linear not in expanding])
    for linear in expanding:
        total += _rms_norm_element(setup) * linear.inputs + _inputs(setup, [linear])

    queries = shard.heads * shard.head_dim  # the keys are as wide
    values = shard.heads * shard.value_dim
    if _keeps_scores(setup, shard):
        return total + FP32 * (2 * queries + values + _scores(setup, shard)) + _inputs(setup, [row])
    total += FP32 * shard.heads
    if setup.joins_rows:  # the values, and so the output, are padded to the width of the keys
        return total + _attended(setup, replace(shard, kv_heads=shard.heads)) + _inputs(setup, [row])
    expanded = expanding[-1].outputs  # the values are a view of this
    return total + setup.element * (2 * queries + expanded + values) + _inputs(setup, [row], saved_anyway=True)


def _linear_attention(setup: TrainingSetup, shard: Shape) -> float:
    """The gated delta rule as transformers writes it out, in fp32. The kernels of the fla package save less."""
    *columns, row = shard.attention_linears
    keys = shard.linear_key_dim
    values = shard.head_dim
    convolution = 2 * setup.element * columns[0].outputs  # its input, and that of its activation
    state = keys * values / LINEAR_ATTENTION_CHUNK  # one for each chunk
    rule = FP32 * (8 * keys + 3 * values + 5 * LINEAR_ATTENTION_CHUNK + state)
    gated_norm = (3 * FP32 + 2 * setup.element) * values
    return _block_frame(setup, columns) + convolution + shard.heads * (rule + gated_norm) + _inputs(setup, [row])


def _scores(setup: TrainingSetup, shard: Shape) -> int:
    """The scores that attention keeps for a token, if it keeps them."""
    copies = 3 if shard.attention_dropout or setup.eager_attention else 1
    return copies * shard.heads * setup.length


def _keeps_scores(setup: TrainingSetup, shard: Shape) -> bool:
    """Whether attention has no fused kernel, and so keeps its scores in fp32."""
    if setup.eager_attention:
        return True
    if setup.cuda:  # only flash attention takes grouped heads, and it needs 16 bits
        return setup.element == FP32 and shard.kv_heads < shard.heads
    has_narrower_values = shard.value_dim < shard.head_dim and not setup.joins_rows
    return bool(shard.attention_dropout or shard.position_buckets or has_narrower_values)


def _saved_mlp(setup: TrainingSetup, shard: Shape) -> float:
    if setup.mlp_tiles > 1:  # a tiled MLP keeps only its input
        return _norms(setup) + _stream(setup, setup.element)
    return _mlp(setup, shard)


def _mlp(setup: TrainingSetup, shard: Shape) -> float:
    if shard.experts > 1:
        return _mixture(setup, shard)
    *columns, row = shard.mlp_linears
    return _block_frame(setup, columns) + _inside_mlp(setup, shard, row)


def _mixture(setup: TrainingSetup, shard: Shape) -> float:
    *columns, row = shard.mlp_linears
    total = _block_frame(setup, columns + shard.shared_linears[:-1])
    # For each expert that a token chose here: a copy of its input, the output to weigh, and what lies between.
    each_choice = setup.element * (2 * shard.hidden + shard.mlp_saved * shard.ffn) + _inputs(setup, [row])
    total += each_choice * shard.held_experts * shard.expert_use
    if shard.shared:
        total += _inside_mlp(setup, shard, shard.shared_linears[-1])
    if shard.shared and shard.shared.gate:  # the result that it scales
        total += setup.element * shard.hidden
    return total


def _inside_mlp(setup: TrainingSetup, shard: Shape, row: Linear) -> float:
    """What a dense MLP or a shared expert saves of its inner features, which are the inputs of its `row`."""
    saved_tensors = shard.mlp_saved
    if setup.fused and shard.gated and shard.mlp_saved == 3:
        saved_tensors -= 1  # the fused kernel recomputes the activation
    per_feature = setup.element * saved_tensors
    if shard.mlp_dropout:
        per_feature += _mask_element(setup)
    # ReLU saves only its output, which is the row's input too.
    row_input_is_saved = shard.mlp_saved == 1 and not shard.mlp_dropout
    return per_feature * row.inputs + _inputs(setup, [row], saved_anyway=row_input_is_saved)
