"""`mnlaunch verify`."""

import contextlib
import logging
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn

import typer

from mnlaunch.cli.options import JobFile, Json, Overrides
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Finding, UsageError, listed, printable

if TYPE_CHECKING:
    from mnlaunch.cluster.gpus import Gpu
    from mnlaunch.job.schema import Job
    from mnlaunch.verify.layout import SmallLayout

# For the stock reference, which may be this process, and for the ranks, which are told their GPU separately.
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
    built_in: Annotated[
        bool, typer.Option("--built-in", help="Run the built-in trainer in place of the job's script.")
    ] = False,
) -> None:
    """Prove on this machine, with a shrunken model, that the job's layout and script train what one process does."""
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
        folder = (keep or Path(scratch, "runs")).resolve()
        with contextlib.redirect_stdout(sys.stderr):  # the libraries print
            gpu = _if_torch_can_use(gpu)
            if job.script and not built_in:
                outcome = _verify_script(job, folder, Path(scratch).resolve(), gpu)
            else:
                outcome = _verify_built_in(job, folder, gpu)
        unsettled = [warning for warning in warnings if not _is_settled(warning, job, built_in)]
        _report(outcome, unsettled, as_json)


class _Outcome(NamedTuple):
    """What a trial has found.

    Attributes:
        gaps: The largest difference of each kind.
        details: More fields for --json.
    """

    layout: "SmallLayout"
    gaps: dict[str, float]
    limits: dict[str, float]
    findings: list[Finding]
    details: dict[str, Any]


def _say(text: str) -> None:
    typer.echo(printable(text), err=True)


def _if_torch_can_use(gpu: "Gpu | None") -> "Gpu | None":
    import torch

    if gpu and not torch.backends.cuda.is_built():
        _say(f"torch {torch.__version__} is a build without CUDA, so the {gpu.name} is not used.")
        return None
    return gpu


def _verify_built_in(job: "Job", folder: Path, gpu: "Gpu | None") -> _Outcome:
    from mnlaunch.verify.parity import STEPS, limits_for
    from mnlaunch.verify.trial import Trial

    trial = Trial.of(job, folder, gpu)
    _say(f"Training a shrunken model for {STEPS} steps with {trial} on {trial.device}, and with one process.")
    trial.train_both()
    differences, findings = trial.compare()
    if job.script:
        message = f"The built-in {trial.method.label} ran, not the script."
        findings.append(job.finding("verify-built-in", "script", message, "", "info"))
    limits = limits_for(trial.method)
    return _Outcome(trial, {name: getattr(differences, name) for name in limits}, limits, findings, {})


def _verify_script(job: "Job", folder: Path, scratch: Path, gpu: "Gpu | None") -> _Outcome:
    from mnlaunch.verify.script.comparison import LIMITS
    from mnlaunch.verify.script.trial import ScriptTrial

    temporary = scratch / "tmp"
    temporary.mkdir()
    trial = ScriptTrial.of(job, folder, temporary, gpu, _say)
    comparison, findings = trial.run()
    if comparison.models:
        _say(f"Compared what it saves to {listed(comparison.models)}.")
    largest = comparison.largest
    limits = {kind: limit for kind, limit in LIMITS.items() if kind in largest}
    first = comparison.first_difference
    details = {"models": comparison.models, "first_difference": first.description if first else None}
    return _Outcome(trial.layout, {kind: largest[kind] for kind in limits}, limits, findings, details)


def _is_settled(warning: Finding, job: "Job", built_in: bool) -> bool:
    """Whether the warning is about a model or a script that has now been tried under TP."""
    is_about_script = warning.file == job.script_file
    return warning.code == "tp-unchecked" and not (built_in and is_about_script)


def _report(outcome: _Outcome, warnings: list[Finding], as_json: bool) -> NoReturn:
    layout, gaps, limits, findings, details = outcome
    if not as_json:
        typer.echo(f"The layout ran on {layout.device}.")
        width = max(map(len, gaps))
        for name, gap in gaps.items():
            mark = "✓" if gap <= limits[name] else "✗"
            typer.echo(f"{mark} {name:<{width}}  differs by at most {gap:.1e}   (limit {limits[name]:.0e})")
    conclude(
        findings + warnings,
        as_json,
        layout=str(layout),
        device=layout.job["cluster"]["device"],
        device_name=layout.gpu.name if layout.gpu else "CPU",
        differences={name: gap if math.isfinite(gap) else None for name, gap in gaps.items()},
        limits=limits,
        **details,
    )
