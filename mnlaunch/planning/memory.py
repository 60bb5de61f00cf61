"""Estimates the memory of the rank with the largest shard and of its host, and the size of a checkpoint."""

import math
from dataclasses import dataclass, replace

from mnlaunch.planning import activations, fsdp2, images
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.setup import FP32, ModelStates, TrainingSetup, elements

CPU_PROCESS = 0.6 * GIB  # Python with torch, transformers and DeepSpeed
CUDA_PROCESS = 3 * GIB  # the same with CUDA's and NCCL's libraries, on the host


@dataclass(frozen=True)
class Memory(ModelStates):
    """The bytes on one device at the peak of a step.

    Attributes:
        activations: What the forward pass saves for the backward pass.
        logits: What the loss holds.
        buffers: What comes and goes: gathered weights, gradient buckets, and the layer that is being worked on.
    """

    activations: float
    logits: float
    buffers: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.buffers


def model_states(held: float, trained: float, dp: int, stage: int, element: int, moments: int = 8) -> ModelStates:
    """The model's state on one rank under DeepSpeed, before any offload.

    Args:
        held: The parameters of the rank's TP shard.
        trained: How many of them have gradients.
        dp: The ranks that ZeRO shards over.
        stage: The ZeRO stage.
        element: The bytes of a weight.
        moments: The bytes of the optimizer's state for one parameter.
    """
    master = FP32 if element < FP32 or stage in (1, 2) else 0  # those two stages copy even fp32 weights
    weights = element * held
    gradients = element * trained
    optimizer = (master + moments) * trained
    if stage >= 1:
        optimizer /= dp
    if stage >= 2:
        gradients /= dp
    if stage >= 3:
        weights /= dp
    return ModelStates(weights, gradients, optimizer)


def _states(setup: TrainingSetup) -> ModelStates:
    if setup.fsdp2:
        return fsdp2.states(setup)
    dp = setup.layout.dp_shard
    tensors = setup.trained(setup.shard)
    trained = elements(tensors)
    held = elements(setup.held(setup.shard))
    states = model_states(held, trained, dp, setup.stage, setup.element, setup.moment_bytes)
    if setup.holds_reference:
        states = replace(states, weights=2 * states.weights)
    if setup.stage == 2 and dp > 1:
        # A gradient that crosses the end of a rank's partition is kept in full: on average, half a tensor more.
        overhang = sum(size * size * copies for size, copies in tensors) / trained / 2
        states = replace(states, gradients=states.gradients + setup.element * overhang)
    return states


def unreduced_gradients(setup: TrainingSetup) -> float:
    """The bytes of the full gradients that a rank adds up over a step, if it reduces them only once."""
    return setup.element * elements(setup.trained(setup.shard)) if setup.reduces_once else 0


def _states_on_device(setup: TrainingSetup, offload: str) -> ModelStates:
    states = _states(setup)
    if offload != "none":
        states = replace(states, optimizer=0)
        if setup.stage >= 2:
            states = replace(states, gradients=0)
    if offload == "all":
        states = replace(states, weights=0)
    return states


def device_memory(setup: TrainingSetup) -> Memory:
    """The peak on the device with the largest shard. On CPUs, it includes the process itself."""
    offload = setup.offload if setup.cuda else "none"
    states = _states_on_device(setup, offload)
    quantized = elements(setup.quantized_tensors(setup.shard)) * (setup.quantized_element or 0)
    saved = activations.saved(setup) + images.saved(setup)
    logits = activations.logits(setup)
    working = max(activations.working(setup), images.working(setup)) + _dequantized(setup)
    if setup.fsdp2:
        buffers = working + fsdp2.buffers(setup)
    else:
        # The optimizer's fp32 gradients exist only during its step, when the activations are gone.
        stepping = _step_gradients(setup) - saved - logits if offload == "none" else 0
        buffers = max(working + _gathered(setup), stepping) + _buckets(setup)
    buffers += unreduced_gradients(setup)
    if not setup.cuda:
        buffers += CPU_PROCESS
    return Memory(
        weights=quantized + states.weights,
        gradients=states.gradients,
        optimizer=states.optimizer,
        activations=saved,
        logits=logits,
        buffers=buffers,
    )


def _gathered(setup: TrainingSetup) -> float:
    """The bytes of ZeRO-3's full copies: those that it keeps, the module in use, and what it prefetches."""
    if setup.stage < 3 or (setup.layout.dp_shard == 1 and setup.offload != "all"):
        return 0
    held = setup.held(setup.shard)
    if setup.keeps_gathered:
        models = 2 if setup.holds_reference else 1
        in_flight = 3 * setup.zero("stage3_prefetch_bucket_size")
        return setup.element * (models * elements(held) + in_flight)
    kept = setup.kept(setup.shard)
    largest = max(size for size, _ in held)
    largest = max(largest, setup.shard.largest_mixture)  # which is gathered as one
    wanted = kept.always + kept.until_backward + largest + setup.zero("stage3_prefetch_bucket_size")
    return setup.element * min(wanted, elements(held))


