"""TRL's trainers that run only through a `script`, and what `data` and `plan` cannot judge for each."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS
from mnlaunch.job.text import read_bytes
from mnlaunch.methods import METHODS
from mnlaunch.methods.spec import TrainOptions


def _never(_train: TrainOptions) -> bool:
    return False


def _grpo_has_batch_loss(train: TrainOptions) -> bool:
    masks_by_entropy = train.get("top_entropy_quantile") not in (None, 1)
    return train.get("loss_type") == "bnpo" or bool(train.get("entropy_coef")) or masks_by_entropy


def _kto_has_batch_loss(train: TrainOptions) -> bool:
    return train.get("loss_type") != "apo_zero_unpaired"


@dataclass(frozen=True)
class ScriptTrainer:
    """One of those trainers.

    Attributes:
        label: The name of its class, without "Trainer". In lower case, it is the name of TRL's script.
        columns: What it reads of a row.
        uncounted: What it needs beyond a step of SFT, which is all that `plan` estimates.
        has_batch_loss: Whether a row's loss depends on the other rows of its micro-batch.
    """

    label: str
    columns: str
    uncounted: str
    has_batch_loss: Callable[[TrainOptions], bool] = _never


_PROMPTS = "`prompt`, and any columns that the reward functions take"
_GENERATION = "the time and the KV cache of generation, any reward model, and the reference model if beta is not 0"
TRAINERS = (
    ScriptTrainer("GRPO", _PROMPTS, _GENERATION, _grpo_has_batch_loss),
    ScriptTrainer("RLOO", _PROMPTS, _GENERATION),
    ScriptTrainer("Distillation", "`prompt`", "the teacher, and the time and the KV cache of generation"),
    ScriptTrainer(
        "KTO",
        "`prompt`, `completion` and `label`, or `prompt`, `chosen` and `rejected`",
        "the reference model, and the forward passes for the KL term",
        _kto_has_batch_loss,
    ),
    ScriptTrainer("Reward", "`chosen` and `rejected`, with or without `prompt`", "the second sequence of each pair"),
)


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


def depends_on_micro_batch(job: Job) -> bool:
    """Whether another batch.micro would change what the job learns, so that `plan` must keep it."""
    trainer = trainer_of(job)
    if trainer is None:
        return METHODS[job.method].has_batch_loss(job.train)
    return trainer.has_batch_loss(job.train)
