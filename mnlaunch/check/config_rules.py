"""Rules for one accelerate or DeepSpeed config by itself: its keys, and the types of its values."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import yaml

from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import Setting, SourceFile
from mnlaunch.findings import Finding, Severity, nearest
from mnlaunch.job.document import LOADER, as_number
from mnlaunch.validation.known_keys import MAX_PROBLEMS, key_problems, known

_RENAMED_BY_ACCELERATE = ("fp16", "dynamo_backend")  # old keys that accelerate still takes
_NUMERIC_KEYS = ("num_machines", "num_processes", "machine_rank", "main_process_port")
_CONVERTING_SECTIONS = ("zero_optimization", "bf16", "fp16")  # in these, DeepSpeed itself reads "3" as 3


def invalid_value(at: Setting, fix: str) -> Finding:
    """The finding for a value that its key does not take."""
    return at.finding("invalid-value", f"{at.name} is {at.value!r:.80}.", fix)


def spelling_fix(guess: str | None) -> str:
    """The fix for an unknown key, given the valid key that is nearest to it."""
    return f"did you mean {guess}?" if guess else "remove it."


def accelerate_findings(source: SourceFile) -> list[Finding]:
    """Faults in an accelerate config's keys and values.

    The file is parsed again as accelerate parses it: as YAML 1.1, in which an unquoted `no` is false.
    """
    if source.data.get("compute_environment") == "AMAZON_SAGEMAKER":
        return []
    data = source.data
    if not source.file.endswith(".json"):
        try:
            data = yaml.load(source.text, LOADER)
        except (yaml.YAMLError, ValueError) as problem:
            return [_rejected_yaml(source, problem)]
    return [
        *islice(_unknown_keys(source), MAX_PROBLEMS),
        *_choices(source, data),
        *_ignored_or_mistyped(source, data),
        *_numbers(source, data),
    ]


def _rejected_yaml(source: SourceFile, problem: Exception) -> Finding:
    mark = getattr(problem, "problem_mark", None)
    line = mark.line + 1 if mark else None
    reason = getattr(problem, "problem", problem)
    message = f"accelerate's YAML parser rejects it: {reason}."
    return Finding("file-rejected", message, "quote the value.", file=source.file, line=line)


def _unknown_keys(source: SourceFile) -> Iterator[Finding]:
    top_keys = known("accelerate")["keys"]
    section_keys = known("accelerate")["deepspeed_keys"]
    for key in source.data:
        if key in top_keys or key in _RENAMED_BY_ACCELERATE:
            continue
        message = f"{key:.200} is not an accelerate key: accelerate rejects the config."
        fix = "indent it under deepspeed_config." if key in section_keys else spelling_fix(nearest(key, top_keys))
        yield source.setting((key,)).finding("unknown-key", message, fix)

    section = source.data.get("deepspeed_config")
    if section and not isinstance(section, dict):
        message = f"deepspeed_config is {section!r:.80}, but accelerate expects a section there."
        fix = "name the file as deepspeed_config_file, indented below it."
        yield source.setting(("deepspeed_config",)).finding("invalid-value", message, fix)

    for key in source.section("deepspeed_config"):
        if key in section_keys or key in top_keys:  # accelerate copies every key of the section over its flags
            continue
        message = f"deepspeed_config.{key:.200} is not an accelerate key: accelerate silently ignores it."
        if key in known("deepspeed")["keys"]:
            fix = "move it to the DeepSpeed file."
        else:
            fix = spelling_fix(nearest(key, section_keys))
        severity: Severity = "error" if nearest(key, section_keys, surely=True) else "warning"
        yield source.setting(("deepspeed_config", key)).finding("unknown-key", message, fix, severity)


def _choices(source: SourceFile, data: dict[str, Any]) -> Iterator[Finding]:
    """Keys that take one of a few words."""
    if "distributed_type" not in data:
        message = "distributed_type is not set: accelerate rejects the config."
        yield Finding("missing-key", message, "add `distributed_type: DEEPSPEED`.", file=source.file, line=1)

    choices_by_path = {
        ("compute_environment",): ["LOCAL_MACHINE"],
        ("distributed_type",): known("accelerate")["distributed_types"],
        ("mixed_precision",): ["no", "fp16", "bf16", "fp8"],
        ("deepspeed_config", "deepspeed_multinode_launcher"): known("accelerate")["launchers"],
        ("deepspeed_config", "zero_stage"): ["0", "1", "2", "3"],
        ("deepspeed_config", "offload_optimizer_device"): ["none", "cpu", "nvme"],
        ("deepspeed_config", "offload_param_device"): ["none", "cpu", "nvme"],
    }
    for path, choices in choices_by_path.items():
        value = _value_at(data, path)
        if value is None:
            continue
        at = source.setting(path, value)
        spelling = source.document.spellings.get(path, "")
        word = str(value)
        if path[-1].endswith(("precision", "device")):  # accelerate takes these in any case
            word = word.lower()
        if value is False and spelling.lower() == "no":
            message = f"{at.name} is an unquoted {spelling}, which accelerate reads as false, and fails on."
            yield at.finding("invalid-value", message, f"write '{spelling}', in quotes.")
        elif word not in choices:
            yield invalid_value(at, f"give one of {', '.join(choices)}.")


def _value_at(data: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if not isinstance(data, dict):
            return None
        data = data.get(key)
    return data


def _ignored_or_mistyped(source: SourceFile, data: dict[str, Any]) -> Iterator[Finding]:
    if data.get("rdzv_backend") == "c10d" and data.get("num_machines", 1) != 1:
        message = "accelerate launch ignores rdzv_backend in a config file: it uses static, and so machine_rank."
        fix = "give each node its own --machine_rank, or pass --rdzv_backend c10d as a flag."
        yield source.setting(("rdzv_backend",)).finding("setting-ignored", message, fix, "warning")
    if isinstance(data.get("gpu_ids"), int | list):
        message = f"gpu_ids is {data['gpu_ids']!r:.80}, and accelerate fails unless it is text."
        yield source.setting(("gpu_ids",)).finding("invalid-value", message, "write it like '0,1', in quotes.")


def _numbers(source: SourceFile, data: dict[str, Any]) -> Iterator[Finding]:
    for key in _NUMERIC_KEYS:
        value = data.get(key)
        if value is None:
            continue
        at = source.setting((key,), value)
        number = as_number(value)
        if isinstance(value, str) and number is not None:
            yield _quoted_number(at, number, is_one_machine=data.get("num_machines", 1) == 1)
        elif isinstance(value, str) and "$" in value:
            message = f"{key} is {value!r:.80}, and accelerate expands no variables in its config."
            yield at.finding("invalid-value", message, f"pass --{key} on the command line.", "warning")
        elif type(value) is not int or (key == "num_machines" and value < 1):
            yield invalid_value(at, "give a whole number.")


def _quoted_number(at: Setting, number: float, is_one_machine: bool) -> Finding:
    cause = f"{at.name} is read as the text '{at.value}', not as a number"
    fix = f"write {number:.0f}, without quotes."
    if at.name == "machine_rank" or (at.name == "num_processes" and is_one_machine):
        return at.finding("quoted-number", f"{cause}: accelerate happens to accept that here.", fix, "warning")
    return at.finding("quoted-number", f"{cause}: accelerate fails on that.", fix)


def deepspeed_findings(source: SourceFile, setups: list[LaunchSetup]) -> Iterator[Finding]:
    """Faults in a DeepSpeed config's keys and syntax.

    What is a fault depends on the parser. accelerate and transformers use `json.load`. DeepSpeed, when it is given
    the path itself, uses the laxer hjson.

    Args:
        source: The DeepSpeed config.
        setups: All launch setups. Those that use this config tell which parsers get it.
    """
    readers = _readers(source, setups)
    for problem in key_problems(source.data):
        finding = source.setting(problem.path).finding(problem.code, problem.message, problem.fix, problem.severity)
        is_convertible = finding.code == "quoted-number" and re.search(r' is "(\d+|true|false)"', finding.message)
        if is_convertible and problem.path[0] in _CONVERTING_SECTIONS and readers == {"hjson"}:
            finding = replace(finding, severity="warning")
        yield finding

    if "json" in readers:
        yield from source.strict_findings
    elif None in readers:
        note = " DeepSpeed itself reads it, if your script hands it the path."
        for finding in source.strict_findings:
            yield replace(finding, message=finding.message + note, severity="warning")

    note = " DeepSpeed rejects such a file; through accelerate or transformers the last one silently wins."
    severity: Severity = "error" if "hjson" in readers else "warning"
    for finding in source.document.duplicates:
        yield replace(finding, message=finding.message + note, severity=severity)


def _readers(source: SourceFile, setups: list[LaunchSetup]) -> set[str | None]:
    """The parsers that get a DeepSpeed config: "json", "hjson", or None for one that cannot be told."""
    readers: set[str | None] = {setup.deepspeed_reader for setup in setups if setup.deepspeed is source}
    if not readers:
        readers.add(None)
    if None in readers and re.search(r"""["']auto["']""", source.text):
        readers.remove(None)
        readers.add("json")  # only accelerate and transformers fill in "auto"
    return readers
