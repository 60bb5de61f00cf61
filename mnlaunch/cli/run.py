"""`mnlaunch run`: starts the nodes of a job, or is one of them."""

import os
import signal
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated, Literal

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import reporting

_OVERWRITE = (
    "Start afresh in an output_dir that holds results. Its checkpoints, metrics and model move to "
    "mnlaunch/replaced-*/; nothing is deleted."
)
_RESUME = "Go on from output_dir's checkpoints although the job has changed or has finished."
_SHORTEST_FREEZE_SECONDS = 60
_LONGEST_FREEZE_SECONDS = 10**9  # bash counts them


def run(
    job_file: options.JobFile,
    node_rank: options.NodeRank = None,
    overrides: options.Overrides = None,
    timeout: options.Timeout = 600,
    local: options.Local = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE)] = False,
    resume: Annotated[bool, typer.Option("--resume", help=_RESUME)] = False,
    num_machines: options.NumMachines = None,
    num_processes: options.NumProcesses = None,
    main_process_ip: options.MainProcessIp = None,
    main_process_port: options.MainProcessPort = None,
) -> None:
    """Run on every node: preflight, then `accelerate launch` under supervision. The same job again resumes."""
    if os.getpid() == 1:  # as in a pod: the kernel drops a signal that process 1 has no handler for
        signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))

    from mnlaunch.cluster.placement import place
    from mnlaunch.compat.versions import missing_for_a_run
    from mnlaunch.job.load import load_job
    from mnlaunch.supervision.submission import Submission
    from mnlaunch.validation.validate import validate

    with reporting():
        options.refuse_both("--overwrite and --resume", overwrite, resume)
        options.refuse_both("--local and --node-rank", local, node_rank is not None)
        overrides = options.cluster_overrides(
            job_file, overrides, num_machines, num_processes, main_process_ip, main_process_port
        )
        job = load_job(job_file, overrides)
        # One node of several must not leave alone over its own files: it tells the others after preflight.
        validate(job, files=options.is_alone_or_launching(job, local, node_rank))
        flags = options.flags_that_are_on({"--overwrite": overwrite, "--resume": resume})
        os.environ.update(Submission.of(os.environ).variables)
        options.fan_out(job, "run", flags, local, node_rank, timeout)

        # From here on, this process is one node.
        from mnlaunch.supervision.node import Run

        placement = place(job, node_rank, os.environ)
        missing = missing_for_a_run(built_in=not job.script)  # told to all nodes, by preflight
        placement = replace(placement, problems=placement.problems + missing)
        node = Run(job, placement, timeout, _start_mode(overwrite, resume), os.environ)
        with _watchdog(placement.node_rank, job.supervise.stall_timeout):
            raise typer.Exit(node.until_the_end())


def _watchdog(node_rank: int, stall_timeout: float) -> AbstractContextManager[None]:
    """Ends this node if it freezes, so that it holds neither its GPUs nor, as node 0, the whole allocation."""
    from mnlaunch.configs.sbatch import END_FILE
    from mnlaunch.runtime.watchdog import killed_if_frozen

    seconds = round(min(max(stall_timeout, _SHORTEST_FREEZE_SECONDS), _LONGEST_FREEZE_SECONDS))
    last_words = (
        f"✗ node-lost\n  Node {node_rank}'s mnlaunch has been frozen for {seconds} s, and is being killed.\n"
        "  Fix: run the same command again: it resumes from the newest complete checkpoint."
    )
    status_file = os.environ.get(END_FILE, "") if node_rank == 0 else ""
    return killed_if_frozen(seconds, last_words, status_file)


def _start_mode(overwrite: bool, resume: bool) -> Literal["overwrite", "resume", "safe"]:
    """What to do with an output_dir that holds results."""
    if overwrite:
        return "overwrite"
    if resume:
        return "resume"
    return "safe"
