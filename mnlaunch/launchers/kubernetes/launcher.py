"""Applies a job's manifests, and follows the job to its end."""

import json
import secrets
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import typer

from mnlaunch.configs.kubernetes.manifests import Manifests, as_manifest_text
from mnlaunch.configs.kubernetes.names import MANAGER_LABEL, SECRET_KEY, labels, object_name, secret_name, selector
from mnlaunch.configs.kubernetes.patching import Fields, patched, section
from mnlaunch.configs.kubernetes.workloads import pod_count
from mnlaunch.findings import Failure, Finding, printable, show
from mnlaunch.job.schema import Job
from mnlaunch.launchers.base import OUTAGE_SECONDS, Launcher, NodeCommand
from mnlaunch.launchers.kubernetes import pods
from mnlaunch.launchers.kubernetes.applied import OWNER_ANNOTATION, SUCCEEDED, is_over
from mnlaunch.launchers.kubernetes.kubectl import Kubectl, KubectlError
from mnlaunch.launchers.kubernetes.logs import LogStream
from mnlaunch.launchers.kubernetes.objects import ClusterEvent, ClusterEvents, Object, Objects
from mnlaunch.launchers.kubernetes.pods import PodObstacle
from mnlaunch.planning.fit import checkpoint_bytes
from mnlaunch.runtime.processes import wait_until

_CONTROLLER_SECONDS = 15  # for a job's controller to act on a pod's removal


@dataclass(frozen=True)
class JobSnapshot:
    """One look at a job in the cluster."""

    workload: Object | None  # the Job, JobSet or other object that owns the pods. None once it is deleted
    pods: list[Object]
    obstacles: list[PodObstacle]


