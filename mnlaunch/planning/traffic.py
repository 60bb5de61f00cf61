"""The collectives of one optimizer step, and the bytes that they send out of a node."""

from dataclasses import dataclass
from typing import Literal

from mnlaunch.job.layout import Layout
from mnlaunch.planning.setup import Setup, elements


@dataclass(frozen=True)
class Flow:
    """Ring collectives. A pass of a ring of n sends (n - 1) / n of the payload over each link; an all-reduce is two."""

    group: Literal["tp", "dp"]
    payload: float  # bytes x passes, in a step
    calls: float

    def ranks(self, layout: Layout) -> int:
        return layout.tp if self.group == "tp" else layout.dp

    def per_link(self, layout: Layout) -> float:
        return self.payload * (self.ranks(layout) - 1) / self.ranks(layout)

    def links_out(self, layout: Layout) -> float:
        """How many of these rings leave a node, on average."""
        procs, tp = layout.procs_per_node, layout.tp
        if layout.nodes == 1:
            return 0
        if self.group == "dp":
            return min(tp, procs)
        cuts = sum(node * procs % tp != 0 for node in range(1, layout.nodes))
        spanning = len({node * procs // tp for node in range(1, layout.nodes) if node * procs % tp})
        return (cuts + spanning) / layout.nodes


def flows(setup: Setup) -> list[Flow]:
    return [flow for flow in (_tensor_parallel(setup), *_data_parallel(setup)) if flow.ranks(setup.layout) > 1]


def between_nodes(setup: Setup) -> float:
    """The bytes that a node sends in a step."""
    return sum(flow.per_link(setup.layout) * flow.links_out(setup.layout) for flow in flows(setup))


def _reduce_scatter(setup: Setup) -> int:
    """In passes. gloo has none of its own, and does an all-reduce."""
    return 1 if setup.cuda else 2


def _tensor_parallel(setup: Setup) -> Flow:
    """Each attention and MLP sums its output going forward, and its input's gradient going back."""
    model = setup.model
    regions = model.attentions + model.blocks
    # Recomputing stops at the last tensor that is needed, which comes before a layer's last sum.
    sums = 2 * regions + 2 + (model.attentions if setup.checkpointing else 0)
    passes = 1 + _reduce_scatter(setup) if setup.sequence_parallel else 2
    sums *= setup.layout.accumulation
    return Flow("tp", sums * passes * setup.tokens * model.hidden * setup.element, sums * (1 + setup.sequence_parallel))


def _data_parallel(setup: Setup) -> list[Flow]:
    """The payloads are the mean over a TP group's ranks, whose shares may differ."""
    tp, passes = setup.layout.tp, setup.layout.accumulation
    parts = [setup.model.shard(tp, rank) for rank in range(tp)]
    trained = sum(elements(setup.trained(part)) for part in parts) / tp
    gradients = trained * setup.element
    buckets = min(trained / max(1, setup.zero("reduce_bucket_size")), _count(setup.trained(setup.shard))) + 1
    if setup.stage == 0:
        return [Flow("dp", 2 * gradients, buckets)]
    if setup.stage < 3:
        # DeepSpeed all-reduces each bucket and keeps its own part. Stage 2 does so after every backward pass.
        times = passes if setup.stage == 2 else 1
        return [Flow("dp", times * 2 * gradients, times * buckets), Flow("dp", gradients, 2)]
    held = sum(elements(setup.held(part)) for part in parts) / tp
    always, until_backward = (sum(values) / tp for values in zip(*map(setup.kept, parts), strict=True))
    gathered = always + passes * (2 * (held - always) - until_backward)
    return [
        Flow("dp", passes * _reduce_scatter(setup) * gradients, passes * buckets),
        Flow("dp", gathered * setup.element, gathered / held * _count(setup.held(setup.shard))),
    ]


def _count(tensors: list[tuple[int, int]]) -> int:
    return sum(copies for _, copies in tensors)
