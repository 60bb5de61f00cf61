"""Loads a job for planning. Its layout may not divide the cluster, as when the number of nodes has just changed."""

from pathlib import Path

from mnlaunch.findings import UsageError, ok
from mnlaunch.job.layout import Layout, arithmetic_findings
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.job.schema import Job


def load_to_plan(path: Path, overrides: list[str]) -> Job:
    try:
        return load_job(path, overrides, trains=False)
    except UsageError as invalid:
        if {one.code for one in invalid.findings if one.severity == "error"} - {"tp-indivisible", "batch-indivisible"}:
            raise
    # The arithmetic is checked only where both sizes are known, so each is read without the other.
    nodes = load_job(path, [*overrides, "cluster.procs_per_node=null"], trains=False).cluster.nodes
    job = load_job(path, [*overrides, "cluster.nodes=null"], trains=False)
    return job.model_copy(update={"cluster": job.cluster.model_copy(update={"nodes": nodes})})


def starting_layout(job: Job, nodes: int, procs_per_node: int) -> Layout:
    """The job's own, or else a stand-in with its cluster and its global batch, which is all that the search keeps."""
    if ok(arithmetic_findings(job, nodes, procs_per_node)):
        return layout_of(job, nodes, procs_per_node)
    world = nodes * procs_per_node
    return Layout(nodes, procs_per_node, tp=world, accumulation=job.batch.global_ or job.batch.micro * world)
