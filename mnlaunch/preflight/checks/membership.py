"""Whether the nodes that arrived are the job's nodes, each once."""

from collections.abc import Sequence

from mnlaunch.cluster.interfaces import is_loopback
from mnlaunch.cluster.names import short_name
from mnlaunch.findings import Finding, listed, ok
from mnlaunch.job.procs import as_written
from mnlaunch.preflight.checks import master
from mnlaunch.preflight.checks.words import disagreement, distinct, grouped, names, node_list, ranges
from mnlaunch.preflight.facts import Facts

_OWN_RANK = "give each node its own --node-rank. Under Slurm, expand $SLURM_NODEID inside srun, not before it."


def on_one_machine(nodes: Sequence[Facts]) -> bool:
    """Whether this is a single node, or several that were sent to loopback and met there."""
    if len(nodes) == 1:
        return True
    if len({node.machine for node in nodes}) > 1:
        return False
    return all(any(map(is_loopback, node.master_addresses)) for node in nodes)


def check_membership(
    nodes: Sequence[Facts], coordinator: Facts, hosts: Sequence[str], refused: Sequence[str]
) -> list[Finding]:
    """Check that each rank has arrived once, with the same sizes, and that node 0 coordinates.

    Args:
        hosts: The names of the expected nodes by rank, where they are known.
        refused: A description of each caller that was turned away.
    """
    findings = _sizes(nodes) + _duplicate_ranks(nodes) + _duplicate_machines(nodes)
    node_0_is_here = any(node.rank == 0 and node.machine == coordinator.machine for node in nodes)
    if coordinator.rank != 0 and not node_0_is_here:
        # With ranks counted from 1, the rank out of range is the cause.
        if ok(findings) or any(node.rank == 0 for node in nodes):
            findings.append(_not_node_0(coordinator, nodes))
    elif len(nodes) < min(node.nodes for node in nodes):
        findings += _missing(nodes, coordinator, hosts, refused)
    return findings


def _not_node_0(coordinator: Facts, nodes: Sequence[Facts]) -> Finding:
    address = coordinator.master
    name = coordinator.name
    rank = coordinator.rank
    is_own_name = short_name(address) == short_name(name)
    if master.is_address(address) or is_own_name or any(node.rank == 0 for node in nodes):
        message = f"The master address {address} belongs to {name}, which has rank {rank}, not 0."
        fix = f"{master.SET_MASTER} Or give {name} --node-rank 0."
        return Finding("master-address-invalid", message, fix, nodes=(name,))
    message = (
        f"On {node_list(nodes)}, {address} resolves to {coordinator.master_addresses[0]}, which belongs to "
        f"{name} (rank {rank}). Node 0 never came there, so it resolves the name differently or is down."
    )
    fix = f"make `getent hosts {address}` print node 0's address on every node, or {master.SET_MASTER}"
    return Finding("master-unresolvable", message, fix, nodes=names(nodes))


def absent(nodes: Sequence[Facts], hosts: Sequence[str]) -> dict[int, str]:
    """The names of the nodes that have not arrived, by rank."""
    ranks = set(range(max(node.nodes for node in nodes))) - {node.rank for node in nodes}
    return {rank: hosts[rank] if rank < len(hosts) else f"node {rank}" for rank in sorted(ranks)}


def attendance(nodes: Sequence[Facts], hosts: Sequence[str]) -> str:
    """Who has arrived and who has not, in one line."""
    missing = absent(nodes, hosts)
    named = f" ({listed(list(missing.values()), 4)})" if hosts else ""
    here = f"{ranges(node.rank for node in nodes)} ({node_list(nodes, 4)})"
    return f"Arrived: node rank {here}. Not arrived: {ranges(missing)}{named}."


def _missing(nodes: Sequence[Facts], coordinator: Facts, hosts: Sequence[str], refused: Sequence[str]) -> list[Finding]:
    message = attendance(nodes, hosts) + "".join(f"\nRefused: {peer}." for peer in refused)
    fix = (
        f"start the missing nodes with master address {coordinator.master} and the same port, or raise --timeout. "
        "One that is running prints why it cannot get through."
    )
    return [Finding("node-missing", message, fix, nodes=tuple(absent(nodes, hosts).values()))]


def _sizes(nodes: Sequence[Facts]) -> list[Finding]:
    text, outliers = disagreement(nodes, lambda node: node.nodes)
    count = next(node.nodes for node in nodes if node not in outliers)
    if outliers:
        message = f"The nodes disagree on how many there are: {text}."
        fix = f"pass the same number on every node, such as --num_machines {count}."
        return [Finding("world-size-mismatch", message, fix, nodes=names(outliers))]
    return _ranks_out_of_range(nodes, count) + _uneven_procs(nodes, count)


