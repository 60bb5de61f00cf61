"""What a node's ranks start from: their variables, the fork server that holds their imports, and free GPUs."""

import asyncio
from collections.abc import Mapping, Sequence

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.cluster.gpus import Gpu, visible_gpus
from mnlaunch.cluster.home_cache import home_cache_environment
from mnlaunch.cluster.limits import usable_cpus
from mnlaunch.cluster.placement import Placement
from mnlaunch.configs.accelerate import rank_environment
from mnlaunch.job.schema import Job
from mnlaunch.runtime.blocking import bounded
from mnlaunch.runtime.forks import ForkServer
from mnlaunch.runtime.processes import KILL_SECONDS, wait_until
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.preload import LAUNCHER_IMPORTS, imports_for

_PRELOAD_SECONDS = 10  # preflight can name storage that does not answer, so it must not be held up for long


def start_fork_server(job: Job, placement: Placement, logs: Logs, environ: Mapping[str, str]) -> ForkServer:
    """Starts the process that imports the training libraries once for all of this node's attempts.

    Libraries read variables as they are imported, so it gets all of the ranks' that are known by now.
    """
    procs = placement.procs
    env = {**environ, **rank_environment(job)}
    if placement.device == "cuda":
        env |= gpu_environment(job, procs, logs, environ)
    env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking whether there is a GPU initialises CUDA
    if procs > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would

    def read_storage() -> tuple[list[str], dict[str, str]]:
        return imports_for(job, env), compile_cache_environment(env) | home_cache_environment(env)

    without_storage: tuple[list[str], dict[str, str]] = (list(LAUNCHER_IMPORTS), {})
    imports, cache_variables = asyncio.run(bounded(read_storage, _PRELOAD_SECONDS, without_storage))
    return ForkServer(imports, env | cache_variables)


def gpu_environment(job: Job, procs: int, logs: Logs, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables for NCCL's flight recorder and an offloaded optimizer's cores, without those that the user set."""
    env = {
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": str(logs.flight_recorder_prefix),
    }
    if job.parallel.offload != "none":  # torchrun would give each rank one thread
        env["OMP_NUM_THREADS"] = str(max(usable_cpus() // procs, 1))
    return {name: value for name, value in env.items() if name not in environ and name not in job.env}


def await_gpu_memory(idle: Sequence[Gpu], environ: Mapping[str, str]) -> None:
    """Waits until the ended ranks' memory is free again, which preflight would otherwise blame on another program.

    Args:
        idle: The GPUs as they were before the first attempt.
    """
    if not idle:
        return
    allowed_bytes = {}
    for gpu in idle:
        margin = (gpu.total_bytes or 0) // 50
        allowed_bytes[gpu.uuid] = (gpu.used_bytes or 0) + margin

    def is_free() -> bool:
        ours = [gpu for gpu in visible_gpus(environ) if gpu.uuid in allowed_bytes]
        return all((gpu.used_bytes or 0) <= allowed_bytes[gpu.uuid] for gpu in ours)

    wait_until(is_free, KILL_SECONDS, interval=0.5)
