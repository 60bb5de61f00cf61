"""How an attempt ended, in the words that every node prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from mnlaunch.findings import Finding, listed
from mnlaunch.job.layout import Layout
from mnlaunch.job.procs import Procs
from mnlaunch.runtime.messages import Message
from mnlaunch.supervision.faults import OUTSIDE, Fault, signal_name
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.stalls import RankState, States
from mnlaunch.supervision.stragglers import Straggler

_RANKS_SHOWN = 8
RESUME = "run the same command again: it resumes from the newest complete checkpoint."


class Verdict(Message):
    """How an attempt ended. The coordinator sends one to every node, so that all report the same cause."""

    outcome: Literal["finished", "failed", "stopped"]
    findings: list[Finding] = field(default_factory=list)
    step: int | None = None
    retry: bool = False  # a restart may help
    fingerprint: str = ""  # equal for an error that came back at the same point
    signum: int = 0
    requeue: bool = False  # under Slurm
    requested: bool = False  # `mnlaunch stop` was used, so nothing may bring the run back
    relayed: bool = False  # it came from node 0, which prints it. Whoever receives a verdict sets this

    @property
    def exit_status(self) -> int:
        return {"finished": 0, "failed": 1, "stopped": 128 + self.signum}[self.outcome]


@dataclass(frozen=True)
class Topology:
    """Where each rank runs and logs. `hosts` and `logs` are by node rank."""

    hosts: Sequence[str]
    logs: Sequence[Logs]
    procs_per_node: Procs

    @cached_property
    def _layout(self) -> Layout:
        return Layout(len(self.hosts), self.procs_per_node)

    @property
    def world_size(self) -> int:
        return self._layout.world_size

    def node_of(self, rank: int) -> int:
        return self._layout.node_of(rank)

    def ranks_of(self, node: int) -> range:
        return self._layout.ranks_of(node)

    def host_of(self, rank: int) -> str:
        return self.hosts[self.node_of(rank)]

    def log_of(self, rank: int) -> str:
        return str(self.logs[self.node_of(rank)].rank(rank))

    def name(self, ranks: Sequence[int]) -> str:
        """The ranks with their hosts, to begin a sentence: "Ranks 2 on gpu-1 and 3 on gpu-1"."""
        noun = "Rank" if len(ranks) == 1 else "Ranks"
        names = [f"{rank} on {self.host_of(rank)}" for rank in ranks]
        return f"{noun} {listed(names, _RANKS_SHOWN)}"

    def name_node(self, node: int) -> str:
        """The node with its host, to begin a sentence."""
        return f"Node {node} ({self.hosts[node]})"

    def hosts_of(self, ranks: Sequence[int]) -> tuple[str, ...]:
        """The hosts of these ranks, each once."""
        return tuple(dict.fromkeys(self.host_of(rank) for rank in ranks))


def when(state: RankState) -> str:
    """How far a rank has got, to end a sentence: "after step 7 while saving"."""
    if state.step is None:  # no Trainer, or not yet
        if state.collective_count == 0:
            return "while starting"
        noun = "collective" if state.collective_count == 1 else "collectives"
        return f"after {state.collective_count} {noun}"
    if state.step == 0:
        return "before the first step was done"
    if state.phase in ("evaluating", "saving", "finishing"):
        return f"after step {state.step} while {state.phase}"
    return f"after step {state.step}"


def failed(fault: Fault, node: int, topology: Topology, states: States) -> Verdict:
    """The verdict on a run whose first cause is `fault`, which `node` reported."""
    host = topology.hosts[node]
    if fault.rank is None:
        who = f"The launcher (accelerate) on {host}"
        state = states[topology.ranks_of(node)[0]]
    else:
        who = topology.name([fault.rank])
        state = states[fault.rank]
    if fault.findings:  # they say what is wrong, and how to fix it
        findings = [replace(finding, nodes=finding.nodes or (host,)) for finding in fault.findings]
    else:
        log_line = f"Log: {fault.log}" if fault.log else ""
        message = lines(f"{who} {fault.what} {when(state)}.", fault.detail, log_line)
        findings = [Finding(fault.code, message, fault.fix, nodes=(host,))]

    by_chance = fault.precedence == OUTSIDE and fault.code != "host-out-of-memory"
    # Without a Trainer's step, the count of collectives is half a second old, and no mark of the same point.
    fingerprint = "" if by_chance else f"{fault.what} {fault.detail} {state.step}"
    return Verdict("failed", findings, state.step, retry=not fault.repeats, fingerprint=fingerprint)


def left_early(rank: int, topology: Topology, states: States) -> Verdict:
    """The verdict on a run in which one rank exited cleanly while the others waited for it."""
    fault = Fault(
        "rank-left-early",
        what="exited with status 0",
        detail="The others still needed it.",
        fix="let every rank reach the same collectives: look for a return or exit that only some ranks take.",
        log=topology.log_of(rank),
        rank=rank,
    )
    return failed(fault, topology.node_of(rank), topology, states)


def node_lost(node: int, reason: str, topology: Topology, state: RankState) -> Verdict:
    """The verdict on a run that lost a node. `state` is the last that was heard of its first rank."""
    ranks = topology.ranks_of(node)
    host = topology.hosts[node]
    held = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"
    head = f"Node {node} ({host}, {held}) was lost {when(state)}: {reason}."
    fix = f"check that {host} is up, and its network. Then {RESUME}"
    finding = Finding("node-lost", lines(head, f"Log: {topology.log_of(ranks[0])}"), fix, nodes=(host,))
    return Verdict("failed", [finding], state.step, retry=True)


def with_sick_gpus(verdict: Verdict, sick: Sequence[Finding]) -> Verdict:
    """Adds the GPUs' health findings to a failure.

    An error among them is the cause of what the ranks saw, and a restart on another GPU can mend it.
    """
    faults = [finding for finding in sick if finding.severity == "error"]
    if not faults:
        return replace(verdict, findings=[*verdict.findings, *sick])
    consequences = [replace(finding, severity="info") for finding in verdict.findings]
    return replace(verdict, findings=[*faults, *consequences], retry=True, fingerprint="")


def stopped(signum: int, receiver: str | None, result: str, step: int | None = None, requeue: bool = False) -> Verdict:
    """The verdict on a run that a signal ended.

    Args:
        receiver: The node or rank that got the signal, to begin a sentence. None if it stands for `mnlaunch stop`.
        result: A sentence on what was saved.
    """
    cause = f"{receiver} got {signal_name(signum)}" if receiver else "The run was ended with `mnlaunch stop`"
    finding = Finding("run-stopped", f"{cause}. {result}", RESUME, "warning")
    return Verdict("stopped", [finding], step, signum=signum, requeue=requeue)


def as_requested(verdict: Verdict) -> Verdict:
    """The verdict on a run that the user has asked to stop, however it then ended."""
    return replace(verdict, requested=True, retry=False, requeue=False)


def slow_rank(straggler: Straggler, topology: Topology) -> Finding:
    """The warning about a rank that holds the others up."""
    if straggler.gpu_slowdown is not None:
        evidence = f"its GPU takes {straggler.gpu_slowdown:.1f} times as long as the others' for the same work"
        fix = "run `nvidia-smi -q -d PERFORMANCE,PIDS` on that host, and look for throttling or another process."
    else:
        evidence = f"the other ranks wait {straggler.others_wait:.0%} of the time"
        fix = "look for other processes on that host, slow storage or a slow data loader."
    message = f"{topology.name([straggler.rank])} is persistently slow: {evidence}."
    return Finding("rank-slow", message, fix, "warning", (topology.host_of(straggler.rank),))


def lines(*texts: str) -> str:
    """The texts that are not empty, one a line."""
    return "\n".join(filter(None, texts))
