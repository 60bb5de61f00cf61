"""The objects that make a job's pods: an Indexed Job, a JobSet or a TrainJob."""

from mnlaunch.configs.kubernetes.names import CONTAINER, labels, object_name
from mnlaunch.configs.kubernetes.patching import Fields, Value, items, patched, present, section
from mnlaunch.configs.kubernetes.settings import KubernetesSettings, invalid
from mnlaunch.job.procs import most
from mnlaunch.job.schema import Job

_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_KUBEFLOW = "trainer.kubeflow.org"
_TERMINATED = 143  # the exit status after SIGTERM
_KILLED = 137  # and after SIGKILL
_REBOOTED = 255  # what a container runtime reports of a container that its node's reboot ended

# What a TrainJob can set in a runtime that is not its own. First, the container's fields that its `trainer` holds.
_TRAINER_FIELDS = {
    "image": "image",
    "command": "command",
    "args": "args",
    "env": "env",
    "resources": "resourcesPerNode",
}
_CONTAINER_FIELDS = {"name", "securityContext", "volumeMounts"}
_POD_FIELDS = {
    "affinity",
    "containers",
    "imagePullSecrets",
    "initContainers",
    "nodeSelector",
    "schedulingGates",
    "securityContext",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "tolerations",
    "volumes",
}


def master_address(job: Job) -> str:
    """Pod 0's host name and its subdomain."""
    name = object_name(job.name)
    if job.kubernetes.kind == "job":
        return f"{name}-0.{name}"
    return f"{name}-{CONTAINER}-0-0.{name}"


def pod_count(job: Job) -> int:
    """The number of pods: one for each node."""
    return job.cluster.nodes or 1


def manifest(job: Job, settings: KubernetesSettings, api_version: str, kind: str, body: Fields) -> Fields:
    """One object: the job's name and labels, then `body`, then the user's patch for this kind."""
    name = object_name(job.name)
    metadata = present(name=name, namespace=job.kubernetes.namespace, labels=labels(name))
    header: Fields = {"apiVersion": api_version, "kind": kind, "metadata": metadata}
    return settings.apply(kind.lower(), patched(header, body))


def indexed_job(job: Job, settings: KubernetesSettings, pod: Fields) -> list[Fields]:
    """An Indexed Job, and the headless Service that gives its pods their names."""
    name = object_name(job.name)
    # Without publishNotReadyAddresses, a pod has no name until it is ready.
    headless: Fields = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels(name)}
    spec = _job_spec(job, settings, patched(pod, {"spec": {"subdomain": name}}))
    return [
        manifest(job, settings, "v1", "Service", {"spec": headless}),
        manifest(job, settings, "batch/v1", "Job", _workload_body(job, spec)),
    ]


def job_set(job: Job, settings: KubernetesSettings, pod: Fields) -> list[Fields]:
    """A JobSet with one Indexed Job."""
    body = _workload_body(job, _job_set_spec(job, settings, pod, job_labels={}))
    return [manifest(job, settings, "jobset.x-k8s.io/v1alpha2", "JobSet", body)]


def train_job(job: Job, settings: KubernetesSettings, pod: Fields) -> list[Fields]:
    """A Kubeflow TrainJob. It cannot set a failure policy, so it gets a runtime of its own unless the job names one."""
    trainer: Fields = {"numNodes": pod_count(job), "numProcPerNode": most(job.cluster.procs_per_node or 1)}
    objects = []
    if job.kubernetes.runtime:
        spec = patched(_spec_on_cluster_runtime(job, settings, pod), {"trainer": trainer})
    else:
        objects.append(_training_runtime(job, settings, pod))
        reference: Fields = {"apiGroup": _KUBEFLOW, "kind": "TrainingRuntime", "name": object_name(job.name)}
        spec = {"runtimeRef": reference, "trainer": trainer}
    objects.append(manifest(job, settings, f"{_KUBEFLOW}/v1alpha1", "TrainJob", _workload_body(job, spec)))
    return objects


# By `kubernetes.kind`. In each function's result, the object that makes the pods comes last.
WORKLOADS = {"job": indexed_job, "jobset": job_set, "trainjob": train_job}


def _workload_body(job: Job, spec: Fields) -> Fields:
    """A workload's fields. In a Kueue queue it starts suspended, and Kueue lifts that when all of its pods fit."""
    queue = job.kubernetes.queue
    if not queue:
        return {"spec": spec}
    return {"metadata": {"labels": {_QUEUE_LABEL: queue}}, "spec": {"suspend": True, **spec}}


