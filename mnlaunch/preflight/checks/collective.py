"""Finds the ranks and the phase behind a failed collective."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mnlaunch.cluster import health, nccl
from mnlaunch.findings import Finding
from mnlaunch.preflight.checks.hardware import sends_over_sockets
from mnlaunch.preflight.checks.words import disagreement, lines, names, node_list, ranges
from mnlaunch.preflight.collective import PHASES, WorkerState
from mnlaunch.preflight.facts import Facts

_DOING = {
    "start": "starting",
    "device": "opening the device",
    "product": "a matrix product",
    "rendezvous": "meeting at node 0's store",
    "connect": "connecting to the other ranks",
    "world": "the collectives over all ranks",
    "tp": "the collectives over the TP groups",
    "cp": "the collectives over the CP groups",
    "dp": "the collectives over the DP groups",
    "gloo": "the collectives over gloo, which this job uses beside NCCL",
    "done": "waiting for the others",
}
_GLOO_FIX = "plain TCP between the nodes works, so look at that node's torch, its GLOO_* variables and `dmesg`."
# What a rank says when the fault is another rank's.
_CONSEQUENCE = re.compile(
    r"closed by (remote )?peer|reset by peer|broken pipe|remote process exited|failed to recv", re.I
)
# torch reports a fault of the network or a device as a RuntimeError, an OSError or a ValueError, never as one of these.
_OWN_BUG = re.compile(r"(Attribute|Type|Name|UnboundLocal|Key|Index|Import|ModuleNotFound|NotImplemented)Error\b")


class _RankOutcome(NamedTuple):
    """Where one rank stood when the collective ended."""

    node: Facts
    phase: str
    error: str  # its own, or else its worker's
    stopped: bool


def check_workers(nodes: Sequence[Facts], states: Sequence[WorkerState], waited: float) -> list[Finding]:
    """Check that every node has imported torch, after waiting for `waited` seconds."""
    any_failed = any(state.error for state in states)
    problems = {}
    for node, state in zip(nodes, states, strict=True):
        if state.error:
            problems[node.name] = f"torch does not load on {node.name}: {state.error}"
        elif not state.ready and not any_failed:  # a failure ends the wait early
            problems[node.name] = f"torch does not load on {node.name}: still loading after {waited:.0f} s"
    if not problems:
        return []
    fix = "run `python -c 'import torch'` there, or pass --no-collective to check the rest without it."
    return [Finding("collective-failed", lines(problems.values()), fix, nodes=tuple(problems))]


def check_collective(nodes: Sequence[Facts], states: Sequence[WorkerState], waited: float) -> list[Finding]:
    """Name the ranks that failed or stalled first. `waited` is the seconds since any rank made progress."""
    ranks = {}
    for node, state in zip(nodes, states, strict=True):
        for number, rank in state.ranks.items():
            ranks[number] = _RankOutcome(node, rank.phase, rank.error or state.error, rank.stopped)
    for outcome in ranks.values():
        if _OWN_BUG.match(outcome.error):
            return [_own_bug(outcome.node, outcome.error)]
    causes = _first_errors(ranks) or _stalls(ranks, waited)
    if not causes:
        return _loaded_versions(nodes, states) or check_workers(nodes, states, waited)

    alike: dict[tuple[str, str], list[int]] = {}
    for number, cause in sorted(causes.items()):
        alike.setdefault((ranks[number].phase, cause), []).append(number)
    texts = []
    for (phase, cause), numbers in alike.items():
        where = node_list((ranks[number].node for number in numbers), 4)
        texts.append(f"Rank {ranges(numbers)} on {where}, in {_DOING[phase]}: {cause}")
    blamed = [ranks[number].node for number in sorted(causes)]
    if warning := states[blamed[0].rank].nccl_warning:
        texts.append(f"NCCL on {blamed[0].name}: {warning}")

    phases = {ranks[number].phase for number in causes}
    if nodes[0].device == "cuda" and phases == {"product"}:
        return [Finding("gpu-unhealthy", lines(texts), health.REPAIR, nodes=names(blamed))]
    over_nccl = nodes[0].device == "cuda" and phases != {"gloo"}
    fix = _nccl_fix(nodes, states) if over_nccl else _GLOO_FIX
    return [Finding("collective-failed", lines(texts), fix, nodes=names(blamed))]


def _first_errors(ranks: Mapping[int, _RankOutcome]) -> dict[int, str]:
    """By rank, the errors that do not just follow from another rank's; if there are none, all of them."""
    errors = {number: rank.error for number, rank in ranks.items() if rank.error}
    own_errors = {number: error for number, error in errors.items() if not _CONSEQUENCE.search(error)}
    return own_errors or errors


def _stalls(ranks: Mapping[int, _RankOutcome], waited: float) -> dict[int, str]:
    """The ranks that hold up the others: those that are stopped, or else those that are furthest behind."""
    unfinished = {number: rank for number, rank in ranks.items() if rank.phase != "done"}
    if not unfinished:
        return {}
    stopped = [number for number, rank in unfinished.items() if rank.stopped]
    if stopped:
        return dict.fromkeys(stopped, "the process is stopped")
    earliest = min((rank.phase for rank in unfinished.values()), key=PHASES.index)
    behind = [number for number, rank in unfinished.items() if rank.phase == earliest]
    return dict.fromkeys(behind, f"no progress for {waited:.0f} s")


def _nccl_fix(nodes: Sequence[Facts], states: Sequence[WorkerState]) -> str:
    fell_back = [node for node in nodes if states[node.rank].transport == "Socket" and _left_unprobed(node)]
    if fell_back:
        return (
            f"NCCL's plugin or RDMA did not start on {node_list(fell_back, 4)}, so it used every interface "
            "in NCCL_SOCKET_IFNAME. Unset that variable, and mnlaunch chooses one that works."
        )
    return (
        "look for Xid errors in `dmesg` there. If it passes with NCCL_IB_DISABLE=1, RDMA is at fault; "
        "if with NCCL_P2P_DISABLE=1, the path between the GPUs (ACS or the IOMMU)."
    )


def _left_unprobed(node: Facts) -> bool:
    """Whether NCCL has interfaces that the network stage did not require, expecting a faster transport."""
    several = bool(nccl.interface_setting(node.env)) and len(nccl.chosen_interfaces(node.interfaces, node.env)) > 1
    return several and not sends_over_sockets(node)


def _own_bug(node: Facts, error: str) -> Finding:
    """It names no node, so that none is excluded for it."""
    torch = node.versions.get("torch", "of an unknown version")
    message = f"mnlaunch's own test code failed with torch {torch}, which says nothing about the cluster: {error}"
    fix = "install a torch that docs/install.md lists, and report this. --no-collective checks the rest meanwhile."
    return Finding("collective-failed", message, fix)


def _loaded_versions(nodes: Sequence[Facts], states: Sequence[WorkerState]) -> list[Finding]:
    """The library that is loaded can differ from the package that is installed."""
    known = [node for node in nodes if states[node.rank].nccl_version]
    text, outliers = disagreement(known, lambda node: states[node.rank].nccl_version)
    if not outliers:
        return []
    fix = "look for another libnccl.so in LD_LIBRARY_PATH and LD_PRELOAD there."
    return [Finding("version-mismatch", f"The NCCL that is loaded is {text}.", fix, nodes=names(outliers))]
