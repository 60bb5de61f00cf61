"""This node's place in the job. Precedence: flag, then job file, then environment, then default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mnlaunch.cluster.gpus import visible_gpu_count
from mnlaunch.configs.accelerate import DEFAULT_PORT
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.schema import Job


@dataclass(frozen=True)
class Placement:
    layout: Layout
    node_rank: int
    master_addr: str
    master_port: int
    device: Literal["cuda", "cpu"]
    scheduler: Literal["slurm"] | None = None


def place(job: Job, node_rank: int | None, environ: Mapping[str, str]) -> Placement:
    cluster = job.cluster
    gpus = 0 if cluster.device == "cpu" else visible_gpu_count(environ)
    device: Literal["cuda", "cpu"] = "cuda" if gpus or cluster.device == "cuda" else "cpu"
    layout = layout_of(job, cluster.nodes or 1, cluster.procs_per_node or gpus or 1)
    master = cluster.master_addr or "127.0.0.1"
    return Placement(layout, node_rank or 0, master, cluster.master_port or DEFAULT_PORT, device)