def _dequantized(setup: TrainingSetup) -> float:
    """The bytes of one unpacked matrix, with the 32-bit values that it passes through."""
    largest = max((size for size, _ in setup.quantized_tensors(setup.shard)), default=0)
    return (setup.element + 2 * FP32) * largest


def _buckets(setup: TrainingSetup) -> float:
    """The bytes of DeepSpeed's gradient buckets, and of the largest gradient before it is partitioned."""
    trained = setup.trained(setup.shard)
    total = min(setup.zero("reduce_bucket_size"), elements(trained))
    if setup.stage >= 1:  # one bucket fills while the other is sent
        total *= 2
    if setup.stage >= 2:
        total += max(size for size, copies in trained if copies)
    return setup.element * total


def _step_gradients(setup: TrainingSetup) -> float:
    """The bytes of the fp32 copy of the gradients that DeepSpeed makes for the optimizer's step."""
    trained: float = elements(setup.trained(setup.shard))
    if setup.stage == 0:
        return FP32 * trained if setup.element < FP32 else 0
    trained /= setup.layout.dp_shard
    if setup.stage == 3:
        trained = min(trained, setup.zero("sub_group_size"))
    return FP32 * trained


def host_memory(setup: TrainingSetup) -> float:
    """The bytes on node 0, which also gathers the final model. Data sets and data loader workers are not counted."""
    final_model = 0 if setup.fsdp2 else _saved_model(setup)  # FSDP2 gathers it into files
    if setup.cuda:
        each_rank = CUDA_PROCESS + _offloaded(setup) + _offloaded_activations(setup)
    else:
        each_rank = device_memory(setup).total
    return setup.layout.most_procs * each_rank + final_model


def _offloaded_activations(setup: TrainingSetup) -> float:
    if not setup.offloads_activations:
        return 0
    return setup.recomputed * setup.model.blocks * _pinned(activations.layer_input(setup))


def _offloaded(setup: TrainingSetup) -> float:
    """The bytes of the model's state that one GPU rank keeps on its host."""
    if setup.offload == "none":
        return 0
    states = _states(setup)
    if setup.fsdp2:
        # Each tensor is pinned on its own, and rounded up to a power of two: by half, on average.
        return 1.5 * (states.weights + states.gradients) + states.optimizer

    trained = elements(setup.trained(setup.shard)) / setup.layout.dp_shard
    group = max(1, setup.zero("sub_group_size") if setup.stage == 3 else trained)
    full_groups, rest = divmod(trained, group)
    fp32_copy = full_groups * _pinned(FP32 * group) + _pinned(FP32 * rest)
    # fp32 weights and gradients, the moments, and the buffer that the gradients arrive in.
    total = 2 * fp32_copy + setup.moment_bytes * trained + _pinned(setup.element * trained)
    if setup.offload == "all":
        total += _pinned(states.weights)
    return total


def _pinned(size: float) -> float:
    """The bytes that a pinned buffer takes: torch rounds each up to a power of two."""
    if not size:
        return 0
    return 1 << (math.ceil(size) - 1).bit_length()


def checkpoint_bytes(setup: TrainingSetup) -> float:
    """The size of one checkpoint: the model for loading, and the engine's state for resuming."""
    models = _saved_model(setup)
    if setup.saves_reference:
        models *= 2
    if setup.fsdp2:
        return models + fsdp2.checkpoint_state(setup)

    per_parameter = setup.moment_bytes
    if setup.stage or setup.element < FP32:  # the master weights
        per_parameter += FP32
    if setup.stage < 3:  # DeepSpeed's own copy of the weights
        per_parameter += setup.element
    tp = setup.layout.tp
    trained = tp * setup.mean_over_shards(lambda shard: elements(setup.trained(shard)))
    # DeepSpeed's files have the frozen towers too.
    frozen = 0 if setup.lora or setup.trains_tower else tp * setup.model.tower_parameters * setup.element
    return models + per_parameter * trained + frozen


def _saved_model(setup: TrainingSetup) -> float:
    """The bytes of the model, or of its adapter alone, as `from_pretrained` loads it."""
    parameters = elements(setup.trained(setup.model)) if setup.lora else setup.model.parameters
    return setup.element * parameters
