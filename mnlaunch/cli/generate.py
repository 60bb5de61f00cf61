"""`mnlaunch generate`: writes a job as ordinary files for `accelerate launch`, sbatch and kubectl."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli.options import JobFile, Overrides
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, ok, printable, show

if TYPE_CHECKING:
    from mnlaunch.job.layout import Layout
    from mnlaunch.job.schema import Job

MASTER_PLACEHOLDER = "<address-of-node-0>"
_USUAL_GPU_COUNTS = (8, 4, 2, 1)


def generate(
    job_file: JobFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path("generated"),
    overrides: Overrides = None,
) -> None:
    """Write the accelerate, DeepSpeed, sbatch and Kubernetes files, and print each node's command."""
    from mnlaunch.artifacts.generated import sparing_users_files
    from mnlaunch.cluster.placement import known
    from mnlaunch.configs.files import config_names, write_configs, write_file
    from mnlaunch.configs.kubernetes.manifests import Manifests, as_manifest_text
    from mnlaunch.configs.sbatch import sbatch_script
    from mnlaunch.configs.sbatch_options import requested_size, sbatch_options
    from mnlaunch.job.layout import arithmetic_findings
    from mnlaunch.job.load import layout_of
    from mnlaunch.planning.fit import checkpoint_bytes

    with reporting():
        job, warnings = job_for_elsewhere(job_file, overrides)
        checkpoint_size = checkpoint_bytes(job)
        manifests = Manifests.of(job, checkpoint_size) if job.for_kubernetes else None

        stated = known(job, os.environ)
        requested = requested_size(job)
        nodes = job.cluster.nodes or requested.nodes or stated.nodes
        procs = stated.procs_per_node or requested.gpus
        if not procs:
            procs, assumptions = _assume_procs(job, nodes)
            warnings += assumptions
        layout = layout_of(job, nodes, procs)

        master = stated.master_addr or "127.0.0.1"
        if not stated.master_addr and nodes > 1:
            master = MASTER_PLACEHOLDER
            if not manifests:
                warnings.append(_unknown_master(job))

        texts = {}
        if not layout.has_unequal_nodes:  # Slurm would choose the nodes and their order
            options = sbatch_options(job, nodes, Path.cwd(), checkpoint_size)
            texts["job.sbatch"] = sbatch_script(job, options, Path.cwd())
        if manifests:
            texts["kubernetes.yaml"] = as_manifest_text(manifests.objects)
            warnings += manifests.warnings
        with sparing_users_files(out, [*config_names(job), *texts], lambda line: typer.echo(printable(line), err=True)):
            accelerate_config = write_configs(job, layout, out, for_plain_launch=True)
            for name, text in texts.items():
                write_file(out / name, text)

        show(arithmetic_findings(job, nodes, procs) + warnings, err=True)
        typer.echo(f"# {layout}")
        if layout.has_unequal_nodes:
            typer.echo(
                "# accelerate divides --num_processes by the nodes, so each node passes its own ranks times that."
            )
        if manifests:
            _show_kubectl_command(job, out / "kubernetes.yaml")
        _show_node_commands(job, layout, accelerate_config, master, stated.master_port)


def job_for_elsewhere(job_file: Path, overrides: list[str] | None) -> tuple["Job", list[Finding]]:
    """Load and validate a job that will run later, on other machines.

    Returns:
        The job, with the hosts of any hostfile listed in it, and its warnings.
    """
    from mnlaunch.cluster.hosts import with_hosts_listed
    from mnlaunch.job.load import load_job
    from mnlaunch.validation.validate import validate

    job = with_hosts_listed(load_job(job_file, overrides or ()))
    return job, validate(job, slurm=True)


def _assume_procs(job: "Job", nodes: int) -> tuple[int, list[Finding]]:
    """The ranks on each node of a job that does not say, and a warning if that is a guess.

    The files must state a number, and this machine may be a laptop or a login node.
    """
    from mnlaunch.cluster.gpus import visible_gpu_count, visible_gpus

    if job.cluster.device == "cpu":
        return 1, []
    has_no_working_driver = any(gpu.fault for gpu in visible_gpus(os.environ))  # as on many login nodes
    gpus = 0 if has_no_working_driver else visible_gpu_count(os.environ)
    if gpus and nodes == 1:
        return gpus, []
    procs = gpus or _typical_procs(job, nodes)
    message = (
        f"cluster.procs_per_node is not set, and this machine has {gpus} GPUs. The configs and "
        f"the commands assume {procs} on each node; job.sbatch takes what Slurm gives."
    )
    fix = "set cluster.procs_per_node to the number of GPUs on each node."
    return procs, [job.finding("value-assumed", "cluster.procs_per_node", message, fix, "warning")]


def _typical_procs(job: "Job", nodes: int) -> int:
    """The largest usual number of GPUs in a node that suits the job's batch and TP sizes."""
    from mnlaunch.job.layout import arithmetic_findings

    is_for_a_cluster = nodes > 1 or job.cluster.device == "cuda" or job.parallel.tp * job.parallel.cp > 1 or job.slurm
    if not is_for_a_cluster:
        return 1
    for procs in _USUAL_GPU_COUNTS:
        if ok(arithmetic_findings(job, nodes, procs)):
            return procs
    return _USUAL_GPU_COUNTS[0]


def _unknown_master(job: "Job") -> Finding:
    message = f"Node 0's address is not known, so the commands say {MASTER_PLACEHOLDER}."
    if not job.cluster.has_unequal_nodes:
        message += " job.sbatch needs none."
    fix = "replace it, or set cluster.master_addr."
    return job.finding("value-assumed", "cluster.master_addr", message, fix, "info")


def _show_kubectl_command(job: "Job", manifest_file: Path) -> None:
    command = ["kubectl"]
    if job.kubernetes.context:
        command.append(f"--context={job.kubernetes.context}")
    command += ["apply", "-f", str(manifest_file)]
    typer.echo(printable(f"\n# every node, on Kubernetes\n{shlex.join(command)}"))


def _show_node_commands(job: "Job", layout: "Layout", config: Path, master_addr: str, master_port: int) -> None:
    from mnlaunch.cluster.gloo import plain_launch_environment
    from mnlaunch.configs.accelerate import launch_arguments, rank_environment

    variables = plain_launch_environment(job) | rank_environment(job)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    for node in range(layout.nodes):
        arguments = launch_arguments(job, layout, str(config), node, master_addr, master_port)
        typer.echo(f"\n# node {node}")
        typer.echo(printable(" ".join([*assignments, "accelerate launch", shlex.join(arguments)])))
