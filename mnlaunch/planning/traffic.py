"""The collectives of one optimizer step, and the bytes that they send out of a node."""

from dataclasses import dataclass
from typing import Literal

from mnlaunch.families.shape import shards
from mnlaunch.job.layout import Layout
from mnlaunch.planning import fsdp2
from mnlaunch.planning.setup import TrainingSetup, elements


@dataclass(frozen=True)
class Flow:
    """Ring collectives. A pass of a ring of n sends (n - 1) / n of the payload over each link; an all-reduce is two."""

    group: Literal["tp", "dp", "replicas"]  # under hybrid sharding, "dp" is the ranks that shard one replica
    payload: float  # bytes x passes, in a step
    passes: float  # in a step; each costs a round of latency
    direct: bool = False  # not a ring: each rank sends every other one its shard

    def ranks(self, layout: Layout) -> int:
        return {"tp": layout.tp, "dp": layout.dp_shard, "replicas": layout.replicas}[self.group]

    def per_link(self, layout: Layout) -> float:
        return self.payload * (self.ranks(layout) - 1) / self.ranks(layout)

    def links_out(self, layout: Layout) -> float:
        """How many of these rings leave a node, on average."""
        procs, tp = layout.procs_per_node, layout.tp
        if self.group == "replicas":
            return procs
        if layout.nodes == layout.replicas:
            return 0
        if self.group == "dp":
            ranks, here = layout.dp_shard, max(1.0, procs / tp)
            return min(tp, procs) * (here * (ranks - here) / (ranks - 1) if self.direct else 1)
        cuts = sum(node * procs % tp != 0 for node in range(1, layout.nodes))
        spanning = len({node * procs // tp for node in range(1, layout.nodes) if node * procs % tp})
        return (cuts + spanning) / layout.nodes


def flows(setup: TrainingSetup) -> list[Flow]:
    data_parallel = _fully_sharded(setup) if setup.fsdp2 else _data_parallel(setup)
    return [flow for flow in (_tensor_parallel(setup), *data_parallel) if flow.ranks(setup.layout) > 1]


def between_nodes(setup: TrainingSetup) -> float:
    """The bytes that a node sends in a step."""
    return sum(flow.per_link(setup.layout) * flow.links_out(setup.layout) for flow in flows(setup))


def _tensor_parallel(setup: TrainingSetup) -> Flow:
    """Each attention and MLP sums its output going forward, and its input's gradient going back."""
    model = setup.model
    regions = model.attentions + model.blocks
    # Recomputing stops at the last tensor that is needed, which comes before a layer's last sum.
    sums = 2 * regions + 2 + model.attentions * setup.recomputed
    sums += (regions + 1) * setup.runs_reference
    tiles = setup.mlp_tiles
    if tiles > 1:  # a recomputed layer sums all its tiles but the last, and a recomputed tile is gathered again
        sums += model.blocks * (setup.recomputed * (tiles - 1) / tiles + setup.sequence_parallel / 2)
    # An all-gather and a reduce-scatter make an all-reduce, but gloo's reduce-scatter is a whole all-reduce.
    passes = 3 if setup.sequence_parallel and not setup.cuda else 2
    replicated, tensors = _summed_gradients(setup)
    payload = (sums * passes * setup.tokens * model.hidden + 2 * replicated) * setup.element
    rounds = (sums + 2 * model.blocks * (tiles - 1)) * passes + 2 * tensors
    return Flow("tp", setup.layout.accumulation * payload, setup.layout.accumulation * rounds)


def _summed_gradients(setup: TrainingSetup) -> tuple[int, int]:
    """The elements and the tensors that TP ranks replicate but use in part: the group all-reduces their gradients."""
    shard, lora = setup.shard, setup.lora
    shared = [one for one in shard.linears if one.split == "replicated"]
    if lora:
        tensors = [(lora.rank * shard.hidden, one.copies) for one in shard.linears if lora.adapts(one)]
        tensors += [(lora.rank * one.outputs, one.copies) for one in shared if lora.adapts(one)]
    else:
        tensors = [(one.inputs * one.outputs, one.copies) for one in shared]
        tensors.append((shard.hidden, shard.norms * setup.sequence_parallel))
    return elements(tensors), _count(tensors)


def _data_parallel(setup: TrainingSetup) -> list[Flow]:
    """The payloads are the mean over a TP group's ranks, whose shares may differ."""
    passes, group = setup.layout.accumulation, shards(setup.model, setup.layout.tp)
    trained = sum(share * elements(setup.trained(shard)) for shard, share in group)
    gradients = trained * setup.element
    buckets = min(trained / max(1, setup.zero("reduce_bucket_size")), _count(setup.trained(setup.shard))) + 1
    if setup.stage == 0:
        return [Flow("dp", 2 * gradients, 2 * buckets)]
    if setup.stage < 3:
        # DeepSpeed all-reduces each bucket and keeps its own partition. Stage 2 does so after every backward pass.
        times = passes if setup.stage == 2 else 1
        return [Flow("dp", times * 2 * gradients, times * 2 * buckets), Flow("dp", gradients, 2)]
    held = sum(share * elements(setup.held(shard)) for shard, share in group) - setup.model.tower_parameters
    always, until_backward = (sum(share * setup.kept(shard)[index] for shard, share in group) for index in (0, 1))
    if setup.runs_reference and setup.lora:  # a second forward pass voids ZeRO-3's trace, and it then keeps nothing
        always = until_backward = 0
    gathered = always + passes * ((2 + setup.runs_reference) * (held - always) - until_backward)
    # The towers' small tensors are gathered after each step like all others, although text does not use them.
    threshold = setup.zero("stage3_param_persistence_threshold")
    gathered += elements([(size, copies) for size, copies in setup.model.towers if size <= threshold])
    return [
        Flow("dp", passes * gradients, passes * buckets, direct=not setup.cuda),
        Flow("dp", gathered * setup.element, gathered / held * _count(setup.held(setup.shard))),
    ]


def _fully_sharded(setup: TrainingSetup) -> list[Flow]:
    """FSDP2 makes one collective for each layer, and one for the rest."""
    layout, group, units = setup.layout, shards(setup.model, setup.layout.tp), setup.model.blocks + 1
    gradients = setup.element * sum(share * elements(setup.trained(shard)) for shard, share in group)
    gathered = setup.element * sum(share * fsdp2.gathered_in_a_step(setup, shard) for shard, share in group)
    return [
        Flow("dp", layout.accumulation * gradients, layout.accumulation * units, direct=not setup.cuda),
        Flow("dp", gathered, units * (1 if setup.stage == 2 else 2 * layout.accumulation)),
        Flow("replicas", 2 * gradients / layout.dp_shard, 2 * units),
    ]


def _count(tensors: list[tuple[int, int]]) -> int:
    return sum(copies for _, copies in tensors)