def _job_spec(job: Job, settings: KubernetesSettings, pod: Fields) -> Fields:
    """The spec of the Indexed Job that every kind of workload comes down to."""
    # An evicted pod is replaced for free, a killed or vanished one counts as a retry, and any other exit ends the job.
    retried: list[Value] = [_KILLED, _REBOOTED]
    rules: list[Value] = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [_TERMINATED]}},
        {"action": "FailJob", "onExitCodes": {"containerName": CONTAINER, "operator": "NotIn", "values": retried}},
    ]
    return {
        "completionMode": "Indexed",
        "completions": pod_count(job),
        "parallelism": pod_count(job),
        "backoffLimit": job.kubernetes.retries,
        "podReplacementPolicy": "Failed",  # not while the old pod is still saving
        "podFailurePolicy": {"rules": rules},
        "template": settings.apply("pod", pod),
    }


def _job_set_spec(job: Job, settings: KubernetesSettings, pod: Fields, job_labels: Fields) -> Fields:
    """A JobSet's spec. With no failurePolicy, it fails with its Job, which has already replaced what pods it may."""
    template = present(metadata=present(labels=job_labels), spec=_job_spec(job, settings, pod))
    return {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [{"name": CONTAINER, "replicas": 1, "template": settings.apply("job", template)}],
    }


def _training_runtime(job: Job, settings: KubernetesSettings, pod: Fields) -> Fields:
    job_set_spec = _job_set_spec(job, settings, pod, job_labels={f"{_KUBEFLOW}/trainjob-ancestor-step": "trainer"})
    spec: Fields = {
        "mlPolicy": {"numNodes": pod_count(job), "torch": {}},
        "template": settings.apply("jobset", {"spec": job_set_spec}),
    }
    return manifest(job, settings, f"{_KUBEFLOW}/v1alpha1", "TrainingRuntime", {"spec": spec})


def _spec_on_cluster_runtime(job: Job, settings: KubernetesSettings, pod: Fields) -> Fields:
    """A TrainJob's spec that lays our pod over a ClusterTrainingRuntime, as far as Kubeflow allows."""
    if settings.env_from_secrets:
        problem = "lists whole Secrets, which a TrainJob cannot add to kubernetes.runtime"
        raise invalid(job, ("secrets",), problem, "write `VARIABLE: SECRET/KEY` for each.", "contradiction")
    _require_patchable(job, "container", settings.patch("container"), {*_CONTAINER_FIELDS, *_TRAINER_FIELDS})
    _require_patchable(job, "pod", section(settings.patch("pod"), "spec"), _POD_FIELDS)

    pod = settings.apply("pod", pod)
    container, *sidecars = items(section(pod, "spec"), "containers") or [{}]
    pod_spec = _only(section(pod, "spec"), _POD_FIELDS)
    pod_spec["containers"] = [_only(container, _CONTAINER_FIELDS), *sidecars]
    replicated_job: Fields = {"name": CONTAINER, "template": {"spec": {"template": {**pod, "spec": pod_spec}}}}
    runtime_patch: Fields = {"template": {"spec": {"replicatedJobs": [replicated_job]}}}
    return {
        "runtimeRef": {"apiGroup": _KUBEFLOW, "kind": "ClusterTrainingRuntime", "name": job.kubernetes.runtime},
        "trainer": _trainer_of(container),
        "runtimePatches": [{"manager": "mnlaunch.local/submit", "trainingRuntimeSpec": runtime_patch}],
    }


def _trainer_of(container: Fields) -> Fields:
    """A TrainJob's `trainer` for a container. That has no workingDir, so the command changes folder itself."""
    trainer: Fields = {}
    for in_container, in_trainer in _TRAINER_FIELDS.items():
        if in_container in container:
            trainer[in_trainer] = container[in_container]
    folder = container.get("workingDir")
    command = trainer.get("command")
    if folder and isinstance(command, list):
        escaped_folder = str(folder).replace("$", "$$")  # Kubernetes would expand $(NAME)
        trainer["command"] = ["env", "--chdir", escaped_folder, *command]
    return trainer


def _only(fields: Fields, names: set[str]) -> Fields:
    return {name: value for name, value in fields.items() if name in names}


def _require_patchable(job: Job, target: str, patch: Fields, allowed: set[str]) -> None:
    refused = sorted(patch.keys() - allowed)
    if refused:
        problem = f"sets {refused[0]:.80}, which a TrainJob cannot change in kubernetes.runtime"
        fix = "remove kubernetes.runtime, so that the job gets a runtime of its own."
        raise invalid(job, ("patch", target), problem, fix, "contradiction")
