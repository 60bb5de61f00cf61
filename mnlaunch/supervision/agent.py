"""One attempt on one node: launch, report to the coordinator, and carry out its orders until there is a verdict.

Heartbeats share one event loop with all of this, so nothing here may block: storage is touched only in threads.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

import psutil

from mnlaunch.cluster import health
from mnlaunch.cluster.placement import Placement
from mnlaunch.findings import Failure
from mnlaunch.preflight.node import Session
from mnlaunch.runtime.messages import Message, WireError
from mnlaunch.runtime.signals import SAVING_SIGNALS
from mnlaunch.supervision import messages
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.control.files import Answer
from mnlaunch.supervision.control.mailbox import Mailbox
from mnlaunch.supervision.coordinator import HEARTBEAT_SECONDS, Clock
from mnlaunch.supervision.faults import Fault, signal_name
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.policy import GONE, SILENCE, SILENT
from mnlaunch.supervision.ranks import Ranks
from mnlaunch.supervision.stalls import RankState
from mnlaunch.supervision.verdict import Topology, Verdict, node_lost, stopped

GetReady = Callable[[], Awaitable[messages.Ready]]
PrepareFiles = Callable[[messages.Prepare], Awaitable[messages.RunAccelerate]]


class Agent:
    """Stands between the coordinator and this node's ranks: it passes their states up, and its orders down.

    Args:
        session: Preflight's, whose channel to the coordinator stays open.
        mailbox: Has the user's requests to stop or to save.
    """

    def __init__(
        self,
        placement: Placement,
        session: Session,
        accelerate: AccelerateProcess,
        logs: Logs,
        console: Console,
        mailbox: Mailbox,
    ) -> None:
        assert session.channel
        self._channel = session.channel
        self._address = session.address
        self._console = console
        self._mailbox = mailbox
        self._node = placement.node_rank
        self._cuda = placement.device == "cuda"
        hosts = [node.name for node in session.report.nodes]
        self.topology = Topology(hosts, [logs] * len(hosts), placement.layout.procs_per_node)
        own_ranks = self.topology.ranks_of(self._node)
        self._ranks = Ranks(self._node, own_ranks, accelerate, logs, console, self._channel.send)
        self._clock = Clock()
        self._heard = 0.0  # when the coordinator last said anything
        self._rank_0 = RankState()  # as the coordinator last told it
        self._set_up_orders: asyncio.Queue[messages.Prepare | messages.Launch] = asyncio.Queue()
        self._verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()

    async def supervise(self, get_ready: GetReady, prepare: PrepareFiles) -> Verdict:
        """Launches the ranks, and returns the attempt's verdict.

        Args:
            get_ready: Finds this node's refusals. It may take long.
            prepare: Writes the generated files, once no node has refused. It may take long, or raise Failure.
        """
        async with asyncio.TaskGroup() as self._tasks:
            work = [self._ranks.serve(), self._follow(), self._send_heartbeats(), self._set_up(get_ready, prepare)]
            if self._cuda:
                work.append(self._report_sick_gpus())
            self._running = [self._tasks.create_task(job) for job in work]
            verdict = await self._verdict
            for task in self._running:
                task.cancel()
        self._channel.close()
        return verdict

    def on_signal(self, signum: int) -> None:
        """Passes on a signal that this node's own process got."""
        is_requested = self._mailbox.stop is not None
        self._channel.send(messages.Signal(signum, requested=is_requested))
        if signum not in SAVING_SIGNALS:  # Ctrl-C must work even when node 0 does not answer
            receiver = None if is_requested else self.topology.name_node(self._node)
            alone = stopped(signum, receiver, "The run was ended on this node.")
            asyncio.get_running_loop().call_later(2, self._conclude, alone)

    def request_save(self) -> None:
        """Passes on `mnlaunch save`. The mailbox gets the outcome."""
        self._channel.send(messages.SaveWanted())

    def _conclude(self, verdict: Verdict) -> None:
        if not self._verdict.done():
            self._verdict.set_result(verdict)

    async def _follow(self) -> None:
        """Obeys the coordinator until its connection closes."""
        with contextlib.suppress(WireError):
            while True:
                order = await self._channel.receive(Message)
                self._heard = self._clock.now
                self._obey(order)
        self._conclude(node_lost(0, GONE, self.topology, self._rank_0))

    def _obey(self, order: Message) -> None:
        match order:
            case messages.Prepare() | messages.Launch():
                self._set_up_orders.put_nowait(order)
            case messages.CoordinatorHeartbeat(state):
                self._rank_0 = state
            case messages.Warn(finding) if self._node == 0:
                self._console.show([finding])
            case messages.RequestStop(signum, requested):
                cause = "mnlaunch stop" if requested else signal_name(signum)
                if self._node == 0:
                    self._console.say(f"{cause}: saving at the next step, then stopping.")
                self._ranks.tell(order)
            case messages.StopAt() | messages.RequestSave() | messages.SaveAt():
                self._ranks.tell(order)
            case messages.SaveOutcome(is_saved, text):
                if self._node == 0:
                    self._console.say(f"mnlaunch save: {text}")
                self._mailbox.answer_saves(Answer(ok=is_saved, text=text))
            case messages.Dump(stacks):
                self._ranks.tell(messages.SaveFlightRecord(self._cuda))
                if stacks:
                    self._running.append(self._tasks.create_task(self._send_stacks()))
            case Verdict():
                self._conclude(replace(order, relayed=True))

    async def _set_up(self, get_ready: GetReady, prepare: PrepareFiles) -> None:
        self._channel.send(await get_ready())
        order = await self._set_up_orders.get()
        assert isinstance(order, messages.Prepare)
        self.topology = replace(self.topology, logs=[Logs(Path(folder)) for folder in order.logs])
        try:
            command = await prepare(order)
        except Failure as failure:
            fault = Fault("launcher-failed", "could not be started", repeats=True, findings=failure.findings)
            self._channel.send(fault)
            return
        self._channel.send(messages.FilesWritten())
        await self._set_up_orders.get()  # the order to launch
        self._ranks.launch(command)

    async def _send_stacks(self) -> None:
        stacks = await self._ranks.stacks()
        self._channel.send(messages.Stacks([stacks.get(rank, []) for rank in self.topology.ranks_of(self._node)]))

    async def _report_sick_gpus(self) -> None:
        procs = len(self.topology.ranks_of(self._node))
        async with contextlib.aclosing(health.watch(os.environ, procs)) as symptoms:
            async for finding in symptoms:
                self._channel.send(messages.Sick(finding))

    async def _send_heartbeats(self) -> None:
        async for now in self._clock.ticks(HEARTBEAT_SECONDS):
            states = self._ranks.states()
            self._channel.send(messages.NodeHeartbeat(states))
            if self._address and now - self._heard > SILENCE:
                if _is_down(self._address):
                    self._conclude(node_lost(self._node, SILENT, self.topology, states[0]))
                else:
                    self._conclude(node_lost(0, SILENT, self.topology, self._rank_0))


def _is_down(address: str) -> bool:
    """Whether this node has lost the link that holds this address, which is then no fault of node 0's."""
    links = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        holds_address = any(held.address == address for held in addresses)
        if holds_address and name in links and links[name].isup:
            return False
    return True
