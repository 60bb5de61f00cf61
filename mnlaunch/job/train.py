"""The `train` section: TRL's option names and types, and the keys that the rest of the job already decides."""

import json
import os
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mnlaunch.artifacts import row_rules
from mnlaunch.findings import Finding
from mnlaunch.job import hints, mixture, option_types
from mnlaunch.job.document import scalar
from mnlaunch.job.layout import Layout
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job, Method, folded
from mnlaunch.methods import METHODS

MAX_FINDINGS = 200

# Names that TRL once had, and that people's files still use.
RENAMED = {"max_seq_length": "max_length", "torch_dtype": "dtype", "evaluation_strategy": "eval_strategy"}

_PATHS = ("model_name_or_path", "dataset_name", "output_dir", "chat_template_path", "resume_from_checkpoint")
_PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}
# Options that would start a second way of distributing the model, each with its fix.
TAKEN_OVER = {
    "deepspeed": "move its settings to the job's top-level `deepspeed` section.",
    "fsdp": "remove it, and set parallel.engine to fsdp2.",
    "fsdp_config": "remove it, and set parallel.engine to fsdp2, and parallel.zero_stage.",
    "parallelism_config": "remove it, and set parallel.tp.",
    "use_cpu": "remove it, and set cluster.device to cpu.",
    "local_rank": "remove it.",
    "auto_find_batch_size": "remove it, and set batch.micro.",
}


@cache
def options(method: Method | None = None) -> dict[str, str]:
    """The options of a method's built-in trainer, each with its kind, such as "int" or "no|steps|epoch".

    They are recorded by `make generated`, because TRL takes 7 s to import.

    Args:
        method: The method's name, or None for the options of all methods. Where two methods give an option different
            kinds, the first method's counts.
    """
    recorded = json.loads(files("mnlaunch.job").joinpath("train_options.json").read_text())
    methods = [method] if method else list(METHODS)
    kinds = dict(recorded["shared"])
    for name in reversed(methods):
        kinds.update(recorded[name])
    return kinds


def other_method_fix(name: str, method: Method) -> str | None:
    """The fix for an option that `method` lacks, if another method has it."""
    for other in METHODS:
        if other != method and name in options(other):
            return f"remove it, or set `method: {other}`, which has it."
    return None


def present_name(key: str) -> str:
    """TRL's present name for an option, however it is spelt: `Max-Seq-Length` is `max_length`."""
    name = folded(key)
    return RENAMED.get(name, name)


def typed(job: Job, spellings: dict[str, str]) -> tuple[dict[str, Any], list[Finding]]:
    """Brings the `train` section under TRL's present names and types.

    A user's script defines its own options, so its names and values stay as they were typed.

    Args:
        job: The job as the schema has read it.
        spellings: Each scalar option's value as it was typed.

    Returns:
        The valid options, and a finding for each of the others.
    """
    train: dict[str, Any] = {}
    findings: list[Finding] = []
    kinds = options(job.method)
    for key, value in job.train.items():
        if len(findings) > MAX_FINDINGS:
            break
        name = key if job.script else present_name(key)
        path = ("train", key)
        if name in _PATHS and isinstance(value, str):
            value = os.path.expanduser(value)
            if re.match(r"\$(\w+/|\{\w+\})", value):
                message = f"train.{name} begins with a variable, and a job file expands none."
                fix = f'write the path out, or let your shell expand it: --set "train.{name}={value:.200}".'
                findings.append(job.finding("invalid-value", path, message, fix))

        if job.script:
            is_version = re.fullmatch(r"\d+\.\d+0", spellings.get(key, ""))  # `tag: 1.10` must not arrive as 1.1
            train[name] = spellings[key] if is_version else value
        elif name not in kinds:
            findings.append(_unknown_option(job, key))
        elif name in train:
            findings.append(job.finding("duplicate-key", path, f"train.{name} is set twice.", "keep one."))
        else:
            try:
                train[name] = option_types.converted(kinds[name], value, spellings.get(key))
            except ValidationError:
                fix = f"give {option_types.expected(kinds[name])}."
                findings.append(job.finding("invalid-value", path, f"train.{key} is {value!r:.80}.", fix))
    findings += mixture.findings(job.model_copy(update={"train": train}))
    return train, findings


