"""The layout of a job that leaves the number of ranks to each node, once all nodes have said what they have."""

from collections.abc import Sequence

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.procs import as_written, simplest
from mnlaunch.job.schema import Job
from mnlaunch.preflight.checks.words import disagreement, lines, names
from mnlaunch.preflight.facts import Facts


def layout_on(job: Job, nodes: Sequence[Facts]) -> tuple[Layout, list[Finding]]:
    """The job's layout on these nodes, given by rank. If the job does not divide them, a bare one and the errors.

    A node may be smaller because it has lost a GPU. So the smaller nodes are named, even where the job can train.
    """
    procs = simplest(node.procs for node in nodes)
    errors = []
    try:
        layout = layout_of(job, len(nodes), procs)
    except UsageError as impossible:
        layout = Layout(len(nodes), procs)
        errors = impossible.findings
    if not layout.has_unequal_nodes:
        return layout, errors

    counts, _ = disagreement(nodes, lambda node: node.procs)
    counted = "GPUs" if all(node.procs == len(node.gpus) for node in nodes) else "ranks"
    message = f"The nodes have unequal numbers of {counted}: {counts}."
    smaller = names(node for node in nodes if node.procs < layout.most_procs)
    lost_a_gpu = "if a node should have more, see `nvidia-smi -L` there."
    if errors:
        message = lines([message, *(error.message for error in errors)])
        fix = f"{lost_a_gpu} Otherwise {errors[0].fix}"
        return layout, [Finding("world-size-mismatch", message, fix, nodes=smaller)]
    message += f" The job uses all {layout.world_size}."
    fix = f"{lost_a_gpu} Otherwise set cluster.procs_per_node to {as_written(procs)}, which ends this warning."
    return layout, [Finding("nodes-unequal", message, fix, "warning", smaller)]
