"""This node's place in the job. Precedence: flag, then job file, then environment, then default."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mnlaunch.cluster import slurm
from mnlaunch.cluster.gpus import visible_gpu_count
from mnlaunch.cluster.hosts import Host, hosts_of, slots_of
from mnlaunch.configs.accelerate import DEFAULT_PORT
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.procs import Procs, on_node
from mnlaunch.job.schema import Job

_PLACING = re.compile(
    r"SLURMD?_(?!CONF|JWT|CLUSTERS).*|PET_.*|MASTER_(ADDR|PORT)|(NODE_)?RANK|WORLD_SIZE|NNODES|NPROC_PER_NODE"
)


@dataclass(frozen=True)
class Placement:
    """The job's shape, this node's rank in it, and where node 0 is."""

    layout: Layout
    node_rank: int
    master_addr: str
    master_port: int
    device: Literal["cuda", "cpu"]
    scheduler: Literal["slurm"] | None = None
    hosts: tuple[str, ...] = ()  # each node's name by rank, where Slurm or cluster.hosts gives them
    problems: tuple[Finding, ...] = ()  # of this node alone; preflight takes them to the others
    # The node knows only its own number of ranks. Until preflight has heard the others', `layout` takes them as equal.
    is_provisional: bool = False

    @property
    def procs(self) -> int:
        """The ranks on this node."""
        return on_node(self.layout.procs_per_node, self.node_rank)


@dataclass(frozen=True)
class Known:
    """What the job and the environment say about the cluster. None where they are silent."""

    nodes: int
    procs_per_node: Procs | None
    node_rank: int | None
    master_addr: str | None
    master_port: int
    hosts: tuple[str, ...]
    states_all_procs: bool  # False if procs_per_node is from a variable, which speaks only for this node


def place(job: Job, node_rank: int | None, environ: Mapping[str, str]) -> Placement:
    """Work out this node's placement.

    A rank out of range, a bad address and too few GPUs pass: preflight reports those alike on every node.

    Args:
        node_rank: The value of --node-rank, if it was given.
    """
    gpus = 0 if job.cluster.device == "cpu" else visible_gpu_count(environ)
    allocation = slurm.allocation(environ)
    if allocation:
        slurm.require_agreement(job, allocation, gpus)
    facts = known(job, environ)
    if node_rank is None:
        node_rank = facts.node_rank
    if facts.nodes > 1:
        _require_rendezvous(job, facts, node_rank, in_slurm=allocation is not None)

    procs = facts.procs_per_node or gpus or 1
    differs_by_node = not facts.states_all_procs and (facts.procs_per_node is not None or job.cluster.device != "cpu")
    may_be_unequal = facts.nodes > 1 and differs_by_node
    # In a job that can do without a node, one that has fewer GPUs than the others is replaced.
    is_provisional = may_be_unequal and not job.supervise.survives_a_node
    problems = []
    try:
        layout = layout_of(job, facts.nodes, procs)
    except UsageError as impossible:
        if not may_be_unequal:
            raise
        # The others may have other GPUs. If this node left now, they would only learn that it is missing.
        layout = Layout(facts.nodes, procs)
        if not is_provisional:
            problems = impossible.findings
    return Placement(
        layout=layout,
        node_rank=node_rank or 0,
        master_addr=facts.master_addr or "127.0.0.1",
        master_port=facts.master_port,
        # A node that was promised GPUs and sees none is a fault to report, not a reason to train on its CPU.
        device="cuda" if gpus or _promised_gpus(job, allocation) else "cpu",
        scheduler="slurm" if allocation else None,
        hosts=facts.hosts,
        problems=tuple(problems),
        is_provisional=is_provisional,
    )


def _promised_gpus(job: Job, allocation: slurm.Allocation | None) -> bool:
    if job.cluster.device == "auto" and allocation:
        return bool(allocation.gpus_on_node or allocation.gpus_per_node)
    return job.cluster.device == "cuda"


def known(job: Job, environ: Mapping[str, str]) -> Known:
    """Read the cluster's shape from the job, Slurm and torchrun's variables, without looking at any GPU."""
    allocation = slurm.allocation(environ)
    under_srun = allocation is not None and allocation.node_rank is not None
    hosts = [] if under_srun else hosts_of(job)
    names = tuple(host.name for host in hosts)
    master_addr = _master_addr(job, environ, hosts, allocation)
    master_port = _master_port(job, environ, allocation)

    if allocation:
        names = names or allocation.names
        nodes = max((len(hosts) or allocation.nodes) - job.supervise.spare_nodes, 1)
        node_rank = allocation.node_rank  # a NODE_RANK exported by the batch script is 0 on every node
    else:
        count_variables = ["PET_NNODES", "NNODES"]
        rank_variables = ["PET_NODE_RANK", "NODE_RANK"]
        # Beside LOCAL_RANK these two count processes. An operator that starts one pod a node makes them count pods.
        if "LOCAL_RANK" not in environ:
            count_variables.append("WORLD_SIZE")
            rank_variables.append("RANK")
        nodes = job.cluster.nodes or len(hosts) or _count(environ, *count_variables) or 1
        node_rank = _count(environ, *rank_variables, lowest=0)
    stated = job.cluster.procs_per_node or slots_of(hosts)
    procs = stated or _count(environ, "PET_NPROC_PER_NODE", "NPROC_PER_NODE", highest=256)
    if isinstance(procs, tuple):
        nodes = len(procs)
    return Known(nodes, procs, node_rank, master_addr, master_port, names, states_all_procs=stated is not None)


def _master_addr(
    job: Job, environ: Mapping[str, str], hosts: Sequence[Host], allocation: slurm.Allocation | None
) -> str | None:
    exported = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR") or _rendezvous_endpoint(environ)["host"]
    if job.cluster.master_addr:
        address = job.cluster.master_addr
    elif hosts:
        address = hosts[0].name
    elif exported:
        address = exported
    elif allocation and allocation.names:
        address = allocation.names[0]
    else:
        return None
    without_brackets = re.sub(r"^\[(.*)\]$", r"\1", address.strip())
    return without_brackets or None


def _master_port(job: Job, environ: Mapping[str, str], allocation: slurm.Allocation | None) -> int:
    port = job.cluster.master_port or _count(environ, "PET_MASTER_PORT", "MASTER_PORT", highest=65535)
    if port:
        return port
    if endpoint_port := _rendezvous_endpoint(environ)["port"]:
        return int(endpoint_port)
    return allocation.port if allocation else DEFAULT_PORT


def _rendezvous_endpoint(environ: Mapping[str, str]) -> re.Match[str]:
    """The `host` and `port` of torchrun's --rdzv-endpoint. Either may be empty."""
    endpoint = re.fullmatch(r"(?P<host>.*?)(?::(?P<port>[0-9]{1,5}))?", environ.get("PET_RDZV_ENDPOINT", ""), re.S)
    assert endpoint
    return endpoint


