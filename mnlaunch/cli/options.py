"""The flags that commands share, accelerate's spellings among them, and what follows from them."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mnlaunch.findings import Finding, UsageError

if TYPE_CHECKING:
    from mnlaunch.job.schema import Job

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, as in parallel.tp=4. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and nothing else.")]


def _option(*names: str, **settings: Any) -> Any:
    """An option that also takes each name with dashes for its underscores, as accelerate does."""
    dashed = [name.replace("_", "-") for name in names if "_" in name]
    return typer.Option(*names, *dashed, show_default=False, **settings)


NodeRank = Annotated[
    int | None,
    _option("--node-rank", "--machine_rank", metavar="N", help="This node, from 0. Default: from the environment."),
]
Timeout = Annotated[float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="The wait for missing nodes.")]
Local = Annotated[bool, typer.Option("--local", help="Run all nodes as processes on this machine.")]
NumMachines = Annotated[int | None, _option("--num_machines", metavar="N", help="Sets cluster.nodes.")]
NumProcesses = Annotated[int | None, _option("--num_processes", metavar="N", help="The ranks on all nodes together.")]
MainProcessIp = Annotated[str | None, _option("--main_process_ip", metavar="ADDR", help="Sets cluster.master_addr.")]
MainProcessPort = Annotated[
    int | None, _option("--main_process_port", metavar="PORT", help="Sets cluster.master_port.")
]


def refuse_both(names: str, first: object, second: object) -> None:
    """Raise UsageError if both of two arguments are given. `names` is how the message names them."""
    if first and second:
        raise UsageError(Finding("contradiction", f"{names} exclude each other.", "keep one.", file="command line"))


def flags_that_are_on(switches: Mapping[str, bool]) -> list[str]:
    """The flags whose value is true, to pass on to another mnlaunch command."""
    return [flag for flag, is_on in switches.items() if is_on]


def cluster_overrides(
    job_file: Path | None,
    overrides: Iterable[str] | None,
    num_machines: int | None = None,
    num_processes: int | None = None,
    main_process_ip: str | None = None,
    main_process_port: int | None = None,
) -> list[str]:
    """`--set` and accelerate's cluster flags together, as the KEY=VALUE texts that `load_job` takes.

    The job file is read only for `num_processes`, a total that must be divided by the job's nodes.
    """
    combined = list(overrides or ())
    cluster = {"nodes": num_machines, "master_addr": main_process_ip, "master_port": main_process_port}
    for key, value in cluster.items():
        if value is not None:
            combined.append(f"cluster.{key}={json.dumps(value)}")
    if num_processes is not None:
        combined += _procs_overrides(job_file, combined, num_processes)
    return combined


def _procs_overrides(job_file: Path | None, overrides: list[str], num_processes: int) -> list[str]:
    """What gives the job this many ranks in all: nothing if its unequal nodes have them, or else an equal share."""
    from mnlaunch.cluster.placement import known
    from mnlaunch.job.load import load_job

    job = load_job(job_file, overrides, trains=False, divides=False)
    if not job.cluster.has_unequal_nodes:
        job = job.with_cluster(procs_per_node=None)  # the flag replaces it
    with contextlib.suppress(UsageError):  # slots that cannot be used as they are may still hold an equal share
        listed = known(job, os.environ).procs_per_node
        if isinstance(listed, tuple) and sum(listed) == num_processes:
            return []
    nodes = known(job.with_cluster(procs_per_node=1), os.environ).nodes
    if num_processes < 1 or num_processes % nodes:
        meant_per_node = max(num_processes, 1)
        message = f"--num_processes ({num_processes}) is the total over all nodes, and is not a multiple of {nodes}."
        fix = f"for {meant_per_node} ranks on each node, pass {meant_per_node * nodes}."
        raise UsageError(Finding("invalid-value", message, fix, file="command line"))
    stated_nodes = [f"cluster.nodes={job.cluster.nodes}"] if job.cluster.has_unequal_nodes else []  # as its list did
    return [*stated_nodes, f"cluster.procs_per_node={num_processes // nodes}"]


def is_alone_or_launching(job: "Job", local: bool, node_rank: int | None) -> bool:
    """Whether no other node would be left waiting if this process refused the job."""
    from mnlaunch.cluster.placement import known
    from mnlaunch.launchers import ssh

    return local or ssh.wanted(job, node_rank, os.environ) or known(job, os.environ).nodes == 1


def fan_out(job: "Job", name: str, flags: list[str], local: bool, node_rank: int | None, timeout: float) -> None:
    """If this process is to start the nodes, locally or over ssh, do that and exit. If it is a node itself, return.

    Args:
        job: The job.
        name: The mnlaunch command that each node runs.
        flags: That command's flags.
        local: Whether --local was given.
        node_rank: --node-rank, which makes this process a node.
        timeout: How long each node waits for the others, in seconds.
    """
    from mnlaunch.launchers import ssh
    from mnlaunch.launchers.base import NodeCommand
    from mnlaunch.launchers.local import LocalLauncher

    command = NodeCommand(name, [f"--timeout={timeout}", *flags])
    if local:
        raise typer.Exit(LocalLauncher(job, command, os.environ).run())
    if ssh.wanted(job, node_rank, os.environ):
        raise typer.Exit(ssh.SshLauncher(job, command, os.environ, timeout).run())
