"""This node's ranks, as their agent sees them: what they say, and what the kernel says of them."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import struct
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from mnlaunch.cluster.limits import read_kernel_file
from mnlaunch.explain.catalogue import catalogue
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.channel import Channel, Server
from mnlaunch.runtime.messages import Malformed, Message, WireError
from mnlaunch.supervision import faults, messages
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.logs import FOLDER_VARIABLE, Logs, tail
from mnlaunch.supervision.stacks import stack_of
from mnlaunch.supervision.stalls import RankState

_LOG_SECONDS = 3  # the verdict does without the end of a log rather than wait for its storage
_SILENT_SECONDS = 3  # without a heartbeat, after which a rank counts as not responding
_MEASURE_AFTER_SECONDS = 0.75  # without progress. Walking /proc costs time, and tells nothing before that
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@dataclass
class _Rank:
    state: RankState = field(default_factory=RankState)
    pid: int | None = None
    channel: Channel | None = None
    heard: float = 0  # when it last said anything
    progressed: float = 0  # when its state last showed progress
    has_failed: bool = False

    @property
    def has_exited(self) -> bool:
        return self.state.process == "exited"


class Ranks:
    """Launches this node's ranks, listens to them and to `accelerate launch`, and measures their processes.

    Args:
        numbers: The global ranks that run on this node.
        report: Sends the coordinator what it has to know.
    """

    def __init__(
        self,
        node: int,
        numbers: range,
        accelerate: AccelerateProcess,
        logs: Logs,
        console: Console,
        report: Callable[[Message], None],
    ) -> None:
        self._logs = logs
        self._launcher_log = logs.launcher(node)
        self._console = console
        self._report = report
        self._ranks = {rank: _Rank() for rank in numbers}
        self._oom_kills = _oom_kills()
        self._address = f"mnlaunch-{secrets.token_hex(8)}"
        self._accelerate = accelerate
        # A duplicate, since closing the channel must not be what ends the ranks.
        self._channel = Channel(accelerate.socket.dup())
        self._launched = asyncio.Event()

    def launch(self, order: messages.RunAccelerate) -> None:
        """Has `accelerate launch` start the ranks, and tells them where to connect and to log."""
        own = {messages.SOCKET_VARIABLE: self._address, FOLDER_VARIABLE: str(self._logs.folder)}
        self._channel.send(replace(order, env=order.env | own))
        self._launched.set()

    async def serve(self) -> None:
        """Handles the messages of the ranks and of `accelerate launch`, until it is cancelled."""
        listener = socket.create_server(f"\0{self._address}", family=socket.AF_UNIX, backlog=256)
        listener.setblocking(False)
        with contextlib.closing(Server(listener, self._attend, len(self._ranks))), contextlib.closing(self._channel):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(bounded(catalogue, None, None))  # a fault's diagnosis must not wait for this file
                await self._launched.wait()  # should its imports have failed, only now is there a log to say so in
                with contextlib.suppress(WireError):
                    while True:
                        tasks.create_task(self._from_accelerate(await self._channel.receive(Message)))
                # The socket closes without a word only if the reaper was killed.
                await self._from_accelerate(messages.Exited(None, -signal.SIGKILL.value))
                await asyncio.Future()  # never done: the ranks' connections stay open

    async def _from_accelerate(self, message: Message) -> None:
        match message:
            case messages.RankStarted(rank, pid):
                self._ranks[rank].pid = pid
            case messages.LogRecord(text):
                self._console.say(text)
            case messages.Exited(None, returncode):
                await asyncio.sleep(0.1)
                await self._accelerate_exited(returncode)
            case messages.Exited(int(rank), returncode):
                await asyncio.sleep(0.05)  # its last words come by another socket, and may not have been read yet
                await self._exited(rank, returncode)

    async def _exited(self, number: int, status: int) -> None:
        rank = self._ranks[number]
        if status and not rank.has_failed:
            rank.has_failed = True
            # A rank that never connected did not get as far as opening its own log.
            log = self._logs.rank(number) if rank.channel else self._launcher_log
            await self._report_exit(number, status, log)
        rank.state = replace(rank.state, process="exited", waiting=False)  # only now, or it would pass for status 0
        if all(other.has_exited and not other.has_failed for other in self._ranks.values()):
            self._report(messages.NodeHeartbeat(self.states()))
            self._report(messages.Done())

    async def _accelerate_exited(self, status: int) -> None:
        """That is a fault of its own only if it leaves ranks behind, and none of them has failed."""
        ranks = self._ranks.values()
        if not any(rank.has_failed for rank in ranks) and not all(rank.has_exited for rank in ranks):
            await self._report_exit(None, status, self._launcher_log)

    async def _report_exit(self, number: int | None, status: int, log: Path) -> None:
        def last_output() -> str:
            if not any(rank.pid for rank in self._ranks.values()):
                with contextlib.suppress(OSError), log.open("a") as file:
                    file.write(self._accelerate.early_output())
            return tail(log)

        output = await bounded(last_output, _LOG_SECONDS, "")
        out_of_memory = _oom_kills() > self._oom_kills
        self._report(faults.exited(number, status, output, str(log), out_of_memory))

    async def _attend(self, channel: Channel) -> bool:
        # An abstract socket has no permissions, so the caller's user is checked here.
        credentials = channel.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        _, user, _ = _PEER_CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            return False
        number = (await channel.receive(messages.RankHello)).rank
        rank = self._ranks[number]
        rank.channel = channel
        rank.heard = time.monotonic()
        while True:  # until WireError
            with contextlib.suppress(Malformed):  # a script's odd value must not end its run
                message = await channel.receive(Message, limit=1 << 32)
                rank.heard = time.monotonic()
                self._from_rank(number, message)

    def _from_rank(self, number: int, message: Message) -> None:
        rank = self._ranks[number]
        log = str(self._logs.rank(number))
        match message:
            case messages.RankHeartbeat(state):
                before = rank.state
                rank.state = state.with_measurements_of(before)
                if rank.state.progress != before.progress:
                    rank.progressed = rank.heard
            case messages.Step(step, total, phase):
                rank.state = replace(rank.state, step=step, phase=phase)
                if number == 0:
                    self._console.step(step, total)
            case messages.Metrics(step, values):
                self._console.metrics(step, values)
            case messages.LogRecord(text):
                self._console.say(text)
            case messages.ScriptOutput(text):
                self._console.echo(text)
            case messages.Raised(error, place, trace):
                rank.has_failed = True
                self._report(faults.raised(number, error, place, trace, log))
            case messages.Failed(findings):
                rank.has_failed = True
                self._report(faults.refused(number, findings, log))
            case messages.Signal() if any(other.has_failed for other in self._ranks.values()):
                pass  # torchrun ends a failed rank's neighbours with SIGTERM, maybe before its log could be read
            case (
                messages.Signal()
                | messages.StopOffer()
                | messages.Saved()
                | messages.SaveOffer()
                | messages.SaveReport()
            ):
                self._report(message)

    def tell(self, order: Message) -> None:
        """Sends an order to every rank. For one that cannot answer a request, it answers itself."""
        for number, rank in self._ranks.items():
            phase = "finishing" if rank.channel else "starting"
            if rank.channel and not rank.has_exited:
                rank.channel.send(order)
            elif isinstance(order, messages.RequestStop):
                self._report(messages.StopOffer(number, phase, 0))
            elif isinstance(order, messages.RequestSave):
                self._report(messages.SaveOffer(number, phase, 0))

    def states(self) -> list[RankState]:
        """The ranks' states in order, with fresh measurements of those that make no progress."""
        now = time.monotonic()
        for rank in self._ranks.values():
            if rank.has_exited:
                continue
            if now - rank.progressed > _MEASURE_AFTER_SECONDS:
                with contextlib.suppress(psutil.Error):
                    self._measure(rank, now)
            else:
                rank.state.process = "running"
        return [rank.state for rank in self._ranks.values()]

    def _measure(self, rank: _Rank, now: float) -> None:
        process = psutil.Process(rank.pid or self._accelerate.pid)
        state = rank.state
        status = process.status()
        state.in_disk_sleep = status == psutil.STATUS_DISK_SLEEP
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            state.process = "stopped"
        elif rank.channel and now - rank.heard > _SILENT_SECONDS:
            state.process = "silent"
        else:
            state.process = "running"

        state.cpu_seconds = 0
        state.bytes_moved = 0
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # a sandbox may have no I/O counters
                times = member.cpu_times()
                state.cpu_seconds += times.user + times.system + times.children_user + times.children_system
                state.bytes_moved += member.memory_info().rss  # a mapped file is read without read()
                counters = member.io_counters()
                state.bytes_moved += counters.read_chars + counters.write_chars + counters.read_bytes
        # The position of its stdout is the log's size. Asking the process, and not the file, no dead mount can block.
        with contextlib.suppress(OSError, psutil.Error):
            state.log_bytes = int(Path(f"/proc/{process.pid}/fdinfo/1").read_text().split()[1])

    async def stacks(self) -> dict[int, list[str]]:
        """The stack of each rank that still runs. Each also goes to the rank's stack file."""
        calls: dict[int, Awaitable[list[str]]] = {}
        for number, rank in self._ranks.items():
            if rank.pid and rank.channel and not rank.has_exited:
                calls[number] = bounded(partial(stack_of, rank.pid, self._logs.stack(number)), None, [])
        stacks = await asyncio.gather(*calls.values())
        return dict(zip(calls, stacks, strict=True))


def _oom_kills() -> int:
    """How many processes the kernel's OOM killer has ended since boot."""
    count = re.search(r"^oom_kill (\d+)", read_kernel_file(Path("/proc/vmstat")), re.M)
    return int(count[1]) if count else 0
