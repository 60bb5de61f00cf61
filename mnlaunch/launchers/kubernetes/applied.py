"""A job that is in the cluster already: finds it, makes sure whose it is, and acts on it."""

import contextlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mnlaunch.configs.kubernetes.manifests import Manifests, as_manifest_text
from mnlaunch.configs.kubernetes.names import CONTAINER, MANAGER_LABEL, object_name, selector
from mnlaunch.configs.kubernetes.patching import Fields
from mnlaunch.configs.kubernetes.pod import JOB_FILE, working_folder
from mnlaunch.configs.kubernetes.settings import KubernetesSettings
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.document import parse
from mnlaunch.job.load import name_and_output_dir
from mnlaunch.job.schema import Job
from mnlaunch.launchers.kubernetes import pods
from mnlaunch.launchers.kubernetes.kubectl import Kubectl, KubectlError
from mnlaunch.launchers.kubernetes.objects import Object, Objects

OWNER_ANNOTATION = "mnlaunch.local/owner"
SUCCEEDED = ("Complete", "Completed")  # a JobSet has the second


def is_over(workload: Object | None) -> bool:
    return workload is None or workload.condition("Failed", *SUCCEEDED) is not None


@dataclass(frozen=True)
class AppliedJob:
    """One job's objects in the cluster. A method raises KubectlError if the cluster does not answer.

    Attributes:
        workload: The object that makes the pods, as it was found. A later one of the same name is another job.
        manifest: Names that object to kubectl.
        output_dir: As the pods see it.
        has_our_failure_policy: False on a runtime of the cluster's, which may restart pods that have stopped.
    """

    kubectl: Kubectl
    workload: Object
    manifest: Fields
    name: str
    output_dir: str
    has_our_failure_policy: bool

    @classmethod
    def find(cls, job: Job, environ: Mapping[str, str]) -> "AppliedJob | None":
        """None if the cluster has no such job. Raises Failure if the one of this name is another, or another user's."""
        try:
            kubectl = Kubectl.find(environ, job.kubernetes.context, job.kubernetes.namespace)
        except Failure as failure:
            raise KubectlError(failure.findings[0].message) from None
        config_map, *_, manifest = Manifests.of(job.with_cluster(procs_per_node=1)).objects
        found = kubectl.get(Objects, "--filename=-", text=as_manifest_text([config_map, manifest])).items
        by_kind = {one.kind: one for one in found if one.metadata.labels.get(MANAGER_LABEL) == "mnlaunch"}
        workload = by_kind.get(str(manifest["kind"]))
        if workload is None:
            return None
        folder = working_folder(job, KubernetesSettings.of(job)) or ""
        output_dir = posixpath.join(folder, job.output_dir)
        applied = cls(kubectl, workload, manifest, object_name(job.name), output_dir, not job.kubernetes.runtime)
        applied._require_same_job(job, by_kind.get("ConfigMap"))
        applied._require_owner()
        return applied

    def _require_same_job(self, job: Job, config_map: Object | None) -> None:
        theirs = None
        with contextlib.suppress(UsageError):
            theirs = name_and_output_dir(parse(config_map.data.get(JOB_FILE, "") if config_map else "", JOB_FILE))
        if theirs != (job.name, job.output_dir):
            what = f"is named {theirs[0]}, and writes to {theirs[1]}" if theirs else "has lost its ConfigMap"
            message = f"This job is not in the cluster. {self} has the same object name, but {what}."
            raise Failure(Finding("not-running", message, "give the job file and --set flags that submitted it."))

    def _require_owner(self) -> None:
        """Plain `kubectl apply` records no owner. The cluster's own access rules then stand alone."""
        owner = self.workload.metadata.annotations.get(OWNER_ANNOTATION)
        if owner and (user := self.kubectl.user()) != owner:
            message = f"{self} was submitted by {owner}, and you are {user or 'unknown to the cluster'}."
            raise Failure(Finding("not-owner", message, "run the command as the user who submitted it."))

    def __str__(self) -> str:
        return f"{self.workload.kind} {self.workload.metadata.name}"

    def _now(self) -> Object | None:
        found = self.kubectl.get(Objects, "--filename=-", text=as_manifest_text([self.manifest])).items
        return next((one for one in found if one.metadata.uid == self.workload.metadata.uid), None)

    def is_over(self) -> bool:
        """Whether it makes no more pods."""
        return is_over(self._now())

    def has_ended(self) -> bool:
        """Whether, besides, none of its pods is left running."""
        return self.is_over() and all(map(pods.has_ended, self.pods()))

    def pods(self) -> list[Object]:
        """Oldest first."""
        found = self.kubectl.get(Objects, "pods", f"--selector={selector(self.name)}").items
        return sorted(found, key=lambda pod: pod.metadata.creation_timestamp)

    def running_pods(self) -> list[Object]:
        """By node rank."""
        running = [pod for pod in self.pods() if pods.state(pod).running]
        return sorted(running, key=lambda pod: int(pods.index(pod) or 0))

    def first_pods(self) -> list[Object]:
        """Those that have run node 0."""
        return [pod for pod in self.pods() if pods.index(pod) == "0" and pods.has_started(pod)]

    def command_in(self, pod: Object, arguments: Sequence[str]) -> list[str]:
        """The command that runs mnlaunch in the pod."""
        return self.kubectl.command("exec", pod.metadata.name, f"--container={CONTAINER}", "--", "mnlaunch", *arguments)

    def delete(self, at_once: bool) -> None:
        """Its pods get SIGTERM, and their grace period to save in, unless they are to end at once."""
        if self._now() is None:
            return
        text = as_manifest_text([self.manifest])
        self.kubectl.run("delete", "--cascade=foreground", "--wait=false", "--filename=-", text=text)
        if at_once:
            self.kubectl.run("delete", "pods", f"--selector={selector(self.name)}", "--now", "--wait=false")