def _unknown_option(job: Job, key: str) -> Finding:
    path = ("train", key)
    message = f"train.{key:.200} is not an option of TRL's {METHODS[job.method].label}."
    fix = (
        other_method_fix(present_name(key), job.method)
        or hints.fix_for(path, list(options(job.method)))
        or "remove it, or set `script` to a script that takes it."
    )
    return job.finding("unknown-key", path, message, fix)


def row_rules_of(job: Job) -> int:
    """The version of the rules for the job's rows: that of the checkpoint here that it would resume from."""
    resume_from = job.train.get("resume_from_checkpoint")
    if as_bool(resume_from) is not None:  # and not a path
        resume_from = as_bool(resume_from)
    return row_rules.of_run(Path(job.output_dir), resume_from, resumes_by_default=True)


class DecidedOption(NamedTuple):
    """The value that a trainer's option must have, and the job key that it follows from."""

    value: Any
    job_key: str


def decided(job: Job, layout: Layout | None) -> dict[str, DecidedOption]:
    """The trainer's options that follow from the job. The accumulation is among them once the layout is known."""
    values = {
        "per_device_train_batch_size": DecidedOption(job.batch.micro, "batch.micro"),
        "bf16": DecidedOption(job.precision == "bf16", "precision"),
        "fp16": DecidedOption(job.precision == "fp16", "precision"),
    }
    if layout:
        values["gradient_accumulation_steps"] = DecidedOption(layout.accumulation, "batch.global")
    return values


def contradictions(job: Job, layout: Layout | None) -> list[Finding]:
    """The options under `train` that say something else than the rest of the job."""
    findings = []
    typed_keys = {present_name(key): key for key in job.train}  # a user's script gets its options as they were typed
    for name, option in decided(job, layout).items():
        key = typed_keys.get(name, name)
        given = job.train.get(key)
        if given is None:
            continue
        meant = as_bool(given) if isinstance(option.value, bool) else scalar(str(given))
        if meant != option.value:
            message = f"train.{key} is {given!r:.80}, but {option.job_key} makes it {option.value}."
            fix = f"remove it, and set {option.job_key}."
            findings.append(job.finding("contradiction", ("train", key), message, fix))

    for name, fix in TAKEN_OVER.items():
        key = typed_keys.get(name, name)
        given = job.train.get(key)
        if given and as_bool(given) is not False:
            message = f"train.{key} would override how the job is distributed."
            findings.append(job.finding("contradiction", ("train", key), message, fix))

    dtype = job.train.get("dtype")
    precision = _PRECISION_OF_DTYPE.get(str(dtype))
    if precision and precision != job.precision:
        message = f"train.dtype is {dtype}, but precision is {job.precision}."
        findings.append(job.finding("contradiction", "train.dtype", message, "remove it, and set precision."))
    return findings


def missing(job: Job, rejected: set[str]) -> list[Finding]:
    """A finding for the model and for the data, if the built-in trainer is not given them.

    A key that is misspelt, misplaced or among the `rejected` counts as given, since it has a finding already.
    """
    if job.script or rejected & {"train", "script"}:
        return []
    filled = [key for key, value in job.train.items() if value not in (None, "")]
    present: set[str | None] = set(rejected)
    for key in filled[:MAX_FINDINGS]:
        present.add(hints.meant(("train", key), list(options())))
    if "train.datasets" in present and job.train.get("datasets") != []:
        present.add("train.dataset_name")

    findings = []
    for name in ("model_name_or_path", "dataset_name"):
        if f"train.{name}" not in present:
            fix = f"add `{name}:` under `train`."
            findings.append(job.finding("missing-key", "train", f"train.{name} is not set.", fix))
    return findings
