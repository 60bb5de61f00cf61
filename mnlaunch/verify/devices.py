"""The GPU that `verify` trains on, and how several ranks share it.

NCCL refuses two ranks on one GPU only if it takes them for one host. So each rank runs as a node of its own, with its
own host id, and they talk by sockets over loopback. They take turns on the GPU: that shows correctness, not speed.
"""

import socket
from collections.abc import Mapping

from mnlaunch.cluster.gpus import Gpu, visible_gpus
from mnlaunch.findings import Failure, Finding

# An estimate for a rank of a shrunken model: a CUDA context, NCCL's buffers and preflight's test messages.
BYTES_PER_RANK = 3 << 29

# TF32 rounds a product's inputs to 10 bits, which would be a larger error than the limits allow.
WITHOUT_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}

USE_CPU = "pass --cpu to verify without the GPU."


def emptiest_gpu(environ: Mapping[str, str]) -> Gpu | None:
    """The visible GPU with the most free memory, or None if there is no GPU.

    Raises:
        Failure: If the driver cannot describe any of them.
    """
    gpus = visible_gpus(environ)
    working = [gpu for gpu in gpus if not gpu.fault]
    if gpus and not working:
        raise Failure(Finding("gpu-unavailable", gpus[0].fault, f"repair the driver, or {USE_CPU}"))
    return max(working, key=_free_bytes, default=None)


def check_memory(gpu: Gpu, ranks: int) -> None:
    """Raises a Failure if the GPU is too small or too busy for this many ranks."""
    needed = ranks * BYTES_PER_RANK
    if gpu.total_bytes is None or _free_bytes(gpu) >= needed:
        return
    message = f"verify runs {ranks} ranks on one GPU, which need about {_gib(needed)}."
    if gpu.total_bytes < needed:
        message += f" The {gpu.name} has only {_gib(gpu.total_bytes)}."
        fix = USE_CPU
    else:
        message += f" The {gpu.name} is busy: {_gib(_free_bytes(gpu))} of {_gib(gpu.total_bytes)} are free."
        fix = f"wait for what `nvidia-smi` lists there, or {USE_CPU}"
    raise Failure(Finding("gpu-unavailable", message, fix))


def one_rank_node_environment(node: int, gpu_uuid: str) -> dict[str, str]:
    """The variables of a node that has one rank, and shares this machine and its GPU with the other nodes."""
    return {
        "CUDA_VISIBLE_DEVICES": gpu_uuid,
        "MNLAUNCH_TEST_SHARE_GPU": "1",  # preflight would refuse it otherwise
        "MNLAUNCH_LOCAL": "1",  # listen on loopback alone
        "NCCL_HOSTID": f"mnlaunch-node-{node}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_MNNVL_ENABLE": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _free_bytes(gpu: Gpu) -> int:
    return (gpu.total_bytes or 0) - (gpu.used_bytes or 0)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
