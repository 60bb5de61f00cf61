"""Node 0's end of the agents' channels: it feeds the policy, and broadcasts what that decides."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from functools import partial

from mnlaunch.runtime.channel import Channel, broadcast
from mnlaunch.runtime.messages import Message, WireError
from mnlaunch.supervision.policy import Policy
from mnlaunch.supervision.verdict import Topology

HEARTBEAT_SECONDS = 0.5

_TICK_SECONDS = 0.1


class Clock:
    """Counts the seconds in which this process was running.

    After a pause of its own, such as a suspended VM, a process must not think the others silent.
    """

    def __init__(self) -> None:
        self.now = 0.0

    async def ticks(self, seconds: float) -> AsyncIterator[float]:
        """Advances the clock at this interval for ever, and yields each new time."""
        while True:
            before = time.monotonic()
            await asyncio.sleep(seconds)
            self.now += min(time.monotonic() - before, seconds + 1)
            yield self.now


async def coordinate(channels: Sequence[Channel], topology: Topology, stall_timeout: float) -> None:
    """Coordinates one attempt, and returns once the nodes have its verdict. `channels` are by node rank."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    policy = Policy(topology, stall_timeout, stamp, partial(broadcast, channels))
    clock = Clock()

    async def listen(node: int) -> None:
        with contextlib.suppress(WireError):
            while True:
                policy.hear(node, await channels[node].receive(Message), clock.now)
        policy.lose(node)

    async with asyncio.TaskGroup() as tasks:
        listeners = [tasks.create_task(listen(node)) for node in range(len(channels))]
        last_heartbeat = 0.0
        async for now in clock.ticks(_TICK_SECONDS):
            if verdict := policy.decide(now):
                broadcast(channels, verdict)
                break
            if now - last_heartbeat >= HEARTBEAT_SECONDS:
                last_heartbeat = now
                broadcast(channels, policy.heartbeat())
        # Each node hangs up when it has the verdict. Closing first could reset the connection and lose it.
        await asyncio.wait(listeners, timeout=1)
        for listener in listeners:
            listener.cancel()
