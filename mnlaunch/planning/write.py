"""`plan --write`: puts a layout in the job file, only if the result says exactly that."""

import io
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.nodes import Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.util import load_yaml_guess_indent

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.document import dotted
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.job.schema import Job, folded
from mnlaunch.job.text import read_bytes
from mnlaunch.planning.choice import Values, put
from mnlaunch.planning.search import Estimate
from mnlaunch.validation.long_sequences import checkpointing_options

# ruamel drops a document's markers, and the comments outside them, so only the body goes through it.
_FRAME = re.compile(
    r"((?:[ \t]*+(?:[#%].*+)?\n)*+---[ \t]*+(?:#.*)?\n)?"  # the head: comments and directives, up to `---`
    r"((?s:.*?))"  # the body
    r"(^\.\.\.(?s:.*))?",  # the tail: from `...` on
    re.M,
)
_COMMENT = re.compile(r"#.*\S")


def write_choice(job: Job, best: Estimate, overrides: Iterable[str]) -> Finding:
    """Replaces the job's file with one that has the layout of `best`, and keeps its comments and its other keys.

    Args:
        job: The job as it was planned.
        best: The layout to write.
        overrides: The `--set` texts that the job was read with.

    Returns:
        A note on what was written.

    Raises:
        Failure: The file could not be edited safely, and is as it was.
    """
    layout = best.layout
    values = best.choice.keys(job)
    values["batch", "global"] = layout.global_batch  # left unsaid, it would change with the layout
    # The layout was chosen for a cluster of this size, so a size that was set with --set is written too.
    overridden = {text.partition("=")[0].strip(): text for text in overrides}
    for key in ("nodes", "procs_per_node"):
        if f"cluster.{key}" in overridden:
            values["cluster", key] = getattr(layout, key)
    unwritten = [text for key, text in overridden.items() if tuple(key.split(".")) not in values]

    path = Path(job.file).resolve()  # a link stays a link
    try:
        if not path.is_file():
            raise _refusal(job, values, "it is not a regular file")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mnlaunch-") as folder:
            draft = Path(folder, Path(job.file).name)
            draft.write_bytes(_edited(read_bytes(path), values))
            _prove(job, draft, values, unwritten, best)
            shutil.copymode(path, draft)
            os.replace(draft, path)
    except (OSError, YAMLError) as problem:
        reason = getattr(problem, "strerror", None) or "its YAML cannot be edited without loss"
        raise _refusal(job, values, reason) from None
    message = f"It now says {best.choice}."
    if changes := _changes(job, values):
        message += f"\nChanged: {', '.join(changes)}. Any comments beside them are as they were."
    if unwritten:
        keys = ", ".join(text.partition("=")[0] for text in unwritten)
        message += f"\nThe choice assumes {keys} from --set, not written."
    return Finding("layout-written", message, severity="info", file=job.file)


def _changes(job: Job, values: Values) -> list[str]:
    """Each value that differs from the job's, as in "parallel.tp from 1 to 2"."""
    sections = job.model_dump()
    changes = []
    for (section, key, *inner), value in values.items():
        was = checkpointing_options(job).get(inner[0]) if inner else sections[section].get(key)
        if was != value:
            origin = "" if was is None else f" from {yaml_word(was)}"
            changes.append(f"{dotted((section, key, *inner))}{origin} to {yaml_word(value)}")
    return changes


def _edited(data: bytes, values: Values) -> bytes:
    """The file's content with these values. It keeps its encoding and its line ends."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    newline = "\n"
    if "\r\n" in text:
        newline = "\r\n"
    elif "\r" in text:
        newline = "\r"
    edited = _with_values(text.replace(newline, "\n"), values).replace("\n", newline)
    return edited.encode(encoding)


def _with_values(text: str, values: Values) -> str:
    with suppress(json.JSONDecodeError):  # a job file may be JSON, and stays JSON
        return json.dumps(_updated(json.loads(text), values), indent=2, ensure_ascii=False) + "\n"
    frame = _FRAME.fullmatch(text)
    assert frame
    head, body, tail = frame.groups("")

    yaml = YAML()
    yaml.Resolver = _AsTyped
    yaml.preserve_quotes = True
    yaml.width = 1 << 20  # no line is folded
    data, sequence_indent, dash_offset = load_yaml_guess_indent(body, yaml=yaml)
    first_indent = re.search(r"^( +)\w", body, re.M)
    mapping_indent = len(first_indent[1]) if first_indent else 2
    yaml.indent(mapping=mapping_indent, sequence=sequence_indent, offset=dash_offset)

    words: Values = {}
    for path, value in values.items():
        word = yaml_word(value)
        words[path] = yaml.load(word) if isinstance(value, tuple) else word
    edited = io.StringIO()
    yaml.dump(_updated(data, words), edited)
    if _COMMENT.findall(edited.getvalue()) != _COMMENT.findall(body):
        raise YAMLError("a comment inside {...} or [...] would be lost")
    return f"{head}{edited.getvalue()}{tail}"


def yaml_word(value: object) -> str:
    """A value as YAML spells it."""
    if isinstance(value, tuple):
        return str(list(value))
    return "null" if value is None else str(value).lower()


class _AsTyped(VersionedResolver):
    """Leaves every scalar text, so that `True` and `null` are written back as they were typed."""

    def resolve(self, kind: type[Node], value: str | None, implicit: object) -> object:
        is_text = kind is ScalarNode and value not in ("", "<<")
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)


def _updated(data: dict[str, Any], values: Values) -> dict[str, Any]:
    """Sets the values in a file's data, under the file's own spelling of each key."""
    added: Counter[int] = Counter()  # how many keys each section has gained, by its id

    def spelling(section: dict[str, Any], key: str) -> str:
        """The section's spelling of a key. One that it lacks is inserted."""
        key = next((name for name in section if folded(name) == key), key)
        if isinstance(section, CommentedMap) and section is not data and key not in section:
            section.insert(added[id(section)], key, None)  # not last: the next section's comments hang there
            added[id(section)] += 1
        return key

    for (*parents, key), value in values.items():
        section = data
        for parent in parents:
            parent = spelling(section, parent)
            if not isinstance(section.get(parent), dict):
                section[parent] = CommentedMap()
            section = section[parent]
        section[spelling(section, key)] = value
    return data


def _prove(job: Job, draft: Path, values: Values, unwritten: list[str], best: Estimate) -> None:
    """Raises Failure unless the draft is a valid job that differs from `job` in exactly these values."""
    expected = job.model_dump()
    put(values, expected, job)
    try:
        written = load_job(draft, unwritten, trains=False)
        layout_of(written, best.layout.nodes, best.layout.procs_per_node)
    except Failure as failure:
        found = [replace(finding, file=job.file, line=None) for finding in failure.findings]
        raise Failure(*_refusal(job, values, "other keys would contradict the layout").findings, *found) from None
    if written.model_dump() != expected:
        raise _refusal(job, values, "the edit would change other keys too")


def _refusal(job: Job, values: Values, reason: str) -> Failure:
    settings = ", ".join(f"{'.'.join(path)}: {yaml_word(value)}" for path, value in values.items())
    return Failure(Finding("layout-not-written", f"It was left as it is: {reason}.", f"set {settings}.", file=job.file))
