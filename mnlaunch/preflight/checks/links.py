"""Turns the probes between nodes into the node or the link at fault."""

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mnlaunch.cluster import gloo, nccl
from mnlaunch.cluster.interfaces import Interface
from mnlaunch.findings import Finding, listed
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks.hardware import sends_over_sockets
from mnlaunch.preflight.checks.interfaces import GLOO_IS_OPTIONAL, exports_for
from mnlaunch.preflight.checks.words import distinct, lines, names, node_list
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.probes import LARGE_BYTES

Pair = tuple[int, int]  # node ranks: from, to

_VARIABLES = {"NCCL": nccl.INTERFACE_VARIABLE, "gloo": gloo.INTERFACE_VARIABLE}
_EVIDENCE = {
    "refused": "the connection is refused",
    "filtered": "the connection times out",
    "no route": "there is no route, or a firewall rejects it",
    "foreign": "something else answers there",
    "large": f"small messages pass, and one of {LARGE_BYTES:,} bytes vanishes",
}


class FailedProbe(NamedTuple):
    """An address that could not be reached, and the reason that `probes.reach` gave."""

    address: str
    reason: str

    @property
    def evidence(self) -> str:
        return _EVIDENCE.get(self.reason, self.reason)


Failures = dict[Pair, FailedProbe]


@dataclass(frozen=True)
class Probes:
    """For each pair that was tried, and each address of its second node: why it failed, or an empty string."""

    results: Mapping[Pair, Mapping[str, str]]

    def failures(self, addresses: Sequence[Collection[str]]) -> Failures:
        """Each pair's first failure, counting only these addresses of each node."""
        failed = {}
        for (source, to), outcomes in self.results.items():
            for address in addresses[to]:
                if outcomes[address]:
                    failed[source, to] = FailedProbe(address, outcomes[address])
                    break
        return failed

    def failures_of(self, plan: routes.Plan) -> Failures:
        """The failures on one network."""
        return self.failures([[interface.address] for interface in plan])

    def connects(self, pair: Pair) -> bool:
        """Whether a connection came about at any address."""
        return any(outcome in ("", "large") for outcome in self.results[pair].values())


@dataclass(frozen=True)
class Blame:
    """The nodes and links that account for a set of failed pairs."""

    unreachable: list[int]  # nodes that no other could reach
    no_egress: list[int]  # nodes that could reach no other
    links: list[Pair]  # the failures that neither explains


def isolate(failed: Collection[Pair], tried: Collection[Pair]) -> Blame:
    """Blame a node if it fails with every partner, since each partner was also paired with others."""
    passed = [pair for pair in tried if pair not in failed]
    unreachable = {to for _, to in failed} - {to for _, to in passed}
    unexplained = [pair for pair in failed if unreachable.isdisjoint(pair)]
    no_egress = {source for source, _ in unexplained} - {source for source, _ in passed}
    links = [(source, to) for source, to in unexplained if source not in no_egress]
    return Blame(sorted(unreachable), sorted(no_egress), sorted(links))


def interface_with(node: Facts, address: str) -> Interface:
    """The node's interface that holds this address, or a placeholder named `?`."""
    return next((interface for interface in node.interfaces if interface.holds(address)), Interface("?"))


def check_links(nodes: Sequence[Facts], plan: routes.Plan, probes: Probes) -> list[Finding]:
    """Errors for the addresses that NCCL and gloo would advertise under `plan`, and that a peer cannot reach."""
    advertised = [_advertised(node, plan[node.rank]) for node in nodes]
    too_large: Failures = {}
    misdirected: Failures = {}
    blocked: Failures = {}
    for pair, failure in probes.failures(advertised).items():
        if failure.reason == "large":
            too_large[pair] = failure
        elif probes.connects(pair):  # the network is fine, and the choice of interface is not
            misdirected[pair] = failure
        else:
            blocked[pair] = failure

    findings = []
    if misdirected:
        findings.append(_wrong_interface(nodes, advertised, misdirected, probes))
    if blocked:
        findings.append(_link_fault("peer-blocked", nodes, blocked, probes, _firewall_fix(nodes, plan, blocked)))
    if too_large:
        findings.append(_link_fault("mtu-blackhole", nodes, too_large, probes, _mtu_fix(nodes, too_large)))
    return findings


def _advertised(node: Facts, planned: Interface) -> dict[str, list[str]]:
    """The addresses that the node would advertise, each with the libraries that would."""
    advertised: dict[str, list[str]] = {}
    for library, interfaces in routes.used(node, planned).items():
        if library == "NCCL":
            interfaces = _needed_by_nccl(node, interfaces)
        for interface in interfaces:
            advertised.setdefault(interface.address, []).append(library)
    return advertised


