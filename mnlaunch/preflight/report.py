"""The outcome of a preflight, the same on every node: as an object, as JSON and as one screen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mnlaunch.cluster.rdma import RdmaPort
from mnlaunch.cluster.slurm import is_node_fault
from mnlaunch.findings import Finding, listed, ok, printable
from mnlaunch.job.layout import Layout, axes_text
from mnlaunch.job.procs import Procs, shape_text
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks.words import distinct, ranges, rate, size
from mnlaunch.preflight.collective import WorkerState
from mnlaunch.preflight.facts import Facts

if TYPE_CHECKING:  # only the coordinator need load it
    from mnlaunch.preflight.network import Network

FORMAT = 1

_MOST_ROWS = 12
_VERSIONS_PER_LINE = 4
_SEVERITY_ORDER = ("error", "warning", "info")


@dataclass(frozen=True)
class NodeReport:
    """One node's entry in the report."""

    rank: int
    name: str
    interface: str  # that the training traffic takes; empty if preflight stopped before choosing
    address: str
    link_mbps: int
    mtu: int
    planned: str  # the interface for the variables that the user left unset
    device: str
    gpus: list[str]
    device_bytes: int | None  # of its smallest GPU
    memory_bytes: int
    cpus: int
    rdma: list[RdmaPort]
    transport: str  # that NCCL really chose
    tcp_bytes_per_s: int | None
    versions: dict[str, str]
    env: dict[str, str]  # its NCCL and gloo settings, with those that preflight chose


