"""`Draft`: a job file in the making, with where each key came from and what was left behind."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mnlaunch.check.sources import Setting
from mnlaunch.findings import Finding, Severity, printable
from mnlaunch.job.document import KeyPath, dotted, scalar
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import redact

KNOWN_AT_RUN_TIME = "its value is known only when the script runs"  # a reason for `Draft.skip`

_SECTION_ORDER = list(Job.model_fields)
_COMMENT_COLUMN = 44
_PLAIN_YAML = re.compile(r"[\w/.][\w./+=@ -]*(?<! )", re.ASCII)
_ESCAPED_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]")  # and not in JSON


class DraftText(NamedTuple):
    """A draft as YAML, and the key on each of its lines. A comment or an empty line has the empty path."""

    text: str
    key_by_line: dict[int, KeyPath]


class _DraftLine(NamedTuple):
    """A line of the job file, and the key that it belongs to."""

    key: KeyPath
    text: str


@dataclass
class Draft:
    """The keys of the job that `init --from` is building.

    Attributes:
        values: Each key's value, by its path.
        origins: The setting in the old files that each key came from.
        comments: The comment beside each key.
        notes: What was assumed, and what was not carried over.
        template: A chat template for the job, as a setting whose value is its Jinja source.
    """

    values: dict[KeyPath, Any] = field(default_factory=dict)
    origins: dict[KeyPath, Setting] = field(default_factory=dict)
    comments: dict[KeyPath, str] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    template: Setting = field(default_factory=Setting)

    @property
    def takes_trainer_flags(self) -> bool:
        """Whether the job's script will get `train` and the batch sizes as flags."""
        return self.values.get(("trainer_flags",), True)

    def has(self, key: str) -> bool:
        """Whether the key of this dotted name is set."""
        return tuple(key.split(".")) in self.values

    def get(self, key: str, default: Any = None) -> Any:
        """The value of the key of this dotted name."""
        return self.values.get(tuple(key.split(".")), default)

    def set(self, key: str | KeyPath, value: Any, origin: Setting | None = None, comment: str = "") -> None:
        """Set a key, unless the value is None.

        Args:
            key: A dotted name, or a path if a part may hold a dot.
            value: Its value.
            origin: The setting that it came from.
            comment: Written beside the key, in place of the origin's file and line.
        """
        if value is None:
            return
        path = tuple(key.split(".")) if isinstance(key, str) else key
        if origin and not comment:
            comment = f"from {origin.place}"
        self.values[path] = value
        self.origins[path] = origin or Setting()
        self.comments[path] = comment

    def assume(self, key: str, value: Any, reason: str) -> None:
        """Set a key that the old files do not state, and tell the user to check it."""
        self.set(key, value, comment="assumed: check it")
        state = "left unset" if value is None else f"set to {value}"
        self.note(f"{key} is {state}: {reason}.", "set it in the job file.")

    def note(self, message: str, fix: str, at: Setting | None = None, severity: Severity = "info") -> None:
        """Tell the user of an assumption."""
        at = at or Setting()
        self.notes.append(Finding("value-assumed", message, fix, severity, file=at.file or None, line=at.line))

    def skip(self, at: Setting, reason: str, fix: str = "") -> None:
        """List a setting as not carried over. Its value is never quoted, since it may be a secret."""
        # Masked one by one: in the whole sentence, `--token was` would look like a secret.
        message = f"{redact(at.name):.200} was not carried over: {redact(reason)}."
        self.notes.append(Finding("not-imported", message, redact(fix), "warning", file=at.file or None, line=at.line))

    def withdraw(self, path: KeyPath, finding: Finding) -> None:
        """Take back a key that the job cannot have, with all that is below it. The finding says why."""
        for key in list(self.values):
            if key[: len(path)] == path:
                del self.values[key]
                origin = self.origins[key] or Setting(dotted(key))
                self.skip(origin, finding.message.rstrip("."), finding.fix)

    def render(self, header: list[str]) -> DraftText:
        """The job file, with the lines of `header` as comments at its top."""
        lines = [_DraftLine((), f"# {_one_line(comment)}") for comment in header]
        for section, value in self._tree().items():
            lines.append(_DraftLine((), ""))
            lines += self._lines((section,), value)
        text = "".join(f"{line.text}\n" for line in lines)
        return DraftText(text, {number: line.key for number, line in enumerate(lines, 1)})

    def _tree(self) -> dict[Any, Any]:
        """The values as nested dictionaries, with the sections in the job's own order."""
        tree: dict[Any, Any] = {}
        for path in sorted(self.values, key=lambda path: _SECTION_ORDER.index(str(path[0]))):
            branch = tree
            for name in path[:-1]:
                branch = branch.setdefault(name, {})
            branch[path[-1]] = self.values[path]
        return tree

    def _lines(self, path: KeyPath, value: Any) -> Iterator[_DraftLine]:
        indent = "  " * (len(path) - 1)
        key_text = f"{indent}{_inline_yaml(str(path[-1]))}:"
        if isinstance(value, dict) and value:
            yield _DraftLine(path, key_text)
            for name, item in value.items():
                yield from self._lines((*path, name), item)
        elif path == ("slurm", "setup"):
            yield _DraftLine(path, key_text)
            for item in value:
                yield _DraftLine(path, f"{indent}  - {_inline_yaml(item)}")
        elif path == ("train", "datasets") and isinstance(value, list) and all(map(_is_entry, value)):
            yield _DraftLine(path, key_text)
            for entry in value:
                for text in _entry_lines(entry):
                    yield _DraftLine(path, f"{indent}  {text}")
        else:
            text = f"{key_text} {_inline_yaml(value)}"
            if comment := self.comments.get(path):
                text = f"{text:<{_COMMENT_COLUMN}} # {_one_line(comment)}"
            yield _DraftLine(path, text)


def _is_entry(value: object) -> bool:
    return isinstance(value, dict) and bool(value)


def _entry_lines(entry: dict[str, Any]) -> list[str]:
    """An entry of `datasets` as an item of a YAML list, with a line for each key, and for each column of `format`."""
    lines = []
    for key, value in entry.items():
        if key == "format" and _is_entry(value):
            lines.append("format:")
            lines += [f"  {_inline_yaml(name)}: {_inline_yaml(templates)}" for name, templates in value.items()]
        else:
            lines.append(f"{_inline_yaml(key)}: {_inline_yaml(value)}")
    first, *others = lines
    return [f"- {first}", *(f"  {line}" for line in others)]


def _inline_yaml(value: Any) -> str:
    """A value on one line: bare if it reads back as the same text, and otherwise as JSON, which is YAML too."""
    if isinstance(value, str) and _PLAIN_YAML.fullmatch(value) and scalar(value) == value:
        return value
    text = json.dumps(value, ensure_ascii=False)
    return _ESCAPED_IN_YAML.sub(lambda match: ascii(match[0])[1:-1], text)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
