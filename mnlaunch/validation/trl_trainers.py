"""TRL's trainers that run only through a `script`, and what `data` and `plan` cannot judge for each."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from mnlaunch.findings import Finding, UsageError, nearest
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS, is_module
from mnlaunch.job.text import read_bytes
from mnlaunch.methods import METHODS


@dataclass(frozen=True)
class ScriptTrainer:
    """One of those trainers.

    Attributes:
        label: The name of its class, without "Trainer". In lower case, it is the name of TRL's script.
        columns: What it reads of a row.
        uncounted: What it needs beyond a step of SFT, which is all that `plan` estimates.
    """

    label: str
    columns: str
    uncounted: str


_PROMPTS = "`prompt`, and any columns that the reward functions take"
_GENERATION = "the time and the KV cache of generation, any reward model, and the reference model if beta is not 0"
TRAINERS = (
    ScriptTrainer("GRPO", _PROMPTS, _GENERATION),
    ScriptTrainer("RLOO", _PROMPTS, _GENERATION),
    ScriptTrainer("Distillation", "`prompt`", "the teacher, and the time and the KV cache of generation"),
    ScriptTrainer(
        "KTO",
        "`prompt`, `completion` and `label`, or `prompt`, `chosen` and `rejected`",
        "the reference model, and the forward passes for the KL term",
    ),
    ScriptTrainer("Reward", "`chosen` and `rejected`, with or without `prompt`", "the second sequence of each pair"),
)
_SCRIPT_NAMES = (*METHODS, *(trainer.label.lower() for trainer in TRAINERS))


def trainer_of(job: Job) -> ScriptTrainer | None:
    """The first of these trainers that the job's script calls or derives from. TRL's own are known by their names."""
    if not job.script_file:
        return None
    for trainer in TRAINERS:
        if job.script == TRL_SCRIPTS + trainer.label.lower():
            return trainer
    try:
        source = read_bytes(job.script_file)
    except UsageError:
        return None
    for trainer in TRAINERS:
        if re.search(rf"\b{trainer.label}Trainer[()]".encode(), source):
            return trainer
    return None


def unchecked_data(job: Job) -> Finding | None:
    """Why `data` checks no row of this job. None if it can check them."""
    trainer = trainer_of(job)
    if trainer is None:
        return None
    message = (
        f"No row was checked: TRL's {trainer.label}Trainer prepares its own, so their form, their lengths and the "
        f"number of steps are not known here. It reads {trainer.columns}."
    )
    fix = "run `mnlaunch verify JOB`, which takes the first rows through the script itself."
    return job.finding("data-not-checked", "script", message, fix, "warning")


def doubt_of_plan(job: Job) -> str:
    """What `plan` assumes of a job's script."""
    doubt = f"Your script is taken to train as the built-in {METHODS[job.method].label} does, "
    doubt += "but to hold all its logits at once."
    if trainer := trainer_of(job):
        doubt += f" {trainer.label}Trainer also needs what is not counted here: {trainer.uncounted}."
    return doubt


def name_findings(job: Job) -> list[Finding]:
    """A finding for a name that TRL has no script of. Without TRL here, the nodes may have a release that does."""
    script = job.script or ""
    is_missing = script.startswith(TRL_SCRIPTS) and is_module(script) and job.script_file == script
    name = script.removeprefix(TRL_SCRIPTS)
    if not is_missing or name in _SCRIPT_NAMES:
        return []
    meant = nearest(name, _SCRIPT_NAMES)
    fix = f"did you mean {TRL_SCRIPTS}{meant}?" if meant else f"choose one of {', '.join(_SCRIPT_NAMES)}."
    message = f"TRL has no script named {name:.200}."
    return [job.finding("path-missing", "script", message, fix, "error" if find_spec("trl") else "warning")]
