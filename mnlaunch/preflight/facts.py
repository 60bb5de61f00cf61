"""What one node says about itself at the rendezvous."""

import asyncio
import contextlib
import hashlib
import json
import os
import platform
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

import mnlaunch
from mnlaunch.cluster import gloo, nccl
from mnlaunch.cluster.container import output_problem
from mnlaunch.cluster.gpus import Gpu, visible_gpus
from mnlaunch.cluster.home_cache import data_cache_problem
from mnlaunch.cluster.interfaces import Interface, list_interfaces, resolve
from mnlaunch.cluster.limits import Limits, read_limits
from mnlaunch.cluster.names import host_label
from mnlaunch.cluster.placement import Placement
from mnlaunch.cluster.rdma import RdmaPort, list_rdma_ports
from mnlaunch.cluster.toolchain import missing_for_triton
from mnlaunch.findings import Finding
from mnlaunch.job.document import dotted
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.overlay import leaves
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import is_secret_name, redact
from mnlaunch.preflight.storage import InputPath, inputs_of
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.handshake import Identity

# The only variables that leave a node.
_ALLOWED = re.compile(r"(NCCL|TORCH_NCCL|OFI_NCCL|FI_EFA|GLOO)_\w+|FI_PROVIDER|CUDA_VISIBLE_DEVICES")
# The libraries whose release decides a run's numbers.
COMPARED_PACKAGES = ("torch", "accelerate", "deepspeed", "transformers", "trl", "peft", "datasets", "tokenizers")
_PACKAGE = re.compile(rf"({'|'.join(COMPARED_PACKAGES)}|bitsandbytes|nvidia_nccl)(?:_cu\d+)?-([^-]+)\.dist-info")
_LONGEST_VALUE = 200
_RESOLVE_SECONDS = 2
_PROBLEMS_SECONDS = 5
_STORAGE_SECONDS = 20


@dataclass(frozen=True)
class Facts:
    """All that the checks know of one node. It travels to the coordinator, so it holds no secret."""

    rank: int
    name: str  # Slurm's name for the node, or else its host name, with a pod's Kubernetes node
    nodes: Annotated[int, Field(ge=1, le=65536)]  # checked when the coordinator receives them
    procs: Annotated[int, Field(ge=1, le=256)]
    limits: Limits
    listed_procs: tuple[int, ...] = ()  # on each node, if its job makes them unequal
    takes_any_procs: bool = False  # its job leaves each node's number of ranks to that node
    machine: str = ""  # the same for processes that share a kernel, a network stack and a host name
    device: str = "cpu"
    master: str = ""
    master_addresses: tuple[str, ...] = ()
    hostname_addresses: tuple[str, ...] = ()
    gloo_beside_nccl: bool = False  # it trains on GPUs, and is certain to make a gloo group too
    interface: str = "auto"  # cluster.interface
    interfaces: tuple[Interface, ...] = ()
    via: str = ""  # its own address on the connection to the master
    probe_port: int = 0
    probe_key: str = ""
    env: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    job: dict[str, str] = field(default_factory=dict)  # by dotted key
    gpus: tuple[Gpu, ...] = ()
    test_shares_gpu: bool = False
    rdma: tuple[RdmaPort, ...] = ()
    net_plugin: str = ""
    triton_lacks: tuple[str, ...] = ()
    runs_triton: bool = False  # for certain; a user's script may or may not
    inputs: tuple[InputPath, ...] | None = ()  # None: the file system does not answer
    problems: tuple[Finding, ...] = ()  # that the node found in its own placement

    @property
    def uses_gloo(self) -> bool:
        return self.device != "cuda" or self.gloo_beside_nccl

    @property
    def used_gpus(self) -> tuple[Gpu, ...]:
        """The GPUs of its ranks, by local rank."""
        return self.gpus[: self.procs]


