"""The coordinator's network stage: who probes whom, and which interfaces come out of it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mnlaunch.cluster.interfaces import Interface, is_loopback
from mnlaunch.findings import Finding, ok
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks import bandwidth, interfaces, links
from mnlaunch.preflight.checks.bandwidth import Detours
from mnlaunch.preflight.checks.links import Pair, Probes
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.messages import Download, Downloaded, FindRoutes, Reach, Reached, RoutesFound
from mnlaunch.preflight.probes import ProbeTarget
from mnlaunch.preflight.rendezvous import Options, Rendezvous
from mnlaunch.preflight.routes import Plan

ALL_PAIRS_UP_TO = 32

_RETESTS = 3

Rates = dict[Pair, float]  # bytes a second


@dataclass(frozen=True)
class Network:
    """The network that training will use, and what was learnt about it."""

    plan: Plan
    findings: Sequence[Finding] = ()
    pairs: int = 0  # ordered pairs of nodes that were probed
    speeds: Sequence[float] = ()  # bytes a second, by node
    detours: Detours = field(default_factory=dict)


def pairs_to_probe(count: int, all_pairs: bool = False) -> list[Pair]:
    """Every pair of nodes; or, in a large job, each node with those 1, 2, 4, ... places away on either side."""
    offsets: set[int] = set()
    if all_pairs or count <= ALL_PAIRS_UP_TO:
        offsets.update(range(1, count))
    else:
        distance = 1
        while distance < count:
            offsets.update((distance, count - distance))
            distance *= 2
    pairs = []
    for offset in offsets:
        pairs += _ring(count, offset)
    return sorted(pairs)


def _ring(count: int, step: int) -> list[Pair]:
    return [(rank, (rank + step) % count) for rank in range(count)]


async def survey(rendezvous: Rendezvous, nodes: Sequence[Facts], options: Options) -> Network:
    """Probe the candidate networks, choose one, and measure it."""
    prober = _Prober(rendezvous, nodes)
    plans = routes.plans(nodes)
    pairs = pairs_to_probe(len(nodes), options.all_pairs)
    probes = await prober.reach(pairs, [_addresses_to_probe(node, plans) for node in nodes])

    # The fastest network that works. Where none does, the fault is clearest on the one that comes closest.
    plan = min(plans, key=lambda candidate: len(probes.failures_of(candidate)))
    findings = links.check_links(nodes, plan, probes) or interfaces.check_families(nodes, plan)
    if not ok(findings):
        return Network(plan, findings + interfaces.note_hostnames(nodes, plan), len(pairs))

    automatic = any(map(routes.is_automatic, nodes))
    working = [candidate for candidate in plans if not probes.failures_of(candidate)]
    candidates = working if automatic and working else [plan]
    detours = await prober.find_detours(candidates)
    direct = [candidate for candidate in candidates if not detours[candidate]] or candidates
    plan, rates = await prober.race(direct)
    if routes.speed(direct[0]) > routes.speed(plan):
        findings.append(bandwidth.note_outrun(nodes, plan, _median(rates[plan]), direct[0], _median(rates[direct[0]])))
    speeds, median = await prober.retest_slow_nodes(plan, rates[plan])

    if automatic and _is_broken_favourite(plans[0], plan, probes):
        findings += links.note_passed_over(nodes, plan, plans[0], probes)
    # A faster network that lost only because the routing table bypasses it is worth a warning too.
    fastest = candidates[0]
    bypassed = fastest if detours[fastest] and routes.speed(fastest) > routes.speed(plan) else plan
    findings += bandwidth.check_routes(nodes, prober.carriers(bypassed), detours[bypassed])
    findings += bandwidth.check_bandwidth(nodes, prober.carriers(plan), speeds, median)
    findings += links.note_nccl_defaults(nodes, plan, probes, options.launching)
    findings += links.note_optional_gloo(nodes, plan, probes)
    findings += interfaces.note_hostnames(nodes, plan)
    return Network(plan, findings, len(pairs), speeds, detours[plan])


def _median(rates: Rates) -> float:
    return statistics.median(rates.values())


def _is_broken_favourite(favourite: Plan, chosen: Plan, probes: Probes) -> bool:
    """Whether the first choice failed, and that matters: it is faster, or it loses large packets."""
    failures = probes.failures_of(favourite).values()
    if not failures:
        return False
    return routes.speed(favourite) > routes.speed(chosen) or any(failure.reason == "large" for failure in failures)


def _addresses_to_probe(node: Facts, plans: Sequence[Plan]) -> list[str]:
    """Every address that the node might advertise: by our choice, by the user's, or by NCCL's own."""
    planned = [plan[node.rank] for plan in plans]
    addresses = [interface.address for interface in planned]
    with_gloo = replace(node, gloo_beside_nccl=True)  # a script may make a gloo group without our knowing
    for interface in planned:
        for used in routes.used(with_gloo, interface).values():
            addresses += [each.address for each in used]
    addresses += links.nccl_default_addresses(node)
    return list(dict.fromkeys(addresses))


@dataclass(frozen=True)
class _Prober:
    """Has the nodes probe and measure each other, and collects their replies."""

    rendezvous: Rendezvous
    nodes: Sequence[Facts]

    def carriers(self, plan: Plan) -> list[Interface]:
        """By node, the interface that carries the training traffic. A user's variable can override the plan."""
        return [routes.primary(node, plan[node.rank]) for node in self.nodes]

    async def reach(self, pairs: Sequence[Pair], addresses: Sequence[Sequence[str]]) -> Probes:
        """In each pair, the first node dials all of the second node's `addresses`."""
        own_addresses = [_all_addresses(node) for node in self.nodes]
        results: dict[Pair, dict[str, str]] = {pair: {} for pair in pairs}
        dials: dict[int, list[tuple[int, str]]] = {node.rank: [] for node in self.nodes}
        for source, to in pairs:
            for address in addresses[to]:
                # Such an address leads a node to itself, or to nowhere without a scope, so it is never dialled.
                if is_loopback(address) or address in own_addresses[source] or address.startswith("fe80:"):
                    results[source, to][address] = "the address has a meaning on that node only"
                else:
                    dials[source].append((to, address))

        requests = {}
        for source, own_dials in dials.items():
            requests[source] = Reach([self._target(to, address) for to, address in own_dials])
        replies = await self.rendezvous.ask(requests, Reached)
        for source, reply in replies.items():
            for (to, address), outcome in zip(dials[source], reply.failures, strict=True):
                results[source, to][address] = outcome
        return Probes(results)

    async def find_detours(self, plans: Sequence[Plan]) -> dict[Plan, Detours]:
        """For each plan, the nodes whose routing table sends its traffic out by another interface.

        Naming an interface only chooses the address to listen on. Each node asks for the route to its left neighbour.
        """
        carriers = [self.carriers(plan) for plan in plans]
        requests = {}
        for node in self.nodes:
            requests[node.rank] = FindRoutes([by_node[node.rank - 1].address for by_node in carriers])
        replies = await self.rendezvous.ask(requests, RoutesFound)
        detours = {}
        for index, plan in enumerate(plans):
            sources = [replies[node.rank].sources[index] for node in self.nodes]
            detours[plan] = bandwidth.detours(self.nodes, carriers[index], sources)
        return detours

    async def race(self, plans: Sequence[Plan]) -> tuple[Plan, dict[Plan, Rates]]:
        """Which of these networks to take, and the rates on each. They come in the order of their nominal speed.

        One TCP stream cannot tell fast networks apart, so that order decides unless a rate is far off. A moment's load
        on a CPU halves a rate too, so it must be far off in every round.
        """
        best_index = len(plans)
        best_rates: dict[Plan, Rates] = {}
        for _ in range(1 + _RETESTS):
            rates = {}
            for plan in plans:
                rates[plan] = await self._measure(plan, _ring(len(self.nodes), 1))
            medians = [_median(rates[plan]) for plan in plans]
            first_good = next(index for index, median in enumerate(medians) if median >= max(medians) / 2)
            if first_good < best_index:
                best_index = first_good
                best_rates = rates
            if best_index == 0:
                break
        return plans[best_index], best_rates

    async def retest_slow_nodes(self, plan: Plan, ring_rates: Rates) -> tuple[list[float], float]:
        """Each node's rate, and their median.

        A slow node drags its neighbours down. So turn the ring round, then pair each suspect with a fast node.
        """
        count = len(self.nodes)
        best_rates = dict(ring_rates)

        async def measure_again(pairs: Sequence[Pair]) -> None:
            rates = await self._measure(plan, pairs)
            for pair, rate in rates.items():
                best_rates[pair] = max(rate, best_rates.get(pair, 0))

        if count > 2 and min(ring_rates.values()) < max(ring_rates.values()) / 2:
            await measure_again(_ring(count, -1))
        speeds = bandwidth.node_rates(count, best_rates)
        median = statistics.median(speeds)  # of the rounds in which all took part; a retest has the network to itself

        for _ in range(_RETESTS):
            suspects = bandwidth.slow_ranks(speeds, median)
            if not suspects:
                break
            fastest_first = sorted(range(count), key=speeds.__getitem__, reverse=True)
            outward = list(zip(suspects, fastest_first, strict=False))
            inward = [(fast, suspect) for suspect, fast in outward]
            await measure_again(outward + inward)
            speeds = bandwidth.node_rates(count, best_rates)
        return speeds, median

    async def _measure(self, plan: Plan, pairs: Sequence[Pair]) -> Rates:
        """Stream over all these pairs at once. No node may receive twice."""
        carriers = self.carriers(plan)
        requests = {to: Download(self._target(source, carriers[source].address)) for source, to in pairs}
        replies = await self.rendezvous.ask(requests, Downloaded)
        return {(source, to): replies[to].bytes_per_s for source, to in pairs}

    def _target(self, rank: int, address: str) -> ProbeTarget:
        node = self.nodes[rank]
        return ProbeTarget(address, node.probe_port, node.probe_key)


def _all_addresses(node: Facts) -> set[str]:
    addresses: set[str] = set()
    for interface in node.interfaces:
        addresses.update(address.partition("/")[0] for address in interface.addresses)
    return addresses
