"""The memory of the rank with the largest shard and of its host, and the size of a checkpoint."""

import math
from dataclasses import dataclass, replace

from mnlaunch.families.shape import Linear, shards
from mnlaunch.planning import fsdp2
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.setup import TrainingSetup, elements

TRL_TILE = (4096, 32768)  # the tokens and the words whose logits TRL's loss holds at once
SPLIT_CHUNK = {True: 1 << 26, False: 1 << 22}  # the logits that the vocabulary-parallel loss holds, on CUDA or not
CPU_PROCESS = 0.6 * GIB  # Python with torch, transformers and DeepSpeed
CUDA_PROCESS = 3 * GIB  # the same with CUDA's and NCCL's libraries, on the host


@dataclass(frozen=True)
class States:
    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Memory(States):
    activations: float
    logits: float
    buffers: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.buffers


def model_states(held: float, trained: float, dp: int, stage: int, element: int, moments: int = 8) -> States:
    """Bytes on one rank, for parameters counted after TP's split, before any offload."""
    master = 4 if element < 4 or stage in (1, 2) else 0  # those two stages copy even fp32 weights
    return States(
        element * held / (dp if stage >= 3 else 1),
        element * trained / (dp if stage >= 2 else 1),
        (master + moments) * trained / (dp if stage >= 1 else 1),
    )


def _states(setup: TrainingSetup) -> States:
    if setup.fsdp2:
        return States(*fsdp2.states(setup))
    tensors, dp = setup.trained(setup.shard), setup.layout.dp
    held, trained = elements(setup.held(setup.shard)), elements(tensors)
    states = model_states(held, trained, dp, setup.stage, setup.element, setup.moment_bytes)
    if setup.holds_reference:
        states = replace(states, weights=2 * states.weights)
    if setup.stage != 2 or dp == 1:
        return states
    # A gradient that crosses the end of a rank's partition is kept whole: on average, half a tensor more.
    overhang = sum(size * size * copies for size, copies in tensors) / trained / 2
    return replace(states, gradients=states.gradients + setup.element * overhang)


def device_memory(setup: TrainingSetup) -> Memory:
    states = _states(setup)
    offload = setup.offload if setup.cuda else "none"
    quantized = elements(setup.quantized_tensors(setup.shard)) * (setup.quantized_element or 0)
    saved, logits = _saved_activations(setup), _logits(setup)
    passing = _working_activations(setup) + _dequantized(setup)
    if setup.fsdp2:
        buffers = passing + fsdp2.buffers(setup)
    else:
        # The optimizer's fp32 gradients exist only during its step, when the activations are gone.
        stepping = 0 if offload != "none" else _stepping(setup) - saved - logits
        buffers = max(passing + _gathered(setup), stepping) + _buckets(setup)
    return Memory(
        quantized + (0 if offload == "all" else states.weights),
        0 if offload != "none" and setup.stage >= 2 else states.gradients,
        0 if offload != "none" else states.optimizer,
        saved,
        logits,
        buffers + (0 if setup.cuda else CPU_PROCESS),
    )


def _logits(setup: TrainingSetup) -> float:
    """What the loss holds. Scores come in the job's precision, then twice in fp32: the softmax and its gradient."""
    shard, tokens = setup.shard, setup.tokens
    if setup.job.script:
        return (setup.element + 8) * tokens * setup.model.vocab
    if setup.layout.tp > 1:
        return (setup.element + 8) * min(tokens * shard.vocab, SPLIT_CHUNK[setup.cuda]) + 4 * tokens * shard.hidden
    sums = tokens + (0 if setup.lora else shard.vocab)  # TRL adds up both gradients in fp32
    return (setup.element + 4) * min(tokens, TRL_TILE[0]) * min(shard.vocab, TRL_TILE[1]) + 4 * sums * shard.hidden


def _largest_module(setup: TrainingSetup) -> int:
    return max(size for size, _ in setup.held(setup.shard))


def _gathered(setup: TrainingSetup) -> float:
    """ZeRO-3's whole copies: those that it keeps, the module in use, and what it prefetches."""
    if setup.stage < 3 or (setup.layout.dp == 1 and setup.offload != "all"):
        return 0
    wanted = sum(setup.kept(setup.shard)) + _largest_module(setup) + setup.zero("stage3_prefetch_bucket_size")
    return setup.element * min(wanted, elements(setup.held(setup.shard)))