def _ranks_out_of_range(nodes: Sequence[Facts], count: int) -> list[Finding]:
    outside = [node for node in nodes if not 0 <= node.rank < count]
    if not outside:
        return []
    claims = listed(distinct(f"{node.name} has rank {node.rank}" for node in outside))
    message = f"{claims}, but the ranks of {count} nodes run from 0 to {count - 1}."
    fix = "stop it, or raise --num_machines on every node."
    if free := absent(nodes, ()):
        fix = f"use the free --node-rank, {ranges(free)}."
    return [Finding("world-size-mismatch", message, fix, nodes=names(outside))]


def _uneven_procs(nodes: Sequence[Facts], count: int) -> list[Finding]:
    """Nodes may be unequal if all have the same list of their counts, or all leave each count to its node."""
    if all(node.takes_any_procs for node in nodes):
        return []
    if any(node.listed_procs for node in nodes):
        return _other_lists(nodes)
    # A node that found no GPU at all is gpu-unavailable's to report.
    compared = [node for node in nodes if node.gpus] or nodes
    text, outliers = disagreement(compared, lambda node: node.procs)
    if not outliers:
        return []
    message = f"The nodes disagree on the ranks per node: {text}."
    if all(node.procs == len(node.gpus) for node in compared):
        message = f"The nodes see unequal numbers of GPUs: {text}."
        most = max(node.procs for node in compared)
        outliers = [node for node in compared if node.procs < most]
    fewest = min(node.procs for node in compared)
    fix = f"pass --num_processes {fewest * count} on every node, or set cluster.procs_per_node to {fewest}."
    if len(nodes) == count:
        fix += f" For unequal nodes, set it to {[node.procs for node in nodes]} on every node."
    return [Finding("world-size-mismatch", message, fix, nodes=names(outliers))]


def _other_lists(nodes: Sequence[Facts]) -> list[Finding]:
    text, outliers = disagreement(nodes, lambda node: as_written(node.listed_procs or node.procs))
    if not outliers:
        return []
    message = f"The nodes disagree on the ranks per node: {text}."
    fix = "give every node the same cluster.procs_per_node, or the same hostfile."
    return [Finding("world-size-mismatch", message, fix, nodes=names(outliers))]


def _duplicate_ranks(nodes: Sequence[Facts]) -> list[Finding]:
    """Several machines that claim one rank."""
    findings = []
    free = absent(nodes, ())
    for rank, group in grouped(nodes, lambda node: node.rank).items():
        if len({node.machine for node in group}) == 1:
            continue
        claimants = distinct(f"{node.name} ({node.via})" if node.via else node.name for node in group)
        message = f"{listed(claimants)} each claim node rank {rank}."
        if free:
            message += f" Nobody claims {ranges(free)}."
        findings.append(Finding("duplicate-node-rank", message, _OWN_RANK, nodes=names(group)))
    return findings


def _duplicate_machines(nodes: Sequence[Facts]) -> list[Finding]:
    """A machine that was started several times. That is right only for a job that runs on one machine."""
    findings = []
    for group in grouped(nodes, lambda node: node.machine).values():
        ranks_differ = len({node.rank for node in group}) == len(group)
        if len(group) == 1 or (ranks_differ and on_one_machine(nodes)):
            continue
        claimed = ", ".join(str(node.rank) for node in group)
        message = f"{group[0].name} was started {len(group)} times, with node ranks {claimed}."
        fix = "start one mnlaunch on each machine, each with its own --node-rank; it starts that machine's ranks."
        findings.append(Finding("duplicate-node-rank", message, fix, nodes=names(group)))
    return findings


def check_resolution(nodes: Sequence[Facts]) -> list[Finding]:
    """Check that the master's name means the same on every node. They can all get through although it does not."""
    by_name = [node for node in nodes if not master.is_address(node.master)]
    unresolved = [node for node in by_name if not node.master_addresses]
    if unresolved:
        return [master.unresolved(unresolved[0].master, names(unresolved))]

    compared = []
    for node in by_name:
        if node.master == by_name[0].master and not all(map(is_loopback, node.master_addresses)):
            compared.append(node)
    text, outliers = disagreement(compared, lambda node: ", ".join(sorted(node.master_addresses)))
    if not outliers:
        return []
    common_addresses = set.intersection(*(set(node.master_addresses) for node in compared))
    if common_addresses:
        return []
    message = f"{compared[0].master} resolves to {text}. Each of them reached node 0."
    fix = f"make /etc/hosts agree, or {master.SET_MASTER}"
    return [Finding("master-unresolvable", message, fix, "warning", names(outliers))]