def _count(environ: Mapping[str, str], *names: str, lowest: int = 1, highest: int = 65536) -> int | None:
    """The first of these variables that is set. torchrun's words mean "the GPUs", and its `2:2` means 2."""
    for name in names:
        text = environ.get(name, "").strip()
        if not text or ("NPROC" in name and text.lower() in ("auto", "gpu", "cpu")):
            continue
        match = re.fullmatch(r"([0-9]{1,9})(?::\1)?", text)
        if not match or not lowest <= int(match[1]) <= highest:
            message = f"The variable {name} is {text!r:.80}, which is not a number from {lowest} to {highest}."
            raise UsageError(Finding("invalid-value", message, f"correct it, or unset {name}."))
        return int(match[1])
    return None


def _require_rendezvous(job: Job, facts: Known, node_rank: int | None, in_slurm: bool) -> None:
    findings = []
    if node_rank is None and in_slurm:
        message = f"The allocation has {facts.nodes} nodes, but this command was started once, without srun."
        fix = "put `srun --ntasks-per-node=1` before it."
        findings.append(Finding("node-rank-missing", message, fix))
    elif node_rank is None:
        message = f"The job has {facts.nodes} nodes, and nothing says which one this is."
        fix = f"pass --node-rank (0 to {facts.nodes - 1}) on each node, set cluster.hosts, or try it with --local."
        findings.append(Finding("node-rank-missing", message, fix))
    if facts.master_addr is None:
        message = f"The job has {facts.nodes} nodes, and nothing says where node 0 is."
        fix = "set cluster.master_addr to node 0's name or address, pass --main_process_ip, or export MASTER_ADDR."
        findings.append(job.finding("master-address-missing", "cluster.master_addr", message, fix))
    if findings:
        raise UsageError(*findings)


def unplaced(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment without what a scheduler said about this node, for a launcher that places nodes itself."""
    return {name: value for name, value in environ.items() if not _PLACING.fullmatch(name)}