@dataclass(frozen=True)
class PreflightReport:
    """The verdict and what was measured. Only `env` and `master_addr` differ between the nodes."""

    findings: list[Finding]
    layout: dict[str, Any] = field(default_factory=dict)  # sizes; procs_per_node is a list for unequal nodes
    nodes: list[NodeReport] = field(default_factory=list)
    pairs_probed: int = 0  # ordered pairs of nodes
    collective: str | None = None  # the backend, if the collective passed
    bus_bytes_per_s: dict[str, float] = field(default_factory=dict)  # of the slowest group of each kind
    env: dict[str, str] = field(default_factory=dict)  # this node's proved interface variables
    master_addr: str = ""  # the address at which this node reached node 0

    @property
    def ok(self) -> bool:
        return ok(self.findings)

    @property
    def procs_per_node(self) -> Procs:
        """The ranks on each node, as the nodes have settled them."""
        procs = self.layout["procs_per_node"]
        return procs if isinstance(procs, int) else tuple(procs)

    @property
    def exclude(self) -> list[str]:
        """The machines to leave out, where the others could do without them."""
        everyone = {node.name for node in self.nodes}
        blamed: set[str] = set()
        for finding in self.findings:
            if is_node_fault(finding) and set(finding.nodes) < everyone:
                blamed.update(finding.nodes)
        return sorted(blamed)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it, and as preflight.json stores it."""
        nodes = [asdict(node) for node in self.nodes]
        for node in nodes:
            del node["planned"]
        count = self.layout.get("nodes", 0)
        return {
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "format": FORMAT,
            "layout": self.layout,
            "nodes": nodes,
            "coverage": {
                "pairs_probed": self.pairs_probed,
                "pairs": count * (count - 1),
                "collective": self.collective,
            },
            "bus_bytes_per_s": self.bus_bytes_per_s,
            "exclude": self.exclude,
        }

    def headline(self) -> str:
        """The verdict in one line."""
        if not self.ok:
            return "✗ Preflight failed."
        layout = self.layout
        axes = axes_text(layout["tp"], layout.get("cp", 1), layout["dp"])
        shape = f"{shape_text(layout['nodes'], self.procs_per_node)} ranks, {axes}"
        interfaces = listed(distinct(node.interface for node in self.nodes), 3)
        return printable(f"✓ Preflight passed: {shape}, {self.collective or 'no collective'} over {interfaces}.")

    def summary(self) -> str:
        """A healthy cluster on one screen."""
        facts = self._version_rows()
        facts.append(("Network", self._network_text()))
        facts.append(("Collective", self._collective_text()))
        if self.bus_bytes_per_s:
            speeds = [f"{kind} {rate(value)}" for kind, value in self.bus_bytes_per_s.items()]
            facts.append(("Bus bandwidth", ", ".join(speeds)))
        return printable("\n".join([*_table(self._node_rows()), "", *_table(facts)]))

    def _version_rows(self) -> list[tuple[str, str]]:
        versions = [f"{name} {version}" for name, version in sorted(self.nodes[0].versions.items())]
        rows = []
        heading = "Versions"
        for start in range(0, len(versions), _VERSIONS_PER_LINE):
            rows.append((heading, ", ".join(versions[start : start + _VERSIONS_PER_LINE])))
            heading = ""
        return rows

    def _network_text(self) -> str:
        if not self.pairs_probed:
            return "one machine, so nothing to probe"
        count = len(self.nodes)
        pairs = count * (count - 1)
        if self.pairs_probed < pairs:
            partners = self.pairs_probed // count
            return f"{self.pairs_probed} of {pairs} ordered pairs, {partners} partners a node; --all-pairs tries all"
        return f"all {pairs} ordered pairs of nodes, with small and large messages"

    def _collective_text(self) -> str:
        if not self.collective:
            return "not run"
        transports = distinct(node.transport for node in self.nodes if node.transport)
        if transports:
            return f"{self.collective} over {listed(transports)}, values checked"
        return f"{self.collective}, values checked"

    def _node_rows(self) -> list[Sequence[str]]:
        """A row for each node; in a large job, for each kind of node."""
        if len(self.nodes) <= _MOST_ROWS:
            groups = [[node] for node in self.nodes]
        else:
            kinds: dict[tuple[str, str, str], list[NodeReport]] = {}
            for node in self.nodes:
                kinds.setdefault((node.interface, _devices(node), _rdma(node)), []).append(node)
            groups = list(kinds.values())[:_MOST_ROWS]
        heading = ("Node", "Name", "Interface", "Address", "TCP", "Devices", "RDMA")
        return [heading, *map(_row, groups)]


def _row(group: Sequence[NodeReport]) -> Sequence[str]:
    """The row for nodes that are alike. It shows the first one, and counts the others."""
    first = group[0]
    more = ""
    at_least = ""
    if len(group) > 1:
        more = f" +{len(group) - 1}"
        at_least = "≥ "
    speeds = [node.tcp_bytes_per_s for node in group if node.tcp_bytes_per_s]
    tcp = at_least + rate(min(speeds)) if speeds else "-"
    ranks = ranges(node.rank for node in group)
    if len(ranks) >= 16:
        ranks = f"{first.rank}{more}"
    return ranks, first.name + more, first.interface, first.address + more, tcp, _devices(first), _rdma(first)


def _devices(node: NodeReport) -> str:
    if not node.gpus:
        return f"{node.cpus} CPUs, {size(node.memory_bytes)}"
    models = ", ".join(f"{count} x {name}" for name, count in Counter(node.gpus).items())
    return f"{models}, {size(node.device_bytes)}" if node.device_bytes else models


def _rdma(node: NodeReport) -> str:
    if not node.rdma:
        return "none"
    active = [port for port in node.rdma if port.active]
    count = f"{len(active)} of {len(node.rdma)} up"
    kinds = distinct(f"{'EFA' if port.is_efa else port.link_layer} {port.rate}" for port in active)
    return f"{count}, {listed(kinds)}".rstrip(", ")


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe(
    findings: list[Finding],
    nodes: Sequence[Facts],
    layout: Layout,
    network: "Network | None",
    workers: Sequence[WorkerState],
) -> PreflightReport:
    """The report, from what the coordinator has gathered. The stages that did not run leave their parts empty."""
    collective = None
    bus_bytes_per_s = {}
    rank_speeds = [rank.speeds for state in workers for rank in state.ranks.values()]
    if rank_speeds and ok(findings):
        collective = "nccl" if nodes[0].device == "cuda" else "gloo"
        for kind in rank_speeds[0]:
            bus_bytes_per_s[kind] = min(speeds[kind] for speeds in rank_speeds)

    node_reports = []
    for node in nodes:
        node_report = _describe_node(node, workers[node.rank] if workers else WorkerState())
        if network:
            node_report = _with_network(node_report, node, network)
        node_reports.append(node_report)

    return PreflightReport(
        findings=sorted(findings, key=lambda finding: _SEVERITY_ORDER.index(finding.severity)),
        layout={"nodes": layout.nodes, "procs_per_node": layout.procs_per_node, **layout.axes},
        nodes=node_reports,
        pairs_probed=network.pairs if network else 0,
        collective=collective,
        bus_bytes_per_s=bus_bytes_per_s,
    )


def _describe_node(node: Facts, worker: WorkerState) -> NodeReport:
    versions = dict(node.versions)
    if worker.nccl_version:
        versions["nccl"] = worker.nccl_version
    return NodeReport(
        rank=node.rank,
        name=node.name,
        interface="",
        address=node.via,
        link_mbps=0,
        mtu=0,
        planned="",
        device=node.device,
        gpus=[gpu.name for gpu in node.used_gpus],
        device_bytes=min((gpu.total_bytes for gpu in node.used_gpus if gpu.total_bytes), default=None),
        memory_bytes=node.limits.memory_bytes,
        cpus=node.limits.cpus,
        rdma=list(node.rdma),
        transport=worker.transport,
        tcp_bytes_per_s=None,
        versions=versions,
        env=node.env,
    )


def _with_network(node_report: NodeReport, node: Facts, network: "Network") -> NodeReport:
    planned = network.plan[node.rank]
    advertised = routes.primary(node, planned)
    way_out = network.detours.get(node.rank, advertised)
    return replace(
        node_report,
        interface=way_out.name,
        address=advertised.address,
        link_mbps=way_out.mbps,
        mtu=way_out.mtu,
        planned=planned.name,
        tcp_bytes_per_s=round(network.speeds[node.rank]) if network.speeds else None,
        env=node.env | routes.environment(node, planned),
    )
