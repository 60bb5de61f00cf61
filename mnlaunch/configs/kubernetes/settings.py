"""The job's `kubernetes` section, checked and in Kubernetes' own terms."""

import posixpath
import re
from dataclasses import dataclass

from mnlaunch.configs.kubernetes.patching import Fields, items, patched, present
from mnlaunch.findings import UsageError, nearest
from mnlaunch.job.document import SWITCHES, dotted
from mnlaunch.job.schema import Job, folded

JOB_FOLDER = "/etc/mnlaunch"
SHM_FOLDER = "/dev/shm"

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_RESOURCE = rf"{_NAME}/{_LABEL_VALUE}"
_BYTES = r"[1-9][0-9]{0,8}(\.[0-9]{1,3})?[MGT]i?"
_BYTE_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
_LOWER_CASE = "use lower-case letters, digits and -, as kubectl lists it."
# For each key that takes a text: its pattern, and the fix if it does not match.
_FORMS = {
    "image": (r"[\w][\w.:/@+-]{0,500}", "write it like registry.example.com/me/mnlaunch:1."),
    "context": (r"[^\x00-\x1f]{1,500}", "give a name from `kubectl config get-contexts`."),
    "namespace": (_LABEL, _LOWER_CASE),
    "queue": (_LABEL_VALUE, _LOWER_CASE),
    "runtime": (_NAME, _LOWER_CASE),
    "service_account": (_NAME, _LOWER_CASE),
    "pull_secret": (_NAME, _LOWER_CASE),
    "workdir": (r"/[^\x00-\x1f]*", "give an absolute path in the pod."),
    "cpu": (r"[0-9]{1,4}(\.[0-9]{1,3})?|[0-9]{1,7}m", "give a number of CPUs."),
    "memory": (_BYTES, "write it like 900Gi. Kubernetes has no GB, and its m is a thousandth of a byte."),
    "shm": (_BYTES, "write it like 16Gi. Kubernetes has no GB, and its m is a thousandth of a byte."),
    "gpu_resource": (_RESOURCE, "write it like nvidia.com/gpu."),
}
# For each kind of workload, the parts that `kubernetes.patch` can name.
_PATCHABLE = {
    "job": ("container", "pod", "job", "service", "configmap"),
    "jobset": ("container", "pod", "job", "jobset", "configmap"),
    "trainjob": ("container", "pod", "job", "jobset", "trainingruntime", "trainjob", "configmap"),
    "trainjob with a runtime": ("container", "pod", "trainjob", "configmap"),
}


@dataclass(frozen=True)
class Volume:
    """A volume and where the container mounts it.

    Attributes:
        path: The mount's path.
        source: A volume source, as in `{"persistentVolumeClaim": {"claimName": NAME}}`.
        sub_path: The folder of the volume that is mounted, in place of its root.
    """

    path: str
    source: Fields
    sub_path: str | None = None
    read_only: bool = False


@dataclass(frozen=True)
class KubernetesSettings:
    """The parts of the `kubernetes` section that have several spellings, each in the form that a manifest needs.

    Attributes:
        secret_variables: Entries of the container's `env` that refer to one key of a Secret.
        env_from_secrets: The Secrets whose keys all become variables.
        rdma: The RDMA devices that each pod asks for, by resource name.
        patches: The user's fields for each part of the manifests, such as "pod".
    """

    volumes: list[Volume]
    secret_variables: list[Fields]
    env_from_secrets: list[str]
    rdma: Fields
    patches: dict[str, Fields]

    @classmethod
    def of(cls, job: Job) -> "KubernetesSettings":
        """Check the whole section, and convert it. Raises UsageError."""
        _check_texts(job)
        return cls(
            env_from_secrets=_env_from_secrets(job),
            secret_variables=_secret_variables(job),
            volumes=_volumes(job),
            rdma=_rdma(job),
            patches=_patches(job),
        )

    def patch(self, target: str) -> Fields:
        """The user's patch for one part of the manifests; empty if there is none."""
        return self.patches.get(target, {})

    def gives_variable(self, name: str) -> bool:
        """Whether `secrets` or a patch sets this variable of the container by name."""
        variables = [*self.secret_variables, *items(self.patch("container"), "env")]
        return any(variable.get("name") == name for variable in variables)

    def apply(self, target: str, fields: Fields) -> Fields:
        """One part of the manifests, with the user's patch laid over it."""
        return patched(fields, self.patch(target))


def memory_bytes(job: Job) -> int | None:
    """The bytes that `kubernetes.memory` gives each pod, or None if it is not set."""
    size = re.fullmatch(r"(?P<number>[0-9.]+)(?P<unit>[MGT]i?)", job.kubernetes.memory or "")
    if not size:
        return None
    return round(float(size["number"]) * _BYTE_UNITS[size["unit"]])


def invalid(job: Job, path: tuple[str, ...], problem: str, fix: str, code: str = "invalid-value") -> UsageError:
    """The error for the key at `path` under `kubernetes`. Its message reads "kubernetes.KEY PROBLEM."."""
    key = ("kubernetes", *path)
    return UsageError(job.finding(code, key, f"{dotted(key):.200} {problem}.", fix))


def _is(pattern: str, value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value, re.ASCII))


