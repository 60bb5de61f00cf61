"""Whether each node's GPUs, compiler, RDMA ports and limits will carry its ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

from mnlaunch.cluster import health, nccl
from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.rdma import RdmaPort
from mnlaunch.findings import Finding, listed
from mnlaunch.job.layout import Layout
from mnlaunch.preflight.checks.words import grouped, lines, names, node_list, size
from mnlaunch.preflight.facts import Facts

_SHM_WANTED = 1 << 30
_SHM_FOR_A_GPU = 8 << 20  # less than NCCL's buffers for a single peer
_MEMLOCK_WANTED = 1 << 30
_GPU_FULL = 0.9  # of its memory
_GPU_IN_USE = 0.1
_SLOW_PRODUCT = 0.75  # of the median speed


def check_hardware(nodes: Sequence[Facts]) -> list[Finding]:
    """Check each node's hardware and limits. Nodes with the very same finding share it."""
    on_gpus = any(node.device == "cuda" for node in nodes)
    may_share_gpu = _may_share_gpu(nodes)
    every_gpu = [gpu for node in nodes for gpu in node.used_gpus]
    world = sum(node.procs for node in nodes)
    affected: dict[Finding, list[Facts]] = {}
    for node in nodes:
        found: list[Finding] = []
        if on_gpus:
            found += _gpus(node)
        found += health.symptoms_of(node.used_gpus, every_gpu)
        if not may_share_gpu:
            found += _gpu_memory(node)
        found += _toolchain(node)
        found += _limits(node, world)
        found += _rdma(node, nodes)
        for finding in found:
            affected.setdefault(finding, []).append(node)
    findings = [replace(finding, nodes=names(group)) for finding, group in affected.items()]
    if not may_share_gpu:
        findings += _shared_gpus(nodes)
    return findings


def _may_share_gpu(nodes: Sequence[Facts]) -> bool:
    """NCCL lets ranks share a GPU if it takes them for different hosts, which is how one GPU can test it."""
    host_ids = {node.env.get("NCCL_HOSTID", "") for node in nodes} - {""}
    return len(host_ids) == len(nodes) and all(node.test_shares_gpu and node.procs == 1 for node in nodes)


def _gpus(node: Facts) -> Iterator[Finding]:
    visible = node.env.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
    used = node.used_gpus
    if used and used[0].fault:
        fix = (
            "see `nvidia-smi` and `dmesg` there; reload the driver, or reboot the node. "
            "To train on the CPU, set cluster.device to cpu."
        )
        yield Finding("gpu-unavailable", used[0].fault, fix)
    elif len(used) < node.procs:
        yield _too_few_gpus(node, setting)
    elif len({gpu.uuid for gpu in used}) < len(used):
        fix = f"name each GPU once: export CUDA_VISIBLE_DEVICES={','.join(map(str, range(node.procs)))}"
        yield Finding("gpu-unavailable", f"Two ranks would share one GPU.{setting}", fix)
    elif len(used) > 1 and any(gpu.parent for gpu in used):
        message = f"Its {node.procs} ranks are on MIG instances, which NCCL does not support."
        yield Finding("gpu-unavailable", message, "use whole GPUs, or set cluster.procs_per_node to 1.", "warning")


def _too_few_gpus(node: Facts, setting: str) -> Finding:
    """`setting` is a sentence on CUDA_VISIBLE_DEVICES, if that is set."""
    count = len(node.used_gpus)
    if node.device == "cuda":
        noun = "GPU" if count == 1 else "GPUs"
        message = f"It sees {count} {noun}, and its ranks need {node.procs}.{setting}"
    else:
        message = f"It sees no GPU, or was told to use none, while other nodes train on GPUs.{setting}"
    steps = ["check `nvidia-smi -L` there"]
    if setting:
        steps.append("unset CUDA_VISIBLE_DEVICES")
    if count and node.listed_procs:
        steps.append(f"or give it {count} in cluster.procs_per_node.")
    elif count:
        steps.append(f"or set cluster.procs_per_node to {count}.")
    else:
        steps.append("or set cluster.device to cpu on every node.")
    return Finding("gpu-unavailable", message, ", ".join(steps))


def _gpu_memory(node: Facts) -> Iterator[Finding]:
    texts = []
    fullest = 0.0
    for index, gpu in enumerate(node.used_gpus):
        if gpu.used_bytes and gpu.total_bytes and gpu.used_bytes > _GPU_IN_USE * gpu.total_bytes:
            texts.append(f"GPU {index} has {size(gpu.used_bytes)} of {size(gpu.total_bytes)} in use.")
            fullest = max(fullest, gpu.used_bytes / gpu.total_bytes)
    if texts:
        fix = "stop what `nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv` lists there."
        yield Finding("gpu-unavailable", lines(texts, 8), fix, "error" if fullest > _GPU_FULL else "warning")


