"""Which interfaces each node would use: those that the user set, and the candidates for `interface: auto`."""

import ipaddress
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mnlaunch.cluster import gloo, nccl
from mnlaunch.cluster.interfaces import Interface, is_link_local, is_loopback
from mnlaunch.preflight.facts import Facts

Plan = tuple[Interface, ...]  # one network, as the interface that each node has on it

MAX_PLANS = 3  # besides the one that the rendezvous came by

# Bridges, overlays and tunnels: chosen only where the rendezvous itself came through one.
_VIRTUAL = (
    "docker",
    "br-",
    "virbr",
    "veth",
    "cni",
    "flannel",
    "cali",
    "cilium",
    "kube-",
    "lxc",
    "lxd",
    "podman",
    "tun",
)


def by_name(node: Facts, wanted: Iterable[str]) -> list[Interface]:
    """Those of the named interfaces that are running and have an address."""
    running = {interface.name: interface for interface in node.interfaces if interface.running and interface.addresses}
    return [running[name] for name in wanted if name in running]


def named(node: Facts) -> Interface | None:
    """The interface that cluster.interface names, if it is running."""
    if node.interface == "auto":
        return None
    return next(iter(by_name(node, [node.interface])), None)


def is_automatic(node: Facts) -> bool:
    """Whether the interface for this node's training traffic is left to us."""
    if node.interface != "auto":
        return False
    if node.device == "cuda":
        return not nccl.interface_setting(node.env)
    return not gloo.interface_setting(node.env)


def environment(node: Facts, planned: Interface) -> dict[str, str]:
    """The interface variables for the node's ranks. Those that the user set are never replaced."""
    variables = gloo.interface_environment(planned.name, node.env)
    if gloo.INTERFACE_VARIABLE in variables:
        variables[gloo.INTERFACE_VARIABLE] = interface_for_gloo(node, planned).name
    return variables


def interface_for_gloo(node: Facts, planned: Interface) -> Interface:
    """The interface that we name for gloo.

    If the user chose NCCL's on GPUs, that is the one which preflight proves, and `planned` may not work at all.
    """
    if node.device == "cuda" and node.interface == "auto" and nccl.interface_setting(node.env):
        chosen = nccl.chosen_interfaces(node.interfaces, node.env)
        if chosen:
            return by_name(node, [chosen[0].name])[0]  # with all its addresses: gloo ignores NCCL_SOCKET_FAMILY
    return planned


def used(node: Facts, planned: Interface) -> dict[str, list[Interface]]:
    """By library, the interfaces that it uses once the node has `environment(node, planned)`."""
    settings = node.env | environment(node, planned)
    libraries = {"NCCL": nccl.chosen_interfaces(node.interfaces, settings)}
    if node.uses_gloo:
        libraries["gloo"] = by_name(node, gloo.interface_setting(settings)) or [planned]
    return libraries


def primary(node: Facts, planned: Interface) -> Interface:
    """The first interface of the library that carries the training traffic."""
    library = "NCCL" if node.device == "cuda" else "gloo"
    interfaces = used(node, planned)[library]
    return interfaces[0] if interfaces else planned


def speed(plan: Plan) -> int:
    """The nominal speed of the network's slowest link, in Mbit/s."""
    return min(interface.mbps for interface in plan)


def loopback_plan(nodes: Sequence[Facts]) -> Plan:
    """The plan for nodes that are all on one machine."""
    return tuple(named(node) or _loopback(node) for node in nodes)


def plans(nodes: Sequence[Facts]) -> list[Plan]:
    """The networks to probe, fastest first. The rendezvous's own is always among them, and wins ties."""
    usual = tuple(named(node) or _arrival_interface(node) for node in nodes)
    choices = [_choices(node) for node in nodes]

    # Each node's fastest interface; then, for each interface of one node, its likes by subnet and by name.
    found = [_plan_where(nodes, choices, lambda _: True)]
    examples = next((own for node, own in zip(nodes, choices, strict=True) if not named(node)), [])
    for example in examples:
        found.append(_plan_where(nodes, choices, partial(_has_same_subnet, example)))
        found.append(_plan_where(nodes, choices, partial(_has_same_name, example)))

    others = [plan for plan in dict.fromkeys(found) if plan != usual and _is_one_network(plan, len(nodes))]
    fastest = sorted(others, key=speed, reverse=True)[:MAX_PLANS]
    return sorted([usual, *fastest], key=speed, reverse=True)


def _plan_where(nodes: Sequence[Facts], choices: Sequence[list[Interface]], fits: Callable[[Interface], bool]) -> Plan:
    """Each node's named interface, or else its first choice that fits. A node with neither is left out."""
    plan = []
    for node, own in zip(nodes, choices, strict=True):
        interface = named(node) or next(filter(fits, own), None)
        if interface:
            plan.append(interface)
    return tuple(plan)


def _has_same_subnet(example: Interface, interface: Interface) -> bool:
    return ipaddress.ip_address(interface.address) in ipaddress.ip_interface(example.addresses[0]).network


def _has_same_name(example: Interface, interface: Interface) -> bool:
    return interface.name == example.name


def _is_one_network(plan: Plan, node_count: int) -> bool:
    """Whether every node has an address of its own in the plan, all of one family."""
    addresses = {interface.address for interface in plan}
    families = {interface.is_ipv6 for interface in plan}
    return len(addresses) == node_count and len(families) == 1


def _loopback(node: Facts) -> Interface:
    for interface in node.interfaces:
        if interface.holds("127.0.0.1"):
            return interface
    return Interface("lo", ("127.0.0.1/8",))


def _arrival_interface(node: Facts) -> Interface:
    """The interface that the node reached the rendezvous by. If a tunnel or a proxy hides it, the best other one."""
    for interface in node.interfaces:
        if interface.holds(node.via) and not is_loopback(interface.address):
            return interface
    choices = _choices(node)
    return choices[0] if choices else _loopback(node)


def _choices(node: Facts) -> list[Interface]:
    """The interfaces that could join this node to others, fastest first."""
    choices = []
    for interface in node.interfaces:
        if not interface.running or not interface.address:
            continue
        if is_loopback(interface.address) or is_link_local(interface.address):
            continue
        if interface.name.startswith(_VIRTUAL) and not interface.holds(node.via):
            continue
        choices.append(interface)
    return sorted(choices, key=lambda interface: (-interface.mbps, not interface.holds(node.via)))
