"""A model of a step's time. It ranks layouts well, and gives only a rough figure for a run's hours."""

from dataclasses import dataclass

from mnlaunch.families.shape import Linear
from mnlaunch.planning import activations, fsdp2, images, traffic
from mnlaunch.planning.batches import MicroBatches, micro_batches
from mnlaunch.planning.hardware import Hardware
from mnlaunch.planning.setup import FP32, TrainingSetup, elements, tensor_count

PCIE = 20e9  # bytes a second between a GPU and its host
CPU_ADAM = 2e9  # parameters a second, for all the cores of a host
LONGEST_RING = 16  # steps of latency that a collective is taken to cost at most

# The host's seconds for one layer of one micro-batch, as benchmarks/host_time.py measures them.
HOST_PASSES = 1.0e-3  # forward and backward
HOST_TP = 0.35e-3  # TP's collectives
HOST_RECOMPUTING = 1.3e-3
HOST_ZERO3_SHARDING = 2.0e-3  # if the layer is gathered and reduced in each micro-batch
HOST_FSDP2_HOOKS = 0.25e-3
HOST_FSDP2_SHARDING = 0.8e-3


@dataclass(frozen=True)
class Seconds:
    """The time of one optimizer step."""

    compute: float
    waiting: float  # for collectives and the host, after what overlaps with compute

    @property
    def total(self) -> float:
        return self.compute + self.waiting


def step_seconds(setup: TrainingSetup, hardware: Hardware) -> Seconds:
    """The time of a step, on the rank with the largest shard."""
    layout = setup.layout
    batches = micro_batches(setup)
    batches = batches._replace(tokens=batches.tokens / layout.cp)
    # A device that is quicker than its host waits for the next kernel.
    compute = batches.number * max(_micro_batch_seconds(setup, batches, hardware), host_seconds(setup))
    spent = {"tp": 0.0, "cp": 0.0, "dp": 0.0, "replicas": 0.0}
    for flow in traffic.flows(setup):
        seconds_per_byte = max(flow.links_out(layout) / hardware.network, 1 / hardware.local)
        latency = flow.rounds * min(flow.ranks(layout) - 1, LONGEST_RING) * hardware.latency
        spent[flow.group] += flow.per_link(layout) * seconds_per_byte + latency

    # DP traffic hides behind compute. Gradients that are reduced once a step, as they are between hybrid sharding's
    # replicas, are sent during the last backward pass only.
    behind_all = hardware.overlap * compute
    behind_last = behind_all / batches.number
    hidden = min(spent["dp"], behind_all if traffic.reductions(setup) > 1 else behind_last)
    hidden += min(spent["replicas"], behind_last, behind_all - hidden)
    # Hidden traffic still takes the GPU's time, so that less traffic always wins.
    waiting = sum(spent.values()) - 0.9 * hidden + _offload_seconds(setup) + _activation_copies(setup, batches)
    return Seconds(compute + _optimizer_seconds(setup, hardware), waiting)


def host_seconds(setup: TrainingSetup) -> float:
    """The time that the host needs to launch one micro-batch, however few tokens it has."""
    per_layer = HOST_PASSES + HOST_RECOMPUTING * setup.recomputed
    if setup.layout.tp > 1:
        per_layer += HOST_TP
    if setup.layout.cp > 1:  # assumed: it has twice as many collectives
        per_layer += 2 * HOST_TP
    gathers_again = setup.stage == 3 and not setup.keeps_gathered
    if setup.fsdp2:
        per_layer += HOST_FSDP2_HOOKS
        if gathers_again:
            per_layer += HOST_FSDP2_SHARDING
    elif gathers_again:
        per_layer += HOST_ZERO3_SHARDING
    return per_layer * setup.shard.blocks


def _micro_batch_seconds(setup: TrainingSetup, batches: MicroBatches, hardware: Hardware) -> float:
    """The device's time for the forward and the backward pass of one micro-batch."""
    shard = setup.shard
    # The multiply-adds of one token's forward pass.
    mlp = _weights(shard.mlp_linears)
    layers = shard.active_weights
    scores = shard.score_width * setup.lengths.mean
    head = shard.vocab * shard.hidden

    products = 2 if setup.lora else 3  # forward, the input's gradient, the weight's gradient
    flops = 2 * ((products + setup.recomputed) * layers + (3 + setup.recomputed) * scores + products * head)
    reference = layers + scores + head if setup.runs_reference else 0
    flops += 2 * (setup.mlp_reruns * mlp + reference)
    # Each tile's products are smaller, and so less efficient.
    tiling = 2 * (products + setup.recomputed + setup.mlp_reruns) * mlp * (setup.mlp_tiles - 1)
    work = flops * batches.tokens + (flops + tiling) * hardware.half_speed_tokens
    work += images.flops(setup)
    rate = hardware.flops
    if setup.cuda and setup.element == FP32:  # without tensor cores
        rate /= 8

    # Norms and residual sums, which TP repeats on every rank unless the sequence is split.
    stream_bytes: float = 20 * shard.norms * shard.hidden * setup.element
    if setup.sequence_parallel:
        stream_bytes /= setup.layout.tp
    return (
        work / rate + stream_bytes * batches.tokens / hardware.memory_rate + _sharding_seconds(setup, batches, hardware)
    )


def _weights(linears: list[Linear]) -> int:
    return sum(linear.inputs * linear.outputs * linear.copies for linear in linears)


def _sharding_seconds(setup: TrainingSetup, batches: MicroBatches, hardware: Hardware) -> float:
    """What the engine's hooks and copies add to a micro-batch."""
    shard = setup.shard
    if setup.fsdp2:  # it copies the weights out of each all-gather's buffer, and the gradients into another
        copied = fsdp2.gathered_in_a_step(setup, shard) / batches.number + elements(setup.trained(shard))
        return 2 * hardware.hook * shard.blocks + 2 * setup.element * copied / hardware.memory_rate
    if setup.stage == 3 and not setup.keeps_gathered:
        return 2 * hardware.hook * tensor_count(setup.held(shard))
    return 0


def _optimizer_seconds(setup: TrainingSetup, hardware: Hardware) -> float:
    owned: float = elements(setup.trained(setup.shard))
    if setup.stage:
        owned /= setup.layout.dp_shard
    if setup.offload != "none":
        return owned * setup.layout.most_procs / CPU_ADAM
    return 48 * owned / hardware.memory_rate  # the bytes that a step reads and writes for a parameter


def _activation_copies(setup: TrainingSetup, batches: MicroBatches) -> float:
    """The time that a step's checkpointed activations take to the host and back."""
    if not setup.offloads_activations:
        return 0
    for_each_token = activations.layer_input(setup) / setup.own_tokens * setup.recomputed * setup.model.blocks
    return 2 * batches.number * batches.tokens * for_each_token / PCIE


def _offload_seconds(setup: TrainingSetup) -> float:
    """The time that a step's weights and gradients take between the GPU and its host."""
    if setup.offload == "none":
        return 0
    layout = setup.layout
    batches = micro_batches(setup).number
    moved = (batches + 1) * elements(setup.trained(setup.shard))
    if setup.offload == "all":
        moved += 2 * batches * elements(setup.held(setup.shard))
    element = FP32 if setup.fsdp2 else setup.element
    return moved * element / layout.dp_shard / PCIE
