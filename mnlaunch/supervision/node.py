"""`mnlaunch run` on one node: attempts, until one finishes or fails in a way that no restart can fix."""

import asyncio
import signal
import time
from collections.abc import Mapping
from datetime import timedelta

from mnlaunch.cluster.gpus import Gpu, visible_gpus
from mnlaunch.cluster.names import host_label
from mnlaunch.cluster.placement import Placement
from mnlaunch.configs.sbatch import SHARED_LOG_VARIABLE
from mnlaunch.findings import Failure
from mnlaunch.job.schema import Job
from mnlaunch.launchers import slurm
from mnlaunch.launchers.local import is_local
from mnlaunch.preflight.rendezvous import Options
from mnlaunch.runtime.forks import ForkServer
from mnlaunch.runtime.processes import wait_until
from mnlaunch.runtime.signals import Signalled, Signals
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.attempt import Attempt
from mnlaunch.supervision.control.files import Answer
from mnlaunch.supervision.control.mailbox import Mailbox
from mnlaunch.supervision.environment import await_gpu_memory, start_fork_server
from mnlaunch.supervision.output_dir import Mode, OutputDir
from mnlaunch.supervision.recorded_console import RecordedConsole
from mnlaunch.supervision.restarts import Rejoining, Restarts
from mnlaunch.supervision.spares import Role, Spares
from mnlaunch.supervision.storage import RunStorage
from mnlaunch.supervision.submission import Submission
from mnlaunch.supervision.verdict import Verdict, as_requested, stopped

_PRINT_SECONDS = 15  # node 0 may still be sending its verdict to a silent node


