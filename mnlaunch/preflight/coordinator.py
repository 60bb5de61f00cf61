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
from mnlaunch.findings import Finding, ok
from mnlaunch.job.schema import Job
from mnlaunch.preflight import messages, routes
from mnlaunch.preflight.checks import agreement, collective, hardware, interfaces, master, membership, paths
from mnlaunch.preflight.checks.words import grouped, listed, names
from mnlaunch.preflight.collective import WorkerState
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.master import GRACE_SECONDS
from mnlaunch.preflight.network import Network, survey
from mnlaunch.preflight.rendezvous import Lost, Member, Options, Rendezvous
from mnlaunch.preflight.report import PreflightReport, describe

_SETTLE_SECONDS = {True: 0.5, False: 2.0}  # for a surplus node that was started along with the others
_IMPORT_SECONDS = 600  # torch, on a cold network file system
_STALL_SECONDS = {"cpu": 5, "cuda": 120}
_BUSY_STALL_SECONDS = 120  # NCCL spins while it waits, so being busy cannot excuse a rank for ever


@dataclass
class Coordinator:
    rendezvous: Rendezvous
    me: Member
    job: Job
    placement: Placement
    options: Options
    findings: list[Finding] = field(default_factory=list)
    nodes: list[Facts] = field(default_factory=list)
    network: Network | None = None
    workers: Sequence[WorkerState] = ()

    async def run(self) -> None:
        if await self._await_nodes():
            return await self.rendezvous.announce(PreflightReport([master.loopback_master(self.me.hello.facts)]))
        arrived = list(self.rendezvous.members)
        self.findings = self._membership()
        if ok(self.findings):
            self.rendezvous.admit_all()
            try:
                await self._check()
            except Lost as lost:
                who = names(self.nodes[rank] for rank in lost.ranks)
                message = f"{listed(who)} joined the rendezvous, then left or fell silent. {self.rendezvous.status}"
                self.findings.append(Finding("node-missing", message, "look at the output there.", nodes=who))
        if len(arrived) > 1:
            await asyncio.sleep(
                arrived[-1].arrived + _SETTLE_SECONDS[bool(self.rendezvous.admitted)] - time.monotonic()
            )
        if set(self.rendezvous.members) - set(arrived) and (late := self._membership()):
            self.findings, self.network, self.workers = late, None, ()
        report = describe(self.findings, self.nodes, self.placement.layout, self.network, self.workers)
        await self.rendezvous.announce(report)

    async def _await_nodes(self) -> bool:
        """Waits for the nodes. Returns whether it stopped early because none can come through loopback."""
        mine = self.me.hello.facts
        looped = bool(mine.master_addresses) and all(map(is_loopback, mine.master_addresses))
        # A host's own name often resolves to 127.0.1.1 there, and rightly everywhere else.
        looped &= master.is_address(mine.master) or mine.master.startswith(("localhost", "ip6-localhost"))
        while True:
            members, now = self.rendezvous.members, time.monotonic()
            counts = [member.hello.facts.nodes for member in members]
            quiet = now - members[-1].arrived
            if len(members) >= max(counts) or (len(members) >= min(counts) and quiet > GRACE_SECONDS - 2):
                return False
            overdue = any(now > member.arrived + member.hello.seconds for member in members)
            alone = (
                looped and not self.options.local and all(one.hello.facts.machine == mine.machine for one in members)
            )
            if overdue or (alone and quiet > GRACE_SECONDS):
                return alone
            self.rendezvous.status = membership.attendance(self._named(), self.placement.hosts)
            if mine.rank != 0:
                self.rendezvous.status += f" {mine.master} leads to {mine.name}, which has rank {mine.rank}, not 0."
            await asyncio.sleep(0.02)  # takes a burst of arrivals in one turn
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.rendezvous.changed.wait(), 0.25)
            self.rendezvous.changed.clear()

    def _named(self) -> list[Facts]:
        """The members by rank, each machine under its own name, and this one with the address it was found at."""
        members = sorted(self.rendezvous.members, key=lambda member: (member.hello.facts.rank, member.hello.facts.name))
        dialled = Counter(member.dialled for member in members if member.dialled and not is_loopback(member.dialled))
        nodes = [
            replace(member.hello.facts, via=dialled.most_common(1)[0][0])
            if member is self.me and dialled
            else member.hello.facts
            for member in members
        ]
        namesakes = grouped(nodes, lambda node: node.name)

        def name(node: Facts) -> str:
            if len({other.machine for other in namesakes[node.name]}) > 1:
                return f"{node.name}/{node.via}"
            # A spare replaces the node that a finding names, even where nodes share a machine.
            is_ambiguous = len(namesakes[node.name]) > 1 and self.job.supervise.survives_a_node
            return f"{node.name}/{node.rank}" if is_ambiguous else node.name

        return [replace(node, name=name(node)) for node in nodes]

    def _membership(self) -> list[Finding]:
        self.nodes = self._named()
        mine = self.me.hello.facts
        coordinator = next(node for node in self.nodes if node.probe_key == mine.probe_key)
        return membership.check_membership(self.nodes, coordinator, self.placement.hosts, self.rendezvous.refused)

    async def _check(self) -> None:
        nodes, findings = self.nodes, self.findings
        findings += (
            membership.check_resolution(nodes) + agreement.check_agreement(nodes) + hardware.check_hardware(nodes)
        )
        if ok(findings):  # arithmetic that fails on one node follows from its having other GPUs or another job
            findings += dict.fromkeys(problem for node in nodes for problem in node.problems)
        if not any(finding.code == "job-mismatch" for finding in findings):
            findings += paths.check_inputs(nodes)
            if self.job.train or self.job.script:
                await self._try_output()
        findings += (settings := interfaces.check_settings(nodes))
        if ok(settings):
            self.rendezvous.status = "Probing the network."
            together = membership.on_one_machine(nodes)
            self.network = (
                Network(routes.loopback_plan(nodes)) if together else await survey(self.rendezvous, nodes, self.options)
            )
            findings += self.network.findings
        if self.network and ok(findings) and all(member.hello.collective for member in self.rendezvous.admitted):
            await self._run_collective(self.network.plan)

    async def _try_output(self) -> None:
        self.rendezvous.status = "Trying out output_dir."
        marks = [secrets.token_hex(8) for _ in self.nodes]
        requests = {rank: messages.WriteMark(name, keep=rank == 0) for rank, name in enumerate(marks)}
        outputs = [reply.output for reply in (await self.rendezvous.ask(requests, messages.MarkWritten)).values()]
        self.findings += paths.check_output(self.nodes, outputs)
        if not any(output.problem for output in outputs):
            replies = await self.rendezvous.ask_all(messages.FindMark(marks[0]), messages.MarkFound)
            self.findings += paths.check_sharing(self.nodes, outputs[0].path, [reply.found for reply in replies])
        await self.rendezvous.ask_all(messages.RemoveMark(), messages.Acknowledged)

    async def _run_collective(self, plan: routes.Plan) -> None:
        nodes, layout = self.nodes, self.placement.layout
        self.rendezvous.status = "Loading torch."
        started = time.monotonic()
        while True:
            states = await self._poll(0.5)
            waited = time.monotonic() - started
            if all(state.ready for state in states) or any(state.error for state in states) or waited > _IMPORT_SECONDS:
                break
        if problems := collective.check_workers(nodes, states, waited):
            self.findings += problems
            return

        self.rendezvous.status = f"Running collectives on {layout.world_size} ranks."
        store = "127.0.0.1" if membership.on_one_machine(nodes) else routes.primary(nodes[0], plan[0]).address
        groups = {axis: layout.groups(axis) for axis in ("tp", "dp")}
        requests = {
            rank: messages.StartWorker(interface.name, store, states[0].port, layout.world_size, groups)
            for rank, interface in enumerate(plan)
        }
        await self.rendezvous.ask(requests, messages.Acknowledged)
        self.workers, waited = await self._watch()
        self.findings += collective.check_collective(nodes, self.workers, waited)
        flops = {rank: one.flops for state in self.workers for rank, one in state.ranks.items()}
        self.findings += hardware.check_products(nodes, flops)
        self.findings += hardware.check_transport(nodes, [state.transport for state in self.workers])

    async def _poll(self, seconds: float) -> list[WorkerState]:
        replies = await self.rendezvous.ask_all(messages.PollWorker(seconds), messages.WorkerStatus)
        return [reply.state for reply in replies]

    async def _watch(self) -> tuple[list[WorkerState], float]:
        """Until all ranks are done, one fails, or nothing moves. Also returns for how long nothing has moved."""
        events, moved, worked = 0, time.monotonic(), time.monotonic()
        while True:
            states = await self._poll(0.5)
            ranks, now = [rank for state in states for rank in state.ranks.values()], time.monotonic()
            if any(one.error for one in ranks) or any(state.error for state in states):
                await asyncio.sleep(0.3)  # the rank at fault is not always the first to speak
                return await self._poll(0), 0
            if events != (events := sum(state.events for state in states)):
                moved = now
            if moved == now or any(state.busy for state in states):
                worked = now
            done = sum(one.phase == "done" for one in ranks) == self.placement.layout.world_size
            if done or now - worked > _STALL_SECONDS[self.nodes[0].device] or now - moved > _BUSY_STALL_SECONDS:
                return states, now - moved