def _shared_gpus(nodes: Sequence[Facts]) -> list[Finding]:
    """Nodes on one machine (--local, or containers) that were given the same GPU."""
    users: dict[str, list[Facts]] = {}
    for node in nodes:
        for uuid in {gpu.uuid for gpu in node.used_gpus if gpu.uuid.startswith(("GPU-", "MIG-"))}:
            users.setdefault(uuid, []).append(node)
    texts = []
    involved = []
    for uuid, group in sorted(users.items()):
        if len(group) > 1:
            texts.append(f"{node_list(group)} would each put a rank on {uuid}.")
            involved += group
    if not texts:
        return []
    return [Finding("gpu-unavailable", lines(texts), "give each its own CUDA_VISIBLE_DEVICES.", nodes=names(involved))]


def _toolchain(node: Facts) -> Iterator[Finding]:
    if node.triton_lacks:
        effect = "The first step would fail." if node.runs_triton else "The first Triton kernel to be built would fail."
        message = f"Triton compiles C while the job runs, and does not find {listed(node.triton_lacks)}. {effect}"
        fix = "install gcc and Python's headers (python3-dev), or load their modules; CC names another compiler."
        yield Finding("compiler-missing", message, fix, "error" if node.runs_triton else "warning")


def _limits(node: Facts, world: int) -> Iterator[Finding]:
    limits = node.limits
    if limits.shm_bytes < _SHM_WANTED and (node.device == "cuda" or node.procs > 1):
        needs_it = node.device == "cuda" and node.procs > 1 and node.env.get("NCCL_SHM_DISABLE") != "1"
        fatal = needs_it and limits.shm_bytes < _SHM_FOR_A_GPU
        message = f"/dev/shm has {size(limits.shm_bytes)} free. Ranks and data loaders pass data through it."
        fix = (
            "start the container with --shm-size=16g or --ipc=host; on Kubernetes, mount an emptyDir of medium Memory."
        )
        yield Finding("host-limit", message, fix, "error" if fatal else "warning")
    # gloo keeps a socket to every other rank, and node 0's store one to every rank.
    if limits.open_files is not None and limits.open_files < max(1024, 4 * world):
        message = f"A process may open {limits.open_files} files, and the job has {world} ranks to connect."
        fatal = limits.open_files < world + 16 and (node.uses_gloo or node.rank == 0)
        yield Finding("host-limit", message, "run `ulimit -n 65536` first.", "error" if fatal else "warning")
    if limits.cpus < node.procs and (limits.cpus == 1 or node.device == "cuda"):
        noun = "CPUs" if limits.cpus > 1 else "CPU"
        message = f"Its {node.procs} ranks may use only {limits.cpus} {noun} between them."
        fix = f"allow more: under Slurm, pass --cpus-per-task={4 * node.procs} to srun as well as to sbatch."
        yield Finding("host-limit", message, fix, "warning")
    if usable_rdma(node) and limits.memlock_bytes is not None and limits.memlock_bytes < _MEMLOCK_WANTED:
        message = f"A process may lock {size(limits.memlock_bytes)} of memory, and RDMA must lock its buffers."
        fix = (
            "run `ulimit -l unlimited` first; for Docker, pass --ulimit memlock=-1. A pod must run as root with "
            "IPC_LOCK, or on a node whose container runtime has LimitMEMLOCK=infinity."
        )
        yield Finding("host-limit", message, fix, "warning")


def _selected_rdma(node: Facts) -> list[RdmaPort]:
    """The ports that NCCL's settings select, active or not."""
    if node.nodes == 1 or _told_to_use_sockets(node):
        return []

    def is_selected(port: RdmaPort) -> bool:
        if port.is_efa:
            return bool(node.net_plugin)
        named = nccl.matches(port.device, node.env.get("NCCL_IB_HCA", ""), port.port)
        return named and node.env.get("NCCL_IB_DISABLE") != "1"

    return list(filter(is_selected, node.rdma))


def _told_to_use_sockets(node: Facts) -> bool:
    return node.env.get("NCCL_NET", "").lower() == "socket"


def usable_rdma(node: Facts) -> list[RdmaPort]:
    """The ports that NCCL can use between nodes."""
    return [port for port in _selected_rdma(node) if port.active]


