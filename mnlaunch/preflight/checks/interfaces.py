"""Whether the interface settings name something that exists, and what another launcher would have to set."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from mnlaunch.cluster import gloo, nccl
from mnlaunch.cluster.interfaces import is_loopback
from mnlaunch.findings import Finding, listed
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks.words import grouped, lines, names, node_list
from mnlaunch.preflight.facts import Facts

GLOO_IS_OPTIONAL = (
    "On GPUs that matters only with a gloo group, as in FSDP with offload or FULL_STATE_DICT, or a script's own."
)


class _BadSetting(NamedTuple):
    """A setting that selects no interface."""

    message: str
    fix: str


def check_settings(nodes: Sequence[Facts]) -> list[Finding]:
    """Check cluster.interface and the interface variables against each node's interfaces."""
    findings = []
    for bad, group in grouped(nodes, _first_bad_setting).items():
        if bad:
            inventory = lines(f"{node.name} has {listed(node.interfaces, 12)}." for node in group)
            findings.append(Finding("interface-missing", f"{bad.message}\n{inventory}", bad.fix, nodes=names(group)))

    without_gloo = [node for node in nodes if not node.uses_gloo]
    for bad, group in grouped(without_gloo, _bad_gloo_setting).items():
        if bad:
            message = f"{bad.message} {GLOO_IS_OPTIONAL}"
            findings.append(Finding("interface-missing", message, bad.fix, "warning", names(group)))

    overridden = [node for node in nodes if _overrides_job(node)]
    if overridden:
        message = f"cluster.interface is {overridden[0].interface}, but the environment names another, and is followed."
        fix = "unset NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, or set cluster.interface to auto."
        findings.append(Finding("env-mismatch", message, fix, "warning", names(overridden)))
    return findings


def _first_bad_setting(node: Facts) -> _BadSetting | None:
    if node.interface != "auto" and not routes.named(node):
        message = f"cluster.interface is {node.interface}, which {_state(node, node.interface)}."
        return _BadSetting(message, "set cluster.interface to auto, which copes with different names on each node.")
    pattern = nccl.interface_setting(node.env)
    if pattern and not nccl.chosen_interfaces(node.interfaces, node.env):
        message = f"NCCL_SOCKET_IFNAME is {pattern!r}, which matches no running interface with an address."
        fix = "unset NCCL_SOCKET_IFNAME (look in /etc/nccl.conf too), and mnlaunch chooses on each node."
        return _BadSetting(message, fix)
    if node.device == "cuda" and not nccl.usable(node.interfaces, node.env):
        message = "No interface has an address of the family in NCCL_SOCKET_FAMILY."
        return _BadSetting(message, "unset NCCL_SOCKET_FAMILY.")
    if node.uses_gloo:
        return _bad_gloo_setting(node)
    return None


def _bad_gloo_setting(node: Facts) -> _BadSetting | None:
    for name in gloo.interface_setting(node.env):
        if not routes.by_name(node, [name]):
            message = f"GLOO_SOCKET_IFNAME names {name!r}, which {_state(node, name)}. gloo takes exact names only."
            return _BadSetting(message, "unset GLOO_SOCKET_IFNAME, and mnlaunch chooses on each node.")
    return None


def _state(node: Facts, name: str) -> str:
    """Why an interface cannot be used."""
    for interface in node.interfaces:
        if interface.name == name:
            return "has no address" if interface.running else "is down"
    return "does not exist"


def _overrides_job(node: Facts) -> bool:
    """Whether a variable sends a library through another interface than cluster.interface."""
    named = routes.named(node)
    if not named:
        return False
    return any(used and used[0].name != named.name for used in routes.used(node, named).values())


def check_families(nodes: Sequence[Facts], plan: routes.Plan) -> list[Finding]:
    """Check that the nodes all use IPv4 or all IPv6, since neither NCCL nor gloo mixes them."""
    carriers = [routes.primary(node, plan[node.rank]) for node in nodes]
    groups = grouped(nodes, lambda node: carriers[node.rank].is_ipv6)
    if len(groups) == 1:
        return []
    majority, minority = groups.values()
    usual = f"{carriers[majority[0].rank]} on {majority[0].name}"
    unusual = f"{carriers[minority[0].rank]} on {minority[0].name}"
    message = f"The ranks would mix IPv4 and IPv6: {unusual}, but {usual}."
    fix = "give the interfaces addresses of the same family on every node."
    return [Finding("interface-unreachable", message, fix, nodes=names(minority))]


def note_hostnames(nodes: Sequence[Facts], plan: routes.Plan) -> list[Finding]:
    """Say where gloo would advertise loopback when left to itself, as it is under any other launcher."""
    looped = [node for node in nodes if _gloo_defaults_to_loopback(node)]
    if not looped:
        return []
    addresses = looped[0].hostname_addresses
    resolves = f"resolves to {addresses[0]}" if addresses else "does not resolve"
    message = f"The host name {resolves}, so gloo would advertise loopback. mnlaunch names the interface instead."
    values = [(node, routes.interface_for_gloo(node, plan[node.rank]).name) for node in looped]
    fix = f"with another launcher, {exports_for(gloo.INTERFACE_VARIABLE, values)}."
    return [Finding("hostname-loopback", message, fix, "info", names(looped))]


def _gloo_defaults_to_loopback(node: Facts) -> bool:
    if gloo.interface_setting(node.env):
        return False
    return not node.hostname_addresses or is_loopback(node.hostname_addresses[0])


def exports_for(variable: str, values: Sequence[tuple[Facts, str]]) -> str:
    """The advice to give each of these nodes its value of a variable."""
    by_value: dict[str, list[Facts]] = {}
    for node, value in values:
        by_value.setdefault(value, []).append(node)
    exports = [f"export {variable}={_quoted(value)} on {node_list(group, 4)}" for value, group in by_value.items()]
    return listed(exports)


def _quoted(value: str) -> str:
    quoted = shlex.quote(value)
    if quoted.startswith("="):  # zsh expands such a word, and shlex leaves it bare
        return f"'{quoted}'"
    return quoted
