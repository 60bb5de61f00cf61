"""Rules for exported NCCL and gloo variables: the values that preflight would refuse on any cluster."""

import re
from collections.abc import Iterator

from mnlaunch.check.sources import Setting
from mnlaunch.cluster import nccl
from mnlaunch.findings import Finding, Severity


def variable_findings(at: Setting, nodes: int | None, uses_gloo: bool = False) -> Iterator[Finding]:
    """Faults in one environment variable.

    Args:
        at: The variable and its value.
        nodes: The number of nodes, or None where that is unknown.
        uses_gloo: Whether the job is certain to make a gloo group. If not, a fault in gloo's variable is a warning.
    """
    if not at.text:
        return
    if at.name == "GLOO_SOCKET_IFNAME":
        yield from _gloo_interface(at, at.text, nodes, "error" if uses_gloo else "warning")
    if nodes == 1:
        return
    severity: Severity = "error" if nodes else "warning"
    if at.name == "NCCL_SOCKET_IFNAME":
        yield from _nccl_interface(at, at.text, severity)
    elif at.name == "NCCL_HOSTID":
        message = "Every node gets the same NCCL_HOSTID, so NCCL takes them for one machine."
        yield at.finding("env-mismatch", message, "remove it.", severity)
    elif at.name == "NCCL_COMM_ID" and re.match(r"(localhost|127\.[\d.]+):", at.text):
        message = f"NCCL_COMM_ID is {at.text:.80}, which on each node means that node itself."
        yield at.finding("master-address-invalid", message, "remove it.", severity)


def _gloo_interface(at: Setting, names: str, nodes: int | None, severity: Severity) -> Iterator[Finding]:
    """GLOO_SOCKET_IFNAME, a list of exact names."""
    fix = "name the interface that joins the nodes, as in eth0, or remove it."
    if re.search(r"[\^=*\s]", names):
        message = f"GLOO_SOCKET_IFNAME is {names!r:.200}, but gloo takes exact names only: making a gloo group fails."
        yield at.finding("interface-missing", message, fix, severity)
    elif "lo" in names.split(",") and (nodes or 1) > 1:
        message = "GLOO_SOCKET_IFNAME names lo, through which no other node can be reached."
        yield at.finding("interface-unreachable", message, fix, severity)


def _nccl_interface(at: Setting, pattern: str, severity: Severity) -> Iterator[Finding]:
    """NCCL_SOCKET_IFNAME, a list of prefixes. `=` makes them exact names, and `^` excludes them and nothing else."""
    excludes = pattern.startswith("^")
    if excludes:
        cause = "drops NCCL's own exclusions, and so admits"
        fix = f"exclude it too: {pattern:.200},lo."
    else:
        cause = "admits"
        fix = "name the interface that joins the nodes, as in =eth0."

    if pattern.strip("^=,") and nccl.matches("lo", pattern):
        message = f"NCCL_SOCKET_IFNAME={pattern:.200} {cause} lo, through which no other node can be reached."
        yield at.finding("interface-unreachable", message, fix, severity)
    elif not excludes and all("*" in name for name in pattern.split(",")):
        message = f"NCCL_SOCKET_IFNAME={pattern:.200} matches no interface: NCCL takes prefixes, not wildcards."
        yield at.finding("interface-missing", message, "remove the *.", severity)
    elif re.fullmatch(r"=?docker\d*", pattern):
        message = f"NCCL_SOCKET_IFNAME={pattern} names Docker's bridge, through which no other node can be reached."
        yield at.finding("interface-unreachable", message, fix, severity)