def sends_over_sockets(node: Facts) -> bool:
    """Whether NCCL's data goes over TCP. If not, it only bootstraps over TCP, on the first of its interfaces."""
    return _told_to_use_sockets(node) or not (node.net_plugin or usable_rdma(node))


def _rdma(node: Facts, nodes: Sequence[Facts]) -> Iterator[Finding]:
    selected = _selected_rdma(node)
    pattern = node.env.get("NCCL_IB_HCA")
    without_pattern = replace(node, env=node.env | {"NCCL_IB_HCA": ""})
    if not selected and _selected_rdma(without_pattern):
        message = f"NCCL_IB_HCA is {pattern!r}, which matches none of its RDMA ports: {listed(node.rdma, 8)}."
        yield Finding("host-limit", message, "correct it, or unset NCCL_IB_HCA.", "warning")

    down = [f"{port} ({port.state})" for port in selected if not port.active]
    if not down:
        return
    message = f"RDMA ports that are not active: {listed(down)}."
    active_count = len(selected) - len(down)
    # Cards often have a second port with no cable, on every node alike.
    if active_count and not pattern and active_count >= max(len(usable_rdma(other)) for other in nodes):
        yield Finding("host-limit", message, severity="info")
    else:
        yield Finding("host-limit", message, "check `ibstat` there, the cable, and the subnet manager.", "warning")


class _TimedGpu(NamedTuple):
    """A GPU, and the speed of its matrix product."""

    node: Facts
    local_rank: int
    gpu: Gpu
    flops: float


def check_products(nodes: Sequence[Facts], flops: Mapping[int, float]) -> list[Finding]:
    """Warn of GPUs that are slower than others of their model. CPU ranks share their cores, and are not compared.

    Args:
        flops: By rank, the speed of its matrix product.
    """
    if _may_share_gpu(nodes):
        return []
    timed = []
    by_model: dict[str, list[float]] = {}
    layout = Layout(len(nodes), tuple(node.procs for node in nodes))
    for node in nodes:
        for local_rank, gpu in enumerate(node.used_gpus):
            speed = flops.get(layout.ranks_of(node.rank)[local_rank])
            if node.device == "cuda" and speed:
                timed.append(_TimedGpu(node, local_rank, gpu, speed))
                by_model.setdefault(gpu.name, []).append(speed)
    medians = {model: median_high(speeds) for model, speeds in by_model.items()}

    fix = "look at `nvidia-smi -q -d PERFORMANCE,POWER` there, or exclude the node: every step waits for this GPU."
    findings = []
    for node, local_rank, gpu, speed in timed:
        if speed < _SLOW_PRODUCT * medians[gpu.name]:
            rates = f"{speed / 1e12:.0f} TFLOP/s; the median of its model is {medians[gpu.name] / 1e12:.0f}"
            message = f"GPU {local_rank} ({gpu.uuid}) multiplies matrices at {rates}."
            findings.append(Finding("gpu-unhealthy", message, fix, "warning", (node.name,)))
    return findings


def check_transport(nodes: Sequence[Facts], transports: Sequence[str]) -> list[Finding]:
    """Warn if NCCL chose sockets beside working RDMA. `transports` holds what NCCL's log said on each node."""
    if len(nodes) == 1:
        return []
    slow = [node for node in nodes if transports[node.rank] == "Socket" and any(port.active for port in node.rdma)]
    findings = []
    for fix, group in grouped(slow, _rdma_fix).items():
        ports = listed([port for port in group[0].rdma if port.active])
        message = f"NCCL uses TCP sockets, though RDMA is up ({ports}). Traffic between nodes will be far slower."
        findings.append(Finding("rdma-unused", message, fix, "warning", names(group)))
    return findings


def _rdma_fix(node: Facts) -> str:
    on_efa = any(port.is_efa for port in node.rdma)
    if _told_to_use_sockets(node):
        return "unset NCCL_NET."
    if on_efa and node.net_plugin:
        return (
            f"{node.net_plugin} did not start on EFA. It must be aws-ofi-nccl's, `fi_info -p efa` must list the "
            "devices, and containers need /dev/infiniband."
        )
    if on_efa:
        return (
            "NCCL reaches EFA only through aws-ofi-nccl. Install it, and put its folder on LD_LIBRARY_PATH; "
            "if its file is libnccl-net-ofi.so, set NCCL_NET_PLUGIN=ofi."
        )
    if node.env.get("NCCL_IB_DISABLE") == "1":
        return "unset NCCL_IB_DISABLE."
    if not usable_rdma(node):
        return "unset NCCL_IB_HCA, which selects no active port."
    return "install libibverbs (rdma-core), and give containers /dev/infiniband; `ibv_devinfo` must list the ports."