def _dequantized(setup: TrainingSetup) -> float:
    """One matrix at a time, with the 32-bit values that it is unpacked into."""
    return (setup.element + 8) * max((size for size, _ in setup.quantized_tensors(setup.shard)), default=0)


def _buckets(setup: TrainingSetup) -> float:
    """Two buckets of gradients, one filling while the other is sent, and the largest gradient before it is split."""
    trained = setup.trained(setup.shard)
    bucket = min(setup.zero("reduce_bucket_size"), elements(trained))
    largest = max(size for size, copies in trained if copies) if setup.stage >= 2 else 0
    return setup.element * ((2 if setup.stage else 1) * bucket + largest)


def _stepping(setup: TrainingSetup) -> float:
    trained = elements(setup.trained(setup.shard)) / (setup.layout.dp if setup.stage else 1)
    if setup.stage == 3:
        trained = min(trained, setup.zero("sub_group_size"))
    return 4 * trained if setup.stage or setup.element < 4 else 0


def host_memory(setup: TrainingSetup) -> float:
    """Of node 0, which also gathers the final model. Data sets and data loader workers are not counted."""
    procs = setup.layout.procs_per_node
    final = 0 if setup.fsdp2 else _saved_model(setup)  # FSDP2 gathers it into files
    if not setup.cuda:
        return procs * device_memory(setup).total + final
    states, each = _states(setup), float(CUDA_PROCESS)
    if setup.fsdp2:
        # Each tensor is pinned on its own, and rounded up to a power of two: by half, on average.
        offloaded = 1.5 * (states.weights + states.gradients) + states.optimizer
        return procs * (each + (offloaded if setup.offload == "all" else 0))
    if setup.offload != "none":
        trained = elements(setup.trained(setup.shard)) / setup.layout.dp
        group = max(1, setup.zero("sub_group_size") if setup.stage == 3 else trained)
        groups, rest = divmod(trained, group)
        fp32 = groups * _pinned(4 * group) + _pinned(4 * rest)
        # fp32 weights and gradients, the moments, and the buffer that the gradients arrive in.
        each += 2 * fp32 + setup.moment_bytes * trained + _pinned(setup.element * trained)
    if setup.offload == "all":
        each += _pinned(states.weights)
    return procs * each + final


def _pinned(size: float) -> float:
    """torch rounds each pinned buffer up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length() if size else 0


def checkpoint_bytes(setup: TrainingSetup) -> float:
    """The model for loading, the optimizer's state, and before ZeRO-3 DeepSpeed's own copy of the weights."""
    models = _saved_model(setup) * (2 if setup.saves_reference else 1)
    if setup.fsdp2:
        return models + fsdp2.checkpoint_state(setup)
    tp = setup.layout.tp
    sharded = tp * sum(share * elements(setup.trained(shard)) for shard, share in shards(setup.model, tp))
    master = 4 if setup.stage or setup.element < 4 else 0
    each = master + setup.moment_bytes + setup.element * (setup.stage < 3)
    # DeepSpeed's files have the frozen towers too.
    frozen = 0 if setup.lora else tp * setup.model.tower_parameters * setup.element
    return models + each * sharded + frozen


def _saved_model(setup: TrainingSetup) -> float:
    return setup.element * (elements(setup.trained(setup.model)) if setup.lora else setup.model.parameters)


def _saved_activations(setup: TrainingSetup) -> float:
    """What the forward pass saves for the backward pass, with transformers' layers and SDPA, the loss aside."""
    model = setup.model
    # Outside the layers, the sequence is whole: the last norm, what it passes on, and the dropouts at both ends.
    outside = (_norm_element(setup) + setup.element + 2 * _mask(setup) * model.dropout) * model.hidden
    outside *= 2 if model.encoder_layers else 1
    inputs = model.blocks * _stream(setup, setup.element)
    whole = model.attentions * _attention(setup) + model.blocks * _saved_mlp(setup)
    return setup.tokens * (setup.recomputed * inputs + (1 - setup.recomputed) * whole + outside)


