"""A model of a step's time. It ranks layouts; it does not predict a run's speed."""

from dataclasses import dataclass

from mnlaunch.planning import fsdp2, traffic
from mnlaunch.planning.hardware import Hardware
from mnlaunch.planning.setup import TrainingSetup, elements

PCIE = 20e9  # bytes a second between a GPU and its host
CPU_ADAM = 2e9  # parameters a second, for all the cores of a host


@dataclass(frozen=True)
class Seconds:
    compute: float
    waiting: float  # for collectives and the host, after what overlaps with compute

    @property
    def total(self) -> float:
        return self.compute + self.waiting


def step_seconds(setup: TrainingSetup, hardware: Hardware) -> Seconds:
    layout = setup.layout
    passes = layout.accumulation * _pass(setup, hardware)
    spent = {"tp": 0.0, "dp": 0.0, "replicas": 0.0}
    for flow in traffic.flows(setup):
        moving = flow.per_link(layout) * max(flow.links_out(layout) / hardware.network, 1 / hardware.local)
        spent[flow.group] += moving + flow.passes * min(flow.ranks(layout) - 1, 16) * hardware.latency
    # Before stage 2, gradients are sent during the last backward pass only.
    hidden = min(spent["dp"], hardware.overlap * passes / (1 if setup.stage >= 2 else layout.accumulation))
    # So are those between hybrid sharding's replicas.
    hidden += min(
        spent["replicas"], hardware.overlap * passes / layout.accumulation, hardware.overlap * passes - hidden
    )
    # Hidden traffic still takes the GPU's time, so that less traffic always wins.
    waiting = sum(spent.values()) - 0.9 * hidden + _offloading(setup)
    return Seconds(passes + _optimizer(setup, hardware), waiting)


def _pass(setup: TrainingSetup, hardware: Hardware) -> float:
    """One micro batch, forward and backward."""
    shard, tokens = setup.shard, setup.tokens
    attention, mlp = (
        sum(linear.inputs * linear.outputs * linear.copies for linear in linears)
        for linears in (shard.attention_linears, shard.mlp_linears)
    )
    layers = attention + mlp * shard.expert_use
    scores = shard.attentions * shard.heads * shard.head_dim * setup.length
    head = shard.vocab * shard.hidden
    products = 2 if setup.lora else 3  # forward, the input's gradient, the weight's gradient
    flops = 2 * ((products + setup.recomputed) * layers + (3 + setup.recomputed) * scores + products * head)
    flops += 2 * (setup.mlp_reruns * mlp + setup.runs_reference * (layers + scores + head))
    # Each tile's products are smaller, and so less efficient.
    tiling = 2 * (products + setup.recomputed + setup.mlp_reruns) * mlp * (setup.mlp_tiles - 1)
    rate = hardware.flops / (8 if setup.cuda and setup.element == 4 else 1)
    # Norms and residual sums, which TP repeats on every rank unless the sequence is split.
    stream = 20 * shard.norms * shard.hidden * setup.element / (setup.layout.tp if setup.sequence_parallel else 1)
    tensors = sum(copies for _, copies in setup.held(shard))
    hooks = 2 * hardware.hook * tensors if setup.stage == 3 else 0
    if setup.fsdp2:  # it copies the weights out of each all-gather's buffer, and the gradients into another
        copied = fsdp2.gathered_in_a_step(setup, shard) / setup.layout.accumulation + elements(setup.trained(shard))
        hooks = 2 * hardware.hook * shard.blocks + 2 * setup.element * copied / hardware.memory_rate
    work = flops * tokens + (flops + tiling) * hardware.half_speed_tokens
    return work / rate + stream * tokens / hardware.memory_rate + hooks


def _optimizer(setup: TrainingSetup, hardware: Hardware) -> float:
    owned = elements(setup.trained(setup.shard)) / (setup.layout.dp_shard if setup.stage else 1)
    if setup.offload != "none":
        return owned * setup.layout.procs_per_node / CPU_ADAM
    return 48 * owned / hardware.memory_rate


def _offloading(setup: TrainingSetup) -> float:
    if setup.offload == "none":
        return 0
    layout = setup.layout
    moved = (layout.accumulation + 1) * elements(setup.trained(setup.shard))
    if setup.offload == "all":
        moved += 2 * layout.accumulation * elements(setup.held(setup.shard))
    return moved * (4 if setup.fsdp2 else setup.element) / layout.dp_shard / PCIE
