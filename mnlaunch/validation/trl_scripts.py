"""What TRL's own scripts would refuse once the job has its nodes."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from mnlaunch.findings import Finding, nearest
from mnlaunch.job import hints
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS, is_module
from mnlaunch.job.train import MAX_FINDINGS, RENAMED, options

SCRIPTS = ("sft", "dpo", "grpo", "rloo", "distillation", "kto", "reward")


@cache
def _record() -> dict[str, Any]:
    """It is written by `make generated`, because TRL takes 7 s to import, and a login node need not have it."""
    return dict(json.loads(files("mnlaunch.validation").joinpath("trl_scripts.json").read_text()))


def _name_of(job: Job) -> str | None:
    """The name of the job's script among TRL's, such as "grpo". None for any other script."""
    script = job.script or ""
    if script.startswith(TRL_SCRIPTS) and is_module(script):
        return script.removeprefix(TRL_SCRIPTS)
    return None


def name_findings(job: Job) -> list[Finding]:
    """A finding for a name that TRL has no script of. Without TRL here, the nodes may have a release that does."""
    name = _name_of(job)
    if name is None or name in SCRIPTS or job.script_file != job.script:
        return []
    meant = nearest(name, SCRIPTS)
    fix = f"did you mean {TRL_SCRIPTS}{meant}?" if meant else f"choose one of {', '.join(SCRIPTS)}."
    message = f"TRL has no script named {name:.200}."
    return [job.finding("path-missing", "script", message, fix, "error" if find_spec("trl") else "warning")]


def option_findings(job: Job) -> list[Finding]:
    """The names under `train` that the script lacks, and the values that its trainer cannot start with."""
    name = _name_of(job)
    if name not in SCRIPTS:
        return []
    findings = list(_unknown_options(job, [*_record()["shared"], *_record()["own"][name]]))
    if job.script_args or not job.trainer_flags:  # the options may then come from elsewhere, such as --config
        return findings
    if name in _record()["num_generations"]:
        findings += _generation_findings(job, _record()["num_generations"][name])
    if name == "kto" and job.batch.micro == 1 and job.train.get("loss_type") != "apo_zero_unpaired":
        message = "KTO estimates its KL term from the other rows of a micro-batch, and batch.micro is 1."
        findings.append(job.finding("contradiction", "batch.micro", message, "set it to 2 or more."))
    if name == "reward" and as_bool(job.train.get("use_peft")) and job.train.get("lora_task_type") != "SEQ_CLS":
        message = "A reward model is a classifier, and its adapter would be made for a language model."
        findings.append(job.finding("missing-key", "train.use_peft", message, "set lora_task_type to SEQ_CLS."))
    return findings


def unchecked_options(job: Job) -> list[Finding]:
    """What `check` leaves to the script."""
    if _name_of(job) not in SCRIPTS:
        return []
    message = f"Only {job.script} itself can judge the rows, any reward functions, and most values under `train`."
    return [job.finding("script-unchecked", "script", message, "run `mnlaunch verify JOB`.", "info")]


def _unknown_options(job: Job, names: list[str]) -> Iterator[Finding]:
    unknown = [key for key in job.train if key.replace("-", "_") not in names]
    for key in unknown[:MAX_FINDINGS]:
        path = ("train", key)
        if RENAMED.get(key) in names:
            fix = f"its name is now {RENAMED[key]}."
        elif key in options():
            fix = "remove it: it is one of the built-in trainers' options."
        else:
            fix = hints.fix_for(path, names) or "remove it. If only your release of TRL has it, use script_args."
        yield job.finding("unknown-key", path, f"train.{key:.200} is not an option of {job.script}.", fix)


def _generation_findings(job: Job, default: int) -> Iterator[Finding]:
    """By default, GRPO and RLOO generate for one step at a time, which must hold all completions of its prompts."""
    generations = job.train.get("num_generations") or default
    has_own_size = job.train.get("generation_batch_size") or job.train.get("steps_per_generation")
    if has_own_size or not isinstance(generations, int):
        return
    workers = (job.cluster.world_size or 0) // job.parallel.tp
    completions = job.batch.global_ or job.batch.micro * workers  # 0 while the cluster's size is open
    if completions % generations:
        message = f"A step has {completions} completions, which is not a multiple of num_generations ({generations})."
        yield job.finding("contradiction", "batch.global", message, "set batch.global to such a multiple.")
