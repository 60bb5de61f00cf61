"""`mnlaunch submit`: checks a job, and hands it to Slurm or Kubernetes."""

import os
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from mnlaunch.cli.data import sample_findings
from mnlaunch.cli.generate import job_for_elsewhere
from mnlaunch.cli.options import JobFile, Overrides, flags_that_are_on, refuse_both
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Failure, Finding, UsageError, printable, show

if TYPE_CHECKING:
    from mnlaunch.job.procs import Procs
    from mnlaunch.job.schema import Job
    from mnlaunch.launchers.base import Launcher, NodeCommand


class _Submission(NamedTuple):
    """A job that is ready to be submitted.

    Attributes:
        text: The sbatch script or the manifests that the launcher would submit.
        warnings: What to question in that request.
    """

    launcher: "Launcher"
    text: str
    warnings: list[Finding]


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be submitted.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Stream the log, and exit with the job's status.")] = False,
    fetch: Annotated[bool, typer.Option("--fetch", help="First fetch the model, for nodes with no internet.")] = False,
    data_check: Annotated[bool, typer.Option(help="First check a sample of the data.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="As for `mnlaunch run`.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="As for `mnlaunch run`.")] = False,
) -> None:
    """Submit the job to Slurm, or to Kubernetes if it has a `kubernetes` section."""
    from mnlaunch.launchers.base import NodeCommand

    with reporting():
        refuse_both("--overwrite and --resume", overwrite, resume)
        job, warnings = job_for_elsewhere(job_file, overrides)
        command = NodeCommand("run", flags_that_are_on({"--overwrite": overwrite, "--resume": resume}))
        if job.slurm and job.for_kubernetes:
            message = "The job has both a `slurm` and a `kubernetes` section."
            fix = "leave one out, with `--set slurm=` or `--set kubernetes=`."
            raise UsageError(job.finding("contradiction", "kubernetes", message, fix))

        # The model comes first, since the request depends on its size.
        warnings += _model_findings(job, fetch=fetch and not dry_run)
        submission = _on_kubernetes(job, command) if job.for_kubernetes else _on_slurm(job, command)
        warnings += submission.warnings
        if not (dry_run or overwrite or resume or job.for_kubernetes):
            _refuse_taken_output(job)
        if data_check:
            warnings += sample_findings(job)
        show(warnings, err=True)

        if dry_run:
            typer.echo(submission.text, nl=False)
            return
        submission.launcher.start()
        if follow:
            raise typer.Exit(submission.launcher.wait())


def _refuse_taken_output(job: "Job") -> None:
    """Spares a job the wait in the queue if its nodes would refuse its output_dir."""
    from pathlib import Path

    from mnlaunch.configs.sbatch_options import given_options
    from mnlaunch.job.layout import Layout
    from mnlaunch.job.load import layout_of
    from mnlaunch.supervision.control.nodes import on_storage
    from mnlaunch.supervision.output_dir import OutputDir

    # Another job may yet change the folder, or it is not the one that this path names here.
    if given_options(job).keys() & {"dependency", "chdir"}:
        return
    if job.batch.global_:  # which is all that the check needs of a layout
        layout = Layout(1, 1, accumulation=job.batch.global_)
    elif job.cluster.nodes and job.cluster.procs_per_node:
        layout = layout_of(job, job.cluster.nodes, job.cluster.procs_per_node)
    else:
        return
    if refusal := on_storage(Path(job.output_dir), OutputDir(job, layout, node=0).refusal_before_queue):
        raise Failure(refusal)


def _on_slurm(job: "Job", command: "NodeCommand") -> _Submission:
    from mnlaunch.configs.sbatch_options import request_findings, requested_memory
    from mnlaunch.launchers.slurm import SlurmLauncher

    launcher = SlurmLauncher(job, command, os.environ)
    warnings = request_findings(job, launcher.checkpoint_bytes)
    warnings += _size_findings(job, launcher.nodes, launcher.procs_per_node, requested_memory(job))
    return _Submission(launcher, launcher.script, warnings)


def _on_kubernetes(job: "Job", command: "NodeCommand") -> _Submission:
    from mnlaunch.configs.kubernetes.manifests import as_manifest_text
    from mnlaunch.configs.kubernetes.settings import memory_bytes
    from mnlaunch.launchers.kubernetes.launcher import KubernetesLauncher

    launcher = KubernetesLauncher(job, command, os.environ)
    manifests = launcher.manifests
    cluster = manifests.job.cluster
    warnings = manifests.warnings + _size_findings(job, cluster.nodes or 1, cluster.procs_per_node, memory_bytes(job))
    return _Submission(launcher, as_manifest_text(manifests.objects), warnings)


def _size_findings(job: "Job", nodes: int, procs: "Procs | None", host_bytes: int | None) -> list[Finding]:
    """Whether the job's batch and memory suit the requested size. Nothing, if the ranks on a node are not known."""
    from mnlaunch.job.layout import arithmetic_findings
    from mnlaunch.job.load import layout_of
    from mnlaunch.planning.fit import fit_findings

    if not procs:
        return []
    layout = layout_of(job, nodes, procs)
    return arithmetic_findings(job, nodes, procs) + fit_findings(job, layout, None, host_bytes)


def _model_findings(job: "Job", fetch: bool) -> list[Finding]:
    """With `fetch`, download a model of the hub. Returns a note if the job would have to download it itself."""
    from mnlaunch.hub import HubModel
    from mnlaunch.validation.validate import validate

    model = HubModel.of(job.train, job.env)
    if model and fetch:
        model.fetch(lambda _: None, weights=False)
        validate(job)  # now that its config is here, and before its weights are
        model.fetch(lambda text: typer.echo(printable(text), err=True))
    if not model or model.cached() or job.for_kubernetes:  # the pods' cache is not this machine's
        return []
    message = f"{model.name} is not in the hub's cache here, so the job will download it while it holds its GPUs."
    fix = "pass --fetch to download it first. Nodes with no internet need that."
    return [job.finding("model-not-cached", "train.model_name_or_path", message, fix, "info")]
