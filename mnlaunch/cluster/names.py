"""What findings call this node."""

import socket
from collections.abc import Mapping

from mnlaunch.configs.kubernetes.names import NODE_NAME


def host_label(environ: Mapping[str, str]) -> str:
    """The host name. A pod's has its Kubernetes node after an @, since that is the machine to look at."""
    hostname = socket.gethostname()
    node = environ.get(NODE_NAME, "").strip()
    return hostname if node in ("", hostname) else f"{hostname}@{node}"


def short_name(host: str) -> str:
    """A host name without its domain and in lower case, for comparing it with another."""
    return host.split(".")[0].lower()
