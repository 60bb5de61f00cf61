"""The outcome of a preflight, the same on every node: as an object, as JSON and as one screen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from mnlaunch.cluster.rdma import RdmaPort
from mnlaunch.cluster.slurm import is_node_fault
from mnlaunch.findings import Finding, ok, printable
from mnlaunch.job.layout import Layout
from mnlaunch.preflight import routes
from mnlaunch.preflight.checks.words import listed, ranges, rate, size
from mnlaunch.preflight.collective import WorkerState
from mnlaunch.preflight.facts import Facts

if TYPE_CHECKING:  # only the coordinator need load it
    from mnlaunch.preflight.network import Network

FORMAT = 1

_ROWS = 12


@dataclass(frozen=True)
class NodeReport:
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
    findings: list[Finding]
    layout: dict[str, int] = field(default_factory=dict)
    nodes: list[NodeReport] = field(default_factory=list)
    pairs_probed: int = 0  # ordered pairs of nodes
    collective: str | None = None  # the backend, if the collective passed
    bus_bytes_per_s: dict[str, float] = field(default_factory=dict)  # of the slowest world, tp and dp group
    env: dict[str, str] = field(default_factory=dict)  # this node's proved interface variables
    master_addr: str = ""  # the address at which this node reached node 0

    @property
    def ok(self) -> bool:
        return ok(self.findings)

    @property
    def exclude(self) -> list[str]:
        """The machines to leave out, where the others could do without them."""
        everyone = {node.name for node in self.nodes}
        faults = filter(is_node_fault, self.findings)
        return sorted({name for one in faults if set(one.nodes) < everyone for name in one.nodes})

    def to_dict(self) -> dict[str, Any]:
        count = self.layout.get("nodes", 0)
        return {
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "format": FORMAT,
            "layout": self.layout,
            "nodes": [{key: value for key, value in asdict(node).items() if key != "planned"} for node in self.nodes],
            "coverage": {
                "pairs_probed": self.pairs_probed,
                "pairs": count * (count - 1),
                "collective": self.collective,
            },
            "bus_bytes_per_s": self.bus_bytes_per_s,
            "exclude": self.exclude,
        }

    def headline(self) -> str:
        if not self.ok:
            return "✗ Preflight failed."
        layout = self.layout
        shape = f"{layout['nodes']} x {layout['procs_per_node']} ranks, tp {layout['tp']} x dp {layout['dp']}"
        over = listed((node.interface for node in self.nodes), 3)
        return printable(f"✓ Preflight passed: {shape}, {self.collective or 'no collective'} over {over}.")

    def summary(self) -> str:
        """A healthy cluster on one screen."""
        count, first = len(self.nodes), self.nodes[0]
        pairs = count * (count - 1)
        reach = f"all {pairs} ordered pairs of nodes, with small and large messages"
        if self.pairs_probed < pairs:
            partners = self.pairs_probed // count
            reach = f"{self.pairs_probed} of {pairs} ordered pairs, {partners} partners a node; --all-pairs tries all"
        versions = [f"{name} {version}" for name, version in sorted(first.versions.items())]
        bus = ", ".join(f"{kind} {rate(value)}" for kind, value in self.bus_bytes_per_s.items())
        transport = listed(filter(None, (node.transport for node in self.nodes)))
        backend = f"{self.collective} over {transport}" if transport else self.collective
        facts = [
            *(("" if at else "Versions", ", ".join(versions[at : at + 4])) for at in range(0, len(versions), 4)),
            ("Network", reach if self.pairs_probed else "one machine, so nothing to probe"),
            ("Collective", f"{backend}, values checked" if backend else "not run"),
            *([("Bus bandwidth", bus)] if bus else []),
        ]
        return printable("\n".join([*_table(self._rows()), "", *_table(facts)]))

    def _rows(self) -> list[Sequence[str]]:
        """A row for each node; in a large job, for each kind of node."""
        kinds: dict[object, list[NodeReport]] = {}
        for node in self.nodes:
            kind = node.rank if len(self.nodes) <= _ROWS else (node.interface, _devices(node), _rdma(node))
            kinds.setdefault(kind, []).append(node)
        rows: list[Sequence[str]] = [("Node", "Name", "Interface", "Address", "TCP", "Devices", "RDMA")]
        for node, *others in list(kinds.values())[:_ROWS]:
            more = f" +{len(others)}" if others else ""
            speeds = [one.tcp_bytes_per_s for one in (node, *others) if one.tcp_bytes_per_s]
            tcp = f"{'≥ ' * bool(others)}{rate(min(speeds))}" if speeds else "-"
            ranks = ranges(one.rank for one in (node, *others))
            ranks = ranks if len(ranks) < 16 else f"{node.rank}{more}"
            rows.append(
                (ranks, node.name + more, node.interface, node.address + more, tcp, _devices(node), _rdma(node))
            )
        return rows


def _devices(node: NodeReport) -> str:
    if not node.gpus:
        return f"{node.cpus} CPUs, {size(node.memory_bytes)}"
    models = ", ".join(f"{count} x {name}" for name, count in Counter(node.gpus).items())
    return f"{models}, {size(node.device_bytes)}" if node.device_bytes else models


def _rdma(node: NodeReport) -> str:
    active = [port for port in node.rdma if port.active]
    kinds = listed(f"{'EFA' if port.is_efa else port.link_layer} {port.rate}" for port in active)
    return f"{len(active)} of {len(node.rdma)} up, {kinds}".rstrip(", ") if node.rdma else "none"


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
    speeds = [rank.speeds for state in workers for rank in state.ranks.values()] if ok(findings) else []
    order = ("error", "warning", "info")
    return PreflightReport(
        findings=sorted(findings, key=lambda finding: order.index(finding.severity)),
        layout={"nodes": layout.nodes, "procs_per_node": layout.procs_per_node, "tp": layout.tp, "dp": layout.dp},
        nodes=[_describe(node, network, workers[node.rank] if workers else WorkerState()) for node in nodes],
        pairs_probed=network.pairs if network else 0,
        collective=("nccl" if nodes[0].device == "cuda" else "gloo") if speeds else None,
        bus_bytes_per_s={kind: min(one[kind] for one in speeds) for kind in (speeds[0] if speeds else ())},
    )


def _describe(node: Facts, network: "Network | None", worker: WorkerState) -> NodeReport:
    planned = network.plan[node.rank] if network else None
    link = routes.primary(node, planned) if planned else None
    address = link.address if link else node.via
    link = network.detours.get(node.rank, link) if network else None
    gpus = node.gpus[: node.procs]
    return NodeReport(
        rank=node.rank,
        name=node.name,
        interface=link.name if link else "",
        address=address,
        link_mbps=link.mbps if link else 0,
        mtu=link.mtu if link else 0,
        planned=planned.name if planned else "",
        device=node.device,
        gpus=[gpu.name for gpu in gpus],
        device_bytes=min((gpu.total_bytes for gpu in gpus if gpu.total_bytes), default=None),
        memory_bytes=node.limits.memory_bytes,
        cpus=node.limits.cpus,
        rdma=list(node.rdma),
        transport=worker.transport,
        tcp_bytes_per_s=round(network.speeds[node.rank]) if network and network.speeds else None,
        versions=node.versions | ({"nccl": worker.nccl_version} if worker.nccl_version else {}),
        env=node.env | (routes.environment(node, planned) if planned else {}),
    )
