"""Every node's part once it has joined: it does what the coordinator asks, until the report comes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from mnlaunch.cluster.interfaces import source_address
from mnlaunch.findings import Failure
from mnlaunch.preflight import messages, probes, routes
from mnlaunch.preflight.checks.master import other_version
from mnlaunch.preflight.collective import Worker
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import Output, OutputTrial
from mnlaunch.preflight.worker_messages import ForkRanks
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.handshake import Refusal
from mnlaunch.runtime.messages import Malformed, Message

_SILENCE_SECONDS = 30  # the coordinator speaks every second
_STORAGE_SECONDS = 15
_CLEANUP_SECONDS = 5
_REPORT_BYTES = 64 << 20
_CONCURRENT_PROBES = 256


@dataclass
class PreflightAgent:
    """Answers the coordinator's requests on one node. The coordinator's own node has one too."""

    facts: Facts
    output: OutputTrial
    worker: Worker | None
    secret: str = field(repr=False)

    async def serve(self, channel: Channel, on_progress: Callable[[str], None]) -> PreflightReport:
        """Answer requests until the report comes, and return it. Raises WireError if the coordinator goes."""
        while True:
            match await channel.receive(Message, _SILENCE_SECONDS, _REPORT_BYTES):
                case messages.Outcome(report):
                    return report
                case Refusal():
                    raise Failure(other_version(self.facts, self.facts.master))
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
                hung = Output(str(self.output.folder), "the file system does not answer", code="storage-hung")
                output = await bounded(lambda: self.output.write(name, keep), _STORAGE_SECONDS, hung)
                return messages.MarkWritten(output)
            case messages.FindMark(name):
                found = await bounded(lambda: self.output.sees(name), _STORAGE_SECONDS, False)
                return messages.MarkFound(found)
            case messages.RemoveMark():
                await self.remove_marker()
                return messages.Acknowledged()
            case messages.StartWorker() if self.worker:
                self.worker.start(self._order_for_worker(request))
                return messages.Acknowledged()
            case messages.PollWorker(seconds) if self.worker:
                return messages.WorkerStatus(await self.worker.poll(seconds))
        raise Malformed

    def _order_for_worker(self, request: messages.StartWorker) -> ForkRanks:
        return ForkRanks(
            first_rank=request.first_rank,
            procs=self.facts.procs,
            world_size=request.world,
            device=self.facts.device,
            store_address=request.address,
            store_port=request.port,
            groups=request.groups,
            gloo_beside_nccl=self.facts.gloo_beside_nccl,
            env=self.environment(request.interface),
        )

    def environment(self, interface: str) -> dict[str, str]:
        """The variables that select this interface. They are built here, so that the coordinator can set no others."""
        found = routes.by_name(self.facts, [interface])
        if not found:
            return {}
        return routes.environment(self.facts, found[0])

    async def _reach(self, targets: list[probes.ProbeTarget]) -> list[str]:
        turns = asyncio.Semaphore(_CONCURRENT_PROBES)

        async def reach_in_turn(target: probes.ProbeTarget) -> str:
            async with turns:
                return await probes.reach(target, self.secret)

        return await asyncio.gather(*map(reach_in_turn, targets))

    async def remove_marker(self) -> None:
        """Leave output_dir as it was before preflight."""
        await bounded(self.output.clean, _CLEANUP_SECONDS, None)
