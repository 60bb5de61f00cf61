"""Checks a file's data against the schema: keys as people type them, and each key or value that does not fit."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from mnlaunch.findings import Finding
from mnlaunch.job import hints, train
from mnlaunch.job.document import Document, KeyPath, dotted
from mnlaunch.job.schema import Job, folded, keys_of, section_of

_TEXT_KEYS = re.compile(r"name|script(_args.*)?|cluster\.(master_addr|interface|hosts.*)|env\..*|slurm\..*")
# The keys under `cluster` for which `auto` means the same as leaving them out.
_FOUND_BY_ITSELF = ("nodes", "procs_per_node", "master_addr", "master_port")
_EXPECTED = {"int": "a whole number", "float": "a number", "string": "text", "bool": "true or false"}


def tidy(data: dict[str, Any], locator: Job, findings: list[Finding], path: KeyPath = ()) -> dict[str, Any]:
    """Folds the letter case and hyphens of the schema's keys, and drops the empty ones, which mean their default.

    Args:
        data: The whole file's data, or one section's.
        locator: A job that knows the file's lines. It learns those of the folded keys.
        findings: Gets a finding for each key that is set twice once it is folded.
        path: The section that `data` is.
    """
    document = locator._source
    model = _schema_of(path)
    result: dict[str, Any] = {}
    for key, value in data.items():
        name = folded(key)
        typed_path = (*path, key)
        folded_path = (*path, name)
        is_known = name in keys_of(model)
        if name != key and is_known and name not in result:
            _alias_key(document, typed_path, folded_path)
        elif typed_path in document.lines:
            document.lines[folded_path] = document.lines[typed_path]
        if name in result:
            message = f"{dotted(folded_path)} is set twice."
            findings.append(locator.finding("duplicate-key", folded_path, message, "keep one."))

        if is_known and value in (None, ""):
            continue
        if section_of(model, name) and isinstance(value, dict):
            value = tidy(value, locator, findings, folded_path)
        result[name] = value
    return result


def _schema_of(section: KeyPath) -> type[BaseModel]:
    """The model of a section, or of the whole job for the empty path."""
    if not section:
        return Job
    return section_of(Job, str(section[0])) or Job


def _alias_key(document: Document, old: KeyPath, new: KeyPath) -> None:
    """Makes the lines and spellings of everything under `old` known under `new` too."""
    tables: list[dict[KeyPath, Any]] = [document.lines, document.spellings]
    for table in tables:
        for path, item in list(table.items()):
            if path[: len(old)] == old:
                table[(*new, *path[len(old) :])] = item


def as_typed(value: Any, document: Document, path: KeyPath = ()) -> Any:
    """The data with each value that is meant as text as it was typed: `account: 1.10` is not 1.1."""
    if isinstance(value, dict):
        return {key: as_typed(item, document, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item, document, (*path, index)) for index, item in enumerate(value)]
    if path[0] == "cluster" and path[-1] in _FOUND_BY_ITSELF and str(value).lower() == "auto":
        return None
    is_slurm_switch = path[0] == "slurm" and isinstance(value, bool)
    if value is None or is_slurm_switch or not _is_text(path):
        return value
    return document.spellings.get(path, str(value))


def _is_text(path: KeyPath) -> bool:
    if path[0] == "kubernetes":  # patches and volume sources are Kubernetes' own fields, which have types
        return len(path) in (2, 3) and path[1] != "patch"
    return bool(_TEXT_KEYS.fullmatch(dotted(path)))


def validate(data: dict[str, Any], locator: Job, findings: list[Finding]) -> tuple[Job, set[str]]:
    """Makes a job of the data, without its bad keys, so that the remaining checks can still run.

    Args:
        data: The tidied data. The bad keys are removed from it.
        locator: A job that knows the file's lines.
        findings: Gets a finding for each bad key.

    Returns:
        The job, and the dotted names of the bad keys and of the keys that they were meant to be.
    """
    try:
        return Job.model_validate(data), set()
    except ValidationError as invalid:
        errors = {_key_at_fault(data, error["loc"]): error for error in invalid.errors()}

    rejected = {dotted(path) for path in errors}
    for path, error in errors.items():
        section = data[str(path[0])] if len(path) > 1 else data
        value = section.pop(str(path[-1]), None)
        if len(findings) > train.MAX_FINDINGS:
            continue
        if error["type"] == "extra_forbidden":
            findings.append(_unknown_key(locator, path))
            rejected.add(hints.meant(path, list(train.options())) or "")
        else:
            findings.append(_invalid_value(locator, path, value, error))
    return Job.model_validate(data), rejected


def _key_at_fault(data: dict[str, Any], location: KeyPath) -> KeyPath:
    """The key to report for one of pydantic's errors: a key in a section, or else the top-level key."""
    top_key = str(location[0])
    is_section = isinstance(data.get(top_key), dict) and top_key != "name"
    return location[:2] if is_section else location[:1]


def _unknown_key(locator: Job, path: KeyPath) -> Finding:
    siblings = keys_of(_schema_of(path[:-1]))
    fix = hints.fix_for(path, list(train.options())) or f"use one of {', '.join(siblings)}."
    return locator.finding("unknown-key", path, f"{dotted(path):.200} is not a job key.", fix)


def _invalid_value(locator: Job, path: KeyPath, value: Any, error: Mapping[str, Any]) -> Finding:
    shown = locator._source.spellings.get(path) or repr(value)
    if path[0] == "env":  # it may be a secret
        shown = "invalid"
    return locator.finding("invalid-value", path, f"{dotted(path)} is {shown:.80}.", _value_fix(path, value, error))


def _value_fix(path: KeyPath, value: Any, error: Mapping[str, Any]) -> str:
    if isinstance(value, str) and re.search("[“”‘’]", value):
        return "replace the typographic quotes with plain ones."
    if error["type"] in ("model_type", "dict_type"):
        if isinstance(value, str) and re.search(r"^\w+(:\S| ?=)", value):
            return "write `key: value`, with a colon and a space."
        if path == ("deepspeed",) and isinstance(value, str):
            return "put its settings here as a section: `mnlaunch init --from FILE` writes it."
        return "write it as a section of indented `key: value` lines."
    if path == ("supervise", "stall_timeout"):
        return "give a number of seconds, above 0."
    if path[0] == "script_args":
        return 'give a list of words, such as [--rounds, "3"].'
    if path == ("cluster", "procs_per_node"):
        return "give a whole number from 1 to 256, or a list with one for each node, such as [4, 2]."
    if path == ("cluster", "hosts"):
        return "give a list of host names, or a hostfile's path."
    expected = _EXPECTED.get(error["type"].split("_")[0])
    if expected and value is None:
        return f"give {expected}, or two quotes for none."
    if expected:
        return f"give {expected}."
    return str(error["msg"]).replace("Input", "it").removeprefix("Value error, ") + "."
