"""`mnlaunch verify`."""

import contextlib
import logging
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from mnlaunch.cli.options import JobFile, Json, Overrides
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Finding, UsageError

if TYPE_CHECKING:
    from mnlaunch.cluster.gpus import Gpu
    from mnlaunch.job.schema import Job
    from mnlaunch.verify.trial import Trial

# For this process, which is the stock reference, and for the ranks, which are told their GPU separately.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "USE_HUB_KERNELS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
}


def verify(
    job_file: JobFile,
    overrides: Overrides = None,
    as_json: Json = False,
    keep: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder to keep both runs in.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Train on CPUs even if this machine has a GPU.")] = False,
) -> None:
    """Prove on this machine, with a shrunken model, that the job's layout trains what one process does."""
    from mnlaunch.job.load import load_job
    from mnlaunch.validation.validate import validate
    from mnlaunch.verify.devices import emptiest_gpu

    with reporting(as_json), tempfile.TemporaryDirectory(prefix="mnlaunch-verify-") as scratch:
        job = load_job(job_file, overrides or ())
        warnings = validate(job)
        if keep and keep.exists():
            raise UsageError(Finding("file-exists", "It exists already.", "name a new folder.", file=str(keep)))

        gpu = None
        if not cpu and job.cluster.device != "cpu":
            gpu = emptiest_gpu(os.environ)
        os.environ.update(_ENVIRONMENT)
        # DeepSpeed would warn that it sees no GPU, which is true only of this process.
        logging.getLogger("DeepSpeed").addFilter(lambda record: "accelerator to CPU" not in record.getMessage())
        with contextlib.redirect_stdout(sys.stderr):  # the libraries print
            trial = _train(job, keep.absolute() if keep else Path(scratch), gpu)
        _report(job, trial, warnings, as_json)


def _train(job: "Job", folder: Path, gpu: "Gpu | None") -> "Trial":
    import torch

    from mnlaunch.verify.trial import STEPS, Trial

    if gpu and not torch.backends.cuda.is_built():
        typer.echo(f"torch {torch.__version__} is a build without CUDA, so the {gpu.name} is not used.", err=True)
        gpu = None
    trial = Trial.of(job, folder, gpu)
    typer.echo(
        f"Training a shrunken model for {STEPS} steps with {trial} on {_device_of(trial)}, and with one process.",
        err=True,
    )
    trial.train_both()
    return trial


def _device_of(trial: "Trial") -> str:
    if trial.gpu:
        return f"one {trial.gpu.name} ({trial.gpu.uuid})"
    return "CPUs"


def _report(job: "Job", trial: "Trial", warnings: list[Finding], as_json: bool) -> NoReturn:
    from mnlaunch.verify.parity import limits_for

    differences, findings = trial.compare()
    for warning in warnings:
        is_settled = warning.code == "tp-unchecked" and warning.file != job.script  # the model is now checked
        if not is_settled:
            findings.append(warning)
    if job.script:
        message = f"The built-in {trial.method.label} ran, not the script."
        findings.append(job.finding("verify-built-in", "script", message, "", "info"))

    limits = limits_for(trial.method)
    gaps = {name: getattr(differences, name) for name in limits}
    if not as_json:
        typer.echo(f"The layout ran on {_device_of(trial)}.")
        for name, gap in gaps.items():
            mark = "✓" if gap <= limits[name] else "✗"
            typer.echo(f"{mark} {name:<9}  differs by at most {gap:.1e}   (limit {limits[name]:.0e})")
    conclude(
        findings,
        as_json,
        layout=str(trial),
        device=trial.job["cluster"]["device"],
        device_name=trial.gpu.name if trial.gpu else "CPU",
        differences={name: gap if math.isfinite(gap) else None for name, gap in gaps.items()},
        limits=limits,
    )
