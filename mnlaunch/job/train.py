"""The `train` section: TRL's option names and types, and the keys that the rest of the job already decides."""

import contextlib
import json
import os
import re
from functools import cache
from importlib.resources import files
from typing import Any

from mnlaunch.findings import Finding
from mnlaunch.job import hints, mixture
from mnlaunch.job.document import SWITCHES, as_number, scalar
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job, Method, folded
from mnlaunch.methods import METHODS

MAX_FINDINGS = 200

# Names that TRL once had, and that people's files still use.
RENAMED = {"max_seq_length": "max_length", "torch_dtype": "dtype", "evaluation_strategy": "eval_strategy"}

_PATHS = ("model_name_or_path", "dataset_name", "output_dir", "chat_template_path", "resume_from_checkpoint")
_BOOLEANS = SWITCHES | {"1": True, "0": False}
_EXPECTED = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text"}
_EXPECTED |= {"list": "a list of names", "numbers": "a list of numbers", "dict": "a mapping"}
# Options that would start a second way of distributing the model.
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


def as_bool(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def present_name(key: str) -> str:
    return RENAMED.get(folded(key), folded(key))


def typed(job: Job, spellings: dict[str, str]) -> tuple[dict[str, Any], list[Finding]]:
    """The built-in trainer's options under TRL's present names and types. A user's script defines its own."""
    train: dict[str, Any] = {}
    findings: list[Finding] = []
    kinds = options(job.method)
    for key, value in job.train.items():
        name, path = key if job.script else present_name(key), ("train", key)
        if len(findings) > MAX_FINDINGS:
            break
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
            message = f"train.{key:.200} is not an option of TRL's {METHODS[job.method].label}."
            hint = other_method_fix(name, job.method) or hints.fix_for(path, list(kinds))
            fix = hint or "remove it, or set `script` to a script that takes it."
            findings.append(job.finding("unknown-key", path, message, fix))
        elif name in train:
            findings.append(job.finding("duplicate-key", path, f"train.{name} is set twice.", "keep one."))
        else:
            try:
                train[name] = _convert(kinds[name], value, spellings.get(key))
            except ValueError as expected:
                message = f"train.{key} is {value!r:.80}."
                findings.append(job.finding("invalid-value", path, message, f"give {expected}."))
    return train, findings + mixture.findings(job.model_copy(update={"train": train}))


def _convert(kind: str, value: Any, spelling: str | None) -> Any:
    if value is None or kind == "any":
        return value
    if " or " in kind:
        return _convert_to_first(kind.split(" or "), value, spelling)
    if kind in ("int", "float", "bool", "list", "numbers", "dict") and value == "None":
        return None
    if "|" in kind:  # a choice; YAML tools write `no` as false
        word = "no" if value is False else str(value).strip().lower()
        if word in kind.split("|"):
            return word
        raise ValueError(f"one of {kind.replace('|', ', ')}")
    if kind == "str" and not isinstance(value, dict | list):
        return value if isinstance(value, str) else spelling or str(value)
    if kind == "list" and not isinstance(value, dict):
        if not isinstance(value, list):  # the ranks' parser makes a list of one word
            return _convert("str", value, spelling)
        if all(isinstance(item, str | int | float) for item in value):
            return [str(item) for item in value]
    if kind == "numbers":
        numbers = [as_number(item) for item in (value if isinstance(value, list) else [value])]
        if None not in numbers:
            return numbers
    if kind == "dict" and (isinstance(value, dict) or _is_json_object(value)):
        return value
    if kind == "bool" and as_bool(value) is not None:
        return as_bool(value)
    number = as_number(value)
    if kind == "float" and number is not None:
        return number
    if kind == "int" and number is not None and number == int(number):
        return int(number)
    raise ValueError(_EXPECTED[kind])


def _convert_to_first(kinds: list[str], value: Any, spelling: str | None) -> Any:
    for kind in kinds:
        with contextlib.suppress(ValueError):
            if kind != "str" or isinstance(value, str):
                return _convert(kind, value, spelling)
    raise ValueError(" or ".join(_EXPECTED[kind] for kind in kinds))


def _is_json_object(value: object) -> bool:
    try:
        return isinstance(value, str) and isinstance(json.loads(value), dict)
    except (ValueError, RecursionError):
        return False


def decided(job: Job, layout: Layout | None) -> dict[str, tuple[Any, str]]:
    """The trainer's options that follow from the job: each one's value, and the job key that decides it."""
    values: dict[str, tuple[Any, str]] = {
        "per_device_train_batch_size": (job.batch.micro, "batch.micro"),
        "bf16": (job.precision == "bf16", "precision"),
        "fp16": (job.precision == "fp16", "precision"),
    }
    if layout:
        values["gradient_accumulation_steps"] = (layout.accumulation, "batch.global")
    return values


def contradictions(job: Job, layout: Layout | None) -> list[Finding]:
    findings = []
    spelt = {present_name(key): key for key in job.train}  # a user's script gets its options as they were typed
    for name, (value, owner) in decided(job, layout).items():
        name = spelt.get(name, name)
        given = job.train.get(name)
        if given is not None and (as_bool(given) if isinstance(value, bool) else scalar(str(given))) != value:
            message = f"train.{name} is {given!r:.80}, but {owner} makes it {value}."
            findings.append(job.finding("contradiction", ("train", name), message, f"remove it, and set {owner}."))
    for name, fix in TAKEN_OVER.items():
        name = spelt.get(name, name)
        if job.train.get(name) and as_bool(job.train[name]) is not False:
            message = f"train.{name} would override how the job is distributed."
            findings.append(job.finding("contradiction", ("train", name), message, fix))
    dtype = job.train.get("dtype")
    if {"bfloat16": "bf16", "float16": "fp16"}.get(str(dtype), job.precision) != job.precision:
        message = f"train.dtype is {dtype}, but precision is {job.precision}."
        findings.append(job.finding("contradiction", "train.dtype", message, "remove it, and set precision."))
    return findings


def missing(job: Job, rejected: set[str]) -> list[Finding]:
    """What the built-in trainer cannot start without. A key that is misspelt or misplaced was reported already."""
    if job.script or rejected & {"train", "script"}:
        return []
    filled = [key for key, value in job.train.items() if value not in (None, "")][:MAX_FINDINGS]
    present = rejected | {hints.meant(("train", key), list(options())) for key in filled}
    if "train.datasets" in present and job.train.get("datasets") != []:
        present.add("train.dataset_name")
    return [
        job.finding("missing-key", "train", f"train.{name} is not set.", f"add `{name}:` under `train`.")
        for name in ("model_name_or_path", "dataset_name")
        if f"train.{name}" not in present
    ]