async def gather_facts(job: Job, placement: Placement, environ: Mapping[str, str]) -> Facts:
    """Look at this node. A dead DNS server, mount or GPU driver delays this, but cannot hang it."""
    hostname = socket.gethostname()
    name = environ.get("SLURMD_NODENAME", hostname) if placement.scheduler else host_label(environ)
    settings = nccl.with_conf_files(environ)
    hostname_addresses, inputs = await asyncio.gather(
        bounded(lambda: resolve(hostname), _RESOLVE_SECONDS, ()),
        bounded(lambda: inputs_of(job), _STORAGE_SECONDS, None),
    )

    problems = list(placement.problems)
    for problem in await bounded(lambda: _storage_problems(job, environ), _PROBLEMS_SECONDS, list[Finding]()):
        problems.append(replace(problem, nodes=(name,)))

    on_gpus = placement.device == "cuda"
    gpus = await asyncio.to_thread(visible_gpus, environ) if on_gpus else []
    versions = await asyncio.to_thread(_versions)
    if not _may_quantize(job):
        versions.pop("bitsandbytes", None)
    if gpus and gpus[0].driver:
        versions["driver"] = gpus[0].driver

    return Facts(
        rank=placement.node_rank,
        name=name,
        nodes=placement.layout.nodes,
        procs=placement.procs,
        limits=read_limits(),
        listed_procs=placement.layout.procs_by_node if placement.layout.has_unequal_nodes else (),
        takes_any_procs=placement.is_provisional,
        machine=_machine(hostname),
        device=placement.device,
        master=placement.master_addr.strip().removeprefix("[").removesuffix("]"),
        hostname_addresses=hostname_addresses,
        gloo_beside_nccl=on_gpus and gloo.is_used_on_gpus(job),
        interface=job.cluster.interface.strip(),
        interfaces=_interfaces(),
        env=allowed_variables(settings),
        versions=versions,
        job=_job_keys(job),
        gpus=tuple(gpus),
        test_shares_gpu=environ.get("MNLAUNCH_TEST_SHARE_GPU") == "1",
        rdma=tuple(list_rdma_ports()),
        net_plugin=nccl.net_plugin(settings),
        triton_lacks=missing_for_triton(environ) if on_gpus else (),
        runs_triton=_runs_triton(job) and "TRITON_CACHE_DIR" not in environ,  # that cache may hold it all, ready built
        inputs=inputs,
        problems=tuple(_under_name(problem, name) for problem in problems),
    )


def identity_of(job: Job, environ: Mapping[str, str]) -> Identity:
    """What this node proves to the others. Its digest leaves out defaults, which another release may have more of."""
    settings = sorted(_shared_settings(job, exclude_defaults=True).items())
    digest = hashlib.sha256(ascii(settings).encode()).hexdigest()
    return Identity.of(job.name, digest, environ)


def allowed_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that may be sent to the coordinator and shown in the report."""
    allowed = {}
    for name in sorted(environ):
        if _ALLOWED.fullmatch(name) and not is_secret_name(name):
            allowed[name] = redact(environ[name])[:1000]
    return allowed


def _storage_problems(job: Job, environ: Mapping[str, str]) -> list[Finding]:
    """Where the ranks could not write, or would lose what they wrote. This blocks for ever on a dead mount."""
    problems = []
    if job.train or job.script:
        problems.append(output_problem(job.output_dir))
    if job.train and not job.script:
        problems.append(data_cache_problem(environ))
    return [problem for problem in problems if problem]


def _interfaces() -> tuple[Interface, ...]:
    """Without the host's ends of containers' links, of which a Kubernetes node has hundreds."""
    return tuple(each for each in list_interfaces() if each.addresses or not each.name.startswith("veth"))


def _under_name(problem: Finding, name: str) -> Finding:
    """A finding that names this node, under the name that the other findings give it."""
    return replace(problem, nodes=(name,)) if problem.nodes else problem


def _runs_triton(job: Job) -> bool:
    """TRL's loss needs Triton. The fused kernels, and with them the loss under TP, fall back without it."""
    if as_bool(job.train.get("torch_compile")) or as_bool(job.train.get("use_liger_kernel")):
        return True
    is_built_in = bool(job.train) and not job.script
    return is_built_in and job.parallel.tp == 1


def _may_quantize(job: Job) -> bool:
    """A quantized base trains only under an adapter, which a script may add unasked."""
    return bool(job.script or as_bool(job.train.get("use_peft")))


def _machine(hostname: str) -> str:
    parts = [hostname]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _versions() -> dict[str, str]:
    """From the names of the .dist-info folders: importlib.metadata would parse each package's whole README."""
    versions = {"python": platform.python_version(), "mnlaunch": mnlaunch.__version__}
    versions["mnlaunch-source"] = _source_digest(Path(mnlaunch.__file__).parent)
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if match := _PACKAGE.fullmatch(entry):
                    package, version = match.groups()
                    versions.setdefault(package.removeprefix("nvidia_"), version)
    return versions


@cache
def _source_digest(package: Path) -> str:
    """Tells apart two copies of mnlaunch that state one version, as two checkouts do."""
    digest = hashlib.sha256()
    for file in sorted(package.rglob("[!.]*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def _shared_settings(job: Job, exclude_defaults: bool = False) -> dict[str, str]:
    """The values that must agree, as JSON by dotted key. `cluster` and a node's own NCCL variables may differ."""
    settings = {}
    sections = job.model_dump(exclude={"cluster", "slurm", "kubernetes", "env"}, exclude_defaults=exclude_defaults)
    sections["env"] = {name: value for name, value in job.env.items() if not _ALLOWED.fullmatch(name)}
    for path, value in leaves(sections):
        settings[dotted(path)] = json.dumps(value, ensure_ascii=False)
    return settings


def _job_keys(job: Job) -> dict[str, str]:
    """The shared settings as they travel and are shown. A variable or a long value is only a digest."""
    keys = _shared_settings(job)
    for key, text in keys.items():
        if key.startswith("env.") or len(text) > _LONGEST_VALUE:
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
            keys[key] = f"a value with digest {digest}"
    return keys
