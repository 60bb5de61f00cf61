"""Finds the ranks and the phase behind a failed collective."""

import re
from collections.abc import Sequence

from mnlaunch.findings import Finding
from mnlaunch.preflight.checks.words import disagreement, lines, listed, names, ranges
from mnlaunch.preflight.collective import PHASES, WorkerState
from mnlaunch.preflight.facts import Facts

_DOING = {
    "start": "starting",
    "device": "opening the device",
    "rendezvous": "meeting at node 0's store",
    "connect": "connecting to the other ranks",
    "world": "the collectives over all ranks",
    "tp": "the collectives over the TP groups",
    "dp": "the collectives over the DP groups",
    "done": "waiting for the others",
}
# What a rank says when the fault is another rank's.
_CONSEQUENCE = re.compile(
    r"closed by (remote )?peer|reset by peer|broken pipe|remote process exited|failed to recv", re.I
)


def check_workers(nodes: Sequence[Facts], states: Sequence[WorkerState], waited: float) -> list[Finding]:
    """Before the ranks start: every node must have imported torch."""
    problems = {
        node.name: f"torch does not load on {node.name}: {state.error or f'still loading after {waited:.0f} s'}"
        for node, state in zip(nodes, states, strict=True)
        if state.error or (not state.ready and not any(other.error for other in states))
    }
    fix = "run `python -c 'import torch'` there, or pass --no-collective to check the rest without it."
    return [Finding("collective-failed", lines(problems.values()), fix, nodes=tuple(problems))] if problems else []


def check_collective(nodes: Sequence[Facts], states: Sequence[WorkerState], waited: float) -> list[Finding]:
    ranks = {rank: (node, one) for node, state in zip(nodes, states, strict=True) for rank, one in state.ranks.items()}
    errors = {rank: one.error or states[node.rank].error for rank, (node, one) in ranks.items()}
    errors = {rank: error for rank, error in errors.items() if error}
    causes = {rank: error for rank, error in errors.items() if not _CONSEQUENCE.search(error)} or errors
    unfinished = {rank: one for rank, (_, one) in ranks.items() if one.phase != "done"}
    if not causes and unfinished:
        earliest = min((one.phase for one in unfinished.values()), key=PHASES.index)
        stalled = f"no progress for {waited:.0f} s"
        causes = {rank: "the process is stopped" for rank, one in unfinished.items() if one.stopped}
        causes = causes or {rank: stalled for rank, one in unfinished.items() if one.phase == earliest}
    if not causes:
        return _loaded_versions(nodes, states) or check_workers(nodes, states, waited)

    alike: dict[tuple[str, str], list[int]] = {}
    for rank, cause in sorted(causes.items()):
        alike.setdefault((ranks[rank][1].phase, cause), []).append(rank)
    texts = [
        f"Rank {ranges(group)} on {listed(names(ranks[rank][0] for rank in group), 4)}, in {_DOING[phase]}: {cause}"
        for (phase, cause), group in alike.items()
    ]
    blamed = [ranks[rank][0] for rank in sorted(causes)]
    texts += [f"NCCL on {node.name}: {said}" for node in blamed[:1] if (said := states[node.rank].nccl_warning)]
    fix = "plain TCP between the nodes works, so look at that node's torch, its GLOO_* variables and `dmesg`."
    if nodes[0].device == "cuda":
        fix = (
            "look for Xid errors in `dmesg` there. If it passes with NCCL_IB_DISABLE=1, RDMA is at fault; "
            "if with NCCL_P2P_DISABLE=1, the path between the GPUs (ACS or the IOMMU)."
        )
    return [Finding("collective-failed", lines(texts), fix, nodes=names(blamed))]


def _loaded_versions(nodes: Sequence[Facts], states: Sequence[WorkerState]) -> list[Finding]:
    """The library that is loaded can differ from the package that is installed."""
    known = [node for node in nodes if states[node.rank].nccl_version]
    text, odd = disagreement(known, lambda node: states[node.rank].nccl_version)
    fix = "look for another libnccl.so in LD_LIBRARY_PATH and LD_PRELOAD there."
    return [Finding("version-mismatch", f"The NCCL that is loaded is {text}.", fix, nodes=names(odd))] if odd else []
