"""Probes between two nodes, on an ephemeral port, as NCCL and gloo use."""

import asyncio
import secrets
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from mnlaunch.runtime.channel import Channel, Server, connect, dial_failure, listen
from mnlaunch.runtime.handshake import Identity, Refused, challenge, respond
from mnlaunch.runtime.messages import Message, WireError

LARGE_BYTES = 12_000  # more than a jumbo frame

_CONNECT_SECONDS = 2.5  # long enough for the kernel to send a lost SYN again
_LARGE_SECONDS = 3
_ANSWER_SECONDS = 8
_STREAM_SECONDS = 0.2
_STREAM_BYTES = 64 << 20
_YES = b"y"
_BLOCK = bytes(1 << 20)


@dataclass(frozen=True)
class ProbeTarget:
    """One address of another node's `ProbeServer`."""

    address: str
    port: int
    key: str  # tells this node's server from any other at that address and port


class Probe(Message):
    """Opens a probe. Bare bytes follow: a stream from the server, or else one large message to it."""

    stream: bool


def _identity(secret: str, key: str) -> Identity:
    return Identity("probe", "", f"{secret} {key}")


class ProbeServer:
    """Answers the other nodes' probes, at `port`, on `address` or on all addresses if that is empty."""

    def __init__(self, nodes: int, address: str, secret: str) -> None:
        sock = listen(0, address)
        self.port: int = sock.getsockname()[1]
        self.key = secrets.token_hex(8)
        self._identity = _identity(secret, self.key)
        self.close = Server(sock, self._answer, nodes).close

    async def _answer(self, channel: Channel) -> bool:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_ANSWER_SECONDS):
            await challenge(channel, self._identity, _ANSWER_SECONDS)
            probe = await channel.receive(Probe)
            await loop.sock_sendall(channel.sock, _YES)
            if probe.stream:
                for _ in range(_STREAM_BYTES // len(_BLOCK)):
                    await loop.sock_sendall(channel.sock, _BLOCK)
                    await asyncio.sleep(0)  # this node is reading a stream too
            else:
                await channel.read(LARGE_BYTES)
                await loop.sock_sendall(channel.sock, _YES)
        return False  # the connection is not kept


async def _ask(channel: Channel, me: Identity, probe: Probe) -> None:
    async with asyncio.timeout(_ANSWER_SECONDS):
        await respond(channel, me, _ANSWER_SECONDS)
        channel.send(probe)
        await channel.read(1)


async def reach(target: ProbeTarget, secret: str) -> str:
    """Send a small and a large message to the target.

    Returns:
        An empty string if both arrive. Otherwise `refused`, `filtered` or `no route`; `foreign` if something else
        answers; or `large` if only the small one arrives.
    """
    try:
        channel = await connect(target.address, target.port, _CONNECT_SECONDS)
    except OSError as problem:
        return dial_failure(problem)
    failure = "foreign"  # what an error would mean at this point
    with closing(channel), suppress(OSError, WireError, Refused):
        await _ask(channel, _identity(secret, target.key), Probe(stream=False))
        failure = "large"
        async with asyncio.timeout(_LARGE_SECONDS):
            await asyncio.get_running_loop().sock_sendall(channel.sock, _BLOCK[:LARGE_BYTES])
            await channel.read(1)
        failure = ""
    return failure


async def download_rate(target: ProbeTarget, secret: str) -> float:
    """Bytes a second on one TCP stream. Timed by the receiver, since a sender only sees its buffer fill."""
    try:
        channel = await connect(target.address, target.port, _CONNECT_SECONDS)
    except OSError:
        return 0.0
    received = 0
    buffer = bytearray(len(_BLOCK))
    start = time.perf_counter()
    with closing(channel), suppress(OSError, WireError, Refused):
        await _ask(channel, _identity(secret, target.key), Probe(stream=True))
        start = time.perf_counter()
        async with asyncio.timeout(_STREAM_SECONDS):
            while size := await asyncio.get_running_loop().sock_recv_into(channel.sock, buffer):
                received += size
                await asyncio.sleep(0)
    return received / (time.perf_counter() - start)
