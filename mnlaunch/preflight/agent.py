"""Every node's part once it has joined: it does what the coordinator asks, until the report comes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from mnlaunch.cluster.interfaces import source_address
from mnlaunch.findings import Failure
from mnlaunch.preflight import messages, probes, routes
from mnlaunch.preflight.checks.master import Obstacle, blocked
from mnlaunch.preflight.collective import Worker
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import Output, OutputTrial
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.handshake import Refusal
from mnlaunch.runtime.messages import Malformed, Message

_SILENCE_SECONDS = 30  # the coordinator speaks every second
_STORAGE_SECONDS = 15
_REPORT_BYTES = 64 << 20


@dataclass
class Agent:
    facts: Facts
    output: OutputTrial
    worker: Worker | None
    secret: str = field(repr=False)

    async def serve(self, channel: Channel, on_progress: Callable[[str], None]) -> PreflightReport:
        """Raises WireError if the coordinator goes."""
        while True:
            match await channel.receive(Message, _SILENCE_SECONDS, _REPORT_BYTES):
                case messages.Outcome(report):
                    return report
                case Refusal():
                    raise Failure(blocked(self.facts, 0, Obstacle("version", self.facts.master), ""))
                case messages.Status(text):
                    on_progress(text)
                case request:
                    channel.send(await self._answer(request))

    async def _answer(self, request: Message) -> Message:
        match request:
            case messages.Reach(targets):
                return messages.Reached(await self._reach(targets))
            case messages.FindRoutes(peers):
                return messages.RoutesFound([source_address(peer) for peer in peers])
            case messages.Download(target):
                return messages.Downloaded(await probes.download_rate(target, self.secret))
            case messages.WriteMark(name, keep):
                stuck = Output(str(self.output.folder), "the file system does not answer")
                output = await bounded(lambda: self.output.write(name, keep), _STORAGE_SECONDS, stuck)
                return messages.MarkWritten(output)
            case messages.FindMark(name):
                return messages.MarkFound(await bounded(lambda: self.output.sees(name), _STORAGE_SECONDS, False))
            case messages.RemoveMark():
                await self.remove_mark()
                return messages.Acknowledged()
            case messages.StartWorker(interface) if self.worker:
                own = {"node": self.facts.rank, "procs": self.facts.procs, "device": self.facts.device}
                self.worker.start(vars(request) | own | {"env": self.environment(interface)})
                return messages.Acknowledged()
            case messages.PollWorker(seconds) if self.worker:
                return messages.WorkerStatus(await self.worker.look(seconds))
        raise Malformed

    def environment(self, interface: str) -> dict[str, str]:
        """Built here from one of this node's own interfaces: the coordinator cannot set variables."""
        found = routes.by_name(self.facts, [interface])
        return routes.environment(self.facts, found[0]) if found else {}

    async def _reach(self, targets: list[probes.Target]) -> list[str]:
        turns = asyncio.Semaphore(256)

        async def one(target: probes.Target) -> str:
            async with turns:
                return await probes.reach(target, self.secret)

        return await asyncio.gather(*map(one, targets))

    async def remove_mark(self) -> None:
        await bounded(self.output.clean, 5, None)
