"""`--set key.path=value`, laid over a job file's data."""

import re
from dataclasses import replace
from typing import Any

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import Document, KeyPath, parse
from mnlaunch.job.schema import Job, folded, section_of
from mnlaunch.job.secrets import redact
from mnlaunch.job.train import present_name

MAX_KEY_DEPTH = 16


def apply_override(data: dict[str, Any], text: str, document: Document) -> KeyPath:
    """Sets one key in a job file's data. An empty value or `null` restores its default.

    Args:
        data: The file's data, which is changed in place.
        text: The override, as `key.path=value`.
        document: The file. Its spellings of the key's old value are replaced.

    Returns:
        The key that was set.
    """
    key, equals, value = text.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > MAX_KEY_DEPTH:
        message = f"--set {redact(key)!r:.80} is not of the form key=value."
        raise UsageError(Finding("invalid-value", message, "write it like --set parallel.tp=4.", file="command line"))
    path = _as_in_data(names, data)
    parsed = _value(value)

    document.spellings = {old: item for old, item in document.spellings.items() if old[: len(path)] != path}
    for inner, spelling in parsed.spellings.items():
        document.spellings[(*path, *inner)] = spelling

    section = data
    for name in path[:-1]:
        if not isinstance(section.get(name), dict):
            section[name] = {}
        section = section[name]
    if parsed.data is None and path[0] != "train":  # under `train`, null is a value, as in `max_length: null`
        section.pop(path[-1], None)
    else:
        section[path[-1]] = parsed.data
    return path


def _as_in_data(names: list[str], data: dict[str, Any]) -> tuple[str, ...]:
    """A key's path as the data spells it, so that an override replaces the file's value."""
    section = folded(names[0])
    if len(names) == 1:
        return (section,)
    key = names[1]
    if section_of(Job, section):
        key = folded(key)
    elif section == "train" and isinstance(data.get("train"), dict):
        same_option = [name for name in data["train"] if present_name(name) == present_name(key)]
        if same_option:
            key = same_option[0]
    return (section, key, *names[2:])


def _value(text: str) -> Document:
    """Parses an override's value. Only one that opens like YAML is parsed as such: `a: b` and `x #1` stay text."""
    is_word = re.fullmatch(r"[\w.+~-]*", text) and text not in ("-", "---", "...")
    if not is_word and not text.startswith(("[", "{", "'", '"')):
        return Document("", text)
    try:
        return parse(text, "command line")
    except UsageError as failure:
        findings = [replace(finding, line=None) for finding in failure.findings]
        raise UsageError(*findings) from None
