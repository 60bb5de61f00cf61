"""Finds the coordinator of the rendezvous, or becomes it.

The node that owns the master address coordinates, whatever rank it claims. That is how two nodes that both claim
rank 0, or an address that is another node's, come to be named rather than waited for.
"""

import asyncio
import errno
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil

from mnlaunch.cluster.interfaces import is_loopback, resolve
from mnlaunch.findings import Failure
from mnlaunch.preflight.checks.master import MasterObstacle, blocked, malformed
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.rendezvous import Options, Rendezvous
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.channel import Channel, connect, dial_failure, listen
from mnlaunch.runtime.handshake import Identity, Refused, respond
from mnlaunch.runtime.messages import WireError

GRACE_SECONDS = 6  # how long a fault must last before it is reported

_ATTEMPT_SECONDS = 3.4  # the kernel gives up on an absent neighbour after 3 s, and says "no route"
_REFUSALS = ("job", "unproven", "secret", "version")  # the obstacles in which another mnlaunch answered


@dataclass(frozen=True)
class _Connection:
    """An authenticated connection to a rendezvous, which may be this node's own."""

    channel: Channel
    rendezvous_id: str


@dataclass
class Search:
    """One node's search for the coordinator. `facts` gains the master's addresses on the way."""

    facts: Facts
    port: int
    identity: Identity
    options: Options
    on_progress: Callable[[str], None]
    rendezvous: Rendezvous | None = None

    async def find(self, deadline: float) -> Channel | None:
        """The connection to the coordinator, or None if this node is it, and holds `self.rendezvous`."""
        if problem := malformed(self.facts.master):
            raise Failure(problem)
        began = deadline - self.options.timeout
        fault_since = None
        while True:
            attempt_began = time.monotonic()
            outcome = await self._attempt()
            if not isinstance(outcome, MasterObstacle):
                return outcome

            finding = blocked(self.facts, self.port, outcome, str(self.identity))
            now = time.monotonic()
            if now >= deadline:
                raise Failure(finding)
            if self._may_pass(outcome):
                fault_since = None
            else:
                fault_since = fault_since or attempt_began
                is_certain = outcome.kind in (*_REFUSALS, "forbidden")
                if is_certain or now - fault_since >= GRACE_SECONDS:
                    raise Failure(finding)

            self.on_progress(f"Waiting for node 0. {finding.message}".split("\n")[0])
            await asyncio.sleep(min(0.1 + (now - began) / 20, 1))  # ever more slowly

    def _may_pass(self, obstacle: MasterObstacle) -> bool:
        """Whether this is what a healthy cluster looks like before node 0 has started.

        A patient node also waits out another job, as when node 0's name still leads to an earlier pod's address.
        """
        if obstacle.kind in ("version", "forbidden"):
            return False
        if self.options.patient:
            return True
        if obstacle.kind != "refused" or self.facts.nodes == 1:
            return False
        return self.options.local or not all(map(is_loopback, self.facts.master_addresses))

    async def _attempt(self) -> Channel | MasterObstacle | None:
        """Listen if this node should, and dial if that does not settle it. None if this node is the coordinator."""
        if not self.facts.master_addresses or self.options.patient:
            addresses = await bounded(lambda: resolve(self.facts.master), GRACE_SECONDS, ())
            self.facts = replace(self.facts, master_addresses=addresses)
        facts = self.facts
        loopback = [address for address in facts.master_addresses if is_loopback(address)]
        owns_address = any(self._owns(address) for address in facts.master_addresses if not is_loopback(address))
        leads_here = owns_address or bool(loopback)

        # Node 0 listens even if the address is not its own: it may be a Kubernetes service, or behind NAT.
        cannot_listen = None
        if not self.rendezvous and (facts.rank == 0 or owns_address):
            is_private = bool(loopback) and (self.options.local or facts.nodes == 1)
            cannot_listen = self._listen(loopback[0] if is_private else "")
        if self.rendezvous and (leads_here or self.rendezvous.members):
            return None

        outcome = await self._dial_all(_ATTEMPT_SECONDS if cannot_listen else GRACE_SECONDS)
        if isinstance(outcome, _Connection):
            return self._enter(outcome)
        if cannot_listen and leads_here and outcome.kind not in ("job", "version"):  # those say more of the holder
            return cannot_listen
        return outcome

    def _owns(self, address: str) -> bool:
        return any(interface.holds(address) for interface in self.facts.interfaces)

    def _listen(self, address: str) -> MasterObstacle | None:
        try:
            self.rendezvous = Rendezvous(listen(self.port, address), self.identity, self.facts.nodes)
        except OSError as problem:
            if problem.errno == errno.EADDRINUSE:
                return MasterObstacle("busy", detail=_holder(self.port))
            return MasterObstacle("forbidden", detail=(problem.strerror or "").partition(" (")[0])
        return None

    async def _dial_all(self, handshake_seconds: float) -> _Connection | MasterObstacle:
        """The first of the master's addresses to let this node in; or else the attempt that got furthest."""
        tasks = [asyncio.create_task(self._dial(address, handshake_seconds)) for address in self.facts.master_addresses]
        furthest = MasterObstacle("unresolved")
        for attempt in asyncio.as_completed(tasks):
            outcome = await attempt
            if isinstance(outcome, _Connection):
                for task in tasks:
                    task.cancel()
                return outcome
            furthest = max(furthest, outcome, key=MasterObstacle.progress)
        return furthest

    async def _dial(self, address: str, handshake_seconds: float) -> _Connection | MasterObstacle:
        try:
            channel = await connect(address, self.port, _ATTEMPT_SECONDS)
        except OSError as problem:
            return MasterObstacle(dial_failure(problem), address)
        try:
            return _Connection(channel, await respond(channel, self.identity, handshake_seconds))
        except BaseException as problem:
            channel.close()
            if isinstance(problem, Refused):
                return MasterObstacle(problem.reason, address, problem.job)
            if isinstance(problem, WireError):
                return MasterObstacle("foreign", address, str(problem))
            raise

    def _enter(self, connection: _Connection) -> Channel | None:
        """None if the master address has led back to this node's own rendezvous."""
        if self.rendezvous and self.rendezvous.id == connection.rendezvous_id:
            connection.channel.close()
            return None
        self.close()
        return connection.channel

    def close(self) -> None:
        """Give up this node's rendezvous, if it has one."""
        if self.rendezvous:
            self.rendezvous.close()
            self.rendezvous = None


def _holder(port: int) -> str:
    """The program that holds a port, by its name only: its arguments may hold secrets."""
    try:
        sockets = [
            sock for sock in psutil.net_connections("tcp") if sock.pid and sock.laddr and sock.laddr.port == port
        ]
        if not sockets:
            return ""
        listening = [sock for sock in sockets if sock.status == psutil.CONN_LISTEN]
        process = psutil.Process((listening or sockets)[0].pid)
        return f"{process.name()} (pid {process.pid}, user {process.username()})"
    except psutil.Error:
        return ""
