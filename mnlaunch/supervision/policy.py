"""The coordinator's decisions: from what all nodes report, the orders to give and the one verdict. It does no I/O."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mnlaunch.findings import Finding
from mnlaunch.runtime.messages import Message
from mnlaunch.runtime.signals import SAVING_SIGNALS
from mnlaunch.supervision import messages
from mnlaunch.supervision import verdict as verdicts
from mnlaunch.supervision.faults import CONSEQUENCE, Fault
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.saving import RequestedSaves
from mnlaunch.supervision.stall_verdicts import busy_without_progress, stalled
from mnlaunch.supervision.stalls import BUSY_PATIENCE, IO_PATIENCE, RankState, StallWatch, behind_and_ahead, culprits
from mnlaunch.supervision.stragglers import StragglerWatch
from mnlaunch.supervision.verdict import Topology, Verdict

SILENCE = 10.0  # seconds without a message, after which a node counts as lost
SILENT = f"it has not answered for {SILENCE:.0f} s"
GONE = "its mnlaunch was killed, or the host went down"
_GRACE = 1.0  # for an earlier cause to arrive, and for flight records to be written
_STACK_WAIT = 6.0  # for the nodes to send their ranks' stacks


@dataclass(frozen=True)
class _ReportedFault:
    time: float
    node: int
    fault: Fault


@dataclass(frozen=True)
class _Stall:
    """A stall that has been declared. Its verdict waits for the ranks' stacks."""

    declared: float
    culprits: list[int]
    quiet_seconds: float
    states: dict[int, RankState]


@dataclass(frozen=True)
class _ReceivedSignal:
    signum: int
    receiver: str | None  # the node or rank that got it, in words. None for `mnlaunch stop`


