"""Starts and watches this node's worker, the process that runs the test collective."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from mnlaunch.cluster import nccl
from mnlaunch.job.secrets import redact
from mnlaunch.preflight.worker_messages import (
    BusTimed,
    CollectiveError,
    CollectiveNews,
    ForkRanks,
    PhaseBegun,
    ProductTimed,
    RankForked,
)
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.channel import Channel, listen
from mnlaunch.runtime.forks import Fork, ForkServer
from mnlaunch.runtime.messages import Message, WireError
from mnlaunch.runtime.processes import KILL_SECONDS, is_alive

PHASES = ("start", "device", "product", "rendezvous", "connect", "world", "tp", "cp", "dp", "gloo", "done")

_STORAGE_SECONDS = 5  # TMPDIR may be on a network file system


@dataclass
class CollectiveRank:
    """How far one rank of the test collective has come, and what it has measured."""

    phase: str = PHASES[0]
    error: str = ""
    stopped: bool = False  # by SIGSTOP or a debugger
    flops: float = 0
    speeds: dict[str, float] = field(default_factory=dict)  # bus bandwidth, by kind of group


@dataclass
class WorkerState:
    """What a node knows of its worker and its ranks. The coordinator polls for it."""

    port: int = 0  # of the store, on node 0
    ready: bool = False  # torch is imported
    error: str = ""
    events: int = 0  # grows with any progress
    busy: bool = False  # a rank is computing, or waiting for a CPU
    ranks: dict[int, CollectiveRank] = field(default_factory=dict)
    transport: str = ""
    nccl_version: str = ""
    nccl_warning: str = ""


class Worker:
    """The node's handle on `worker.py`. It starts before the rendezvous, so that torch loads during the other checks.

    Args:
        environ: The worker's environment, unless it is forked from `server`.
        store_address: On node 0, the address for the store to listen on, or empty for all. None on the other nodes.
        server: A fork server that has imported torch already.
    """

    def __init__(self, environ: Mapping[str, str], store_address: str | None, server: ForkServer | None) -> None:
        self.state = WorkerState()
        self._folder = tempfile.TemporaryDirectory(prefix="mnlaunch-preflight-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "worker.log")
        self._pids: dict[int, int] = {}  # by rank
        self._settled = asyncio.Event()  # there is nothing to wait for: torch has loaded, or the ranks have ended

        our_end, workers_end = socket.socketpair()
        with contextlib.ExitStack() as inherited:
            sockets = [inherited.enter_context(workers_end)]
            if store_address is not None:
                store = inherited.enter_context(listen(0, store_address))
                self.state.port = store.getsockname()[1]
                sockets.append(store)
            self._process = self._spawn([sock.fileno() for sock in sockets], environ, server)
        self._channel = Channel(our_end)
        self._listener = asyncio.create_task(self._listen())

    def _spawn(
        self, descriptors: Sequence[int], environ: Mapping[str, str], server: ForkServer | None
    ) -> Fork | subprocess.Popen[bytes]:
        # NCCL says which transport it chose only in its log.
        nccl_logging = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET",
            "NCCL_DEBUG_FILE": f"{self._folder.name}/nccl.%p",
        }
        with self._log.open("wb") as log:
            if server:
                streams = {1: log.fileno(), 2: log.fileno()}
                return server.fork("mnlaunch.preflight.worker", descriptors, streams, nccl_logging)
            return subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**environ, **nccl_logging, "OMP_NUM_THREADS": "1"},
                pass_fds=descriptors,
                start_new_session=True,
            )

    def start(self, order: ForkRanks) -> None:
        """Start the ranks. If the worker has died, `poll` reports that."""
        self._channel.send(order)
        self._settled.clear()

    async def _listen(self) -> None:
        with contextlib.suppress(WireError):
            while True:
                self._note(await self._channel.receive(Message))
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        self.state.error = redact(last_line)[:500] or "the process was killed"
        self._settled.set()

    def _note(self, message: Message) -> None:
        self.state.events += 1
        self.state.ready = True
        if isinstance(message, CollectiveNews):
            self._note_rank(message)
        if all(rank.error or rank.phase == "done" for rank in self.state.ranks.values()):
            self._settled.set()

    def _note_rank(self, news: CollectiveNews) -> None:
        rank = self.state.ranks.setdefault(news.rank, CollectiveRank())
        match news:
            case RankForked():
                self._pids[news.rank] = news.pid
            case PhaseBegun():
                rank.phase = news.phase
            case ProductTimed():
                rank.flops = news.flops
            case BusTimed():
                rank.speeds = news.speeds
            case CollectiveError() if not rank.error:  # the first error is the cause
                rank.error = redact(news.error)

    async def poll(self, seconds: float) -> WorkerState:
        """The state, as soon as torch has loaded or the ranks have ended, or else after `seconds`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), seconds)
        state = self.state
        state.busy = False
        for rank, pid in self._pids.items():
            with contextlib.suppress(psutil.Error):
                status = psutil.Process(pid).status()
                state.ranks[rank].stopped = status == psutil.STATUS_STOPPED
                if status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    state.busy = True
        logs = await bounded(self._nccl_logs, _STORAGE_SECONDS, "")
        if logs:
            state.transport, state.nccl_version = nccl.read_log(logs)
            first_warning = logs.partition("NCCL WARN ")[2].partition("\n")[0]
            state.nccl_warning = redact(first_warning)[:300]
        return state

    def _nccl_logs(self) -> str:
        return "".join(path.read_text(errors="replace") for path in Path(self._folder.name).glob("nccl.*"))

    async def stop(self) -> None:
        """Kill the worker. Returns once its ranks are gone, so that training finds the GPUs' memory free."""
        pid = self._process.cancel() if isinstance(self._process, Fork) else self._process.pid
        try:
            if pid:
                await self._kill_group(pid)
        finally:
            self._listener.cancel()
            self._channel.close()
            if isinstance(self._process, subprocess.Popen):
                self._process.poll()
            await bounded(self._folder.cleanup, _STORAGE_SECONDS, None)

    async def _kill_group(self, leader: int) -> None:
        pids = [leader, *self._pids.values()]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        deadline = time.monotonic() + KILL_SECONDS
        while any(map(is_alive, pids)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