def _needed_by_nccl(node: Facts, chosen: list[Interface]) -> list[Interface]:
    """Over sockets NCCL uses all its interfaces. With a faster transport it only bootstraps, on the first."""
    return chosen if sends_over_sockets(node) else chosen[:1]


def _firewall_fix(nodes: Sequence[Facts], plan: routes.Plan, blocked: Failures) -> str:
    """With rules for the nodes' subnet; where they are on several, for the nodes at the ends of the blocked links."""
    (_, to), example = min(blocked.items())
    own_addresses = interface_with(nodes[to], example.address).addresses or (example.address,)
    subnet = ipaddress.ip_interface(own_addresses[0]).network
    ends = set()
    for source, to in blocked:
        ends |= {plan[source].address, plan[to].address}
    in_one_subnet = all(ipaddress.ip_address(end) in subnet for end in ends)
    peers = subnet if in_one_subnet else ",".join(sorted(ends))
    program = "ip6tables" if ":" in example.address else "iptables"
    rules = f"{program} -I INPUT -p tcp -s {peers} -j ACCEPT; {program} -I OUTPUT -p tcp -d {peers} -j ACCEPT"
    return (
        "NCCL and gloo listen on ephemeral ports, so allow all TCP between the job's nodes in the firewall or "
        f"security group. With iptables: `{rules}`."
    )


def _mtu_fix(nodes: Sequence[Facts], too_large: Failures) -> str:
    ends = {to: interface_with(nodes[to], failure.address) for (_, to), failure in too_large.items()}
    mtus = listed([f"{ends[rank].mtu} on {nodes[rank].name}" for rank in sorted(ends)])
    example = ends[min(ends)]
    lower_mtu = 1500 if example.mtu > 1500 else 1280
    return (
        f"make the MTU the same along the path (it is {mtus}), or lower it on every node, as with "
        f"`ip link set {example.name} mtu {lower_mtu}`."
    )


def _link_fault(code: str, nodes: Sequence[Facts], failed: Failures, probes: Probes, fix: str) -> Finding:
    def evidence(pair: Pair) -> str:
        source, to = pair
        place = failed[pair].address
        if code == "peer-blocked":
            place += f", port {nodes[to].probe_port}"
        return f"from {nodes[source].name} to {nodes[to].name} ({place}), {failed[pair].evidence}"

    # Two nodes cannot tell which of them is at fault.
    blame = isolate(failed, probes.results) if len(nodes) > 2 else Blame([], [], sorted(failed))
    texts = []
    for rank in blame.unreachable:
        example = min((source, to) for source, to in failed if to == rank)
        texts.append(f"No node can get through to {nodes[rank].name}: {evidence(example)}.")
    for rank in blame.no_egress:
        example = min((source, to) for source, to in failed if source == rank)
        texts.append(f"No node can be reached from {nodes[rank].name}: {evidence(example)}.")
    ranks = [*blame.unreachable, *blame.no_egress]
    lead = "The master port is open, but" if code == "peer-blocked" else "On the link"
    for source, to in blame.links:
        texts.append(f"{lead} {evidence((source, to))}.")
        ranks += [to, source]
    return Finding(code, lines(texts), fix, nodes=names(nodes[rank] for rank in ranks))


def _wrong_interface(
    nodes: Sequence[Facts], advertised: Sequence[Mapping[str, list[str]]], failed: Failures, probes: Probes
) -> Finding:
    blame = isolate(failed, probes.results)
    receivers = sorted({*blame.unreachable, *(to for _, to in blame.links)})
    texts = []
    better: dict[str, list[tuple[Facts, str]]] = {}  # by variable, a value that would work on each node
    for rank in receivers:
        node = nodes[rank]
        sources = sorted(source for source, to in failed if to == rank)
        address = failed[sources[0], rank].address
        libraries = advertised[rank][address]
        text = (
            f"{listed(distinct(libraries))} would use {interface_with(node, address).name} ({address}) on {node.name}, "
            f"which {node_list((nodes[source] for source in sources), 3)} cannot reach."
        )
        if working := _working_interface(node, probes):
            text += f" {working} reaches every node."
            for library in libraries:
                value = f"={working.name}" if library == "NCCL" else working.name
                better.setdefault(_VARIABLES[library], []).append((node, value))
        texts.append(text)
    for rank in blame.no_egress:
        to = min(to for source, to in failed if source == rank)
        failure = failed[rank, to]
        example = f"{interface_with(nodes[to], failure.address).name} ({failure.address}) on {nodes[to].name}"
        texts.append(
            f"{nodes[rank].name} cannot reach the interface that the others would use, such as "
            f"{example}: {failure.evidence}."
        )
    at_fault = names(nodes[rank] for rank in (*receivers, *blame.no_egress))
    return Finding("interface-unreachable", lines(texts), _interface_fix(nodes, better), nodes=at_fault)


