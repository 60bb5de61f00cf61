"""The collectives of one optimizer step, and the bytes that they send out of a node."""

from dataclasses import dataclass
from typing import Literal

from mnlaunch.job.layout import Layout
from mnlaunch.planning import fsdp2, shared_attention
from mnlaunch.planning.batches import micro_batches
from mnlaunch.planning.setup import Tensors, TrainingSetup, elements, tensor_count


@dataclass(frozen=True)
class Flow:
    """The collectives of one kind in a step.

    One round of a ring of n ranks sends (n - 1) / n of the data over each link. An all-reduce is two rounds.

    Attributes:
        group: The ranks that take part. Under hybrid sharding, "dp" is the ranks that shard one replica.
        payload: The bytes of all rounds together.
        rounds: How many there are. Each costs the ring's latency.
        direct: Whether each rank sends every other one its shard, instead of using a ring.
    """

    group: Literal["tp", "cp", "dp", "replicas"]
    payload: float
    rounds: float
    direct: bool = False

    def ranks(self, layout: Layout) -> int:
        """The size of the group."""
        return {"tp": layout.tp, "cp": layout.cp, "dp": layout.dp_shard, "replicas": layout.replicas}[self.group]

    def per_link(self, layout: Layout) -> float:
        """The bytes that each rank sends."""
        return self.payload * (self.ranks(layout) - 1) / self.ranks(layout)

    def links_out(self, layout: Layout) -> float:
        """How many of these rings leave a node, on average."""
        procs = layout.most_procs
        tp = layout.tp
        if self.group == "replicas":
            return procs
        if self.group == "cp":
            peers_here = min(layout.cp, max(1.0, procs / tp))
            return procs * (layout.cp - peers_here) / (layout.cp - 1)
        if layout.nodes == layout.replicas:  # each node is a replica of its own
            return 0
        if self.group == "dp":
            groups_here = min(tp, procs)
            if not self.direct:
                return groups_here
            ranks = layout.dp_shard
            ranks_here = max(1.0, procs / tp)
            return groups_here * (ranks_here * (ranks - ranks_here) / (ranks - 1))
        # A TP group's ring crosses each border between nodes that lies inside it, and then returns to its first node.
        borders = [rank for rank in range(procs, layout.world_size, procs) if rank % tp]
        spanning_groups = {rank // tp for rank in borders}
        return (len(borders) + len(spanning_groups)) / layout.nodes


def flows(setup: TrainingSetup) -> list[Flow]:
    """The collectives of a step, in the groups that have more than one rank."""
    data_parallel = _fsdp2_flows(setup) if setup.fsdp2 else _zero_flows(setup)
    return [flow for flow in (_tp_flow(setup), _cp_flow(setup), *data_parallel) if flow.ranks(setup.layout) > 1]


def between_nodes(setup: TrainingSetup) -> float:
    """The bytes that a node sends in a step."""
    return sum(flow.per_link(setup.layout) * flow.links_out(setup.layout) for flow in flows(setup))


def _tp_flow(setup: TrainingSetup) -> Flow:
    """Each attention and MLP sums its output going forward, and its input's gradient going back."""
    model = setup.model
    tp_blocks = model.attentions + model.blocks
    # Recomputing stops at the last tensor that is needed, which comes before a layer's last sum.
    sums = 2 * tp_blocks + 2 + model.attentions * setup.recomputed
    if setup.runs_reference:
        sums += tp_blocks + 1
    tiles = setup.mlp_tiles
    if tiles > 1:
        sums_per_layer = setup.recomputed * (tiles - 1) / tiles  # a recomputed layer sums all its tiles but the last
        if setup.sequence_parallel:  # a recomputed tile is gathered again
            sums_per_layer += 0.5
        sums += model.blocks * sums_per_layer

    # An all-gather and a reduce-scatter make an all-reduce, but gloo's reduce-scatter is a full all-reduce.
    rounds_per_sum = 3 if setup.sequence_parallel and not setup.cuda else 2
    replicated = _summed_gradients(setup)
    batches = micro_batches(setup)
    own_tokens = batches.tokens / setup.layout.cp
    payload = (sums * rounds_per_sum * own_tokens * model.hidden + 2 * elements(replicated)) * setup.element
    rounds = (sums + 2 * model.blocks * (tiles - 1)) * rounds_per_sum + 2 * tensor_count(replicated)
    return Flow("tp", batches.number * payload, batches.number * rounds)


def _cp_flow(setup: TrainingSetup) -> Flow:
    """Each pass through an attention has an all-to-all for its queries, keys, values and output."""
    cp = setup.layout.cp
    passes = 2 + setup.recomputed  # forward and backward
    if setup.runs_reference:
        passes += 1
    batches = micro_batches(setup)
    by_rank = shared_attention.blocks(setup.shard, cp, round(setup.lengths.mean))
    for_each_token = 2 * sum(each.queries + each.keys for each in by_rank) / len(by_rank)
    times = batches.number * passes * setup.model.attentions
    return Flow("cp", times * for_each_token * batches.tokens / cp * setup.element, 4 * times, direct=True)


def _summed_gradients(setup: TrainingSetup) -> Tensors:
    """The tensors that TP ranks replicate but use in part, so that the group all-reduces their gradients."""
    shard = setup.shard
    lora = setup.lora
    tensors = []
    for linear in shard.linears:
        is_replicated = linear.split == "replicated"
        if linear.experts:  # an expert and its adapter are on one rank
            continue
        if lora and lora.adapts(linear):
            unsplit_side = linear.outputs if linear.split == "row" else linear.inputs
            tensors.append((lora.rank * unsplit_side, linear.copies))
            if is_replicated:
                tensors.append((lora.rank * linear.outputs, linear.copies))
        elif not lora and is_replicated:
            tensors.append((linear.inputs * linear.outputs, linear.copies))
    if shard.mixtures and not lora:  # the routers
        tensors.append((shard.hidden * shard.experts, shard.mixtures))
    if setup.sequence_parallel and not lora:
        tensors.append((shard.hidden, shard.norms))
    return tensors


def reductions(setup: TrainingSetup) -> int:
    """How often a step reduces the gradients over the ranks that shard them."""
    if setup.stage < 2 or setup.reduces_once:
        return 1
    return micro_batches(setup).number


def _zero_flows(setup: TrainingSetup) -> list[Flow]:
    """DeepSpeed's collectives: the gradients' reduction, and from stage 1 the gathering of the weights."""
    times = reductions(setup)
    trained = setup.mean_over_shards(lambda shard: elements(setup.trained(shard)))
    gradients = trained * setup.element
    full_buckets = trained / max(1, setup.zero("reduce_bucket_size"))
    buckets = min(full_buckets, tensor_count(setup.trained(setup.shard))) + 1
    if setup.stage == 0:
        return [Flow("dp", 2 * gradients, 2 * buckets)]
    if setup.stage < 3:
        # DeepSpeed all-reduces each bucket and keeps its own partition.
        reduction = Flow("dp", times * 2 * gradients, times * 2 * buckets)
        updated_weights = Flow("dp", gradients, 2)
        return [reduction, updated_weights]
    reduction = Flow("dp", times * gradients, times * buckets, direct=not setup.cuda)
    return [reduction, _zero3_gathers(setup)]


def _zero3_gathers(setup: TrainingSetup) -> Flow:
    if setup.keeps_gathered:  # frozen weights, and a reference's, are gathered only once in a run
        trained = setup.mean_over_shards(lambda shard: elements(setup.trained(shard)))
        buckets = trained / max(1, setup.zero("stage3_prefetch_bucket_size"))
        return Flow("dp", trained * setup.element, min(buckets, tensor_count(setup.trained(setup.shard))) + 1)

    held = setup.mean_over_shards(lambda shard: elements(setup.held(shard))) - elements(setup.idle_towers)
    always = setup.mean_over_shards(lambda shard: setup.kept(shard).always)
    until_backward = setup.mean_over_shards(lambda shard: setup.kept(shard).until_backward)
    uses = 2  # forward and backward
    if setup.runs_reference:
        uses = 3
        if setup.lora:  # a second forward pass voids ZeRO-3's trace, and it then keeps nothing
            always = until_backward = 0
    gathered = always + micro_batches(setup).number * (uses * (held - always) - until_backward)
    # The towers' small tensors are gathered after each step like all others, although text does not use them.
    gathered += setup.persistent(setup.idle_towers)
    return Flow("dp", gathered * setup.element, gathered / held * tensor_count(setup.held(setup.shard)))


def _fsdp2_flows(setup: TrainingSetup) -> list[Flow]:
    """FSDP2 makes one collective for each layer, and one for the rest."""
    layout = setup.layout
    units = setup.model.blocks + 1
    gradients = setup.element * setup.mean_over_shards(lambda shard: elements(setup.trained(shard)))
    gathered = setup.element * setup.mean_over_shards(lambda shard: fsdp2.gathered_in_a_step(setup, shard))
    gathers = 1 if fsdp2.gathers_once(setup) else 2 * micro_batches(setup).number
    times = reductions(setup)
    return [
        Flow("dp", times * gradients, times * units, direct=not setup.cuda),
        Flow("dp", gathered, units * gathers),
        Flow("replicas", 2 * gradients / layout.dp_shard, 2 * units),
    ]