def _working_activations(setup: TrainingSetup) -> float:
    """What the backward pass adds while it is inside one layer: the gradients, and the layer if it is recomputed."""
    shard = setup.shard
    inner = setup.element * 2 * shard.active_ffn
    if setup.mlp_tiles > 1:  # one tile is recomputed at a time, so attention's gradients may be the larger
        inner = max((inner + _mlp(setup)) / setup.mlp_tiles, setup.element * 4 * shard.heads * shard.head_dim)
    gradients = inner + setup.element * 2 * shard.hidden
    layer = _attention(setup) * (2 if shard.encoder_layers else 1) + _saved_mlp(setup)
    return setup.tokens * (gradients + layer * setup.checkpointing)


# The functions below give bytes per token.


def _stream(setup: TrainingSetup, size: float) -> float:
    """A tensor of the residual stream, which sequence parallelism splits."""
    return size * setup.model.hidden / (setup.layout.tp if setup.sequence_parallel else 1)


def _norm(setup: TrainingSetup) -> float:
    return _stream(setup, _norm_element(setup)) * (1 + setup.model.post_norms)


def _norm_element(setup: TrainingSetup) -> int:
    return setup.element if setup.model.layer_norm else _rms_norm(setup)  # LayerNorm keeps its input alone


def _rms_norm(setup: TrainingSetup) -> int:
    """Per element: the input in fp32, and for the weight's gradient the normalised value. Fused, the input alone."""
    return setup.element if setup.fused else 4 + (0 if setup.lora else setup.element)


def _mask(setup: TrainingSetup) -> int:
    """Per element of a dropout: CUDA's fused kernel keeps a byte, the CPU's a number."""
    return 1 if setup.cuda else setup.element


def _inputs(setup: TrainingSetup, linears: list[Linear], saved_anyway: bool = False) -> float:
    """What projections that share one input keep of it."""
    lora, size, width = setup.lora, setup.element, linears[0].inputs
    shared = 0 if saved_anyway else size * width
    if not lora:
        return shared
    adapted = sum(lora.adapts(linear) for linear in linears)
    inputs = adapted * (size + _mask(setup)) * width if lora.dropout else shared * bool(adapted)
    return inputs + adapted * size * lora.rank


def _attention(setup: TrainingSetup) -> float:
    shard, size = setup.shard, setup.element
    queries, keys = shard.heads * shard.head_dim, shard.kv_heads * shard.head_dim
    into, out = shard.attention_linears[:-1], shard.attention_linears[-1:]
    total = _norm(setup) + _inputs(setup, into) + _stream(setup, _mask(setup)) * shard.dropout
    if shard.attention.replicated or shard.attention.norms_across_heads:  # the norms of queries and keys
        total += _rms_norm(setup) * (queries + keys)
    if not setup.cuda and (shard.attention_dropout or shard.position_buckets):
        # With dropout or a trained bias, the CPU has no fused kernel: the scores are kept, in fp32.
        scores = shard.heads * setup.length * (3 if shard.attention_dropout else 1)
        return total + 4 * (3 * queries + scores) + _inputs(setup, out)
    return total + size * (2 * queries + 2 * keys) + 4 * shard.heads + _inputs(setup, out, saved_anyway=True)


def _saved_mlp(setup: TrainingSetup) -> float:
    """A tiled MLP keeps only its input."""
    return _norm(setup) + _stream(setup, setup.element) if setup.mlp_tiles > 1 else _mlp(setup)


def _mlp(setup: TrainingSetup) -> float:
    shard, size = setup.shard, setup.element
    into, out = shard.mlp_linears[:-1], shard.mlp_linears[-1:]
    total = _norm(setup) + _inputs(setup, into) + _stream(setup, _mask(setup)) * shard.dropout
    recomputes_activation = setup.fused and shard.gated and shard.mlp_saved == 3 and shard.experts <= 1
    inner = size * (shard.mlp_saved - recomputes_activation) + _mask(setup) * shard.mlp_dropout
    if shard.experts > 1:  # for each expert that a token chose here: a copy of its input, and the output to weigh
        each_choice = size * 2 * shard.hidden + inner * shard.ffn + _inputs(setup, out)
        return total + each_choice * shard.active_ffn / shard.ffn
    # ReLU saves only its output, which is the row's input too.
    return (
        total
        + inner * shard.active_ffn
        + _inputs(setup, out, saved_anyway=shard.mlp_saved == 1 and not shard.mlp_dropout)
    )
