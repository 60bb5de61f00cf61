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
from mnlaunch.preflight.agent import PreflightAgent
from mnlaunch.preflight.collective import Worker
from mnlaunch.preflight.facts import gather_facts, identity_of
from mnlaunch.preflight.master import Search
from mnlaunch.preflight.messages import Hello
from mnlaunch.preflight.probes import ProbeServer
from mnlaunch.preflight.rendezvous import Options
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import OutputTrial
from mnlaunch.runtime.channel import Channel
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
    """Run this node's preflight, and return the report that all nodes get."""

    async def run() -> PreflightReport:
        async with preflight_session(job, placement, options, on_progress) as session:
            return session.report

    return asyncio.run(run())


@contextlib.asynccontextmanager
async def preflight_session(
    job: Job, placement: Placement, options: Options, on_progress: Progress
) -> AsyncIterator[Session]:
    """Run this node's preflight, and keep its connections open for the body of the `async with`.

    A fault of the cluster is a finding in the report, never an exception.

    Args:
        on_progress: Gets a line of text whenever the status changes.
    """
    last_status = ""

    def say(status: str) -> None:
        nonlocal last_status
        if status and status != last_status:
            last_status = status
            on_progress(status)

    async with contextlib.AsyncExitStack() as checks:
        with contextlib.ExitStack() as connections:
            try:
                session = await _take_part(job, placement, options, say, connections, checks)
            except Failure as failure:
                session = Session(PreflightReport(failure.findings))
            findings = with_advice(session.report.findings, placement.procs, os.environ)
            yield replace(session, report=replace(session.report, findings=findings), checks=checks)


async def _take_part(
    job: Job,
    placement: Placement,
    options: Options,
    say: Progress,
    connections: contextlib.ExitStack,
    checks: contextlib.AsyncExitStack,
) -> Session:
    """Join the rendezvous, as its coordinator or as a follower, and stay until the report.

    Args:
        connections: Gets what closes the connections.
        checks: Gets what cleans up after the checks.
    """
    deadline = time.monotonic() + options.timeout
    environ = {**os.environ, **job.env}
    identity = identity_of(job, environ)
    if "KUBERNETES_SERVICE_HOST" in environ:  # a pod's name and address come into being only when it starts
        options = replace(options, patient=True)
    listen_address = "127.0.0.1" if options.local or placement.layout.nodes == 1 else ""

    worker = None
    if options.collective:
        store_address = listen_address if placement.node_rank == 0 else None
        worker = Worker(environ, store_address, options.fork_server)
        checks.push_async_callback(worker.stop)
    probe_server = ProbeServer(placement.layout.nodes, listen_address, identity.key)
    checks.callback(probe_server.close)
    facts = await gather_facts(job, placement, environ)
    facts = replace(facts, probe_port=probe_server.port, probe_key=probe_server.key)

    search = Search(facts, placement.master_port, identity, options, say)
    connections.callback(search.close)
    channel = await search.find(deadline)
    facts = search.facts
    if channel:
        facts = replace(facts, via=plain(channel.sock.getsockname()[0]))
    hello = Hello(facts, deadline - time.monotonic(), options.collective)
    agent = PreflightAgent(facts, OutputTrial(job.output_dir), worker, identity.key)
    checks.push_async_callback(agent.remove_marker)

    members = []
    if channel:
        connections.callback(channel.close)
        master_addr = plain(channel.sock.getpeername()[0])
        report = await _follow(agent, channel, hello, say)
    else:
        from mnlaunch.preflight.coordinator import Coordinator  # with its checks, which the other nodes need not load

        rendezvous = search.rendezvous
        assert rendezvous
        channel, far_end = map(Channel, socket.socketpair())  # the coordinator is a member like any other
        connections.callback(channel.close)
        master_addr = facts.master_addresses[0] if facts.master_addresses else "127.0.0.1"
        coordinator = Coordinator(rendezvous, rendezvous.join(hello, far_end), job, placement, options)
        report, _ = await asyncio.gather(agent.serve(channel, say), coordinator.run())
        members = [member.channel for member in rendezvous.admitted]

    if not report.ok:
        return Session(report, relayed=not members)
    if is_loopback(master_addr) and report.pairs_probed:  # node 0's own name, as its /etc/hosts has it
        master_addr = report.nodes[0].address
    env = agent.environment(report.nodes[facts.rank].planned)
    return Session(replace(report, env=env, master_addr=master_addr), channel, facts.via, members)


async def _follow(agent: PreflightAgent, channel: Channel, hello: Hello, say: Progress) -> PreflightReport:
    try:
        channel.send(hello)
        return await agent.serve(channel, say)
    except WireError as problem:
        facts = agent.facts
        message = f"{facts.name} reached the master {facts.master}, and lost it before the verdict: {problem}."
        fix = "look at the output on node 0, and start every node again."
        raise Failure(Finding("master-unreachable", message, fix, nodes=(facts.master,))) from None
