"""A node's part in a job whose nodes can change between attempts: node 0 chooses them, and the others follow."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mnlaunch.cluster.placement import Placement
from mnlaunch.findings import Finding
from mnlaunch.job.schema import Job
from mnlaunch.launchers.local import is_local
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.runtime.handshake import Identity
from mnlaunch.runtime.processes import wait_until
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.roll_call import Answering, RollCall, Seats, port_beside
from mnlaunch.supervision.roster import Roster, layouts_of, seated
from mnlaunch.supervision.verdict import RESUME, Verdict


@dataclass(frozen=True)
class Seat:
    placement: Placement
    trains: bool = True
    resumes: bool = False


class Spares:
    """`placement` is this node's as it was started."""

    def __init__(self, job: Job, placement: Placement, timeout: float, console: Console, env: Mapping[str, str]):
        self._placement, self._timeout, self._console = placement, timeout, console
        self._layouts, spares = layouts_of(job, placement.layout), job.supervise.spare_nodes
        self._roster = Roster(list(self._layouts), spares)
        # A node that comes and goes must not keep the job restarting for ever, at one step.
        self._most_changes = placement.layout.nodes + spares - min(self._layouts)
        self._changes = self._furthest_step = 0
        identity, port = Identity.of(job.name, {**env, **job.env}), port_beside(placement.master_port)
        self.leads = placement.node_rank == 0
        if self.leads:
            self._roll_call = RollCall(
                identity, "127.0.0.1" if is_local(env) else "", port, placement.layout.nodes + spares
            )
        else:
            self._answering = Answering(identity, placement.master_addr.strip("[] "), port, placement.node_rank)

    def next_seat(self, resumes: bool, last: Verdict | None) -> Seat | Verdict:
        """This node's place in the next attempt that it takes part in, or else how the job has ended."""
        order = self._choose(resumes) if self.leads else self._await_order(last)
        if isinstance(order, Verdict):
            if not last or order.findings != last.findings:
                self._console.show_verdict(order)
            return order
        layout = self._layouts[len(order.numbers)] if order.trains else None
        return Seat(seated(self._placement, order.numbers, layout), order.trains, order.resumes)

    def _choose(self, resumes: bool) -> Seats | Verdict:
        roster, roll_call, began = self._roster, self._roll_call, time.monotonic()
        self._console.say("Waiting for the other nodes, spare ones included.")

        def is_chosen() -> bool:
            return roster.choose(roll_call.present, time.monotonic() - began, self._timeout)

        if not wait_until(is_chosen, self._timeout + 1, interval=0.1):
            return Verdict("failed", [roster.too_few(roll_call.present)])
        if roster.trains and roster.seats != list(range(self._placement.layout.nodes)):
            self._console.say(f"Going on with nodes {', '.join(map(str, roster.seats))}.")
        seats = Seats(roster.seats, roster.trains, resumes)
        roll_call.tell(seats.numbers, seats)
        return seats

    def _await_order(self, last: Verdict | None) -> Seats | Verdict:
        self._console.say(f"Node {self._placement.node_rank} waits for a place in the job.")
        message = f"Node 0 ({self._placement.master_addr}) has ended, or does not answer. No spare can replace it."
        lost = Verdict("failed", [Finding("master-unreachable", message, f"see its output. Then {RESUME}")])
        return asyncio.run(self._answering.next_order(self._timeout)) or last or lost

    def replaces_a_node(self, verdict: Verdict, report: PreflightReport) -> bool:
        """On node 0, after a failure: whether it was the fault of nodes that the job can do without."""
        if (verdict.step or 0) > self._furthest_step:
            self._changes, self._furthest_step = 0, verdict.step or 0
        self._roster.note_waiting(self._roll_call.present)
        if not self._roster.blame(verdict.findings, report) or not self._roster.can_go_on:
            return False
        self._changes += 1
        if self._changes > self._most_changes:
            self._console.say("No node is replaced again, since the run has got no further after the last change.")
        return self._changes <= self._most_changes

    def dismiss(self, verdict: Verdict) -> None:
        if self.leads:
            self._roll_call.tell(self._roll_call.present, replace(verdict, requeue=False, relayed=True))
