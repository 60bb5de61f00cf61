"""YAML as plain data that remembers each key's line.

Scalars follow YAML 1.2, which reads what people mean: `2e-5` is a number, and `no` and `12:00:00` are text.
The parser is PyYAML's libyaml: ruamel's rejects a tab after a value, and is twenty times slower.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from mnlaunch.findings import Finding, UsageError

MAX_DEPTH = 32
MAX_VALUES = 50_000

KeyPath = tuple[str | int, ...]

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d{1,2})?|\d+[eE][-+]?\d{1,2})", re.ASCII)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


@dataclass
class Document:
    """A parsed file, with what a finding needs to point into it.

    Attributes:
        file: The file's name, for findings.
        data: Its content, as dicts, lists and scalars.
        lines: The line of each key and list item.
        spellings: Each scalar as it was typed: `1.10` stays "1.10".
        duplicates: A finding for each key that is set twice.
        echoes: Those of the duplicates that repeat the same value.
        overridden: The keys that a command line set before the text was written.
    """

    file: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    duplicates: list[Finding] = field(default_factory=list)
    echoes: set[Finding] = field(default_factory=set)
    overridden: set[KeyPath] = field(default_factory=set)

    def put(self, mapping: dict[str, Any], path: KeyPath, line: int, value: Any) -> None:
        """Adds a key to one of the document's mappings, and notes it if it is there already."""
        key = str(path[-1])
        if key in mapping:
            message = f"{dotted(path)} is set twice, here and on line {self.lines[path]}."
            self.duplicates.append(Finding("duplicate-key", message, "keep one.", file=self.file, line=line))
            if mapping[key] == value:
                self.echoes.add(self.duplicates[-1])
        mapping[key] = value
        self.lines[path] = line

    def line(self, path: KeyPath) -> int | None:
        """The line of this key, or else of the nearest section that holds it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def dotted(path: KeyPath) -> str:
    """A key's path as users write it: `parallel.tp`."""
    return ".".join(map(str, path))


def scalar(text: str) -> Any:
    """The value of an unquoted scalar."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text) and len(text) < 64:
        return float(text)
    return text


def as_number(value: Any) -> float | None:
    """The int or float that a value is or spells, and else None."""
    number = scalar(value.strip()) if isinstance(value, str) else value
    return number if type(number) in (int, float) else None


def parse(text: str, file: str) -> Document:
    """Parses YAML or JSON text. Raises UsageError, with the name `file` and a line, if it is not valid."""
    _check_spaces(text, file)
    try:
        _check_size(text, file)
        root = yaml.compose(text, LOADER)
    except (yaml.YAMLError, UnicodeError) as problem:
        raise _syntax_error(problem, text, file) from None
    document = Document(file)
    if root is not None:
        document.data = _Builder(document).value(root, ())
    return document


def _check_spaces(text: str, file: str) -> None:
    """No-break spaces, pasted from a web page, look like indentation. YAML would take them for part of a key."""
    pasted = re.search(r"^ *+(?:[\w-]++:|-)?[\xa0\u3000]", text, re.M)
    if pasted:
        message = "This is not valid YAML: it has a no-break space."
        line = text.count("\n", 0, pasted.end()) + 1
        raise UsageError(
            Finding("syntax-error", message, "replace no-break spaces with plain ones.", file=file, line=line)
        )


def _check_size(text: str, file: str) -> None:
    """Refuses a file that is too deep or too long. Composing recurses, so this reads the flat stream of events."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, LOADER)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or count > 3 * MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise too_large(file, line)


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


class _Builder:
    """Turns PyYAML's nodes into plain data, and notes their lines and spellings in a document."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.values = 0

    def value(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:  # aliases can multiply, or contain themselves
            raise too_large(self.document.file, _line_of(node))
        if isinstance(node, yaml.ScalarNode):
            self.document.spellings[path] = node.value
            is_quoted = bool(node.style)
            return node.value if is_quoted else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return self._sequence(node, path, depth)
        return self._mapping(node, path, depth)

    def _sequence(self, node: yaml.SequenceNode, path: KeyPath, depth: int) -> list[Any]:
        items = []
        for index, item in enumerate(node.value):
            here = (*path, index)
            self.document.lines[here] = _line_of(item)
            items.append(self.value(item, here, depth + 1))
        return items

    def _mapping(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        # The merge key, `<<`, goes first, so that the mapping's own keys replace what it brings.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = _line_of(key)
            if not isinstance(key, yaml.ScalarNode):
                message = "A key must be a plain name, not a list or a {...} group."
                raise UsageError(
                    Finding("syntax-error", message, "quote the text.", file=self.document.file, line=line)
                )
            if key.value == "<<":
                merged.update(self._merged(value, path, depth))
            else:
                here = (*path, key.value)
                self.document.put(own, here, line, self.value(value, here, depth + 1))
        return merged | own

    def _merged(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        """The keys that `<<` brings, from one mapping or from a list in which the first one wins."""
        sources = node.value if isinstance(node, yaml.SequenceNode) else [node]
        merged: dict[str, Any] = {}
        for source in reversed(sources):
            shared = self.value(source, path, depth + 1)
            if isinstance(shared, dict):
                merged.update(shared)
            else:
                merged["<<"] = shared  # to be reported as an unknown key
        return merged


def too_large(file: str, line: int) -> UsageError:
    """The error for a file that passes MAX_DEPTH or MAX_VALUES."""
    message = f"The file passes the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values."
    return wrong_file(message, file, line)


def wrong_file(message: str, file: str, line: int | None = None) -> UsageError:
    """The error for a file that cannot be the kind of file that was asked for."""
    return UsageError(Finding("file-unreadable", message, "check that it is the right file.", file=file, line=line))


def _syntax_error(problem: Exception, text: str, file: str) -> UsageError:
    """PyYAML's error in plain words, with the likely mistake where the line shows it."""
    line = None
    reason = "it cannot be parsed"
    if isinstance(problem, yaml.MarkedYAMLError):
        reason = problem.problem or reason
        mark = problem.problem_mark
        if problem.context == "while scanning a quoted scalar":
            reason = "a quote is left open"
            mark = problem.context_mark
        elif "another document" in reason:
            reason = "a second `---` begins another document"
        if mark:
            line = mark.line + 1
    else:
        reason = getattr(problem, "reason", None) or reason

    source = "".join(text.split("\n")[line - 1 : line]) if line else ""
    fix = "check the indentation, and quote values that hold `: `, ` #` or brackets."
    if source.startswith("```"):
        reason = "it has a Markdown code fence"
        fix = "remove the ``` lines."
    elif "\t" in source:
        reason = "it has a tab"
        fix = "indent with spaces."
    return UsageError(Finding("syntax-error", f"This is not valid YAML: {reason}.", fix, file=file, line=line))