def _interface_fix(nodes: Sequence[Facts], better: Mapping[str, Sequence[tuple[Facts, str]]]) -> str:
    """Two ways out: undo the user's choice of interface, or export a better one."""
    undo = []
    if any(node.interface != "auto" for node in nodes):
        undo.append("set cluster.interface to auto")
    set_by_user = sorted(name for name in _VARIABLES.values() if any(name in node.env for node in nodes))
    if set_by_user:
        undo.append(f"unset {' '.join(set_by_user)}")
    exports = [exports_for(name, values) for name, values in better.items()]
    ways = [" and ".join(steps) for steps in (undo, exports) if steps]
    if not ways:
        return "repair the route between those addresses."
    return ", or ".join(ways) + "."


def _working_interface(node: Facts, probes: Probes) -> Interface | None:
    """The node's fastest interface that all its partners reached."""
    inbound = [outcomes for (_, to), outcomes in probes.results.items() if to == node.rank]
    working = []
    for interface in node.interfaces:
        if all(outcomes.get(interface.address) == "" for outcomes in inbound):
            working.append(interface)
    return max(working, key=lambda interface: (interface.mbps, interface.holds(node.via)), default=None)


def nccl_default_addresses(node: Facts) -> dict[str, Interface]:
    """The addresses that NCCL would advertise if mnlaunch set no variable, each with its interface."""
    chosen = nccl.chosen_interfaces(node.interfaces, node.env)
    return {interface.address: interface for interface in _needed_by_nccl(node, chosen)}


def note_nccl_defaults(nodes: Sequence[Facts], plan: routes.Plan, probes: Probes, launching: bool) -> list[Finding]:
    """Say if NCCL would fail when left to itself, as it is under any other launcher.

    Args:
        launching: mnlaunch starts the ranks itself, so this is only a note.
    """
    defaults = [{} if nccl.interface_setting(node.env) else nccl_default_addresses(node) for node in nodes]
    failed = probes.failures(defaults)
    if not failed:
        return []
    first_source: dict[int, int] = {}
    for source, to in sorted(failed):
        first_source.setdefault(to, source)
    culprits = [nodes[rank] for rank in sorted(first_source)]
    texts = []
    for node in culprits:
        source = first_source[node.rank]
        default = defaults[node.rank][failed[source, node.rank].address]
        texts.append(
            f"Left to itself, NCCL would use {default} on {node.name}, which {nodes[source].name} "
            f"cannot reach. mnlaunch run sets {plan[node.rank]} instead."
        )
    exports = exports_for(nccl.INTERFACE_VARIABLE, [(node, f"={plan[node.rank].name}") for node in culprits])
    fix = f"with another launcher, {exports}."
    return [Finding("interface-unreachable", lines(texts, 3), fix, "info" if launching else "warning", names(culprits))]


def note_optional_gloo(nodes: Sequence[Facts], plan: routes.Plan, probes: Probes) -> list[Finding]:
    """Warn if gloo would fail in a job that is not known to use it. Call this once `check_links` has passed."""
    if all(node.uses_gloo for node in nodes):
        return []
    with_gloo = [replace(node, gloo_beside_nccl=True) for node in nodes]
    return [
        replace(finding, message=f"{finding.message}\n{GLOO_IS_OPTIONAL}", severity="warning")
        for finding in check_links(with_gloo, plan, probes)
    ]


def note_passed_over(nodes: Sequence[Facts], chosen: routes.Plan, better: routes.Plan, probes: Probes) -> list[Finding]:
    """Warn that `better` should have been the choice, and say how it is broken."""
    unconstrained = [replace(node, interface="auto", env={}) for node in nodes]
    faults = check_links(unconstrained, better, probes)
    if not faults:
        return []
    lead = f"Training will use {chosen[0].name} on {nodes[0].name}, because the network of {better[0].name} is faulty."
    fix = "repair that network, or set cluster.interface to the one that you mean."
    return [replace(faults[0], message=f"{lead}\n{faults[0].message}", fix=fix, severity="warning")]