def _check_texts(job: Job) -> None:
    section = job.kubernetes
    if not section.image:
        raise invalid(job, ("image",), "is not set", "name an image that has mnlaunch.", "missing-key")
    for key, (pattern, fix) in _FORMS.items():
        value = getattr(section, key)
        if value is not None and not _is(pattern, value):
            raise invalid(job, (key,), f"is {value!r:.80}", fix)
    for label, value in section.node_selector.items():
        if not _is(rf"({_NAME}/)?{_LABEL_VALUE}", label) or not _is(f"({_LABEL_VALUE})?", value):
            fix = "copy a label from `kubectl get nodes --show-labels`, as `NAME: VALUE`."
            raise invalid(job, ("node_selector", label), "cannot be a node's label", fix)
    if section.runtime and section.kind != "trainjob":
        fix = "set kubernetes.kind to trainjob, or remove it."
        raise invalid(job, ("runtime",), f"is for a TrainJob, but the kind is {section.kind}", fix, "contradiction")


def _env_from_secrets(job: Job) -> list[str]:
    """`secrets: NAME`, or a list of names."""
    secrets = job.kubernetes.secrets
    if isinstance(secrets, dict):
        return []
    names = [secrets] if isinstance(secrets, str) else secrets
    if not all(_is(_NAME, name) for name in names):
        raise invalid(job, ("secrets",), "holds what cannot be a Secret's name", "write `VARIABLE: SECRET/KEY`.")
    return names


def _secret_variables(job: Job) -> list[Fields]:
    """`secrets: {VARIABLE: SECRET/KEY}`. A reference is never shown: it may be the secret itself, pasted by mistake."""
    secrets = job.kubernetes.secrets
    if not isinstance(secrets, dict):
        return []
    variables: list[Fields] = []
    for name, reference in secrets.items():
        if not _is(r"[A-Za-z_]\w*", name) or not _is(rf"{_NAME}/[\w.-]{{1,253}}", reference):
            fix = "write `VARIABLE: SECRET/KEY`, after `kubectl create secret generic SECRET --from-literal=KEY=...`."
            raise invalid(job, ("secrets", name), "does not refer to a Secret's key", fix)
        secret, _, key = str(reference).partition("/")
        variables.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    return variables


def _volumes(job: Job) -> list[Volume]:
    volumes: dict[str, Volume] = {}
    for key, value in job.kubernetes.volumes.items():
        volume = _volume(job, key, {"claim": value} if isinstance(value, str) else value)
        if volume.path in (*volumes, JOB_FOLDER, SHM_FOLDER):
            raise invalid(job, ("volumes", key), "is mounted already", "choose another path.")
        volumes[volume.path] = volume
    return list(volumes.values())


def _volume(job: Job, key: str, given: object) -> Volume:
    fix = "write `/PATH: CLAIM`, or give one source, as in `/data: {nfs: {server: HOST, path: /x}, readOnly: true}`."
    if not _is(r"/+[^/:\x00-\x1f][^:\x00-\x1f]*", key) or not isinstance(given, dict):
        raise invalid(job, ("volumes", key), "is not an absolute path with a volume", fix)
    source = dict(given)
    read_only = SWITCHES.get(str(source.pop("readOnly", False)).lower())
    sub_path = source.pop("subPath", None)
    if _is(_NAME, source.get("claim")):
        source["persistentVolumeClaim"] = {"claimName": source.pop("claim")}
    has_one_source = len(source) == 1 and all(isinstance(fields, dict) for fields in source.values())
    if read_only is None or not has_one_source:
        raise invalid(job, ("volumes", key), "is neither a claim's name nor one volume source", fix)
    path = posixpath.normpath("/" + key.lstrip("/"))
    return Volume(path, source, None if sub_path is None else str(sub_path), read_only)


def _rdma(job: Job) -> Fields:
    given = job.kubernetes.rdma
    counts = {given: "1"} if isinstance(given, str) else given
    if not all(_is(_RESOURCE, name) and _is("[1-9][0-9]{0,3}", count) for name, count in counts.items()):
        fix = "name one from `kubectl describe node`, as in `rdma/hca_shared` or `{vpc.amazonaws.com/efa: 32}`."
        raise invalid(job, ("rdma",), "is not a resource of a node", fix)
    return present(**counts)


def _patches(job: Job) -> dict[str, Fields]:
    kind = "trainjob with a runtime" if job.kubernetes.runtime else job.kubernetes.kind
    targets = _PATCHABLE[kind]
    patches: dict[str, Fields] = {}
    for key, patch in job.kubernetes.patch.items():
        target = folded(key).replace("_", "")
        if target not in targets:
            meant = nearest(key, targets, surely=True)
            fix = f"did you mean {meant}?" if meant else f"put it under one of {', '.join(targets)}."
            raise invalid(job, ("patch", key), f"is no part of a {kind}", fix, "unknown-key")
        if target in patches:
            raise invalid(job, ("patch", key), "is set twice", "keep one.", "duplicate-key")
        if not isinstance(patch, dict | None):
            raise invalid(job, ("patch", key), "is not a section", "write it as indented `key: value` lines.")
        patches[target] = patch or {}
        unknown_fields = [name for name in patches[target] if name not in ("metadata", "spec")]
        if unknown_fields and target not in ("container", "configmap"):
            raise invalid(job, ("patch", key, unknown_fields[0]), "is not a field", "put it under spec or metadata.")
    return patches
