"""What the cluster says about a job's pods, as findings. It does no I/O."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from mnlaunch.configs.kubernetes.names import CONTAINER
from mnlaunch.findings import Finding
from mnlaunch.job.secrets import redact
from mnlaunch.launchers.kubernetes.objects import Cause, ClusterEvent, ContainerState, Object

_PULLING = {"ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed"}
_NEVER_PULLED = {"InvalidImageName", "ErrImageNeverPull"}
_STARTING = {"", "ContainerCreating", "PodInitializing"}
_SET_UP_EVENTS = {"FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"}
_NO_COMMAND = (126, 127, 128)  # the exit statuses of a container that cannot run its command
_SIGKILL_STATUS = 137
_SIGTERM_STATUS = 143
_REBOOT_STATUS = 255
_STOPPED_STATUSES = (130, 138)  # after SIGINT and SIGUSR1
_PODS_NAMED = 8
_OVERDUE = timedelta(seconds=30)  # a live node kills a pod at the end of its grace period, and says so at once

_SCHEDULE_FIX = "wait for room, or compare the GPUs, memory, node_selector and claims with `kubectl describe nodes`."
_PULL_FIX = "check kubernetes.image, and set kubernetes.pull_secret for a private registry."
_START_FIX = "check that the job's Secrets and claims exist in its namespace."
_CREATE_FIX = "check the namespace's quota, service account and Pod Security level. kubernetes.rdma needs IPC_LOCK."


@dataclass(frozen=True)
class PodObstacle:
    """A reason why a pod is not running."""

    finding: Finding
    lasting: bool = False  # no wait will remove it


def label(pod: Object) -> str:
    """The pod's name, with its node's once it has one."""
    return "@".join(filter(None, [pod.metadata.name, pod.spec.node_name]))


def index(pod: Object) -> str:
    """The pod's node rank, as text."""
    return pod.metadata.annotations.get("batch.kubernetes.io/job-completion-index", "")


def has_ended(pod: Object) -> bool:
    """Whether the pod has succeeded or failed."""
    return pod.status.phase in ("Succeeded", "Failed")


def has_started(pod: Object) -> bool:
    """Whether mnlaunch's container runs or has run, and so has a log."""
    return bool(state(pod).running or state(pod).terminated)


def is_stranded(pod: Object, now: datetime) -> bool:
    """Whether the pod was deleted, and its node has not confirmed its end in time, as a dead node never does."""
    deadline = pod.metadata.deletion_timestamp
    return deadline is not None and now > deadline + _OVERDUE and not has_ended(pod)


def state(pod: Object) -> ContainerState:
    """The state of mnlaunch's container in the pod."""
    for container in pod.status.container_statuses:
        if container.name == CONTAINER:
            return container.state
    return ContainerState()


def obstacles(pods: Sequence[Object], events: Sequence[ClusterEvent], short_jobs: Collection[str]) -> list[PodObstacle]:
    """Why pods are not running, each reason once. `short_jobs` are the uids of Jobs that lack pods."""
    holders: dict[PodObstacle, list[str]] = defaultdict(list)
    for pod in pods:
        if pod.status.phase == "Pending" and not pod.metadata.deletion_timestamp:
            for obstacle in dict.fromkeys(_of_pod(pod, events)):
                holders[obstacle].append(label(pod))
    found = []
    for obstacle, names in holders.items():
        finding = replace(obstacle.finding, nodes=tuple(names[:_PODS_NAMED]))
        found.append(replace(obstacle, finding=finding))

    refusals = [event for event in events if event.reason == "FailedCreate" and event.involved_object.uid in short_jobs]
    if refusals:
        reason = re.sub(r'^Error creating: (pods "[^"]*" )?', "", refusals[-1].message)  # each try has another name
        message = f"The cluster does not create a pod: {reason.removeprefix('is ')}"
        found.append(PodObstacle(Finding("pod-not-started", message, _CREATE_FIX, "warning")))
    return found


def _of_pod(pod: Object, events: Sequence[ClusterEvent]) -> Iterator[PodObstacle]:
    unscheduled = pod.condition("PodScheduled", status="False")
    if unscheduled and unscheduled.reason != "SchedulingGated":
        message = f"No node takes it: {unscheduled.message}"
        yield PodObstacle(Finding("pod-unschedulable", message, _SCHEDULE_FIX, "warning"))
    for container in [*pod.status.init_container_statuses, *pod.status.container_statuses]:
        waiting = container.state.waiting or Cause()
        message = f"{waiting.reason}: {waiting.message}"
        if waiting.reason in _PULLING | _NEVER_PULLED:
            finding = Finding("image-pull-failed", message, _PULL_FIX, "warning")
            yield PodObstacle(finding, lasting=waiting.reason in _NEVER_PULLED)
        elif waiting.reason not in _STARTING:
            yield PodObstacle(Finding("pod-not-started", message, _START_FIX, "warning"))
    for event in events:
        if event.involved_object.uid == pod.metadata.uid and event.reason in _SET_UP_EVENTS:
            yield PodObstacle(Finding("pod-not-started", f"{event.reason}: {event.message}", _START_FIX, "warning"))


def disruption(pod: Object) -> Finding | None:
    """The warning about a pod that is being taken away or was killed. None for any other pod."""
    end = state(pod).terminated
    if target := pod.condition("DisruptionTarget"):
        what = f"is being evicted. {target.reason}: {target.message}"
    elif end and end.exit_code == _SIGKILL_STATUS:
        what = f"was killed ({end.reason or 'SIGKILL'})."
    elif end and end.exit_code == _REBOOT_STATUS:
        what = "ended without a known status, as when its node reboots."
    elif pod.status.phase == "Failed" and pod.status.reason:
        what = f"was lost. {pod.status.reason}: {pod.status.message}"
    elif pod.metadata.deletion_timestamp and not has_ended(pod):
        what = "is being deleted."
    else:
        return None
    fix = "raise kubernetes.memory." if end and end.reason == "OOMKilled" else ""
    return Finding("pod-disrupted", f"Pod {index(pod)} {what}", fix, "warning", (label(pod),))


def job_failure(title: str, cause: str, pods: Sequence[Object], log_folder: str) -> tuple[Finding, int]:
    """The error for a failed job, and its exit status.

    Args:
        title: The job's kind and name.
        cause: The controller's words, which may name the pod that it went by.
    """
    message = f"{title} failed. {cause}"
    fix = f"see `mnlaunch explain` on {log_folder}, in the job's volume."
    failed = [pod for pod in pods if _end_of(pod).exit_code]
    if not failed:
        return Finding("job-failed", message, fix), 1

    def blame_order(pod: Object) -> tuple[bool, bool]:
        # Once one pod has failed, the controller ends the others with SIGTERM.
        return pod.metadata.name not in cause, _end_of(pod).exit_code == _SIGTERM_STATUS

    pod = min(failed, key=blame_order)
    end = _end_of(pod)
    message += f"\nPod {index(pod)} exited with status {end.exit_code} ({end.reason or 'Error'})."
    last_words = redact(end.message).strip().splitlines()[-12:]
    if end.exit_code in _STOPPED_STATUSES:
        fix = "none, if it was ended with `mnlaunch stop`. Submit it again, and it resumes."
    if end.exit_code in _NO_COMMAND:
        fix = "check that kubernetes.image has mnlaunch on its PATH."
    return Finding("job-failed", "\n  ".join([message, *last_words]), fix, nodes=(label(pod),)), end.exit_code


def _end_of(pod: Object) -> Cause:
    """How mnlaunch's container ended. While it has not, the exit code is 0."""
    return state(pod).terminated or Cause()
