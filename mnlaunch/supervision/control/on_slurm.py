"""Takes an order to a job on Slurm: cancels it in the queue, and reaches its nodes with srun where files do not."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.job.schema import Job
from mnlaunch.launchers import slurm
from mnlaunch.launchers.slurm_queue import QueuedJob, SlurmQueue
from mnlaunch.runtime.processes import wait_until
from mnlaunch.supervision.control import reading
from mnlaunch.supervision.control.nodes import Node, on_storage
from mnlaunch.supervision.control.orders import Order, Output, Unreachable, carry_out, relay, relay_arguments

_START_SECONDS = 60  # from a job's start until its run shows
_CLEAN_UP_SECONDS = 90
_ASK_SECONDS = 2


def deliver(order: Order, job: Job, nodes: Sequence[Node], environ: Mapping[str, str], output: Output) -> bool:
    """Returns whether `mnlaunch submit` has the job in Slurm's queue, and the order has been carried out.

    Args:
        nodes: Those that this machine sees running in output_dir.
    """
    queue = SlurmQueue(job, environ)
    submitted, by_hand = queue.find(order.folder)
    if by_hand and not (submitted or nodes) and order.action != "logs":
        raise Failure(_cannot_tell(by_hand))
    if order.stops:
        for other in by_hand:
            if other.is_pending:
                output.note(f"Slurm job {other.id}, of the same name, was queued with sbatch, and stays in the queue.")
    if not submitted:
        return False
    route = _SlurmRoute(order, queue, nodes, output)
    if order.stops:
        route.stop(submitted)
        return True
    first = min(submitted, key=lambda queued: queued.is_pending)
    return route.save(first) if order.action == "save" else route.show_log(first)


def _cannot_tell(jobs: Sequence[QueuedJob]) -> Finding:
    ids = [queued.id for queued in jobs]
    message = (
        f"No run of this job shows in its output_dir. Slurm job {listed(ids)} has its name, but was queued with "
        "sbatch, whose arguments may have made it another job."
    )
    return Finding("not-running", message, f"if it is this job, `scancel {ids[0]}` cancels it.")


class _SlurmRoute:
    """Carries out one order on the jobs that were found."""

    def __init__(self, order: Order, queue: SlurmQueue, nodes: Sequence[Node], output: Output) -> None:
        self._order = order
        self._queue = queue
        self._nodes = nodes
        self._output = output

    def stop(self, jobs: Sequence[QueuedJob]) -> None:
        """Those that wait go first, or one would start as soon as the running one ends."""
        for queued in sorted(jobs, key=lambda queued: not queued.is_pending):
            # It may have started since it was listed.
            if queued.is_pending and self._queue.cancel(queued, only_pending=True):
                self._output.result(f"Cancelled Slurm job {queued.id}, which was queued.")
                continue
            self._queue.forbid_requeue(queued)
            self._stop_run(queued)
            self._nodes = []
            self._queue.cancel(queued)
            self._await_end(queued)
            self._output.result(f"Slurm job {queued.id} is cancelled, and will not be requeued.")
        carry_out(self._order, self._nodes, self._output)  # a run that was started in another way

    def _await_end(self, queued: QueuedJob) -> None:
        wait_until(lambda: self._queue.refreshed(queued) is None, _CLEAN_UP_SECONDS, interval=0.5)

    def _stop_run(self, queued: QueuedJob) -> None:
        """Returns once the run has ended, or there is none. Raises Failure rather than cancel it with steps unsaved."""
        order = self._order.changed(slurm_job=queued.id)
        if order.action == "stop-now":
            with contextlib.suppress(Failure):  # Slurm ends what does not answer
                if not carry_out(order, self._nodes, self._output):
                    self._relay(order, queued, queued.nodes[:1])
            return
        try:
            if carry_out(order, self._nodes, self._output) or self._relay(order, queued, queued.nodes[:1]):
                return
        except Unreachable as failure:
            self._output.note(failure.findings[0].message)
        if self._queue.signal_tasks(queued):
            self._output.note("No run answers in output_dir, so the job's tasks were sent SIGUSR1, to save and stop.")
            if not wait_until(lambda: not self._queue.is_running(queued), order.timeout, _ASK_SECONDS):
                message = f"Slurm job {queued.id} has not ended in {order.timeout:g} s."
                raise Failure(Finding("run-unresponsive", message, "`mnlaunch stop --now` cancels it."))

    def save(self, queued: QueuedJob) -> bool:
        if carry_out(self._order, self._nodes, self._output) or self._relay(self._order, queued, queued.nodes[:1]):
            return True
        doing = "is waiting in the queue" if queued.is_pending else "has not begun to train"
        raise Failure(Finding("not-saved", f"Slurm job {queued.id} {doing}, so it has nothing new to save."))

    def show_log(self, queued: QueuedJob) -> bool:
        order = self._order
        if queued.is_pending:
            self._output.note(f"Slurm job {queued.id} is waiting in the queue.")
        if order.rank is None:
            path = self._queue.log_of(queued)
            if path and (reading.has_log(path, is_ours=True) or (order.follow and not self._nodes)):
                goes_on = self._queue.watch(queued) if order.follow else lambda: False
                if reading.show_log(path, goes_on, self._output.result):
                    return True
        if self._nodes and carry_out(order, self._nodes, self._output):
            return True
        if order.follow:
            queued = self._await_start(queued)
            order = order.changed(patience=_START_SECONDS)
        return self._relay(order, queued, queued.nodes[:1] if order.rank is None else queued.nodes)

    def _await_start(self, queued: QueuedJob) -> QueuedJob:
        while queued.is_pending and (now := self._queue.refreshed(queued)):
            queued = now
            time.sleep(_ASK_SECONDS if queued.is_pending else 0)
        return queued

    def _relay(self, order: Order, queued: QueuedJob, hosts: Sequence[str]) -> bool:
        """Tries the job's nodes in turn, with a step beside its own."""
        for host in hosts:
            command = self._queue.command_on(queued, host, relay_arguments(order))
            if relay(command, host, self._queue.environ, self._output):
                return True
        return False


def show_last_batch_log(job: Job, output: Output) -> bool:
    """Shows the newest log of a Slurm job with this name, for one that has ended and left none in output_dir."""
    logs = on_storage(Path.cwd(), lambda: [path for path in slurm.earlier_logs(job) if _is_ours(path)])
    if not logs:
        return False
    output.note(f"output_dir has no log. This is {logs[-1]}, the newest of a Slurm job with this name.")
    return reading.show_log(logs[-1], lambda: False, output.result)


def _is_ours(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()