class Policy:
    """Hears the nodes' messages during one attempt, gives them orders, and decides how the attempt ends.

    Every `now` is in seconds since the policy was made.

    Args:
        stamp: Names this attempt, the same on all nodes.
        broadcast: Sends an order to every node.
    """

    def __init__(
        self, topology: Topology, stall_timeout: float, stamp: str, broadcast: Callable[[Message], None]
    ) -> None:
        self._topology = topology
        self._stamp = stamp
        self._broadcast = broadcast
        self._nodes = len(topology.hosts)
        self._states = {rank: RankState() for rank in range(topology.world_size)}

        # By node.
        self._heard = dict.fromkeys(range(self._nodes), 0.0)  # when each last said anything
        self._ready: dict[int, messages.Ready] = {}
        self._prepared: set[int] = set()
        self._done: set[int] = set()
        self._lost: list[int] = []  # those whose connection has closed, in that order

        # Failures.
        self._faults: list[_ReportedFault] = []
        self._sick: list[Finding] = []

        # Stalls and stragglers.
        self._stalls = StallWatch(stall_timeout, 0)
        self._stragglers = StragglerWatch()
        self._ahead: set[int] = set()
        self._warned_after = 0.0  # the length of this wait at the last warning of it
        self._stall: _Stall | None = None
        self._stacks: dict[int, list[str]] = {}

        # Stopping on a signal. Offers and saved steps are by rank.
        self._signal: _ReceivedSignal | None = None
        self._offers: dict[int, messages.StopOffer] = {}
        self._saved: dict[int, int] = {}
        self._is_stop_requested = False

        self._requested_saves = RequestedSaves(topology.world_size, broadcast)

    def hear(self, node: int, message: Message, now: float) -> None:
        """Takes one message from a node's agent."""
        self._heard[node] = now
        match message:
            case messages.Ready():
                self._ready[node] = message
                self._prepare_if_ready()
            case messages.FilesWritten():
                self._prepared.add(node)
                if len(self._prepared) == self._nodes and not self._signal:
                    self._stalls = StallWatch(self._stalls.timeout, now)
                    self._broadcast(messages.Launch())
            case messages.NodeHeartbeat(states):
                for rank, state in zip(self._topology.ranks_of(node), states, strict=True):
                    self._states[rank] = state
                    self._stalls.observe(rank, state, now, ahead=rank in self._ahead)
            case Fault():
                if not self._faults:
                    self._broadcast(messages.Dump())
                self._faults.append(_ReportedFault(now, node, message))
            case messages.Sick(finding):
                finding = replace(finding, nodes=(self._topology.hosts[node],))
                self._sick.append(finding)
                self._broadcast(messages.Warn(replace(finding, severity="warning")))
            case messages.Done():
                self._done.add(node)
            case messages.Stacks(frames):
                self._stacks.update(zip(self._topology.ranks_of(node), frames, strict=True))
            case messages.SaveWanted() | messages.SaveOffer() | messages.SaveReport():
                self._requested_saves.hear(message)
            case messages.Signal():
                self._on_signal(node, message)
            case messages.StopOffer(rank):
                self._offers[rank] = message
                if len(self._offers) == len(self._states):
                    self._broadcast(messages.StopAt(max(offer.step for offer in self._offers.values())))
            case messages.Saved(rank, step):
                self._saved[rank] = step

    def _prepare_if_ready(self) -> None:
        """Nothing is written or started before every node has found its output_dir free."""
        if len(self._ready) == self._nodes and not self._refusal_verdict() and not self._signal:
            folders = [ready.logs for _, ready in sorted(self._ready.items())]
            self._topology = replace(self._topology, logs=[Logs(Path(folder)) for folder in folders])
            continues = any(ready.has_claimed for ready in self._ready.values())
            self._broadcast(messages.Prepare(self._stamp, folders, self._ready[0].restarts, continues))

    def lose(self, node: int) -> None:
        """Notes that a node's connection has closed."""
        self._lost.append(node)

    def _on_signal(self, node: int, received: messages.Signal) -> None:
        signum = received.signum
        rank = received.rank
        if rank is not None and self._faults:  # torchrun ends a failed rank's neighbours with SIGTERM
            return
        receiver: str | None = self._topology.name_node(node) if rank is None else self._topology.name([rank])
        if received.requested:
            self._is_stop_requested = True
            receiver = None
        if signum not in SAVING_SIGNALS:
            self._signal = _ReceivedSignal(signum, receiver)
        elif not self._signal:
            self._signal = _ReceivedSignal(signum, receiver)
            self._broadcast(messages.RequestStop(signum, received.requested))

    def decide(self, now: float) -> Verdict | None:
        """Returns the verdict once there is one, and until then sends any warnings. Call it several times a second."""
        verdict = self._stop_verdict() or self._finish_verdict() or self._fault_verdict(now)
        if not verdict and len(self._ready) == self._nodes:
            verdict = self._refusal_verdict()
        if not verdict and len(self._prepared) == self._nodes:  # until then, each node bounds its own waits
            verdict = self._stall_verdict(now)
        if not verdict:
            for straggler in self._stragglers.observe(self._states):
                self._broadcast(messages.Warn(verdicts.slow_rank(straggler, self._topology)))
            return None
        if verdict.outcome == "failed" and self._sick:
            verdict = verdicts.with_sick_gpus(verdict, self._sick)
        if self._signal:
            verdict = replace(verdict, retry=False)
        if self._is_stop_requested:
            verdict = verdicts.as_requested(verdict)
        return verdict

    def heartbeat(self) -> messages.CoordinatorHeartbeat:
        """The coordinator's own sign of life, for the nodes."""
        first = self._states[0]
        return messages.CoordinatorHeartbeat(RankState(step=first.step, collectives=first.collectives))

    def _refusal_verdict(self) -> Verdict | None:
        refusals = []
        for node in sorted(self._ready):
            refusals += self._ready[node].refusals
        if not refusals:
            return None
        return Verdict("failed", list(dict.fromkeys(refusals)))

    def _stop_verdict(self) -> Verdict | None:
        if not self._signal:
            return None
        signum = self._signal.signum
        stopped = partial(verdicts.stopped, signum, self._signal.receiver)
        step = self._states[0].step
        if signum not in SAVING_SIGNALS:
            return stopped("The run was ended on every node, without a new checkpoint.", step)
        if len(self._saved) == len(self._states):
            step = self._saved[0]
            return stopped(f"All ranks saved a checkpoint at step {step}.", step, requeue=True)
        phases = {offer.phase for offer in self._offers.values()}
        if "handling" in phases:
            if len(self._done) == self._nodes:
                return stopped("The script handled it, and ended.", step, requeue=True)
        elif "starting" in phases and len(self._offers) == len(self._states):
            # USR1 this early means a time limit so short that the job would requeue for ever. TERM is preemption.
            result = "No Trainer was taking steps, so there was nothing to save."
            return stopped(result, step, requeue=signum == signal.SIGTERM)
        return None

    def _finish_verdict(self) -> Verdict | None:
        if len(self._done) < self._nodes:
            return None
        return Verdict("finished", step=self._states[0].step)

    def _fault_verdict(self, now: float) -> Verdict | None:
        if verdict := self._lost_node_verdict(now):
            return verdict
        if not self._faults or self._stall:
            return None
        since_first_fault = now - self._faults[0].time
        if since_first_fault < _GRACE:
            return None
        cause = min(self._faults, key=lambda reported: reported.fault.precedence)
        if cause.fault.precedence != CONSEQUENCE:
            return verdicts.failed(cause.fault, cause.node, self._topology, self._states)

        # Only "connection reset" and its like so far: the cause is a rank that left, a silent node, or a stall.
        reporters = {reported.fault.rank for reported in self._faults}
        for rank, state in self._states.items():
            if rank not in reporters and state.process == "exited":
                return verdicts.left_early(rank, self._topology, self._states)
        if since_first_fault < SILENCE + _GRACE:
            return None
        if suspects := [rank for rank in culprits(self._states) if rank not in reporters]:
            self._declare_stall(suspects, now)
            return None
        return verdicts.failed(cause.fault, cause.node, self._topology, self._states)

    def _lost_node_verdict(self, now: float) -> Verdict | None:
        silent = [node for node, heard in self._heard.items() if now - heard > SILENCE]
        if self._lost:
            node = self._lost[0]
            reason = GONE
        elif silent:
            node = 0 if self._is_cut_off(now) else silent[0]
            reason = SILENT
        else:
            return None
        first_rank = self._topology.ranks_of(node)[0]
        return verdicts.node_lost(node, reason, self._topology, self._states[first_rank])

    def _is_cut_off(self, now: float) -> bool:
        """When several other nodes all fall silent together, it is this node that was lost."""
        others = range(1, self._nodes)
        return len(others) > 1 and all(now - self._heard[node] > SILENCE / 2 for node in others)

    def _stall_verdict(self, now: float) -> Verdict | None:
        if stall := self._stall:
            has_all_stacks = len(self._stacks) == len(stall.states)
            wait = _GRACE if has_all_stacks else _STACK_WAIT
            if now - stall.declared < wait:
                return None
            return stalled(stall.culprits, stall.quiet_seconds, self._stacks, self._topology, stall.states)

        self._ahead = set()
        if self._stalls.quiet_for(now) > 1:
            self._ahead = behind_and_ahead(self._states).ahead
        # A node that is falling silent explains the stall better than any rank.
        if self._faults or now - min(self._heard.values()) > 2:
            return None
        if not self._stalls.stalled(now):
            self._warn_of_long_wait(now)
            return None
        ranks = culprits(self._states)
        if ranks and self._states[ranks[0]].process == "exited":
            return verdicts.left_early(ranks[0], self._topology, self._states)
        self._declare_stall(ranks, now)
        return None

    def _warn_of_long_wait(self, now: float) -> None:
        """Work holds off the time-out for long, and may be a loop that never ends. So each doubling is told."""
        timeout = self._stalls.timeout
        waited = self._stalls.waited(now)
        if waited < self._warned_after:  # a new wait has begun
            self._warned_after = 0
        if waited <= 2 * max(timeout, self._warned_after):
            return
        self._warned_after = waited
        moves_data = self._stalls.quiet_for(now) <= timeout
        limit = (IO_PATIENCE if moves_data else BUSY_PATIENCE) * timeout
        warning = busy_without_progress(culprits(self._states), waited, limit, moves_data, self._topology, self._states)
        self._broadcast(messages.Warn(warning))

    def _declare_stall(self, ranks: list[int], now: float) -> None:
        """Asks for the stacks. A later call of `decide` gives the verdict."""
        self._stall = _Stall(now, ranks, self._stalls.waited(now), dict(self._states))
        self._broadcast(messages.Dump(stacks=True))
