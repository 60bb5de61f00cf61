"""The warning that `run` gives when `plan` knows a much faster layout for the cluster that preflight has measured."""

import shlex

from mnlaunch.findings import Finding
from mnlaunch.job.document import dotted
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.planning.choice import with_micro
from mnlaunch.planning.duration import USUAL_STEPS, steps_of
from mnlaunch.planning.fit import setup_at_hand
from mnlaunch.planning.hardware import Hardware, Measured, hardware_of
from mnlaunch.planning.search import Estimate, estimate, estimates, is_plain
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.planning.write import yaml_word

LEAST_RATIO = 1.5
# Less than this is not worth a restart, in a run or in a step. A short step on CPUs is mostly what `plan` leaves out.
LEAST_RUN_SECONDS = 600
LEAST_GPU_STEP_SECONDS = 0.05
LEAST_CPU_STEP_SECONDS = 1


def faster_layout_findings(job: Job, layout: Layout, measured: Measured) -> list[Finding]:
    """One warning, with the flags to set, if another layout would save much of the run's time.

    There is none for a script, whose model and steps may be anything, nor for a model whose size would be a guess.
    """
    cuda = bool(measured.cuda)
    setup = None if job.script else setup_at_hand(job, layout, cuda)
    if setup is None or not setup.has_known_memory or layout.tp > setup.model.max_tp:
        return []
    hardware = hardware_of(cuda, layout.procs_per_node, measured)
    own = estimate(setup, hardware)
    if not own.fits or not _is_worth_saving(own.seconds.total, setup):  # the latter spares a short run the search
        return []

    filling = with_micro(setup, None)  # which needs no search over batch.micro, and suits rows of any length
    searched = filling if filling.fills_memory else setup
    candidates = estimates(searched, hardware, among=lambda choice: is_plain(choice, own))
    best = next((candidate for candidate in candidates if _is_safe(candidate, own, setup)), own)
    saving = own.seconds.total - best.seconds.total
    if own.seconds.total < LEAST_RATIO * best.seconds.total or not _is_worth_saving(saving, setup):
        return []
    fix = f"start the run with {_flags(setup, own, best)}"
    if best.choice.engine != own.choice.engine:
        fix += ", and without this run's checkpoints, which the other engine cannot load"
    report = shlex.quote(f"{job.output_dir}/mnlaunch/preflight.json")
    fix += f". `mnlaunch plan JOB --report {report} --table` lists the layouts."
    return [job.finding("layout-slow", "parallel", _message(setup, hardware, own, best), fix, "warning")]


def _is_worth_saving(step_seconds: float, setup: TrainingSetup) -> bool:
    least = LEAST_GPU_STEP_SECONDS if setup.cuda else LEAST_CPU_STEP_SECONDS
    return step_seconds >= least and step_seconds * (steps_of(setup) or USUAL_STEPS) >= LEAST_RUN_SECONDS


def _is_safe(candidate: Estimate, own: Estimate, setup: TrainingSetup) -> bool:
    """Whether it surely fits, and trains the same.

    Where the rows may be longer than they are taken to be, it must not need more memory for each.
    """
    choice = candidate.choice
    if choice.micro not in (None, own.choice.micro) and (setup.has_router_loss or not setup.has_known_length):
        return False
    return candidate.fits and (setup.has_known_length or choice.recomputation == own.choice.recomputation)


def _message(setup: TrainingSetup, hardware: Hardware, own: Estimate, best: Estimate) -> str:
    facts = f"rows of {setup.lengths.mean:,.0f} tokens"
    if setup.layout.nodes > 1:
        facts += f" and the measured {hardware.network * 8e-9:.3g} Gbit/s between nodes"
    ratio = own.seconds.total / best.seconds.total
    return f"With {facts}, another layout is estimated to be {ratio:.1f} times as fast: {best.choice}."


def _flags(setup: TrainingSetup, own: Estimate, best: Estimate) -> str:
    """The `--set` flags that turn the job's layout into the best one, and keep its global batch."""
    job = setup.job
    present = own.choice.keys(job)
    values = {path: value for path, value in best.choice.keys(job).items() if (path, value) not in present.items()}
    if job.batch.given_micro and not best.choice.micro:
        values["batch", "micro"] = None
    if not job.batch.global_:
        values["batch", "global"] = best.layout.global_batch
    return " ".join(f"--set {shlex.quote(f'{dotted(path)}={yaml_word(value)}')}" for path, value in values.items())
