"""Whether a network that works is as fast as it should be, and is the one that the traffic really takes."""

from collections.abc import Mapping, Sequence

from mnlaunch.cluster.interfaces import Interface
from mnlaunch.findings import Finding
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks.hardware import sends_over_sockets
from mnlaunch.preflight.checks.links import Pair, interface_with
from mnlaunch.preflight.checks.words import lines, names, rate
from mnlaunch.preflight.facts import Facts

Detours = Mapping[int, Interface]  # by node, the interface that its traffic leaves by instead of the chosen one


def node_rates(count: int, rates: Mapping[Pair, float]) -> list[float]:
    """For each of `count` nodes, the lower of the best rate that it sent at and the best that it received at."""
    sent = [0.0] * count
    received = [0.0] * count
    for (source, to), value in rates.items():
        sent[source] = max(sent[source], value)
        received[to] = max(received[to], value)
    return list(map(min, sent, received))


def slow_ranks(speeds: Sequence[float], median: float) -> list[int]:
    """The nodes that move less than half the median."""
    return [rank for rank, value in enumerate(speeds) if value < median / 2]


def check_bandwidth(
    nodes: Sequence[Facts], carriers: Sequence[Interface], speeds: Sequence[float], median: float
) -> list[Finding]:
    """Warn of slow nodes. `carriers` and `speeds` hold each node's interface and the rate measured on it."""
    slow = slow_ranks(speeds, median)
    if not slow:
        return []
    texts = [
        f"{nodes[rank].name} moves {rate(speeds[rank])} over {carriers[rank].name}; the median is {rate(median)}."
        for rank in slow
    ]
    name = carriers[slow[0]].name
    fix = f"check the cable, `ethtool {name}` and `tc qdisc show dev {name}` there: every step waits for it."
    return [Finding("slow-link", lines(texts), fix, "warning", names(nodes[rank] for rank in slow))]


def note_outrun(
    nodes: Sequence[Facts], chosen: routes.Plan, chosen_rate: float, better: routes.Plan, better_rate: float
) -> Finding:
    """The warning that `better` has faster links than `chosen`, and works, but measured too slow to be the choice."""
    name = better[0].name
    message = (
        f"Training will use {chosen[0].name} on {nodes[0].name}, which moves {rate(chosen_rate)}. The network of "
        f"{name} has links of {routes.speed(better) / 1000:g} Gbit/s, but moves {rate(better_rate)}."
    )
    fix = f"check its switch and `tc qdisc show dev {name}`, or set cluster.interface to the one that you mean."
    return Finding("slow-network", message, fix, "warning")


def detours(nodes: Sequence[Facts], carriers: Sequence[Interface], sources: Sequence[str]) -> Detours:
    """The nodes that would not send by their interface in `carriers`.

    Args:
        sources: By node, the address that its routing table sends from. One on loopback, as routed data centres have
            them, does not tell the interface.
    """
    found = {}
    for node, carrier, source in zip(nodes, carriers, sources, strict=True):
        actual = interface_with(node, source)
        if actual.addresses and actual.device not in ("lo", carrier.device):
            found[node.rank] = actual
    return found


def check_routes(nodes: Sequence[Facts], carriers: Sequence[Interface], taken: Detours) -> list[Finding]:
    """Warn of detours, except on nodes that use RDMA, which does not go by the routing table."""
    ranks = [rank for rank in taken if nodes[rank].device != "cuda" or sends_over_sockets(nodes[rank])]
    if not ranks:
        return []
    message = lines(
        f"{nodes[rank].name} sends by {taken[rank]} what is meant for the network of {carriers[rank]}."
        for rank in ranks
    )
    first = ranks[0]
    fix = (
        f"give {carriers[first].name} a subnet of its own, or a route that wins. "
        f"`ip route get {carriers[first - 1].address}` on {nodes[first].name} must name it."
    )
    return [Finding("interface-bypassed", message, fix, "warning", names(nodes[rank] for rank in ranks))]
