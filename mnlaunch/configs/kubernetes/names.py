"""The names of a job's objects, labels and variables."""

import hashlib
import re
import unicodedata

from mnlaunch.configs.kubernetes.patching import Fields

CONTAINER = "node"  # Kubeflow's name for it, and for its replicated job
SECRET_KEY = "secret"  # in the job's Secret's data
INSTANCE_LABEL = "app.kubernetes.io/instance"
MANAGER_LABEL = "app.kubernetes.io/managed-by"

# The variables by which a manifest tells `mnlaunch run` about its pod.
NODE_NAME = "MNLAUNCH_NODE_NAME"  # the Kubernetes node that holds the pod
POD_RETRIES = "MNLAUNCH_POD_RETRIES"  # set where pods are replaced one by one: how many may be lost
SUBMISSION = "MNLAUNCH_SUBMISSION"  # the same in a pod and in its replacement, which must not --overwrite again

_LONGEST = 44  # a JobSet's last pod, NAME-node-0-65535-abcde, must fit in 63


def object_name(job_name: str) -> str:
    """The name of a job's objects: a DNS label that starts with a letter.

    A name that is cut short, or is not ASCII, gets a digest to keep it apart from others.
    """
    job_name = unicodedata.normalize("NFKD", job_name)
    unaccented = "".join(letter for letter in job_name if not unicodedata.combining(letter))
    name = "-".join(re.findall("[a-z0-9]+", unaccented.lower()))
    if not name[:1].isalpha():
        name = f"job-{name}".rstrip("-")
    if len(name) <= _LONGEST and job_name.isascii():
        return name
    digest = hashlib.sha256(job_name.encode(errors="replace")).hexdigest()[:6]
    suffix = f"-{digest}"
    return name[: _LONGEST - len(suffix)].rstrip("-") + suffix


def secret_name(job_name: str) -> str:
    """The name of the Secret that `submit` makes for a job's pods."""
    return f"{object_name(job_name)}-mnlaunch"


def labels(name: str) -> Fields:
    """The labels on every object of the job with this object name."""
    return {INSTANCE_LABEL: name, MANAGER_LABEL: "mnlaunch"}


def selector(name: str) -> str:
    """Those labels, for `kubectl --selector`."""
    return ",".join(f"{label}={value}" for label, value in labels(name).items())
