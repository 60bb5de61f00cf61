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
    """Returns the key that was set. An empty value or `null` restores its default."""
    key, equals, value = text.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > MAX_KEY_DEPTH:
        message = f"--set {redact(key)!r:.80} is not of the form key=value."
        raise UsageError(Finding("invalid-value", message, "write it like --set parallel.tp=4.", file="command line"))
    names[0] = folded(names[0])
    if names[1:] and section_of(Job, names[0]):
        names[1] = folded(names[1])
    if names[1:] and names[0] == "train" and isinstance(data.get("train"), dict):
        # The file may spell the same option another way.
        names[1] = next((name for name in data["train"] if present_name(name) == present_name(names[1])), names[1])
    path = tuple(names)
    parsed = _value(value)
    document.spellings = {old: item for old, item in document.spellings.items() if old[: len(path)] != path}
    document.spellings.update({(*path, *inner): item for inner, item in parsed.spellings.items()})
    for name in path[:-1]:
        if not isinstance(data.get(name), dict):
            data[name] = {}
        data = data[name]
    data[path[-1]] = parsed.data
    if parsed.data is None and path[0] != "train":
        del data[path[-1]]
    return path


def _value(text: str) -> Document:
    """Only a value that opens like YAML is parsed as such: `a: b` and `x #1` stay text."""
    is_word = re.fullmatch(r"[\w.+~-]*", text) and text not in ("-", "---", "...")
    if not (is_word or text.startswith(("[", "{", "'", '"'))):
        return Document("", text)
    try:
        return parse(text, "command line")
    except UsageError as failure:
        raise UsageError(*(replace(finding, line=None) for finding in failure.findings)) from None
