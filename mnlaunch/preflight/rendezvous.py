"""The terms of a rendezvous, and the coordinator's end of it: who has arrived, and a way to ask them all."""

import asyncio
import contextlib
import resource
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mnlaunch.cluster.interfaces import plain
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.messages import Hello, Outcome, Status
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.runtime.channel import Channel, Server, broadcast
from mnlaunch.runtime.forks import ForkServer
from mnlaunch.runtime.handshake import Identity, Refusal, Refused, challenge
from mnlaunch.runtime.messages import M, Malformed, Message, WireError

_HANDSHAKE_SECONDS = 20
_REPLY_SECONDS = 25
_SPARE_DESCRIPTORS = 1024
_REFUSALS_KEPT = 4
_WHY_REFUSED = {
    "secret": "does not have this job's MNLAUNCH_SECRET",
    "unproven": "has another job file, other --set flags, or an MNLAUNCH_SECRET that this node lacks",
    "job": "belongs to another job",
}


@dataclass(frozen=True)
class Options:
    """How a preflight is to be run."""

    timeout: float = 600.0  # the wait for missing nodes
    collective: bool = True
    all_pairs: bool = False  # probe every pair of nodes, however many there are
    local: bool = False  # all nodes are processes on this machine
    patient: bool = False  # wait out a busy port or an absent master too, as after a crash
    launching: bool = False  # the caller starts the ranks itself, with PreflightReport.env
    fork_server: ForkServer | None = None  # the caller's, which has imported torch


@dataclass(eq=False)
class Member:
    """A node that has arrived at the rendezvous."""

    hello: Hello
    channel: Channel
    dialled: str  # the coordinator's address that it came in by
    arrived: float = field(default_factory=time.monotonic)

    @property
    def facts(self) -> Facts:
        return self.hello.facts


class Lost(Exception):
    """These nodes left or fell silent after the rendezvous."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks


class Rendezvous:
    """The coordinator's listener on the master port, and its connection to each node that has arrived."""

    def __init__(self, sock: socket.socket, identity: Identity, nodes: int) -> None:
        self.id = secrets.token_hex(8)
        self.members: list[Member] = []  # in order of arrival, with any duplicates
        self.admitted: list[Member] = []  # by rank, once the membership is right
        self.refused: list[str] = []
        self.changed = asyncio.Event()
        self.status = ""
        self._identity = identity
        self._heartbeat = asyncio.create_task(self._send_heartbeats())
        self._watchers: dict[Member, asyncio.Task[None]] = {}
        self._server = Server(sock, self._greet, nodes)
        _raise_open_file_limit(nodes + _SPARE_DESCRIPTORS)

    async def _greet(self, channel: Channel) -> bool:
        """Authenticate a caller and read its Hello. Returns whether it has become a member."""
        caller = plain(channel.sock.getpeername()[0])
        try:
            await challenge(channel, self._identity, _HANDSHAKE_SECONDS, self.id)
        except Refused as refused:
            self._note_refusal(caller, _WHY_REFUSED[refused.reason])
            return False
        try:
            hello = await channel.receive(Hello, _HANDSHAKE_SECONDS)
        except Malformed:
            channel.send(Refusal("version"))
            self._note_refusal(caller, "runs another version of mnlaunch")
            return False
        self.join(hello, channel, plain(channel.sock.getsockname()[0]))
        return True

    def _note_refusal(self, caller: str, why: str) -> None:
        refusal = f"{caller}, which {why}"
        if refusal not in self.refused:
            self.refused = [*self.refused, refusal][-_REFUSALS_KEPT:]

    def join(self, hello: Hello, channel: Channel, dialled: str = "") -> Member:
        """Add a node to the members."""
        member = Member(hello, channel, dialled)
        self.members.append(member)
        self._watchers[member] = asyncio.create_task(self._forget_if_it_leaves(member))
        self.changed.set()
        return member

    async def _forget_if_it_leaves(self, member: Member) -> None:
        """A node that leaves may start again. It says nothing unasked, so cancelling this loses no message."""
        with contextlib.suppress(WireError):
            await member.channel.receive(Message)
        self.members.remove(member)
        self.changed.set()
        member.channel.close()

    def admit_all(self) -> None:
        """Fix the membership. From here on, a node that leaves is `Lost`."""
        self.admitted = sorted(self.members, key=lambda member: member.facts.rank)
        for member in self.admitted:
            self._watchers[member].cancel()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(1)
            broadcast((member.channel for member in self.members), Status(self.status))

    async def ask(self, requests: Mapping[int, Message], reply: type[M]) -> dict[int, M]:
        """Send each node its request, all at once, and return the replies by rank. Raises Lost if any is missing."""

        async def ask_one(rank: int) -> M:
            channel = self.admitted[rank].channel
            channel.send(requests[rank])
            return await channel.receive(reply, _REPLY_SECONDS)

        results = await asyncio.gather(*map(ask_one, requests), return_exceptions=True)
        replies = {rank: result for rank, result in zip(requests, results, strict=True) if isinstance(result, reply)}
        lost = [rank for rank in requests if rank not in replies]
        if lost:
            raise Lost(lost)
        return replies

    async def ask_all(self, request: Message, reply: type[M]) -> list[M]:
        """As `ask`, with the same request for every node."""
        replies = await self.ask(dict.fromkeys(range(len(self.admitted)), request), reply)
        return list(replies.values())

    async def announce(self, report: PreflightReport) -> None:
        """Send the report to all. The port is freed first, so that training or the next preflight can have it."""
        self._server.close()
        self._heartbeat.cancel()
        channels = [member.channel for member in self.members]
        broadcast(channels, Outcome(report))
        await asyncio.gather(*(channel.drain(10) for channel in channels))

    def close(self) -> None:
        """Stop listening, and close the connection to every member."""
        self._server.close()
        for task in (self._heartbeat, *self._watchers.values()):
            task.cancel()
        for member in self.members:
            member.channel.close()


def _raise_open_file_limit(wanted: int) -> None:
    """Raise the soft limit, if the hard one allows it: the coordinator keeps a socket to every node."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_too_low = soft != resource.RLIM_INFINITY and soft < wanted
    may_raise = hard == resource.RLIM_INFINITY or wanted <= hard
    if is_too_low and may_raise:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
