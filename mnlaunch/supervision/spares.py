"""A node's part in a job whose nodes can change between attempts: node 0 chooses them, and the others follow."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mnlaunch.cluster.placement import Placement
from mnlaunch.findings import Finding
from mnlaunch.job.schema import Job
from mnlaunch.launchers.local import is_local
from mnlaunch.preflight.facts import identity_of
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.runtime.processes import wait_until
from mnlaunch.supervision.assignment import NodePool, layouts_of, placement_among
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.membership import Assignment, MembershipClient, MembershipServer, port_beside
from mnlaunch.supervision.verdict import RESUME, Verdict


@dataclass(frozen=True)
class Role:
    """What one node does in one attempt. `Assignment` describes `trains` and `resumes`."""

    placement: Placement
    trains: bool = True
    resumes: bool = False


class Spares:
    """Gives this node its role in each attempt, in a job that has spare nodes or may shrink.

    Args:
        placement: This node's, as it was started.
        timeout: Seconds to wait for missing nodes.

    Attributes:
        leads: Whether this is node 0, which chooses for all.
    """

    def __init__(self, job: Job, placement: Placement, timeout: float, console: Console, env: Mapping[str, str]):
        self.leads = placement.node_rank == 0
        self._placement = placement
        self._timeout = timeout
        self._console = console
        self._layouts = layouts_of(job, placement.layout)
        self._pool = NodePool(list(self._layouts), job.supervise.spare_nodes)

        # A node that comes and goes must not keep the job restarting for ever, at one step.
        all_nodes = placement.layout.nodes + job.supervise.spare_nodes
        self._most_changes = all_nodes - min(self._layouts)
        self._changes = 0  # since the run last got further
        self._furthest_step = 0

        identity = identity_of(job, {**env, **job.env}).requiring_the_job()
        port = port_beside(placement.master_port)
        if self.leads:
            address = "127.0.0.1" if is_local(env) else ""
            self._server = MembershipServer(identity, address, port, all_nodes)
        else:
            self._client = MembershipClient(identity, placement.master_addr.strip("[] "), port, placement.node_rank)

    def next_role(self, resumes: bool, last: Verdict | None) -> Role | Verdict:
        """Waits for the next attempt that this node takes part in. Returns its role there, or else the job's verdict.

        Args:
            resumes: Whether the job has claimed output_dir.
            last: The verdict of this node's last attempt, which it has shown already.
        """
        order = self._choose(resumes) if self.leads else self._await_order(last)
        if isinstance(order, Verdict):
            if not last or order.findings != last.findings:
                self._console.show_verdict(order)
            return order
        layout = self._layouts[len(order.numbers)] if order.trains else None
        return Role(placement_among(self._placement, order.numbers, layout), order.trains, order.resumes)

    def _choose(self, resumes: bool) -> Assignment | Verdict:
        pool = self._pool
        began = time.monotonic()
        self._console.say("Waiting for the other nodes, spare ones included.")

        def is_chosen() -> bool:
            return pool.choose(self._server.present, time.monotonic() - began, self._timeout)

        if not wait_until(is_chosen, self._timeout + 1, interval=0.1):
            return Verdict("failed", [pool.too_few(self._server.present)])
        if pool.trains and pool.assigned != list(range(self._placement.layout.nodes)):
            self._console.say(f"Going on with nodes {', '.join(map(str, pool.assigned))}.")
        assignment = Assignment(pool.assigned, pool.trains, resumes)
        self._server.tell(assignment.numbers, assignment)
        return assignment

    def _await_order(self, last: Verdict | None) -> Assignment | Verdict:
        self._console.say(f"Node {self._placement.node_rank} waits for a place in the job.")
        if order := asyncio.run(self._client.next_order(self._timeout)):
            return order
        if last:
            return last
        message = f"Node 0 ({self._placement.master_addr}) has ended, or does not answer. No spare can replace it."
        return Verdict("failed", [Finding("master-unreachable", message, f"see its output. Then {RESUME}")])

    def replaces_a_node(self, verdict: Verdict, report: PreflightReport) -> bool:
        """On node 0, after a failure: whether it was the fault of nodes that the job can do without."""
        step = verdict.step or 0
        if step > self._furthest_step:
            self._furthest_step = step
            self._changes = 0
        self._pool.note_waiting(self._server.present)
        if not self._pool.blame(verdict.findings, report) or not self._pool.can_go_on:
            return False
        self._changes += 1
        if self._changes > self._most_changes:
            self._console.say("No node is replaced again, since the run has got no further after the last change.")
            return False
        return True

    def dismiss(self, verdict: Verdict) -> None:
        """On node 0, sends the job's last verdict to the nodes that still wait. They do not requeue the job."""
        if self.leads:
            self._server.tell(self._server.present, replace(verdict, requeue=False))
