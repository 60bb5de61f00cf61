"""`mnlaunch preflight`: proves that a job's nodes can train together."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli import options
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import printable, show

if TYPE_CHECKING:
    from mnlaunch.preflight.report import PreflightReport

_FILE = "A job file or an accelerate config. Without one, the flags and the environment describe the cluster."
_NO_COLLECTIVE = "Stop before the collective, and so never import torch."
_ALL_PAIRS = "Probe between every pair of nodes, also when there are more than 32."


def preflight(
    file: Annotated[Path | None, typer.Argument(metavar="JOB", help=_FILE, show_default=False)] = None,
    node_rank: options.NodeRank = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
    timeout: options.Timeout = 600,
    local: options.Local = False,
    no_collective: Annotated[bool, typer.Option("--no-collective", help=_NO_COLLECTIVE)] = False,
    all_pairs: Annotated[bool, typer.Option("--all-pairs", help=_ALL_PAIRS)] = False,
    config_file: Annotated[
        Path | None,
        typer.Option("--config_file", "--config-file", metavar="FILE", help="accelerate's way to give JOB."),
    ] = None,
    num_machines: options.NumMachines = None,
    num_processes: options.NumProcesses = None,
    main_process_ip: options.MainProcessIp = None,
    main_process_port: options.MainProcessPort = None,
) -> None:
    """Run on every node: prove that they can train together, or name the fault, the node and the fix."""
    from mnlaunch.cluster.placement import known, place
    from mnlaunch.job.load import load_job
    from mnlaunch.launchers.local import is_local
    from mnlaunch.preflight.accelerate import read_accelerate_config
    from mnlaunch.preflight.node import preflight as run_preflight
    from mnlaunch.preflight.rendezvous import Options

    with reporting(as_json):
        options.refuse_both("JOB and --config_file", file, config_file)
        options.refuse_both("--local and --node-rank", local, node_rank is not None)
        file = file or config_file
        config = read_accelerate_config(file)
        if config:  # it becomes overrides of an empty job, below those of the command line
            file = None
            overrides = [*config.overrides, *(overrides or ())]
            sets_procs = any(override.startswith("cluster.procs_per_node") for override in overrides)
            if num_processes is None and not sets_procs:
                num_processes = config.num_processes
            if config.gpu_ids:
                os.environ["CUDA_VISIBLE_DEVICES"] = config.gpu_ids
        overrides = options.cluster_overrides(
            file, overrides, num_machines, num_processes, main_process_ip, main_process_port
        )
        job = load_job(file, overrides, trains=False)
        if job.train or job.script:
            from mnlaunch.validation.validate import validate

            validate(job, files=options.is_alone_or_launching(job, local, node_rank))

        switches = {"--json": as_json, "--no-collective": no_collective, "--all-pairs": all_pairs}
        options.fan_out(job, "preflight", options.flags_that_are_on(switches), local, node_rank, timeout)

        # From here on, this process is one node.
        # One config is shared by all nodes, so a scheduler's rank says more than its machine_rank.
        if config and node_rank is None and known(job, os.environ).node_rank is None:
            node_rank = config.machine_rank
        settings = Options(timeout, not no_collective, all_pairs, is_local(os.environ))
        placement = place(job, node_rank, os.environ)
        if job.supervise.spare_nodes:
            all_nodes = placement.layout.nodes + job.supervise.spare_nodes
            placement = replace(placement, layout=placement.layout.for_preflight(all_nodes))

        # Under srun all nodes write to one log. Each prints a failure, since Slurm may end node 0 before it can.
        quiet = placement.scheduler == "slurm" and placement.node_rank != 0
        with _progress_display(quiet) as on_progress:
            report = run_preflight(job, placement, settings, on_progress)
        if as_json:
            details = report.to_dict()
            del details["findings"]
            conclude(report.findings, as_json, **details)
        if not quiet or not report.ok:
            _show_report(report)
        raise typer.Exit(0 if report.ok else 1)


def _show_report(report: "PreflightReport") -> None:
    if report.ok:
        typer.echo(f"{report.summary()}\n")
    show(report.findings)
    if report.exclude and not any("--exclude=" in finding.fix for finding in report.findings):
        typer.echo(printable(f"Nodes to exclude: {','.join(report.exclude)}"))
    typer.secho(report.headline(), fg="green" if report.ok else "red", bold=True)


@contextmanager
def _progress_display(quiet: bool) -> Iterator[Callable[[str], None]]:
    """A function that shows progress. On a terminal it rewrites one line; a log gets a line for each change."""
    if quiet:
        yield lambda text: None
    elif not sys.stderr.isatty():
        yield lambda text: typer.echo(printable(text), err=True)
    else:
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("Starting.") as status:
            yield lambda text: status.update(Text(printable(text)))
