"""The pod that runs one node of a job."""

from collections.abc import Sequence
from typing import NamedTuple

from mnlaunch.configs.kubernetes.names import (
    CONTAINER,
    NODE_NAME,
    POD_RETRIES,
    SECRET_KEY,
    SUBMISSION,
    labels,
    object_name,
    secret_name,
)
from mnlaunch.configs.kubernetes.patching import Fields, Value, present, section
from mnlaunch.configs.kubernetes.settings import JOB_FOLDER, SHM_FOLDER, KubernetesSettings, Volume
from mnlaunch.configs.rank import WARNING_VARIABLE
from mnlaunch.job.schema import Job
from mnlaunch.runtime.handshake import JOB_UID_VARIABLE, SECRET_VARIABLE

JOB_FILE = "job.yaml"

_OWN_VOLUME_NAMES = ("job", "shm")


class _PodStorage(NamedTuple):
    """A pod's `volumes`, and its container's `volumeMounts`."""

    volumes: list[Value]
    mounts: list[Value]


def pod_template(
    job: Job, settings: KubernetesSettings, grace_seconds: int, flags: Sequence[str], submission: str
) -> Fields:
    """The pod template, with the job's `container` patch applied but not yet its `pod` patch.

    Args:
        job: The job, with its nodes and ranks stated.
        settings: Its checked `kubernetes` section.
        grace_seconds: How long an evicted pod has to save.
        flags: More flags for `mnlaunch run`.
        submission: An id of this submission; empty for a generated file.
    """
    section = job.kubernetes
    storage = _storage(job, settings)
    # RDMA pins its buffers, and a pod has no way to raise RLIMIT_MEMLOCK. Only root gets an added capability.
    locks_memory = settings.rdma and not _is_non_root(settings)
    container = present(
        name=CONTAINER,
        image=section.image,
        command=["mnlaunch", "run", f"{JOB_FOLDER}/{JOB_FILE}"],  # no shell, which would keep SIGTERM to itself
        args=["--node-rank=$(JOB_COMPLETION_INDEX)", f"--timeout={section.wait_seconds}", *flags],
        workingDir=working_folder(job, settings),
        env=_variables(job, settings, grace_seconds, submission),
        envFrom=[{"secretRef": {"name": secret}} for secret in settings.env_from_secrets],
        resources=_resources(job, settings),
        securityContext={"capabilities": {"add": ["IPC_LOCK"]}} if locks_memory else None,
        volumeMounts=storage.mounts,
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    gpu_toleration: Fields = {"key": section.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
    spec = present(
        restartPolicy="Never",
        terminationGracePeriodSeconds=grace_seconds,
        enableServiceLinks=False,  # a Service named `master` would set MASTER_PORT to tcp://...
        dnsPolicy="ClusterFirstWithHostNet",  # so that patching in hostNetwork does not lose the pods' names
        serviceAccountName=section.service_account,
        imagePullSecrets=[{"name": section.pull_secret}] if section.pull_secret else None,
        nodeSelector=dict(section.node_selector),
        tolerations=None if job.cluster.device == "cpu" else [gpu_toleration],
        containers=[settings.apply("container", container)],
        volumes=storage.volumes,
    )
    return {"metadata": {"labels": labels(object_name(job.name))}, "spec": spec}


def working_folder(job: Job, settings: KubernetesSettings) -> str | None:
    """The job's own, or else its first volume that can be written. None leaves the image's."""
    if job.kubernetes.workdir:
        return job.kubernetes.workdir
    for volume in settings.volumes:
        if not volume.read_only:
            return volume.path
    return None


def _storage(job: Job, settings: KubernetesSettings) -> _PodStorage:
    """The job file, shared memory, and then the job's own volumes."""
    job_file = Volume(JOB_FOLDER, {"configMap": {"name": object_name(job.name)}}, read_only=True)
    # A container's own /dev/shm is 64 MB, too little for NCCL.
    shm = Volume(SHM_FOLDER, {"emptyDir": present(medium="Memory", sizeLimit=job.kubernetes.shm)})

    sources: list[Fields] = []
    mounts: list[Value] = []
    for volume in (job_file, shm, *settings.volumes):
        # A claim that is mounted twice is listed once: the kubelet would wait for ever for the second.
        if "persistentVolumeClaim" in volume.source and volume.source in sources:
            index = sources.index(volume.source)
        else:
            index = len(sources)
            sources.append(volume.source)
        options = present(subPath=volume.sub_path, readOnly=volume.read_only or None)
        mounts.append({"name": _volume_name(index), "mountPath": volume.path, **options})
    volumes: list[Value] = [{"name": _volume_name(index), **source} for index, source in enumerate(sources)]
    return _PodStorage(volumes, mounts)


def _volume_name(index: int) -> str:
    """job, shm, volume-1, volume-2, ..."""
    if index < len(_OWN_VOLUME_NAMES):
        return _OWN_VOLUME_NAMES[index]
    return f"volume-{index - len(_OWN_VOLUME_NAMES) + 1}"


def _variables(job: Job, settings: KubernetesSettings, grace_seconds: int, submission: str) -> list[Value]:
    """The container's `env`. The job's own `env` stays in the job file, where Kubernetes expands no $(NAME)."""
    env: list[Value] = [
        {"name": NODE_NAME, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": POD_RETRIES, "value": str(job.kubernetes.retries)},
        {"name": WARNING_VARIABLE, "value": str(grace_seconds)},
    ]
    if submission:
        env.append({"name": SUBMISSION, "value": submission})
    return env + _handshake_variables(job, settings) + list(settings.secret_variables)


def _handshake_variables(job: Job, settings: KubernetesSettings) -> list[Value]:
    """The two parts of the secret that the pods prove to each other. A manifest only refers to them.

    The Secret is optional because plain `kubectl apply` makes none. The Job's random uid then stands alone.
    """
    uid: Fields = {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}
    variables: list[Value] = [{"name": JOB_UID_VARIABLE, "valueFrom": {"fieldRef": uid}}]
    if not settings.gives_variable(SECRET_VARIABLE):
        reference: Fields = {"name": secret_name(job.name), "key": SECRET_KEY, "optional": True}
        variables.append({"name": SECRET_VARIABLE, "valueFrom": {"secretKeyRef": reference}})
    return variables


def _is_non_root(settings: KubernetesSettings) -> bool:
    """Whether a patch makes the container run as another user than root."""
    context = section(settings.patch("pod"), "spec", "securityContext")
    context = context | section(settings.patch("container"), "securityContext")
    return bool(context.get("runAsUser") or context.get("runAsNonRoot"))


def _resources(job: Job, settings: KubernetesSettings) -> Fields:
    """The container's requests and limits. CPUs have no limit, since throttling one rank would hold up all."""
    section = job.kubernetes
    procs = str(job.cluster.procs_per_node)
    limits = present(memory=section.memory)
    if job.cluster.device != "cpu":
        limits[section.gpu_resource] = procs
    limits |= settings.rdma
    return present(requests={"cpu": section.cpu or procs, **limits}, limits=limits)
