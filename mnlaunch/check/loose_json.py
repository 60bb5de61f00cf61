"""JSON as people write it, read with hjson as DeepSpeed reads it, with each key's line and what strict JSON forbids."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hjson import HjsonDecodeError, HjsonDecoder
from hjson.decoder import make_scanner

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import MAX_DEPTH, MAX_VALUES, Document, KeyPath, too_large

# Each thing that a strict parser rejects, such as "a comment", and the lines that have it.
Extensions = dict[str, list[int]]

_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_TOKEN = re.compile(
    rf"""(?://|\#)[^\n]* | /\*.*?\*/          # a comment
    | "(?:[^"\\\n]|\\.)*+" | '[^'\n]*'        # text in quotes
    | {_WORD.pattern}                         # a number, or a bare word
    | [^ \t]                                  # a newline, punctuation or a stray character
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_OPENERS = ("[", "{")
_CLOSERS = ("]", "}")
_SEPARATORS = (":", ",")
_BARE_WORDS = {"True": True, "False": False, "None": None, "auto": "auto"}
_STRAY_CHARACTERS = {
    **dict.fromkeys("“”‘’", "a typographic quote"),
    **dict.fromkeys("\"'", "a quote left open"),
    "\xa0": "a no-break space",
    "`": "a Markdown code fence",
}


@dataclass
class _TokenScan:
    """What a pass over the tokens shows, and hjson does not report.

    Attributes:
        key_lines: The line of each key, in order.
        end: The offset of the first mistake, or else the text's length.
        mistake: What is wrong there; empty if nothing is. hjson would silently misread such a mistake.
    """

    key_lines: list[int]
    extensions: Extensions
    end: int
    mistake: str = ""


def parse_json(text: str, file: str) -> tuple[Document, Extensions]:
    """Parse a DeepSpeed config.

    Returns:
        Its values with their lines, and the things in it that strict JSON forbids.

    Raises:
        UsageError: It has a syntax error, or is too large.
    """
    scan = _scan_tokens(text, file)
    document = Document(file)
    try:
        # Even before a mistake that the scan has found, hjson may find an earlier one.
        pairs = _decoder().decode(text[: scan.end])
    except HjsonDecodeError as problem:
        if problem.pos < scan.end:
            reason = problem.msg.partition(" (")[0].removesuffix(" %r at")
            raise _syntax_error(reason, text, problem.pos, file) from None
        raise _syntax_error(scan.mistake or "it ends before its last bracket", text, scan.end, file) from None
    if scan.mistake:
        raise _syntax_error(scan.mistake, text, scan.end, file)
    document.data = _build(pairs, (), iter(scan.key_lines), document)
    return document, scan.extensions


def _syntax_error(mistake: str, text: str, offset: int, file: str) -> UsageError:
    message = f"This is not valid JSON: {mistake[0].lower()}{mistake[1:]}."
    fix = "check the commas, brackets and quotes here and on the line above."
    return UsageError(Finding("syntax-error", message, fix, file=file, line=text.count("\n", 0, offset) + 1))


def _scan_tokens(text: str, file: str) -> _TokenScan:
    scan = _TokenScan(key_lines=[], extensions=defaultdict(list), end=len(text))
    line = 1
    depth = 0
    values = 0
    previous = "["  # so that the first value needs no comma before it
    previous_line = 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token.startswith(("\n", "#", "//", "/*")):
            if token != "\n":
                scan.extensions["a comment"].append(line)
            line += token.count("\n")
            continue

        starts_value = token not in _CLOSERS + _SEPARATORS
        lacks_separator = starts_value and previous not in _OPENERS + _SEPARATORS
        if _is_stray(token):
            scan.mistake = "it has " + _STRAY_CHARACTERS.get(token, f"a stray {token!r}")
        elif lacks_separator and line == previous_line:
            scan.mistake = f"a comma or a colon is missing before {token:.40}"
        if scan.mistake:
            scan.end = match.start()
            return scan

        if lacks_separator:
            scan.extensions["a missing comma"].append(previous_line)
        if token in _CLOSERS and previous == ",":
            scan.extensions["a trailing comma"].append(previous_line)
        spelling = _loose_spelling(token, previous)
        if spelling:
            scan.extensions[spelling].append(line)

        if starts_value:
            values += 1
        if token == ":":  # the previous token was a key, and not a value
            scan.key_lines.append(previous_line)
            values -= 1
        elif token in _OPENERS:
            depth += 1
        elif token in _CLOSERS:
            depth -= 1
        if depth > MAX_DEPTH + 1 or values > MAX_VALUES:
            raise too_large(file, line)
        previous = token
        previous_line = line
    return scan


def _is_stray(token: str) -> bool:
    return len(token) == 1 and token not in "[]{}:," and not _WORD.match(token)


def _loose_spelling(token: str, previous: str) -> str | None:
    """The name of a spelling that strict JSON forbids, if this token shows one."""
    if token.startswith("'"):
        return "single quotes"
    if token == "auto" or (token == ":" and _WORD.match(previous)):
        return "a word without quotes"
    if token in _BARE_WORDS:
        return f"Python's {token}"
    return None


def _decoder() -> HjsonDecoder:
    """hjson's decoder. It gives each object as a tuple of pairs, so that a repeated key can be seen."""
    decoder = HjsonDecoder(object_pairs_hook=tuple)
    decoder.parse_tfnns = _parse_bare_word
    decoder.scan_once, decoder.scan_object_once = make_scanner(decoder)
    return decoder


def _parse_bare_word(_decoder: HjsonDecoder, text: str, start: int) -> tuple[Any, int]:
    """A value without quotes, and its end. hjson's own would read `True,` as text, and 1.0 as 1."""
    match = _WORD.match(text, start)
    word = match[0] if match else ""
    end = start + len(word)
    if word in _BARE_WORDS:
        return _BARE_WORDS[word], end
    try:
        return json.loads(word), end
    except ValueError:
        found = word or text[start]
        reason = f"{found!r:.40} stands where a number, true, false, null or text in double quotes belongs"
        raise HjsonDecodeError(reason, text, start) from None


def _build(value: Any, path: KeyPath, key_lines: Iterator[int], document: Document) -> Any:
    """Turn the decoder's tuples of pairs into dictionaries, and tell the document each key's line."""
    if isinstance(value, list):
        return [_build(item, (*path, index), key_lines, document) for index, item in enumerate(value)]
    if not isinstance(value, tuple):
        return value
    mapping: dict[str, Any] = {}
    for key, item in value:
        line = next(key_lines, 1)  # before those of the keys inside it
        key_path = (*path, key)
        document.put(mapping, key_path, line, _build(item, key_path, key_lines, document))
    return mapping
