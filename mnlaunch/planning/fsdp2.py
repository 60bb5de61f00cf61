"""What FSDP2 holds and gathers on one rank, where that differs from DeepSpeed."""

from mnlaunch.families.shape import Shape
from mnlaunch.planning.setup import TrainingSetup, elements

BLOCK_HEADER = 1700  # the bytes that torch's distributed checkpoint spends on each block that a rank writes


def root(shard: Shape) -> int:
    """The elements outside the layers, which stay gathered from the forward pass to the end of the backward pass."""
    return shard.vocab * shard.hidden * (1 if shard.tied else 2)


def used(setup: TrainingSetup, shard: Shape) -> int:
    """The elements that a pass gathers. Text reaches no other tower."""
    return elements(setup.held(shard)) - shard.tower_parameters


def states(setup: TrainingSetup) -> tuple[float, float, float]:
    """The bytes of the weights, the gradients and the optimizer. The trained weights rest in fp32, with no copy."""
    held, trained = elements(setup.held(setup.shard)), elements(setup.trained(setup.shard))
    shards = setup.layout.dp_shard
    weights = 4 * trained + setup.element * (held - trained + held * setup.holds_reference)
    return weights / shards, 4 * trained / shards, setup.moment_bytes * trained / shards


def buffers(setup: TrainingSetup) -> float:
    """The gathered weights, the whole gradients that wait for their reduce-scatter, and both collectives' copies."""
    shard = setup.shard
    whole, trained = used(setup, shard), elements(setup.trained(shard))
    layer = (whole - root(shard)) / shard.blocks
    gathered = whole if setup.stage == 2 else root(shard) + layer
    root_gradients = 0 if setup.lora else root(shard)
    layer_gradients = (trained - root_gradients) / shard.blocks
    # The next layer arrives, and the last one's gradients leave, while this one runs.
    in_flight = max(2 * layer + layer_gradients, root_gradients)
    return setup.element * (gathered + root_gradients + layer_gradients + in_flight)


def checkpoint_state(setup: TrainingSetup) -> float:
    """In bytes. It holds whole tensors, so what several ranks have is written once."""
    trained, writers = setup.trained(setup.model), setup.layout.tp * setup.layout.dp_shard
    blocks = sum(copies for _, copies in trained) * (3 * writers + 1)  # the weight, two moments, and the step
    return (4 + setup.moment_bytes) * elements(trained) + BLOCK_HEADER * blocks


def gathered_in_a_step(setup: TrainingSetup, shard: Shape) -> float:
    """In elements."""
    if setup.stage == 2:
        return used(setup, shard)
    return setup.layout.accumulation * (2 * used(setup, shard) - root(shard))
