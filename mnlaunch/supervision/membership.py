"""Membership: how node 0 knows which nodes wait for a place in the job, and sends them their assignment.

It has a port of its own, since the ranks hold the master's during an attempt.
"""

import asyncio
import contextlib
import time
from dataclasses import replace
from functools import partial

from mnlaunch.cluster.interfaces import resolve
from mnlaunch.findings import Failure, Finding
from mnlaunch.runtime.blocking import bounded, in_thread
from mnlaunch.runtime.channel import Channel, Server, broadcast, connect, listen
from mnlaunch.runtime.handshake import Identity, Refused, challenge, respond
from mnlaunch.runtime.messages import Message, WireError
from mnlaunch.supervision.policy import SILENCE
from mnlaunch.supervision.verdict import Verdict

_PORT_OFFSET = 10_000  # Slurm jobs with neighbouring ids have neighbouring master ports


class Present(Message):
    """Sent every second by a node that waits, and answered by `Wait`."""

    number: int


class Wait(Message):
    """Node 0 is alive, and has no order yet."""


class Assignment(Message):
    """The nodes of the next attempt.

    Attributes:
        numbers: The number that each was started with, by node rank.
        trains: False if they only run preflight.
        resumes: The job has claimed output_dir, so --overwrite and --resume have had their effect.
    """

    numbers: list[int]
    trains: bool
    resumes: bool


def port_beside(master_port: int) -> int:
    """The membership port of a job with this master port. It is never a privileged one."""
    if master_port - _PORT_OFFSET > 1024:
        return master_port - _PORT_OFFSET
    return master_port + _PORT_OFFSET


class MembershipServer:
    """Node 0's end. It holds the waiting nodes' connections in a thread, through all attempts."""

    def __init__(self, identity: Identity, address: str, port: int, nodes: int) -> None:
        try:
            sock = listen(port, address)
        except OSError as problem:
            message = f"Spare nodes wait on port {port}, where node 0 cannot listen: {problem.strerror}."
            raise Failure(Finding("port-in-use", message, "choose another cluster.master_port.")) from None
        self._identity = identity
        self._loop = asyncio.new_event_loop()
        self._waiting: dict[int, Channel] = {}
        self._attendants: set[asyncio.Task[None]] = set()
        self._loop.call_soon(partial(Server, sock, self._greet, nodes))
        in_thread(self._loop.run_forever)

    @property
    def present(self) -> list[int]:
        """The numbers of the nodes that wait now."""
        return list(self._waiting)

    def tell(self, numbers: list[int], order: Assignment | Verdict) -> None:
        """Sends an order to these nodes, which then wait no longer. Returns once it has left this node."""
        asyncio.run_coroutine_threadsafe(self._tell(numbers, order), self._loop).result()

    async def _tell(self, numbers: list[int], order: Message) -> None:
        channels = [self._waiting.pop(number) for number in numbers if number in self._waiting]
        broadcast(channels, order)
        await asyncio.gather(*(channel.drain(SILENCE) for channel in channels))

    async def _greet(self, channel: Channel) -> bool:
        """Hands a node over to a task of its own, so that no crowd of later callers can make the server drop it."""
        await challenge(channel, self._identity, SILENCE)
        number = (await channel.receive(Present, SILENCE)).number
        task = asyncio.create_task(self._attend(number, channel))
        self._attendants.add(task)
        task.add_done_callback(self._attendants.discard)
        return True

    async def _attend(self, number: int, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(WireError):
            if await self._becomes_free(number, channel):
                await self._keep_waiting(number, channel)
            else:
                message = f"Another node already waits as node {number}."
                finding = Finding("duplicate-node-rank", message, "give each node its own --node-rank.")
                channel.send(Verdict("failed", [finding]))
                await channel.receive(Present, SILENCE)  # closing first could lose the verdict

    async def _becomes_free(self, number: int, newcomer: Channel) -> bool:
        """A node that waits keeps its place. One that has died gives it up once it has been silent long enough."""
        deadline = time.monotonic() + SILENCE + 2
        while number in self._waiting:
            if time.monotonic() > deadline:
                return False
            await _exchange(newcomer)
        return True

    async def _keep_waiting(self, number: int, channel: Channel) -> None:
        self._waiting[number] = channel
        try:
            while True:  # until WireError
                await _exchange(channel)
        finally:
            if self._waiting.get(number) is channel:
                del self._waiting[number]


async def _exchange(channel: Channel) -> None:
    """Tells a node to wait, and takes its answer, which comes a second later."""
    channel.send(Wait())
    await channel.receive(Present, SILENCE)


class MembershipClient:
    """The end of any node but node 0. `number` is the node rank that it was started with."""

    def __init__(self, identity: Identity, master: str, port: int, number: int) -> None:
        self._identity = identity
        self._master = master
        self._port = port
        self._number = number
        self._has_met = False

    async def next_order(self, timeout: float) -> Assignment | Verdict | None:
        """Waits for node 0's next order. Returns None once node 0 has ended, or has not been heard for `timeout`."""
        self._heard = time.monotonic()
        while time.monotonic() - self._heard < timeout:
            for address in await bounded(partial(resolve, self._master), SILENCE, ()):
                try:
                    return await self._wait_at(address)
                except Refused as refused:
                    raise self._held_by_another(refused) from None
                except ConnectionRefusedError:
                    if self._has_met:
                        return None
                except (OSError, WireError):
                    continue
            await asyncio.sleep(0.5)
        return None

    async def _wait_at(self, address: str) -> Assignment | Verdict:
        with contextlib.closing(await connect(address, self._port, SILENCE)) as channel:
            await respond(channel, self._identity, SILENCE)
            self._has_met = True
            channel.send(Present(self._number))
            while True:
                order = await channel.receive(Message, SILENCE)
                if isinstance(order, Assignment):
                    return order
                if isinstance(order, Verdict):
                    return replace(order, relayed=True)
                self._heard = time.monotonic()
                asyncio.get_running_loop().call_later(1, channel.send, Present(self._number))

    def _held_by_another(self, refused: Refused) -> Failure:
        holder = f"the job {refused.job}" if refused.job else "an mnlaunch with another job, secret or version"
        message = f"Port {self._port} on {self._master}, where node {self._number} would wait, is held by {holder}."
        fix = (
            "give every node the same job file, --set flags, MNLAUNCH_SECRET and version of mnlaunch. "
            "If that is another job, give this one another cluster.master_port."
        )
        return Failure(Finding("job-mismatch" if refused.reason == "unproven" else "port-in-use", message, fix))
