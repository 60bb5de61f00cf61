"""The one channel between a job's processes: bounded messages on a socket, signed once the handshake is done."""

import asyncio
import contextlib
import errno
import hmac
import itertools
import socket
from collections.abc import Callable, Coroutine, Iterable
from typing import NamedTuple

from mnlaunch.runtime.messages import LENGTH_BYTES, M, Malformed, Message, WireError, decode, encode, framed

MAX_MESSAGE = 1 << 22
MAX_UNAUTHENTICATED = 256

# Messages leave in pieces that no network fragments, so that a verdict crosses a link that loses large packets.
_PIECE = 448
_UNMERGED = socket.MSG_EOR if hasattr(socket, "SO_DOMAIN") else 0  # Linux only
_SIGNATURE_BYTES = 32


class _Keys(NamedTuple):
    sending: bytes
    receiving: bytes


class Channel:
    """A connected socket that carries `Message`s. Use it only inside a running event loop."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._outgoing = bytearray()
        self._keys: _Keys | None = None
        self._sent = itertools.count()
        self._received = itertools.count()
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def sign_with(self, own_key: bytes, their_key: bytes) -> None:
        """Signs all later messages, so that one that was forged, changed, repeated or dropped is noticed."""
        self._keys = _Keys(own_key, their_key)

    def send(self, message: Message | bytes) -> None:
        """Queues a message, which may be encoded already.

        It never blocks and never fails: a lost connection is noticed by whoever receives from it.
        """
        data = message if isinstance(message, bytes) else encode(message)
        if self._keys:
            data += _signature(self._keys.sending, next(self._sent), data)
        if self.sock.fileno() >= 0:
            self._outgoing += framed(data)
            self._flush()

    def _flush(self) -> None:
        try:
            while self._outgoing:
                sent = self.sock.send(self._outgoing[:_PIECE], _UNMERGED)
                del self._outgoing[:sent]
        except BlockingIOError:
            asyncio.get_running_loop().add_writer(self.sock, self._flush)
            return
        except OSError:
            self._outgoing.clear()
        asyncio.get_running_loop().remove_writer(self.sock.fileno())

    async def drain(self, timeout: float) -> None:
        """Wait until the kernel has taken all that was sent."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._outgoing:
                    await asyncio.sleep(0.005)

    async def receive(self, expected: type[M], timeout: float | None = None, limit: int = MAX_MESSAGE) -> M:
        """Waits for the next message. Raises WireError unless it comes in time and intact.

        Args:
            expected: Its class, or a base class of it.
            limit: Its largest size in bytes.
        """
        try:
            async with asyncio.timeout(timeout):
                size = int.from_bytes(await self.read(LENGTH_BYTES))
                if size > limit:
                    raise Malformed
                data = bytes(await self.read(size))
        except TimeoutError:
            raise WireError("it does not answer") from None
        except OSError:
            raise WireError("it closed the connection") from None
        if self._keys:
            data, signature = data[:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, _signature(self._keys.receiving, next(self._received), data)):
                raise WireError("a message was changed on its way")
        return decode(data, expected)

    async def read(self, size: int) -> bytearray:
        """Reads exactly `size` raw bytes."""
        data = bytearray()
        while len(data) < size:
            piece = await asyncio.get_running_loop().sock_recv(self.sock, min(size - len(data), 1 << 16))
            if not piece:
                raise WireError("it closed the connection")
            data += piece
        return data

    def close(self) -> None:
        """Closes the socket, and drops what has not been sent. It may be called again."""
        if self.sock.fileno() >= 0:
            # The loop must forget the descriptor before its number is used again.
            asyncio.get_running_loop().remove_reader(self.sock)
            asyncio.get_running_loop().remove_writer(self.sock)
            self.sock.close()
            self._outgoing.clear()


def _signature(key: bytes, number: int, data: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + data, "sha256")


def broadcast(channels: Iterable[Channel], message: Message) -> None:
    """Sends one message on many channels, and encodes it only once."""
    data = encode(message)
    for channel in channels:
        channel.send(data)


def listen(port: int, address: str = "") -> socket.socket:
    """A socket that listens on `address`, or else on all IPv4 and IPv6 addresses. Port 0 is an ephemeral one."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    sock = socket.create_server((address, port), family=family, backlog=4096, dualstack_ipv6=both)
    sock.setblocking(False)
    return sock


async def connect(address: str, port: int, timeout: float) -> Channel:
    """Dial a numeric address. Raises OSError, which `dial_failure` puts into words."""
    channel = Channel(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    try:
        # Lets a listener have the port at once, should this socket happen to be given the master's.
        channel.sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        async with asyncio.timeout(timeout):
            await asyncio.get_running_loop().sock_connect(channel.sock, (address, port))
        if channel.sock.getsockname() == channel.sock.getpeername():  # TCP lets a socket reach itself
            raise ConnectionRefusedError
    except BaseException:
        channel.close()
        raise
    return channel


def dial_failure(problem: OSError) -> str:
    """Why `connect` failed: "refused", "filtered" or "no route"."""
    if isinstance(problem, ConnectionRefusedError):
        return "refused"
    filtered = isinstance(problem, TimeoutError) or problem.errno in (errno.EPERM, errno.EACCES)
    return "filtered" if filtered else "no route"


class Server:
    """Accepts connections on a listening socket, each in its own task, so that no caller can delay another.

    Args:
        greet: Gets each caller's channel, and returns whether to leave it open.
        room: How many callers are expected at once. Far beyond that, the oldest is dropped.
    """

    def __init__(self, sock: socket.socket, greet: Callable[[Channel], Coroutine[None, None, bool]], room: int) -> None:
        self._sock = sock
        self._greet = greet
        self._room = room + MAX_UNAUTHENTICATED
        self._callers: dict[asyncio.Task[bool], Channel] = {}
        asyncio.get_running_loop().add_reader(sock, self._accept)

    def _accept(self) -> None:
        try:
            channel = Channel(self._sock.accept()[0])
        except OSError as problem:
            if problem.errno == errno.EMFILE:
                self._drop_oldest()
            return
        if len(self._callers) >= self._room:
            self._drop_oldest()
        task = asyncio.create_task(self._greet(channel))
        self._callers[task] = channel
        task.add_done_callback(self._finished)

    def _drop_oldest(self) -> None:
        for task in self._callers:
            if not task.cancelling():
                task.cancel()
                return

    def _finished(self, task: asyncio.Task[bool]) -> None:
        channel = self._callers.pop(task)
        if task.cancelled() or task.exception() or not task.result():
            channel.close()

    def close(self) -> None:
        """Stops listening, and drops the callers that are still being greeted."""
        if self._sock.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._sock)
            self._sock.close()
        for task in self._callers:
            task.cancel()
