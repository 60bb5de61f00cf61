"""When a job makes a gloo process group, and which interface gloo then uses.

gloo ignores NCCL's settings. Without GLOO_SOCKET_IFNAME it advertises the address that the host name resolves to. That
is 127.0.1.1 on a stock Debian or Ubuntu, where the other nodes then fail to connect, or wait for ever.

On GPUs a gloo group appears beside NCCL in these cases:

- accelerate starts FSDP with the backend `cuda:nccl,cpu:gloo` if it offloads or saves a FULL_STATE_DICT.
- A script makes one: with `new_group(backend="gloo")`, for `monitored_barrier`, or for the `async_save` of
  torch.distributed.checkpoint, which requires a CPU backend. transformers' continuous batching makes one too.

DeepSpeed makes none, with or without offload.
"""

import socket
from collections.abc import Mapping

from mnlaunch.cluster import nccl
from mnlaunch.cluster.interfaces import Interface, is_loopback, list_interfaces, resolve, source_address
from mnlaunch.job.schema import Job

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def is_used_on_gpus(job: Job) -> bool:
    """Whether the job is certain to make a gloo group on GPUs. A script may make one whatever this says."""
    fsdp_offloads = job.parallel.engine == "fsdp2" and job.parallel.offload == "all"
    return fsdp_offloads or job.train.get("ddp_backend") == "gloo"


def interface_setting(environ: Mapping[str, str]) -> list[str]:
    """The exact names in GLOO_SOCKET_IFNAME, all of which must exist. torch ignores a value of one character."""
    value = environ.get(INTERFACE_VARIABLE, "")
    if len(value) < 2:
        return []
    return value.split(",")


def interface_environment(name: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that send NCCL and gloo through the interface `name`, without those that `environ` sets."""
    variables = {}
    if not nccl.interface_setting(environ):
        variables[nccl.INTERFACE_VARIABLE] = f"={name}"
    if not interface_setting(environ):
        variables[INTERFACE_VARIABLE] = name
    return variables


def plain_launch_environment(job: Job) -> dict[str, str]:
    """The variables that make a plain `accelerate launch` follow `cluster.interface`."""
    name = job.cluster.interface.strip()
    if name == "auto":
        return {}
    return interface_environment(name, job.env)


def gloo_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """GLOO_SOCKET_IFNAME for a rank that no preflight came before, if gloo would advertise loopback to other machines.

    Args:
        environ: The rank's environment, as torchrun sets it.
    """
    if interface_setting(environ) or not _spans_machines(environ):
        return {}
    own_addresses = resolve(socket.gethostname())
    if own_addresses and not is_loopback(own_addresses[0]):
        return {}
    interface = _interface_to_peers(environ)
    if interface is None:
        return {}
    return {INTERFACE_VARIABLE: interface.name}


def _spans_machines(environ: Mapping[str, str]) -> bool:
    master = environ.get("MASTER_ADDR", "localhost")
    if master == "localhost" or is_loopback(master):
        return False
    return environ.get("WORLD_SIZE") != environ.get("LOCAL_WORLD_SIZE")


def _interface_to_peers(environ: Mapping[str, str]) -> Interface | None:
    """The interface that the user gave NCCL, or else the one that leads to the master, or else NCCL's own choice."""
    interfaces = [interface for interface in list_interfaces() if not is_loopback(interface.address)]
    settings = nccl.with_conf_files(environ)
    if not nccl.interface_setting(settings):
        # This finds none on node 0 if the master is its own name, since that resolves to loopback.
        for master_address in resolve(environ["MASTER_ADDR"]):
            own_address = source_address(master_address)
            for interface in interfaces:
                if interface.holds(own_address):
                    return interface
    return next(iter(nccl.chosen_interfaces(interfaces, settings)), None)
