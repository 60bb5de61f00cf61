"""The stages of a preflight, as its coordinator runs them. A stage that finds an error is the last."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mnlaunch.cluster.interfaces import is_loopback
from mnlaunch.cluster.placement import Placement
from mnlaunch.findings import Finding, listed, ok
from mnlaunch.job.schema import Job
from mnlaunch.preflight import messages, routes
from mnlaunch.preflight.checks import agreement, collective, hardware, interfaces, master, membership, paths, sizes
from mnlaunch.preflight.checks.words import grouped, names
from mnlaunch.preflight.collective import CollectiveRank, WorkerState
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.master import GRACE_SECONDS
from mnlaunch.preflight.network import Network, survey
from mnlaunch.preflight.rendezvous import Lost, Member, Options, Rendezvous
from mnlaunch.preflight.report import PreflightReport, describe

# How long after the last arrival a surplus node may still come, having been started along with the others.
_LATE_SECONDS_IF_ADMITTED = 0.5
_LATE_SECONDS_IF_REFUSED = 2.0

_POLL_SECONDS = 0.5
_IMPORT_SECONDS = 600  # torch, on a cold network file system
_IDLE_STALL_SECONDS = {"cpu": 5, "cuda": 120}
_BUSY_STALL_SECONDS = 120  # NCCL spins while it waits, so being busy cannot excuse a rank for ever


@dataclass
class Coordinator:
    """Gathers the nodes, has them run each stage, and sends all of them the same report."""

    rendezvous: Rendezvous
    me: Member
    job: Job
    placement: Placement
    options: Options
    findings: list[Finding] = field(default_factory=list)
    nodes: list[Facts] = field(default_factory=list)  # by rank
    network: Network | None = None
    workers: Sequence[WorkerState] = ()

    async def run(self) -> None:
        """Run the preflight, and announce its report."""
        try:
            await self._await_nodes()
        except _OnlyLoopback:
            await self.rendezvous.announce(PreflightReport([master.loopback_master(self.me.facts)]))
            return
        arrived = list(self.rendezvous.members)
        self.findings = self._check_membership()
        if ok(self.findings):
            self.rendezvous.admit_all()
            try:
                await self._run_stages()
            except Lost as lost:
                self.findings.append(self._lost_nodes(lost.ranks))
        await self._check_late_arrivals(arrived)
        report = describe(self.findings, self.nodes, self.placement.layout, self.network, self.workers)
        await self.rendezvous.announce(report)

    async def _await_nodes(self) -> None:
        """Wait until all nodes have come, or one's time is up. Raises _OnlyLoopback if the others cannot come."""
        rendezvous = self.rendezvous
        while True:
            members = rendezvous.members
            now = time.monotonic()
            quiet_seconds = now - members[-1].arrived
            expected_counts = [member.facts.nodes for member in members]  # the nodes may disagree
            if len(members) >= max(expected_counts):
                return
            if len(members) >= min(expected_counts) and quiet_seconds > GRACE_SECONDS - 2:
                return
            overdue = any(now > member.arrived + member.hello.seconds for member in members)
            if (overdue or quiet_seconds > GRACE_SECONDS) and self._is_alone_on_loopback():
                raise _OnlyLoopback
            if overdue:
                return

            rendezvous.status = self._waiting_status()
            await asyncio.sleep(0.02)  # takes a burst of arrivals in one turn
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(rendezvous.changed.wait(), 0.25)
            rendezvous.changed.clear()

    def _is_alone_on_loopback(self) -> bool:
        """Whether the master address leads every machine to itself, and no other machine has come."""
        mine = self.me.facts
        if self.options.local or not mine.master_addresses or not all(map(is_loopback, mine.master_addresses)):
            return False
        # A host's own name often resolves to 127.0.1.1 there, and rightly everywhere else.
        if not master.is_address(mine.master) and not mine.master.startswith(("localhost", "ip6-localhost")):
            return False
        return all(member.facts.machine == mine.machine for member in self.rendezvous.members)

    def _waiting_status(self) -> str:
        mine = self.me.facts
        status = membership.attendance(self._arrived_nodes(), self.placement.hosts)
        if mine.rank != 0:
            status += f" {mine.master} leads to {mine.name}, which has rank {mine.rank}, not 0."
        for caller in self.rendezvous.refused:
            status += f" Refused: {caller}."
        return status

    def _arrived_nodes(self) -> list[Facts]:
        """The members by rank, each under a name of its own, and this one with the address that it was found at."""
        members = sorted(self.rendezvous.members, key=lambda member: (member.facts.rank, member.facts.name))
        dialled = Counter(member.dialled for member in members if member.dialled and not is_loopback(member.dialled))
        nodes = []
        for member in members:
            if member is self.me and dialled:
                commonest_address, _ = dialled.most_common(1)[0]
                nodes.append(replace(member.facts, via=commonest_address))
            else:
                nodes.append(member.facts)
        by_name = grouped(nodes, lambda node: node.name)
        return [replace(node, name=self._distinct_name(node, by_name[node.name])) for node in nodes]

    def _distinct_name(self, node: Facts, namesakes: Sequence[Facts]) -> str:
        if len({other.machine for other in namesakes}) > 1:
            return f"{node.name}/{node.via}"
        # A spare replaces the node that a finding names, even where nodes share a machine.
        if len(namesakes) > 1 and self.job.supervise.survives_a_node:
            return f"{node.name}/{node.rank}"
        return node.name

    def _check_membership(self) -> list[Finding]:
        self.nodes = self._arrived_nodes()
        coordinator = next(node for node in self.nodes if node.probe_key == self.me.facts.probe_key)
        return membership.check_membership(self.nodes, coordinator, self.placement.hosts, self.rendezvous.refused)

    async def _check_late_arrivals(self, arrived: Sequence[Member]) -> None:
        """A surplus node that comes after the others were checked replaces all that was found."""
        if len(arrived) > 1:
            seconds = _LATE_SECONDS_IF_ADMITTED if self.rendezvous.admitted else _LATE_SECONDS_IF_REFUSED
            await asyncio.sleep(arrived[-1].arrived + seconds - time.monotonic())
        if set(self.rendezvous.members) <= set(arrived):
            return
        findings = self._check_membership()
        if findings:
            self.findings = findings
            self.network = None
            self.workers = ()

    def _lost_nodes(self, ranks: Sequence[int]) -> Finding:
        lost = names(self.nodes[rank] for rank in ranks)
        message = f"{listed(lost)} joined the rendezvous, then left or fell silent. {self.rendezvous.status}"
        return Finding("node-missing", message, "look at the output there.", nodes=lost)

    async def _run_stages(self) -> None:
        await self._check_nodes()
        await self._check_network()
        all_have_workers = all(member.hello.collective for member in self.rendezvous.admitted)
        if self.network and ok(self.findings) and all_have_workers:
            await self._check_collective(self.network.plan)

    async def _check_nodes(self) -> None:
        nodes = self.nodes
        self.findings += membership.check_resolution(nodes)
        self.findings += agreement.check_agreement(nodes)
        self.findings += hardware.check_hardware(nodes)
        if ok(self.findings):  # arithmetic that fails on one node follows from its having other GPUs or another job
            self.findings += dict.fromkeys(problem for node in nodes for problem in node.problems)
        if ok(self.findings) and self.placement.is_provisional:
            self._settle_layout()
        if any(finding.code == "job-mismatch" for finding in self.findings):
            return
        self.findings += paths.check_inputs(nodes)
        if self.job.train or self.job.script:
            await self._check_output()

    def _settle_layout(self) -> None:
        """Lays the job out on the ranks that the nodes have brought."""
        layout, findings = sizes.layout_on(self.job, self.nodes)
        self.placement = replace(self.placement, layout=layout, is_provisional=False)
        self.findings += findings

    async def _check_output(self) -> None:
        """Every node writes a marker in output_dir. Node 0's stays for the others to find."""
        self.rendezvous.status = "Trying out output_dir."
        markers = [secrets.token_hex(8) for _ in self.nodes]
        requests = {rank: messages.WriteMark(name, keep=rank == 0) for rank, name in enumerate(markers)}
        written = await self.rendezvous.ask(requests, messages.MarkWritten)
        outputs = [reply.output for reply in written.values()]
        self.findings += paths.check_output(self.nodes, outputs)
        if not any(output.problem for output in outputs):
            replies = await self.rendezvous.ask_all(messages.FindMark(markers[0]), messages.MarkFound)
            self.findings += paths.check_sharing(self.nodes, outputs[0].path, [reply.found for reply in replies])
        await self.rendezvous.ask_all(messages.RemoveMark(), messages.Acknowledged)

    async def _check_network(self) -> None:
        settings = interfaces.check_settings(self.nodes)
        self.findings += settings
        if not ok(settings):
            return
        self.rendezvous.status = "Probing the network."
        if membership.on_one_machine(self.nodes):
            self.network = Network(routes.loopback_plan(self.nodes))
        else:
            self.network = await survey(self.rendezvous, self.nodes, self.options)
        self.findings += self.network.findings

    async def _check_collective(self, plan: routes.Plan) -> None:
        nodes = self.nodes
        self.rendezvous.status = "Loading torch."
        started = time.monotonic()
        states = await self._await_torch(deadline=started + _IMPORT_SECONDS)
        problems = collective.check_workers(nodes, states, time.monotonic() - started)
        if problems:
            self.findings += problems
            return

        self.rendezvous.status = f"Running collectives on {self.placement.layout.world_size} ranks."
        await self._start_ranks(plan, store_port=states[0].port)
        stalled_seconds = await self._watch_ranks()
        flops = {number: rank.flops for number, rank in _all_ranks(self.workers).items()}
        self.findings += collective.check_collective(nodes, self.workers, stalled_seconds)
        self.findings += hardware.check_products(nodes, flops)
        self.findings += hardware.check_transport(nodes, [state.transport for state in self.workers])

    async def _await_torch(self, deadline: float) -> list[WorkerState]:
        """The workers' states once all have imported torch, one has failed, or the deadline has passed."""
        while True:
            states = await self._poll(_POLL_SECONDS)
            all_ready = all(state.ready for state in states)
            if all_ready or any(state.error for state in states) or time.monotonic() > deadline:
                return states

    async def _start_ranks(self, plan: routes.Plan, store_port: int) -> None:
        layout = self.placement.layout
        if membership.on_one_machine(self.nodes):
            store_address = "127.0.0.1"
        else:
            store_address = routes.primary(self.nodes[0], plan[0]).address
        groups = {"tp": layout.groups("tp"), "cp": layout.groups("cp"), "dp": layout.gradient_groups()}
        requests = {}
        for node, interface in enumerate(plan):
            first_rank = layout.ranks_of(node).start
            requests[node] = messages.StartWorker(
                interface.name, store_address, store_port, layout.world_size, first_rank, groups
            )
        await self.rendezvous.ask(requests, messages.Acknowledged)

    async def _watch_ranks(self) -> float:
        """Wait until all ranks are done, one fails, or nothing moves, and leave their states in `self.workers`.

        Returns:
            The seconds since a rank last made progress.
        """
        events_seen = 0
        last_progress = last_activity = time.monotonic()
        while True:
            states = await self._poll(_POLL_SECONDS)
            now = time.monotonic()
            ranks = _all_ranks(states).values()
            if any(rank.error for rank in ranks) or any(state.error for state in states):
                await asyncio.sleep(0.3)  # the rank at fault is not always the first to speak
                self.workers = await self._poll(0)
                return 0

            events = sum(state.events for state in states)
            if events != events_seen:
                events_seen = events
                last_progress = last_activity = now
            if any(state.busy for state in states):
                last_activity = now

            done = sum(rank.phase == "done" for rank in ranks) == self.placement.layout.world_size
            idle_too_long = now - last_activity > _IDLE_STALL_SECONDS[self.nodes[0].device]
            busy_too_long = now - last_progress > _BUSY_STALL_SECONDS
            if done or idle_too_long or busy_too_long:
                self.workers = states
                return now - last_progress

    async def _poll(self, seconds: float) -> list[WorkerState]:
        replies = await self.rendezvous.ask_all(messages.PollWorker(seconds), messages.WorkerStatus)
        return [reply.state for reply in replies]


class _OnlyLoopback(Exception):
    """The master address is loopback, so the job's other machines can never arrive."""


def _all_ranks(states: Sequence[WorkerState]) -> dict[int, CollectiveRank]:
    ranks: dict[int, CollectiveRank] = {}
    for state in states:
        ranks |= state.ranks
    return ranks