class KubernetesLauncher(Launcher):
    """Applies a job's manifests with kubectl, and follows its pods. Once applied, the job outlives this process."""

    def __init__(self, job: Job, command: NodeCommand, environ: Mapping[str, str]) -> None:
        super().__init__(job, command, environ)
        submission = secrets.token_hex(8) if "--overwrite" in command.flags else ""
        self.manifests = Manifests.of(job, checkpoint_bytes(job), command.flags, submission)
        self._name = object_name(job.name)
        self._workload = self.manifests.objects[-1]
        self._title = f"{self._workload['kind']} {section(self._workload, 'metadata').get('name')}"
        self._kinds = [str(one["kind"]).lower() for one in reversed(self.manifests.objects)]

    def start(self) -> None:
        self._kubectl = Kubectl.find(self.environ, self.job.kubernetes.context, self.job.kubernetes.namespace)
        objects = self.manifests.objects
        try:
            self._clear_the_way()
            # kubectl goes on past a refused object, and the pods would start without it.
            self._kubectl.run("apply", "--filename=-", text=as_manifest_text(objects[:-1]))
            self._create_secret()
            self._kubectl.run("apply", "--filename=-", text=as_manifest_text([self._with_owner(objects[-1])]))
        except KubectlError as problem:
            fix = "correct the job's `kubernetes` section or your access. `--dry-run` prints the manifests."
            if "no matches for kind" in str(problem):
                fix = "install that kind's operator, or set kubernetes.kind to job, which needs none."
            raise Failure(Finding("submit-failed", f"Kubernetes did not take the job:\n{problem}", fix)) from None
        listing = shlex.join(self._kubectl.command("get", "pods", "-o", "wide", "-l", selector(self._name)))
        typer.echo(printable(f"Submitted {self._title}\nPods: {listing}\nTo stop and remove it: {self._removal()}"))

    def _with_owner(self, workload: Fields) -> Fields:
        """The workload with a note of who submits it, for `mnlaunch stop`, `save` and `logs`."""
        user = self._kubectl.user()
        return patched(workload, {"metadata": {"annotations": {OWNER_ANNOTATION: user}}}) if user else workload

    def _create_secret(self) -> None:
        """Makes the Secret that the pods prove to each other, unless an earlier submission has."""
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": secret_name(self.job.name), "labels": labels(self._name)},
            "stringData": {SECRET_KEY: secrets.token_hex(32)},
        }
        try:
            self._kubectl.run("create", "--filename=-", text=json.dumps(secret))
        except KubectlError as problem:
            if "(Forbidden)" in str(problem):
                typer.echo("You may not create a Secret here, so the pods' secret is the Job's random uid.", err=True)
                return
            if "(AlreadyExists)" not in str(problem):
                raise
        self._kinds.append("secret")

    def _removal(self) -> str:
        """The command with which the user removes the job."""
        return shlex.join(self._kubectl.command("delete", ",".join(self._kinds), "-l", selector(self._name)))

    def _clear_the_way(self) -> None:
        """A Job cannot be changed, so an earlier one that has ended is deleted. Nothing else is touched."""
        existing = self._existing(self.manifests.objects)
        for one in existing:
            if one.metadata.labels.get(MANAGER_LABEL) != "mnlaunch":
                message = f"The {one.kind} {one.metadata.name} exists, and mnlaunch did not make it."
                raise Failure(Finding("submit-failed", message, "give the job another `name`."))
        earlier = next((one for one in existing if one.kind == self._workload["kind"]), None)
        earlier_pods = self._pods()
        if self._remove_stranded(earlier_pods):
            wait_until(lambda: is_over(self._current_workload()), _CONTROLLER_SECONDS, interval=1)
            earlier = self._current_workload()
            earlier_pods = self._pods()
        if not is_over(earlier) or not all(pods.has_ended(pod) for pod in earlier_pods):
            fix = f"wait for it and its pods to end, give this job another `name`, or run `{self._removal()}`."
            raise Failure(Finding("submit-failed", f"An earlier job named {self._name} has not ended.", fix))
        self._earlier_pods = {pod.metadata.uid for pod in earlier_pods}
        if earlier:
            self._kubectl.run("delete", "--cascade=foreground", "--filename=-", text=as_manifest_text([self._workload]))
            typer.echo(printable(f"Removed the earlier {self._title}, which had ended. Its output_dir is untouched."))

    def _remove_stranded(self, own: Sequence[Object]) -> bool:
        """Removes the pods that are stranded on a dead node, and returns whether there were any.

        Kubernetes leaves such a pod Terminating, and until it is gone neither replaces it nor ends its Job.
        """
        stranded = [pod for pod in own if pods.is_stranded(pod, datetime.now(UTC))]
        for pod in stranded:
            name = pod.metadata.name
            try:
                # The Job's finalizer would keep it through a forced deletion.
                self._kubectl.run("patch", "pod", name, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
                self._kubectl.run("delete", "pod", name, "--force", "--wait=false", "--ignore-not-found")
            except KubectlError as problem:
                if "(Forbidden)" in str(problem):
                    message = f"Its node does not answer, and the job cannot go on while the pod is there:\n{problem}"
                    fix = "have the cluster's operators delete the node, or give it the out-of-service taint."
                    raise Failure(Finding("pod-disrupted", message, fix, nodes=(pods.label(pod),))) from None
                if "(NotFound)" not in str(problem):
                    raise
            message = f"Pod {pods.index(pod)} outlasted its grace period, as on a dead node, and has been removed."
            show([Finding("pod-disrupted", message, "", "warning", (pods.label(pod),))], err=True)
        return bool(stranded)

    def _current_workload(self) -> Object | None:
        return next(iter(self._existing([self._workload])), None)

    def _existing(self, manifests: Sequence[Fields]) -> list[Object]:
        return self._kubectl.get(Objects, "--filename=-", text=as_manifest_text(manifests)).items

    def _pods(self) -> list[Object]:
        return self._kubectl.get(Objects, "pods", f"--selector={selector(self._name)}").items

    def wait(self) -> int:
        self._log = LogStream(self._kubectl)
        self._said: set[object] = set()
        self._blocked_since: float | None = None
        try:
            return self._follow()
        except KeyboardInterrupt:
            typer.echo(printable(f"\n{self._title} goes on. To stop it: {self._removal()}"), err=True)
            return 130
        finally:
            self._log.close()

    def _follow(self) -> int:
        began = answered = time.monotonic()
        while True:
            try:
                now = self._look()
            except KubectlError as problem:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    message = f"The cluster has not said for {OUTAGE_SECONDS} s how {self._title} is doing:\n{problem}"
                    raise Failure(Finding("submit-failed", message, "it may still be running.")) from None
                self._say_once(f"The cluster does not answer: {problem}", "outage")
            else:
                answered = time.monotonic()
                status = self._report(now)
                if status is not None:
                    return status
            time.sleep(min(0.5 + (time.monotonic() - began) / 60, 10))  # the API server serves everyone

    def _look(self) -> JobSnapshot:
        workload = self._current_workload()
        own = [pod for pod in self._pods() if pod.metadata.uid not in self._earlier_pods]
        self._remove_stranded(own)
        not_failed = [pod for pod in own if pod.status.phase != "Failed"]
        lacks_pods = len(not_failed) < pod_count(self.manifests.job)
        if not lacks_pods and all(pod.status.phase != "Pending" for pod in own):
            return JobSnapshot(workload, own, [])
        warnings = self._warnings()
        short_jobs = self._jobs(workload) if lacks_pods else []
        return JobSnapshot(workload, own, pods.obstacles(own, warnings, short_jobs))

    def _warnings(self) -> list[ClusterEvent]:
        try:
            return self._kubectl.get(ClusterEvents, "events", "--field-selector=type=Warning").items
        except KubectlError:  # not everyone may list them
            return []

    def _jobs(self, workload: Object | None) -> list[str]:
        """The uids of the Jobs that make the pods."""
        if not workload:
            return []
        if workload.kind == "Job":
            return [workload.metadata.uid]
        owned = f"--selector=jobset.sigs.k8s.io/jobset-name={workload.metadata.name}"
        return [one.metadata.uid for one in self._kubectl.get(Objects, "jobs.batch", owned).items]

    def _report(self, now: JobSnapshot) -> int | None:
        """Show what is new, and return the exit status if the job has ended."""
        if not now.workload or now.workload.metadata.deletion_timestamp:
            raise Failure(Finding("job-failed", f"{self._title} was deleted.", "submit it again: it resumes."))
        failed = now.workload.condition("Failed")
        succeeded = now.workload.condition(*SUCCEEDED)
        self._log.show_node_0(now.pods, to_the_end=bool(failed or succeeded))
        if succeeded:
            return 0
        if failed:
            log_folder = f"{self.job.output_dir}/mnlaunch/logs"
            finding, status = pods.job_failure(self._title, f"{failed.reason}: {failed.message}", now.pods, log_folder)
            show([finding], err=True)
            return status
        if now.workload.condition("FailureTarget"):  # the controller is ending the other pods
            return None
        if now.workload.spec.suspend:
            queue = self.job.kubernetes.queue
            waits_for = f"in the queue {queue}" if queue else "to be resumed"
            self._say_once(f"{self._title} is waiting {waits_for}.", "queue")
        for pod in now.pods:
            if disruption := pods.disruption(pod):
                self._say_once(disruption, pod.metadata.uid)
        self._watch(now.obstacles)
        return None

    def _watch(self, obstacles: Sequence[PodObstacle]) -> None:
        """Warns of each obstacle once, and raises Failure for those that waiting will not remove.

        A full cluster is a queue, but a pod that has its node and cannot start is not waited for without end.
        """
        for obstacle in obstacles:
            finding = obstacle.finding
            if not obstacle.lasting:
                self._say_once(finding, (finding.code, finding.message, finding.nodes[:1]))
        faults = [obstacle for obstacle in obstacles if obstacle.finding.code != "pod-unschedulable"]
        if not faults:
            self._blocked_since = None
            return
        if self._blocked_since is None:
            self._blocked_since = time.monotonic()
        overdue = time.monotonic() - self._blocked_since > self.job.kubernetes.wait_seconds
        if errors := [fault.finding for fault in faults if fault.lasting or overdue]:
            remove = f"The job is still there: `{self._removal()}` removes it."
            raise Failure(*(replace(error, severity="error", fix=f"{error.fix} {remove}") for error in errors))

    def _say_once(self, what: Finding | str, key: object) -> None:
        if key in self._said:
            return
        self._said.add(key)
        if isinstance(what, Finding):
            show([what], err=True)
        else:
            typer.echo(printable(what), err=True)
