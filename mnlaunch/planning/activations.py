"""The bytes that one rank's forward pass saves for the backward pass, with transformers' layers and SDPA."""

from mnlaunch.planning.model import Linear
from mnlaunch.planning.setup import Setup


def saved_bytes(setup: Setup) -> float:
    """What is alive when the forward pass ends, the loss aside."""
    model = setup.model
    # Outside the layers, the sequence is whole: the last norm, what it passes on, and the dropouts at both ends.
    outside = (_norm_element(setup) + setup.element + 2 * _mask(setup) * model.dropout) * model.hidden
    outside *= 2 if model.encoder_layers else 1
    if setup.checkpointing:
        return setup.tokens * (model.blocks * _stream(setup, setup.element) + outside)
    return setup.tokens * (model.attentions * _attention(setup) + model.blocks * _mlp(setup) + outside)


def working_bytes(setup: Setup) -> float:
    """What the backward pass adds while it is inside one layer: the gradients, and the layer if it is recomputed."""
    shard = setup.shard
    gradients = setup.element * (2 * shard.ffn + 2 * shard.hidden)
    layer = _attention(setup) * (2 if shard.encoder_layers else 1) + _mlp(setup)
    return setup.tokens * (gradients + layer * setup.checkpointing)


# The functions below give bytes per token.


def _stream(setup: Setup, size: float) -> float:
    """A tensor of the residual stream, which sequence parallelism splits."""
    return size * setup.model.hidden / (setup.layout.tp if setup.sequence_parallel else 1)


def _norm(setup: Setup) -> float:
    return _stream(setup, _norm_element(setup))


def _norm_element(setup: Setup) -> int:
    return setup.element if setup.model.family == "gpt2" else _rms_norm(setup)  # LayerNorm keeps its input alone


def _rms_norm(setup: Setup) -> int:
    """Per element: the input in fp32, and for the weight's gradient the normalised value."""
    return 4 + (0 if setup.lora else setup.element)


def _mask(setup: Setup) -> int:
    """Per element of a dropout: CUDA's fused kernel keeps a byte, the CPU's a number."""
    return 1 if setup.cuda else setup.element


def _inputs(setup: Setup, linears: list[Linear], saved_anyway: bool = False) -> float:
    """What projections that share one input keep of it."""
    lora, size, width = setup.lora, setup.element, linears[0].inputs
    shared = 0 if saved_anyway else size * width
    if not lora:
        return shared
    adapted = sum(lora.adapts(linear) for linear in linears)
    inputs = adapted * (size + _mask(setup)) * width if lora.dropout else shared * bool(adapted)
    return inputs + adapted * size * lora.rank


def _projections(setup: Setup) -> tuple[list[Linear], list[Linear], list[Linear], list[Linear]]:
    """Into attention, out of it, into the MLP, and out of it."""
    linears = setup.shard.linears
    out = next(index for index, linear in enumerate(linears) if linear.split == "row")
    return linears[:out], linears[out : out + 1], linears[out + 1 : -1], linears[-1:]


def _attention(setup: Setup) -> float:
    shard, size = setup.shard, setup.element
    queries, keys = shard.heads * shard.head_dim, shard.kv_heads * shard.head_dim
    into, out, _, _ = _projections(setup)
    total = _norm(setup) + _inputs(setup, into) + _stream(setup, _mask(setup)) * shard.dropout
    if shard.family.startswith("qwen3"):
        total += _rms_norm(setup) * (queries + keys)
    if not setup.cuda and (shard.attention_dropout or shard.family == "t5"):
        # With dropout or a trained bias, the CPU has no fused kernel: the scores are kept, in fp32.
        scores = shard.heads * setup.length * (3 if shard.attention_dropout else 1)
        return total + 4 * (3 * queries + scores) + _inputs(setup, out)
    return total + size * (2 * queries + 2 * keys) + 4 * shard.heads + _inputs(setup, out, saved_anyway=True)


def _mlp(setup: Setup) -> float:
    shard, size = setup.shard, setup.element
    _, _, into, out = _projections(setup)
    total = _norm(setup) + _inputs(setup, into) + _stream(setup, _mask(setup)) * shard.dropout
    if shard.family == "gpt2":  # gelu_new is written out in Python, and each of its steps keeps a tensor
        return total + 4 * size * shard.ffn + _inputs(setup, out)
    if shard.family == "t5":
        inner = size * (6 if shard.gated else 1) + _mask(setup) * shard.dropout
        return total + inner * shard.ffn + _inputs(setup, out, saved_anyway=not shard.gated and not shard.dropout)
    return total + 3 * size * shard.ffn + _inputs(setup, out)
