"""Takes an order to a job on Kubernetes: into pod 0 with `kubectl exec`, or else by deleting the job."""

import time
from collections.abc import Callable, Mapping, Sequence

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.schema import Job
from mnlaunch.launchers.base import OUTAGE_SECONDS
from mnlaunch.launchers.kubernetes import pods
from mnlaunch.launchers.kubernetes.applied import AppliedJob
from mnlaunch.launchers.kubernetes.kubectl import KubectlError
from mnlaunch.launchers.kubernetes.logs import LogStream
from mnlaunch.launchers.kubernetes.objects import Object
from mnlaunch.runtime.processes import wait_until
from mnlaunch.supervision.control.nodes import Node
from mnlaunch.supervision.control.orders import Order, Output, Unreachable, carry_out, relay, relay_arguments

_START_SECONDS = 10  # from a container's start until its run shows
_CONTROLLER_SECONDS = 45  # for the job's controller to note that its pods have stopped


def deliver(order: Order, job: Job, nodes: Sequence[Node], environ: Mapping[str, str], output: Output) -> bool:
    """Returns whether the cluster has the job, and the order has been carried out.

    Args:
        nodes: Those that this machine sees running in output_dir.
    """
    try:
        applied = AppliedJob.find(job, environ)
        if applied is None:
            return False
        route = _KubernetesRoute(order.changed(output_dir=applied.output_dir), applied, output)
        if order.action == "logs":
            return route.show_console() if order.rank is None else route.show_rank_log()
        if applied.is_over():
            return False

        def ask() -> bool:
            return carry_out(order, nodes, output) or route.relay(applied.running_pods()[:1])

        return route.stop(ask) if order.stops else route.save(ask)
    except KubectlError as problem:
        message = f"Kubernetes could not be asked about the job:\n{problem}"
        raise Failure(Finding("scheduler-unreachable", message, "check your context and your access.")) from None


class _KubernetesRoute:
    """Carries out one order, whose output_dir is the pods' path."""

    def __init__(self, order: Order, applied: AppliedJob, output: Output) -> None:
        self._order = order
        self._applied = applied
        self._output = output

    def relay(self, candidates: Sequence[Object]) -> bool:
        """Tries these pods in turn."""
        arguments = relay_arguments(self._order.changed(patience=_START_SECONDS))
        for pod in candidates:
            command = self._applied.command_in(pod, arguments)
            if relay(command, pods.label(pod), self._applied.kubectl.environ, self._output):
                return True
        return False

    def save(self, ask: Callable[[], bool]) -> bool:
        if not ask():
            raise Failure(Finding("not-saved", f"{self._applied} has not begun to train, so it has nothing to save."))
        return True

    def stop(self, ask: Callable[[], bool]) -> bool:
        """A run that is asked to stop fails its Job, whose pods and their logs stay. Any other job is deleted."""
        applied = self._applied
        is_urgent = self._order.action == "stop-now"
        try:
            was_asked = ask()
        except Failure as failure:
            if not is_urgent and not isinstance(failure, Unreachable):
                raise
            self._output.note(failure.findings[0].message)
            was_asked = False
        if (
            was_asked
            and applied.has_our_failure_policy
            and wait_until(applied.has_ended, _CONTROLLER_SECONDS, interval=0.5)
        ):
            self._output.result(f"{applied} has ended, and its pods will not be replaced.")
            return True

        saves = bool(applied.running_pods()) and not (was_asked or is_urgent)
        if saves:
            self._output.note(f"Deleting {applied}. Its pods save within their grace period, and stop.")
        applied.delete(at_once=is_urgent)
        if not wait_until(applied.has_ended, self._order.timeout, interval=1):
            message = f"{applied} is deleted, but its pods have not ended in {self._order.timeout:g} s."
            raise Failure(Finding("run-unresponsive", message, "see whether their nodes are up."))
        self._output.result(f"Deleted {applied}. Its output_dir is untouched.")
        return True

    def show_console(self) -> bool:
        """Shows pod 0's log, and that of any pod that replaces it."""
        applied = self._applied
        stream = LogStream(applied.kubectl)
        try:
            if self._order.follow:
                self._follow(stream)
            else:
                for pod in applied.first_pods():
                    stream.show_so_far(pod.metadata.name)
        finally:
            stream.close()
        if not stream.pod and not applied.is_over():
            raise Failure(Finding("log-missing", f"Pod 0 of {applied} has not started.", "--follow waits for it."))
        return bool(stream.pod)

    def _follow(self, stream: LogStream) -> None:
        applied = self._applied
        began = answered = time.monotonic()
        is_over = False
        if not applied.first_pods() and not applied.is_over():
            self._output.note(f"Waiting for pod 0 of {applied} to start.")
        while not is_over:
            try:
                is_over = applied.is_over()
                stream.show_node_0(applied.pods(), to_the_end=is_over)
                answered = time.monotonic()
            except KubectlError:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
                is_over = False
            time.sleep(0 if is_over else min(0.5 + (time.monotonic() - began) / 60, 10))

    def show_rank_log(self) -> bool:
        """It lies in the job's volume, which only a running pod can read for us."""
        applied = self._applied
        while self._order.follow and not applied.running_pods() and not applied.is_over():
            time.sleep(2)
        running = applied.running_pods()
        if not running:
            self._output.note(f"No pod of {applied} runs. The ranks' logs are in {applied.output_dir}/mnlaunch/logs.")
        return self.relay(running)
