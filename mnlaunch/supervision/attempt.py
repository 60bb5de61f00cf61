"""One attempt on one node: preflight, the generated files, and supervision until there is a verdict."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial

from mnlaunch.configs.accelerate import launch_arguments, rank_environment
from mnlaunch.configs.files import as_json, frozen_job, write_configs, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import arithmetic_findings
from mnlaunch.job.load import layout_of
from mnlaunch.job.procs import least_host_memory
from mnlaunch.job.schema import Job
from mnlaunch.planning.faster import faster_layout_findings
from mnlaunch.planning.fit import fit_findings
from mnlaunch.planning.hardware import measured_in
from mnlaunch.preflight.node import Session, preflight_session
from mnlaunch.preflight.rendezvous import Options
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.runtime.signals import Signals
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.agent import Agent
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.control.files import Answer
from mnlaunch.supervision.control.mailbox import Mailbox
from mnlaunch.supervision.coordinator import coordinate
from mnlaunch.supervision.messages import Prepare, Ready, RunAccelerate
from mnlaunch.supervision.restarts import Restarts
from mnlaunch.supervision.spares import Role
from mnlaunch.supervision.storage import RunStorage
from mnlaunch.supervision.verdict import Verdict
from mnlaunch.validation.validate import job_findings


class Attempt:
    """Takes this node through preflight and one launch of its ranks.

    Attributes:
        report: What preflight found. It is empty until preflight has run.
    """

    def __init__(
        self,
        job: Job,
        role: Role,
        storage: RunStorage,
        restarts: Restarts,
        console: Console,
        signals: Signals,
        mailbox: Mailbox,
    ) -> None:
        self.report = PreflightReport([])
        self._job = job
        self._trains = role.trains
        self._placement = role.placement
        self._layout = role.placement.layout
        self._storage = storage
        self._restarts = restarts
        self._console = console
        self._signals = signals
        self._mailbox = mailbox

    async def run(self, options: Options, accelerate: AccelerateProcess) -> Verdict | None:
        """Returns the verdict, or None if the nodes were only to run preflight, and passed."""
        # With other nodes, a refusal waits until they can hear it.
        if self._layout.nodes == 1:
            refusals = await self._refusals()
            if refusals:
                return Verdict("failed", refusals)
        async with preflight_session(self._job, self._placement, options, self._console.say) as session:
            self._signals.hold()
            self.report = session.report
            if not self.report.ok:
                return Verdict("failed", self.report.findings, relayed=session.relayed)
            self._console.announce(self.report.headline())
            if self._placement.is_provisional:
                self._settle_layout()
            if not self._trains:
                return None
            accelerate.start()
            return await self.supervise(session, accelerate)

    def _settle_layout(self) -> None:
        """Takes the other nodes' numbers of ranks from preflight, which has checked that the job divides them."""
        self._layout = layout_of(self._job, self._layout.nodes, self.report.procs_per_node)
        self._placement = replace(self._placement, layout=self._layout, is_provisional=False)
        self._storage.output.layout = self._layout

    async def supervise(self, session: Session, accelerate: AccelerateProcess) -> Verdict:
        """Runs this node's agent, and on node 0 the coordinator, on the connections that preflight left open."""
        agent = Agent(self._placement, session, accelerate, self._storage.logs, self._console, self._mailbox)
        loop = asyncio.get_running_loop()
        self._signals.divert(lambda signum: loop.call_soon_threadsafe(agent.on_signal, signum))
        if self._signals.last:
            agent.on_signal(self._signals.last)
        self._mailbox.on_save = partial(loop.call_soon_threadsafe, agent.request_save)
        try:
            async with asyncio.TaskGroup() as tasks:
                if session.members:  # the coordinator ends once this node hangs up, if not before
                    tasks.create_task(coordinate(session.members, agent.topology, self._job.supervise.stall_timeout))
                return await agent.supervise(partial(self._get_ready, session), partial(self._prepare, session.report))
        finally:
            self._signals.hold()
            self._mailbox.on_save = None
            self._mailbox.answer_saves(Answer(ok=False, text="The ranks ended before that checkpoint was saved."))

    async def _get_ready(self, session: Session) -> Ready:
        await session.checks.aclose()
        refusals = await self._refusals()
        return Ready(str(self._storage.logs.folder), self._restarts.count, refusals, self._storage.claimed)

    async def _refusals(self) -> list[Finding]:
        """The reasons not to start that depend on this node's files, and so must be told to the others."""
        try:
            findings = await self._storage.call(partial(job_findings, self._job))
            errors = [finding for finding in findings if finding.severity == "error"]
            return errors or await self._storage.call(self._storage.output.refusals)
        except Failure as failure:
            return failure.findings

    async def _prepare(self, report: PreflightReport, order: Prepare) -> RunAccelerate:
        self._restarts.count = order.restarts
        if order.continues:
            self._storage.join_started_run()
        return await self._storage.call(partial(self._write_files, report, order.stamp))

    def _write_files(self, report: PreflightReport, stamp: str) -> RunAccelerate:
        """Claims output_dir, and writes what the ranks read. Every node does, since they may not share storage."""
        job = self._job
        node = self._placement.node_rank
        folder = self._storage.output.own
        logs = self._storage.logs
        if node == 0 and not self._storage.claimed:
            self._console.show([*report.findings, *self._warnings(report)])
        self._storage.claim(stamp)

        config = write_configs(job, self._layout, folder)
        write_file(folder / "job.yaml", frozen_job(job))
        write_file(folder / "preflight.json", as_json(report.to_dict()))
        if self._placement.device == "cuda":
            logs.flight_recorder_prefix.parent.mkdir(exist_ok=True)
        master_port = self._placement.master_port
        arguments = launch_arguments(job, self._layout, str(config), node, report.master_addr, master_port)

        if node == 0:
            self._console.announce(f"{job.name}: {self._layout}\nLogs: {logs.folder}")
        else:
            self._console.announce(f"Node {node} is running; node 0 shows progress.")
        # The layout may have shrunk since the fork server began.
        env = rank_environment(job) | dict(report.env)
        if self._layout.has_unequal_nodes:
            env["TORCH_ELASTIC_WORKER_IDENTICAL"] = "0"  # with 1, torchrun would number the ranks as on equal nodes
        return RunAccelerate(arguments, env, str(logs.launcher(node)), self._placement.procs, job.script)

    def _warnings(self, report: PreflightReport) -> list[Finding]:
        """What is doubtful about the job, now that the nodes' number and memory are known."""
        arithmetic = arithmetic_findings(self._job, self._layout.nodes, self._layout.procs_per_node)
        device_bytes = min((node.device_bytes for node in report.nodes if node.device_bytes), default=None)
        host_bytes = least_host_memory([node.memory_bytes for node in report.nodes], self._layout.procs_per_node)
        on_cpus = self._placement.device == "cpu"
        fit = fit_findings(self._job, self._layout, device_bytes, host_bytes, on_cpus)
        faster = []
        with contextlib.suppress(Exception):  # advice on speed is never a reason not to start
            faster = faster_layout_findings(self._job, self._layout, measured_in(report.to_dict()))
        return [*arithmetic, *job_findings(self._job), *fit, *faster]
