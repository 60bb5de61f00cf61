"""`mnlaunch run` on one node: preflight, launch and supervise, and again after a failure that a restart can fix."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.cluster.gpus import Gpu, visible_gpus
from mnlaunch.cluster.limits import usable_cpus
from mnlaunch.cluster.names import host_label
from mnlaunch.cluster.placement import Placement
from mnlaunch.configs.accelerate import launch_arguments, rank_environment
from mnlaunch.configs.files import as_json, frozen_job, write_configs, write_file
from mnlaunch.configs.kubernetes.variables import SUBMISSION
from mnlaunch.configs.sbatch import SHARED_LOG_VARIABLE
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import arithmetic_findings
from mnlaunch.job.schema import Job
from mnlaunch.launchers import slurm
from mnlaunch.launchers.local import is_local
from mnlaunch.planning.fit import fit_findings
from mnlaunch.preflight.node import Session, preflight_session
from mnlaunch.preflight.rendezvous import Options
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.forks import ForkServer
from mnlaunch.runtime.processes import KILL_SECONDS, wait_until
from mnlaunch.runtime.signals import Signalled, Signals
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.agent import Agent
from mnlaunch.supervision.console import Console
from mnlaunch.supervision.coordinator import coordinate
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.messages import Prepare, Ready, RunAccelerate
from mnlaunch.supervision.output_dir import Mode, OutputDir
from mnlaunch.supervision.preload import LAUNCHER_IMPORTS, imports_for
from mnlaunch.supervision.rejoining import Rejoining
from mnlaunch.supervision.restarts import Restarts
from mnlaunch.supervision.spares import Seat, Spares
from mnlaunch.supervision.status import StatusFile, write_verdict
from mnlaunch.supervision.verdict import Verdict, stopped
from mnlaunch.validation.validate import job_findings

T = TypeVar("T")

_LOCK_SECONDS = 5
_PRINT_SECONDS = 15  # node 0 may still be sending its verdict to a silent node
_STORAGE_SECONDS = 60  # the least that a pause of the storage may last, however short the stall time-out
_PRELOAD_SECONDS = 10  # preflight can name storage that does not answer, so it must not be held up for long


def gpu_environment(job: Job, procs: int, logs: Logs, environ: Mapping[str, str]) -> dict[str, str]:
    """NCCL's flight recorder, and cores for an offloaded optimizer. A variable that the user set is left alone."""
    env = {
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": str(logs.flight_recorder_prefix),
    }
    if job.parallel.offload != "none":  # torchrun would give each rank one thread
        env["OMP_NUM_THREADS"] = str(max(usable_cpus() // procs, 1))
    return {name: value for name, value in env.items() if name not in environ and name not in job.env}


def await_gpu_memory(idle: Sequence[Gpu], environ: Mapping[str, str]) -> None:
    """Until the ended ranks' memory is free again, which preflight would otherwise blame on another program."""
    allowed = {gpu.uuid: (gpu.used_bytes or 0) + (gpu.total_bytes or 0) // 50 for gpu in idle}

    def is_free() -> bool:
        return all((gpu.used_bytes or 0) <= allowed[gpu.uuid] for gpu in visible_gpus(environ) if gpu.uuid in allowed)

    if idle:
        wait_until(is_free, KILL_SECONDS, interval=0.5)


class Run:
    def __init__(self, job: Job, placement: Placement, timeout: float, mode: Mode, environ: Mapping[str, str]) -> None:
        self._job, self._placement, self._timeout, self._environ = job, placement, timeout, environ
        self._node, self._layout = placement.node_rank, placement.layout
        # A requeued job gets its first command line again, and must not start afresh a second time.
        requeued = mode == "overwrite" and environ.get("SLURM_RESTART_COUNT", "0") != "0"
        submission = environ.get(SUBMISSION, "")
        self._output = OutputDir(job, self._layout, self._node, "safe" if requeued else mode, submission)
        self._console = Console(repeats_node_0=self._node == 0 or environ.get(SHARED_LOG_VARIABLE) != "1")
        self._signals = Signals()
        self._restarts = Restarts(job.supervise.max_restarts, Rejoining(environ, timeout), self._console.announce)
        self._claimed, self._report = False, PreflightReport([])
        self._began = time.monotonic()
        self._status: StatusFile | None = None

    def until_the_end(self) -> int:
        """Returns the exit status."""
        if running := asyncio.run(bounded(self._output.running_here, _LOCK_SECONDS, None)):
            raise Failure(running)
        if self._job.supervise.survives_a_node:
            self._restarts.spares = Spares(self._job, self._placement, self._timeout, self._console, self._environ)
        try:
            with self._start_server() as server:
                verdict = self._attempts(server)
        except Signalled:
            verdict = stopped(self._signals.last, host_label(self._environ), "No rank was running.")
            self._console.show(verdict.findings)
        try:
            if self._restarts.spares:
                self._restarts.spares.dismiss(verdict)
            if self._node == 0 and not self._claimed and verdict.outcome == "failed":
                self._record_failed_start(verdict)
            if self._status:
                self._status.end(verdict.outcome, _STORAGE_SECONDS)
            if verdict.outcome == "finished":
                if self._claimed:
                    asyncio.run(self._on_storage(partial(self._output.record, finished=True)))
                steps = f" {verdict.step} steps" if verdict.step else ""
                took = timedelta(seconds=round(time.monotonic() - self._began))
                self._console.announce(f"✓ Finished{steps} in {took}. Output: {self._job.output_dir}", "bold green")
            self._console.flush()
            if self._restarts.spares and self._node == 0:
                slurm.note_end(self._environ, verdict.exit_status)
            elif self._restarts.spares and verdict.outcome == "failed" and slurm.first_node_is_down(self._environ):
                verdict = replace(verdict, requeue=True)
            if verdict.requeue and slurm.requeue(self._environ) and self._node == 0:
                self._console.say("Requeued: the job resumes when Slurm starts it again.")
            if verdict.outcome == "failed" and verdict.relayed and not self._console.repeats_node_0:
                self._let_node_0_print()
        finally:
            self._console.flush()
        if self._restarts.rejoining.enabled and self._signals.last and verdict.outcome == "failed":
            return 128 + self._signals.last  # an evicted pod that could not save is replaced all the same
        return verdict.exit_status

    def _let_node_0_print(self) -> None:
        """srun kills every task once one has failed. So node 0 must exit first, and that ends this wait."""
        if not self._restarts.spares:
            wait_until(lambda: self._signals.last, _PRINT_SECONDS, interval=0.1)

    def _start_server(self) -> ForkServer:
        """Libraries read variables as they are imported, so the server gets all of the ranks' that are known by now."""
        job, procs = self._job, self._layout.procs_per_node
        env = {**self._environ, **rank_environment(job, self._layout)}
        if self._placement.device == "cuda":
            env |= gpu_environment(job, procs, self._output.logs, self._environ)
        env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking whether there is a GPU initialises CUDA
        if procs > 1:
            env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would

        def from_storage() -> tuple[list[str], dict[str, str]]:
            return imports_for(job, env), compile_cache_environment(env)

        imports, caches = asyncio.run(bounded(from_storage, _PRELOAD_SECONDS, (list(LAUNCHER_IMPORTS), {})))
        return ForkServer(imports, env | caches)

    def _attempts(self, server: ForkServer) -> Verdict:
        restarts, spares = self._restarts, self._restarts.spares
        idle_gpus = visible_gpus(self._environ) if restarts.possible and self._placement.device == "cuda" else []
        verdict = None
        while True:
            seat = spares.next_seat(self._claimed, verdict) if spares else Seat(self._placement)
            if isinstance(seat, Verdict):
                if self._node == 0:  # one that was cut off must not overwrite the verdict of those that went on
                    self._keep(seat)
                return seat
            self._take(seat)
            began = time.monotonic()
            server.revive()
            with AccelerateProcess(server) as accelerate:
                verdict = asyncio.run(self._attempt(accelerate, seat.trains))
                # Before the ranks are ended, which takes seconds on GPUs: srun kills this node once another exits.
                self._console.end_attempt()
                if verdict:
                    self._console.show_verdict(verdict)
                    self._keep(verdict)
            seconds = time.monotonic() - began
            if verdict and (self._signals.last or not restarts.follows(verdict, self._report, seconds)):
                return verdict
            if self._status:
                self._status.record.restarts += 1
            self._signals.release()
            await_gpu_memory(idle_gpus, self._environ)

    def _take(self, seat: Seat) -> None:
        self._placement, self._node, self._layout = seat.placement, seat.placement.node_rank, seat.placement.layout
        if seat.resumes and not self._claimed and self._output.mode == "overwrite":
            self._output.mode = "safe"

    def _keep(self, verdict: Verdict) -> None:
        def write() -> None:
            self._output.end_attempt(trained=verdict.outcome == "finished" or verdict.step is not None)
            write_verdict(self._output.own, verdict, self._restarts.count)

        if self._claimed:
            with contextlib.suppress(Failure):  # a full or dead disk may be the very cause
                asyncio.run(bounded(write, _STORAGE_SECONDS, None))

    def _record_failed_start(self, verdict: Verdict) -> None:
        """Or `status` would go on showing the last run, or waiting for the first."""

        def write() -> None:
            if not self._output.refusals("safe"):  # it holds no other run's verdict
                write_verdict(self._output.own, verdict, self._restarts.count)
                self._start_status(afresh=False)

        with contextlib.suppress(Failure):
            asyncio.run(bounded(write, _LOCK_SECONDS, None))

    def _start_status(self, afresh: bool) -> None:
        self._status = StatusFile(self._output.own, self._job.name, self._began, afresh, lambda: self._console.position)

    async def _on_storage(self, call: Callable[[], T]) -> T:
        """In a thread, so that heartbeats and signals go on while the storage pauses. Raises Failure in the end."""
        seconds = max(self._job.supervise.stall_timeout, _STORAGE_SECONDS)
        message = f"The file system has not answered for {seconds:.0f} s."
        fix = "check that node's mounts. If they are only slow, raise supervise.stall_timeout."
        host = host_label(self._environ)
        stuck = Failure(Finding("path-missing", message, fix, nodes=(host,), file=self._job.output_dir))
        result = await bounded(call, seconds, stuck)
        if isinstance(result, Failure):
            raise result
        return result

    async def _refusals(self) -> list[Finding]:
        """What depends on this node's files, and so must be told to the others."""
        try:
            findings = await self._on_storage(partial(job_findings, self._job))
            errors = [finding for finding in findings if finding.severity == "error"]
            return errors or await self._on_storage(self._output.refusals)
        except Failure as failure:
            return failure.findings

    async def _attempt(self, accelerate: AccelerateProcess, trains: bool = True) -> Verdict | None:
        """None where the nodes were only to run preflight, and passed."""
        # With other nodes, a refusal waits until they can hear it.
        if self._layout.nodes == 1 and (refusals := await self._refusals()):
            return Verdict("failed", refusals)
        local, patient = is_local(self._environ), self._restarts.count > 0 or self._restarts.spares is not None
        options = Options(self._timeout, local=local, patient=patient, launching=True, fork_server=accelerate.server)
        async with preflight_session(self._job, self._placement, options, self._console.say) as session:
            self._signals.hold()
            report = self._report = session.report
            if not report.ok:
                return Verdict("failed", report.findings, relayed=session.relayed)
            self._console.announce(report.headline())
            if not trains:
                return None
            accelerate.start()
            return await self._supervise(session, accelerate)

    def _warnings(self, report: PreflightReport) -> list[Finding]:
        sizes = [node.device_bytes for node in report.nodes if node.device_bytes]
        arithmetic = arithmetic_findings(self._job, self._layout.nodes, self._layout.procs_per_node)
        host_bytes = min(node.memory_bytes for node in report.nodes)
        on_cpus = self._placement.device == "cpu"
        fit = fit_findings(self._job, self._layout, min(sizes, default=None), host_bytes, on_cpus)
        return [*arithmetic, *job_findings(self._job), *fit]

    async def _supervise(self, session: Session, accelerate: AccelerateProcess) -> Verdict:
        agent = Agent(self._placement, session, accelerate, self._output.logs, self._console)
        loop = asyncio.get_running_loop()
        self._signals.divert(lambda signum: loop.call_soon_threadsafe(agent.on_signal, signum))
        if self._signals.last:
            agent.on_signal(self._signals.last)
        try:
            async with asyncio.TaskGroup() as tasks:
                if session.members:  # it ends once this node hangs up, if not before
                    tasks.create_task(coordinate(session.members, agent.topology, self._job.supervise.stall_timeout))
                return await agent.supervise(partial(self._get_ready, session), partial(self._prepare, session.report))
        finally:
            self._signals.hold()

    async def _get_ready(self, session: Session) -> Ready:
        await session.checks.aclose()
        return Ready(str(self._output.logs.folder), self._restarts.count, await self._refusals())

    async def _prepare(self, report: PreflightReport, order: Prepare) -> RunAccelerate:
        self._restarts.count = order.restarts
        return await self._on_storage(partial(self._write_files, report, order.stamp))

    def _write_files(self, report: PreflightReport, stamp: str) -> RunAccelerate:
        """Claim output_dir, and write what the ranks read. Every node does, since they may not share storage."""
        job, logs, say = self._job, self._output.logs, self._console.announce
        if self._node == 0 and not self._claimed:
            self._console.show([*report.findings, *self._warnings(report)])
        afresh = self._output.mode == "overwrite"
        if aside := self._output.claim(stamp):
            say(f"--overwrite: the earlier results are now in {aside}")
        if self._node == 0 and not self._claimed:
            self._start_status(afresh)
        self._claimed = True
        config = write_configs(job, self._layout, self._output.own)
        write_file(self._output.own / "job.yaml", frozen_job(job))
        write_file(self._output.own / "preflight.json", as_json(report.to_dict()))
        if self._placement.device == "cuda":
            logs.flight_recorder_prefix.parent.mkdir(exist_ok=True)
        master = report.master_addr, self._placement.master_port
        arguments = launch_arguments(job, self._layout, str(config), self._node, *master)
        if self._node == 0:
            say(f"{job.name}: {self._layout}\nLogs: {logs.folder}")
        else:
            say(f"Node {self._node} is running; node 0 shows progress.")
        log = str(logs.launcher(self._node))
        # The layout may have shrunk since the server began.
        env = rank_environment(job, self._layout) | dict(report.env)
        return RunAccelerate(arguments, env, log, self._layout.procs_per_node, job.script)
