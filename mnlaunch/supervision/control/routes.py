"""Finds a job wherever it was launched, and has an order carried out there."""

import shutil
from collections.abc import Mapping

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.schema import Job
from mnlaunch.preflight.checks.words import ranges
from mnlaunch.supervision.control import on_kubernetes, on_slurm, over_ssh, reading
from mnlaunch.supervision.control.nodes import Node, nodes_of, on_storage
from mnlaunch.supervision.control.orders import Order, Output, Unreachable, carry_out
from mnlaunch.supervision.status import RunStatus


def deliver(order: Order, job: Job | None, environ: Mapping[str, str], output: Output) -> None:
    """Carries out the order. Raises Failure if that cannot be done, or there is no run to do it to.

    Args:
        job: None if the user named only a folder, which must then be one that this machine sees.
    """
    problems: list[Finding] = []  # that matter only if the job is found nowhere else
    try:
        nodes = nodes_of(order.folder, order.job_name)
    except Failure as failure:
        if not job or failure.findings[0].code == "output-in-use":
            raise
        # A scheduler or an ssh login may know us as another user, and does not need this machine's mounts.
        if _ask_scheduler(order, job, [], environ, output, problems):
            return
        if job.cluster.hosts and _ask_hosts(order, job, environ, output, problems):
            return
        raise

    is_scheduled = not nodes or bool(nodes[0].state.scheduler)
    if job and is_scheduled and _ask_scheduler(order, job, nodes, environ, output, problems):
        return
    if nodes and carry_out(order, nodes, output):
        return
    if job and _ask_hosts(order, job, environ, output, problems):
        return
    if order.action == "logs" and _show_what_is_left(order, job, output, problems):
        return
    if nodes:
        message = "The job is running, and this log is not here, or not yet."
        fix = "--follow waits for a run that is starting. If the nodes do not share output_dir, try the log's own node."
        raise Failure(_missing_rank(order) or Finding("log-missing", message, fix, file=str(order.folder)), *problems)
    raise Failure(_nothing_found(order, is_sure=not problems), *problems)


def _ask_scheduler(
    order: Order, job: Job, nodes: list[Node], environ: Mapping[str, str], output: Output, problems: list[Finding]
) -> bool:
    """Returns whether a scheduler had the job, and the order has been carried out."""
    try:
        if job.for_kubernetes:
            return on_kubernetes.deliver(order, job, nodes, environ, output)
        if shutil.which("squeue", path=environ.get("PATH")):
            return on_slurm.deliver(order, job, nodes, environ, output)
        if job.slurm:
            message = "The job has a `slurm` section, and squeue is not installed here."
            problems.append(Finding("scheduler-unreachable", message, "run this on the cluster's login node."))
    except Failure as failure:
        if failure.findings[0].code != "scheduler-unreachable":
            raise
        problems += failure.findings
    return False


def _ask_hosts(order: Order, job: Job, environ: Mapping[str, str], output: Output, problems: list[Finding]) -> bool:
    try:
        return over_ssh.deliver(order, job, environ, output)
    except Unreachable as failure:
        problems += failure.findings
        return False


def _show_what_is_left(order: Order, job: Job | None, output: Output, problems: list[Finding]) -> bool:
    """Shows the log of a run that has ended, from this machine's files."""
    for problem in problems:
        reason = problem.message.partition("\n")[0].rstrip(":.")
        output.note(f"{reason}. Looking only at this machine's files.")
    if carry_out(order, [], output):
        return True
    if order.rank is not None:
        return False
    if job and on_slurm.show_last_batch_log(job, output):
        return True
    if not reading.has_log(reading.log_path(order.folder, 0)):  # an earlier release kept no copy of its console
        return False
    output.note("The run's console was not kept. This is rank 0's log.")
    return carry_out(order.changed(rank=0), [], output)


def _missing_rank(order: Order) -> Finding | None:
    ranks = reading.ranks_with_logs(order.folder)
    if not ranks or order.rank is None:
        return None
    message = f"Rank {order.rank} has no log here. Those that have one are {ranges(ranks)}."
    fix = "choose one of them. If the nodes do not share output_dir, run this on that rank's node."
    return Finding("log-missing", message, fix, file=str(order.folder))


def _nothing_found(order: Order, is_sure: bool) -> Finding:
    place = str(order.folder)
    same_job = "run this in the folder that the job was started in, with the same --set flags."
    if order.action == "logs":
        return _missing_rank(order) or Finding("log-missing", "No run has left a log here.", same_job, file=place)

    if is_sure and order.job_name:
        message = f"Job {order.job_name} is not running, and you have not queued it."
    else:
        message = "No job is running in this folder, as this machine sees it."
    try:
        record = on_storage(order.folder, lambda: RunStatus.of(order.folder)).record
    except Failure:
        fix = f"{same_job} If it was started by hand and only its nodes see output_dir, run this on one of them."
        return Finding("not-running", message, fix, file=place)
    if record.state in ("finished", "failed", "stopped"):
        return Finding("not-running", f"{message} The last run there {record.state}.", file=place)
    fix = "see `mnlaunch status`. Only `mnlaunch run` takes requests, and a plain `accelerate launch` does not."
    return Finding("not-running", message, fix, file=place)
