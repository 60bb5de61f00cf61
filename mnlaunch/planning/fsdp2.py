"""What FSDP2 holds and gathers on one rank, where that differs from DeepSpeed."""

from mnlaunch.families.shape import Shape
from mnlaunch.planning.batches import micro_batches
from mnlaunch.planning.setup import FP32, ModelStates, TrainingSetup, elements, tensor_count

BLOCK_HEADER = 1700  # the bytes that torch's distributed checkpoint spends on each block that a rank writes


def root(shard: Shape) -> int:
    """The elements outside the layers, which stay gathered from the forward pass to the end of the backward pass."""
    return shard.vocab * shard.hidden * (1 if shard.tied else 2)


def used(setup: TrainingSetup, shard: Shape) -> int:
    """The elements that a forward pass gathers. Text reaches no other tower."""
    return elements(setup.held(shard)) - elements(setup.idle_towers)


def states(setup: TrainingSetup) -> ModelStates:
    """The model's state on one rank. The trained weights rest in fp32, and have no copy in the job's precision."""
    held = elements(setup.held(setup.shard))
    trained = elements(setup.trained(setup.shard))
    frozen = held - trained
    if setup.holds_reference:
        frozen += held
    shards = setup.layout.dp_shard
    return ModelStates(
        weights=(FP32 * trained + setup.element * frozen) / shards,
        gradients=FP32 * trained / shards,
        optimizer=setup.moment_bytes * trained / shards,
    )


def buffers(setup: TrainingSetup) -> float:
    """The bytes of the gathered weights, the gradients before their reduce-scatter, and the collectives' copies."""
    shard = setup.shard
    all_weights = used(setup, shard)
    layer = (all_weights - root(shard)) / shard.blocks
    gathered = root(shard) + layer
    if gathers_once(setup):
        gathered = 2 * all_weights if setup.holds_reference else all_weights
    root_gradients = 0 if setup.lora else root(shard)
    layer_gradients = (elements(setup.trained(shard)) - root_gradients) / shard.blocks
    # The next layer arrives, and the last one's gradients leave, while this one runs.
    in_flight = max(2 * layer + layer_gradients, root_gradients)
    return setup.element * (gathered + root_gradients + layer_gradients + in_flight)


def checkpoint_state(setup: TrainingSetup) -> float:
    """The bytes of a checkpoint's trained state. It holds full tensors, so what several ranks have is written once."""
    trained = setup.trained(setup.model)
    writers = setup.layout.tp * setup.layout.dp_shard
    blocks = tensor_count(trained) * (3 * writers + 1)  # the weight, two moments, and the step
    return (FP32 + setup.moment_bytes) * elements(trained) + BLOCK_HEADER * blocks


def gathers_once(setup: TrainingSetup) -> bool:
    return setup.stage == 2 or setup.keeps_gathered


def gathered_in_a_step(setup: TrainingSetup, shard: Shape) -> float:
    """The elements that a step gathers: once, or else for each forward and each backward pass."""
    if gathers_once(setup):
        return used(setup, shard)
    return micro_batches(setup).number * (2 * used(setup, shard) - root(shard))
