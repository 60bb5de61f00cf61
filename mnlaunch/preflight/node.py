"""Runs one node's preflight, from gathering its facts to the verdict."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace

from mnlaunch.cluster.interfaces import is_loopback, plain
from mnlaunch.cluster.placement import Placement
from mnlaunch.cluster.slurm import with_advice
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.schema import Job
from mnlaunch.preflight.agent import Agent
from mnlaunch.preflight.collective import Worker
from mnlaunch.preflight.facts import gather_facts
from mnlaunch.preflight.master import Search
from mnlaunch.preflight.messages import Hello
from mnlaunch.preflight.probes import ProbeServer
from mnlaunch.preflight.rendezvous import Options
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import OutputTrial
from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.handshake import Identity
from mnlaunch.runtime.messages import WireError

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Session:
    """A preflight's report, and its authenticated connections, over which supervision goes on."""

    report: PreflightReport
    channel: Channel | None = None  # to the coordinator, if the report is good
    address: str = ""  # this node's, on that channel; empty on the coordinator
    members: Sequence[Channel] = ()  # on the coordinator: to each node, by rank
    relayed: bool = False  # a bad report came from another node, the coordinator
    # Ends the collective's ranks, which takes long on GPUs. Leaving the session does it too.
    checks: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)


def preflight(job: Job, placement: Placement, options: Options, on_progress: Progress) -> PreflightReport:
    async def report() -> PreflightReport:
        async with preflight_session(job, placement, options, on_progress) as session:
            return session.report

    return asyncio.run(report())


@contextlib.asynccontextmanager
async def preflight_session(
    job: Job, placement: Placement, options: Options, on_progress: Progress
) -> AsyncIterator[Session]:
    """A fault of the cluster is a finding, never an exception. `on_progress` gets a line when the status changes."""
    said = ""

    def say(text: str) -> None:
        nonlocal said
        if text and text != said:
            on_progress(said := text)

    async with contextlib.AsyncExitStack() as checks:
        with contextlib.ExitStack() as connections:
            try:
                session = await _take_part(job, placement, options, say, connections, checks)
            except Failure as failure:
                session = Session(PreflightReport(failure.findings))
            findings = with_advice(session.report.findings, placement.layout.procs_per_node, os.environ)
            yield replace(session, report=replace(session.report, findings=findings), checks=checks)


async def _take_part(
    job: Job,
    placement: Placement,
    options: Options,
    say: Progress,
    connections: contextlib.ExitStack,
    checks: contextlib.AsyncExitStack,
) -> Session:
    """Leaves on the two stacks what ends the connections, and what cleans up after the checks."""
    deadline = time.monotonic() + options.timeout
    environ = {**os.environ, **job.env}
    identity = Identity.of(job.name, environ)
    if "KUBERNETES_SERVICE_HOST" in environ:  # a pod's name and address come into being only when it starts
        options = replace(options, patient=True)
    private = "127.0.0.1" if options.local or placement.layout.nodes == 1 else ""
    store_address = private if placement.node_rank == 0 else None
    worker = Worker(environ, store_address, options.fork_server) if options.collective else None
    if worker:
        checks.push_async_callback(worker.stop)
    probe = ProbeServer(placement.layout.nodes, private, identity.secret)
    checks.callback(probe.close)
    facts = replace(await gather_facts(job, placement, environ), probe_port=probe.port, probe_key=probe.key)

    search = Search(facts, placement.master_port, identity, options, say)
    connections.callback(search.close)
    channel = await search.find(deadline)
    facts = replace(search.facts, via=plain(channel.sock.getsockname()[0])) if channel else search.facts
    hello = Hello(facts, deadline - time.monotonic(), options.collective)
    agent = Agent(facts, OutputTrial(job.output_dir), worker, identity.secret)
    checks.push_async_callback(agent.remove_mark)
    if channel:
        connections.callback(channel.close)
        master_addr = plain(channel.sock.getpeername()[0])
        report, members = await _follow(agent, channel, hello, say), []
    else:
        from mnlaunch.preflight.coordinator import Coordinator  # with its checks, which the other nodes need not load

        assert search.rendezvous
        channel, far_end = map(Channel, socket.socketpair())  # the coordinator is a member like any other
        connections.callback(channel.close)
        master_addr = (*facts.master_addresses, "127.0.0.1")[0]
        coordinator = Coordinator(search.rendezvous, search.rendezvous.join(hello, far_end), job, placement, options)
        report, _ = await asyncio.gather(agent.serve(channel, say), coordinator.run())
        members = [member.channel for member in search.rendezvous.admitted]

    if not report.ok:
        return Session(report, relayed=not members)
    if is_loopback(master_addr) and report.pairs_probed:  # node 0's own name, as its /etc/hosts has it
        master_addr = report.nodes[0].address
    report = replace(report, env=agent.environment(report.nodes[facts.rank].planned), master_addr=master_addr)
    return Session(report, channel, facts.via, members)


async def _follow(agent: Agent, channel: Channel, hello: Hello, say: Progress) -> PreflightReport:
    try:
        channel.send(hello)
        return await agent.serve(channel, say)
    except WireError as problem:
        facts = agent.facts
        message = f"{facts.name} reached the master {facts.master}, and lost it before the verdict: {problem}."
        fix = "look at the output on node 0, and start every node again."
        raise Failure(Finding("master-unreachable", message, fix, nodes=(facts.master,))) from None
