"""A job's layout at a size that fits on this machine, and its run through `mnlaunch run`."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.placement import unplaced
from mnlaunch.configs.files import as_yaml, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import axes_text
from mnlaunch.job.schema import Cluster, Job
from mnlaunch.runtime.processes import end_with_parent
from mnlaunch.verify import devices

MICRO = 2
ACCUMULATION = 2
MAX_RANKS = 8  # with more, DP is left out; each rank takes about 0.6 GB of host memory


def layout_sections(job: Job, gpu: Gpu | None) -> dict[str, Any]:
    """The sections of a small job that has this job's layout, in fp32. Raises a Failure if the GPU has no room."""
    dp, replicas = _data_parallel_sizes(job)
    ranks = _worker_size(job) * dp
    if gpu:
        devices.check_memory(gpu, ranks)
    nodes = ranks if gpu else replicas
    shard_nodes = nodes // replicas if replicas > 1 else None
    procs: int | list[int] = ranks // nodes
    if _tries_unequal_nodes(job, gpu, replicas):
        dp = 3
        nodes = 2
        procs = [_worker_size(job), 2 * _worker_size(job)]
    return {
        "name": "verify",
        "cluster": {"nodes": nodes, "procs_per_node": procs, "device": "cuda" if gpu else "cpu"},
        "parallel": {**job.parallel.model_dump(), "cp": _cp(job), "shard_nodes": shard_nodes},
        "precision": "fp32",
        "kernels": job.kernels,
        "batch": {"global": MICRO * ACCUMULATION * dp, "micro": MICRO},
    }


def _tries_unequal_nodes(job: Job, gpu: Gpu | None, replicas: int) -> bool:
    """Whether the trial has one worker on one node, and two on another. Ranks that share a GPU are a node each."""
    return job.cluster.has_unequal_nodes and not gpu and replicas == 1 and 3 * _worker_size(job) <= MAX_RANKS


@dataclass(frozen=True)
class SmallLayout:
    """A small job with the layout of a real one.

    Attributes:
        folder: Holds its job file and logs. Its output_dir is `layout` in there.
        job: The small job, as the sections of a job file.
        gpu: The GPU that its ranks share, or None for CPUs. The stock process always runs on the CPU.
    """

    folder: Path
    job: dict[str, Any]
    gpu: Gpu | None = None

    @property
    def ranks(self) -> int:
        return Cluster(**self.job["cluster"]).world_size or 0

    @property
    def device(self) -> str:
        """What the ranks run on, for a sentence."""
        if self.gpu:
            return f"one {self.gpu.name} ({self.gpu.uuid})"
        return "CPUs"

    def __str__(self) -> str:
        """The layout, as in "tp 2 x dp 2, ZeRO-3"."""
        parallel = self.job["parallel"]
        tp, cp = parallel["tp"], parallel["cp"]
        parts = [axes_text(tp, cp, self.ranks // (tp * cp)), f"ZeRO-{parallel['zero_stage']}"]
        if parallel["engine"] == "fsdp2":
            parts.append("FSDP2")
        if parallel["shard_nodes"]:
            parts.append("hybrid sharding")
        if Cluster(**self.job["cluster"]).has_unequal_nodes:
            parts.append("unequal nodes")
        if parallel["sequence_parallel"]:
            parts.append("sequence parallel")
        return ", ".join(parts)

    @contextmanager
    def running(self, env: dict[str, str]) -> Iterator[None]:
        """Starts the job with these variables. Leaving the block waits for it, and raises a Failure if it failed.

        The job's supervisor bounds that wait.
        """
        write_file(self.folder / "job.yaml", as_yaml(self.job))
        runs = self._start_on_gpu(self.gpu, env) if self.gpu else [self._start_run("layout.log", ["--local"], env)]
        try:
            yield
            has_failed = any(run.wait() for run in runs)
        finally:
            for run in runs:
                run.terminate()
        if has_failed:
            raise self._failure_of_run()

    def _start_on_gpu(self, gpu: Gpu, env: dict[str, str]) -> list[subprocess.Popen[bytes]]:
        master = ["--main_process_ip=127.0.0.1", f"--main_process_port={devices.free_port()}"]
        runs = []
        for node in range(self.ranks):
            log = f"layout-node-{node}.log" if node else "layout.log"
            node_env = env | devices.one_rank_node_environment(node, gpu.uuid) | devices.WITHOUT_TF32
            runs.append(self._start_run(log, [*master, f"--node-rank={node}"], node_env))
        return runs

    def _start_run(self, log: str, flags: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with open(self.folder / log, "wb") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "mnlaunch", "run", str(self.folder / "job.yaml"), *flags],
                stdout=output,
                stderr=output,
                env={**unplaced(os.environ), **env},
                preexec_fn=functools.partial(end_with_parent, os.getpid()),
            )

    def _failure_of_run(self) -> Failure:
        """With the run's own findings, or with its output if it ended before it had any."""
        verdict = self.folder / "layout/mnlaunch/verdict.json"
        causes = []
        if verdict.exists():
            causes = [Finding.from_dict(cause) for cause in json.loads(verdict.read_text())["findings"]]
        message = f"The shrunken model did not train with {self}."
        if not causes:
            message += "\n" + (self.folder / "layout.log").read_text(errors="replace")
        fix = "pass --keep DIR to see its logs."
        if self.gpu:
            fix += f" If other processes hold the GPU, or it is in an exclusive compute mode, {devices.USE_CPU}"
        return Failure(Finding("verify-failed", message, fix), *causes)


def world_size(job: Job) -> int:
    """0 if the job leaves it to the cluster."""
    return job.cluster.world_size or 0


def _cp(job: Job) -> int:
    """The trial's cp: the job's, or the most that there is room for, but at least 2."""
    return min(job.parallel.cp, max(2, MAX_RANKS // job.parallel.tp))


def _worker_size(job: Job) -> int:
    return job.parallel.tp * _cp(job)


def _data_parallel_sizes(job: Job) -> tuple[int, int]:
    """The trial's dp, and how many replicas hybrid sharding divides it into: two of each, where there is room."""
    worker = _worker_size(job)
    if world_size(job) == job.parallel.tp * job.parallel.cp or 2 * worker > MAX_RANKS:
        return 1, 1
    is_hybrid = job.parallel.shard_nodes not in (None, job.cluster.nodes)
    if not is_hybrid:
        return 2, 1
    shards = 2 if 4 * worker <= MAX_RANKS else 1
    return 2 * shards, 2