class Run:
    """One node's part in a job, from its first preflight to its exit status.

    An `Attempt` runs preflight and the ranks once, `Restarts` decides whether another follows, and `RunStorage` keeps
    the records in output_dir.

    Args:
        placement: This node's place as it was started. With spare nodes, an attempt may give it another, but node 0
            always stays node 0.
        timeout: Seconds to wait for missing nodes.
        mode: What to do with results that output_dir already holds.
    """

    def __init__(self, job: Job, placement: Placement, timeout: float, mode: Mode, environ: Mapping[str, str]) -> None:
        self._job = job
        self._placement = placement
        self._timeout = timeout
        self._environ = environ
        self._is_node_0 = placement.node_rank == 0
        self._began = time.monotonic()

        shares_node_0s_log = not self._is_node_0 and environ.get(SHARED_LOG_VARIABLE) == "1"
        self._console = RecordedConsole(repeats_node_0=not shares_node_0s_log)
        self._signals = Signals()
        self._restarts = Restarts(job.supervise.max_restarts, Rejoining(environ, timeout), self._console.announce)

        output = OutputDir(job, placement.layout, placement.node_rank, mode, Submission.of(environ))
        self._storage = RunStorage(output, self._console, host_label(environ))
        self._mailbox = Mailbox(output.path, job.name, placement.node_rank, environ)

    def until_the_end(self) -> int:
        """Runs the job, and returns the exit status. Raises Failure if this node of it is running already."""
        self._storage.refuse_if_running()
        if self._job.supervise.survives_a_node:
            self._restarts.spares = Spares(self._job, self._placement, self._timeout, self._console, self._environ)
        try:
            self._mailbox.open()
            with start_fork_server(self._job, self._placement, self._storage.logs, self._environ) as server:
                verdict = self._make_attempts(server)
        except Signalled:
            receiver = None if self._mailbox.stop else host_label(self._environ)
            verdict = stopped(self._signals.last, receiver, "No rank was running.")
            self._console.show(verdict.findings)
        except Failure:
            self._mailbox.close(Answer(ok=False, text="The run failed."))
            raise
        self._signals.hold()
        if self._mailbox.stop:
            verdict = as_requested(verdict)
        if displaced := self._storage.displacement:
            verdict = Verdict("failed", [displaced])
            self._console.show(verdict.findings)
        try:
            self._end(verdict)
        finally:
            self._console.flush()
        was_evicted = self._restarts.rejoining.enabled and self._signals.last and not verdict.requested
        if was_evicted and verdict.outcome == "failed":
            return 128 + self._signals.last  # an evicted pod that could not save is replaced all the same
        return verdict.exit_status

    def _make_attempts(self, server: ForkServer) -> Verdict:
        """Returns the last attempt's verdict."""
        idle_gpus: list[Gpu] = []
        if self._restarts.possible and self._placement.device == "cuda":
            idle_gpus = visible_gpus(self._environ)
        verdict = None
        while True:
            role = self._next_role(verdict)
            if isinstance(role, Verdict):
                if self._is_node_0:  # one that was cut off must not overwrite the verdict of those that went on
                    self._storage.end_attempt(role, self._restarts.count)
                return role
            if role.resumes:
                self._storage.join_started_run()

            began = time.monotonic()
            attempt = Attempt(
                self._job, role, self._storage, self._restarts, self._console, self._signals, self._mailbox
            )
            verdict = self._run_attempt(attempt, server)
            seconds = time.monotonic() - began
            if verdict and (
                verdict.requested or self._signals.last or not self._restarts.follows(verdict, attempt.report, seconds)
            ):
                return verdict

            self._storage.count_restart()
            self._signals.release()
            await_gpu_memory(idle_gpus, self._environ)

    def _next_role(self, last: Verdict | None) -> Role | Verdict:
        if self._restarts.spares:
            return self._restarts.spares.next_role(self._storage.claimed, last)
        return Role(self._placement)

    def _run_attempt(self, attempt: Attempt, server: ForkServer) -> Verdict | None:
        """Runs the attempt, shows and records its verdict, and ends all its processes."""
        server.revive()
        patient = self._restarts.count > 0 or self._restarts.spares is not None
        local = is_local(self._environ)
        options = Options(self._timeout, local=local, patient=patient, launching=True, fork_server=server)
        with AccelerateProcess(server) as accelerate:
            verdict = asyncio.run(attempt.run(options, accelerate))
            # Before the ranks are ended, which takes seconds on GPUs: srun kills this node once another exits.
            self._console.end_attempt()
            if verdict:
                self._console.show_verdict(verdict)
                self._storage.end_attempt(verdict, self._restarts.count)
        return verdict

    def _end(self, verdict: Verdict) -> None:
        """Tells the spare nodes, output_dir, the user and Slurm how the run ended."""
        spares = self._restarts.spares
        if spares:
            spares.dismiss(verdict)
        try:
            self._storage.end_run(verdict, self._restarts.count)
            if verdict.outcome == "finished":
                self._announce_finish(verdict)
        finally:
            self._console.end_record()
            self._mailbox.close(_answer_to_stop(verdict))
        self._console.flush()
        self._tell_slurm(verdict)

        if not spares:
            self._outlast_node_0(verdict)

    def _outlast_node_0(self, verdict: Verdict) -> None:
        """A scheduler ends every node once one has failed. So node 0 must exit first, and that signal ends this wait.

        Otherwise srun would cut its verdict short, and after `mnlaunch stop` Kubernetes would delete it with its log.
        """
        is_under_srun = not self._console.repeats_node_0
        is_later_pod = self._restarts.rejoining.enabled and not self._is_node_0
        if verdict.requested and verdict.outcome != "finished" and (is_under_srun or is_later_pod):
            wait_until(lambda: self._signals.last == signal.SIGTERM, _PRINT_SECONDS, interval=0.1)
        elif verdict.outcome == "failed" and verdict.relayed and is_under_srun:
            wait_until(lambda: self._signals.last, _PRINT_SECONDS, interval=0.1)

    def _announce_finish(self, verdict: Verdict) -> None:
        steps = f" {verdict.step} steps" if verdict.step else ""
        took = timedelta(seconds=round(time.monotonic() - self._began))
        self._console.announce(f"✓ Finished{steps} in {took}. Output: {self._job.output_dir}", "bold green")

    def _tell_slurm(self, verdict: Verdict) -> None:
        """Cancels a stopped job, or requeues one that is to go on. It does nothing outside Slurm."""
        stop = self._mailbox.stop
        was_stopped_here = self._is_node_0 and verdict.outcome == "stopped"
        if stop and was_stopped_here and slurm.cancel_own(stop.slurm_job, self._environ):
            return
        requeue = verdict.requeue
        if self._restarts.spares:
            if self._is_node_0:
                slurm.note_end(self._environ, verdict.exit_status)
            elif verdict.outcome == "failed" and not verdict.requested:
                requeue = requeue or slurm.first_node_is_down(self._environ)
        if requeue and slurm.requeue(self._environ) and self._is_node_0:
            self._console.say("Requeued: the job resumes when Slurm starts it again.")


def _answer_to_stop(verdict: Verdict) -> Answer:
    """What `mnlaunch stop` is told of the run's end."""
    if verdict.outcome == "finished":
        return Answer(ok=True, text="The run reached its end, and has finished.")
    cause = verdict.findings[0].message.partition("\n")[0] if verdict.findings else ""
    if verdict.outcome == "stopped":
        return Answer(ok=True, text=cause)
    return Answer(ok=False, text=f"The run failed before it could save, and has ended. {cause}")
