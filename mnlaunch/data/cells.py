"""Reads one value of a row: a name in any spelling, a text, or a list that was saved as text."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

# The most bytes of text, or token ids, in one row. A tokenizer needs some hundred bytes of memory for each.
MAX_TEXT = 4 << 20
# Four words in a row, or a run of a script that is written without spaces.
PROSE = re.compile(r"(?:\b[^\W\d_]{1,30}[,.']? ){3}[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{6}")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# A piece of what NumPy prints: its own additions, a value or a value's end, or anything else.
_NUMPY_PIECE = re.compile(rf"(?P<added>array\(|,\s*dtype=[^()]*\)|\))|(?P<value>{_STRING}|[\w.+-]+|[\]}}])|\S")


class BadRow(ValueError):
    """A row that cannot be trained on. Its text is the reason, as in "it has no completion"."""

    def __init__(self, reason: str, fix: str = "correct it there.") -> None:
        super().__init__(reason)
        self.fix = fix


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """The name of a column, a key or a role in the standard spelling: `system_prompt`, for `System Prompt:`."""
    name = unicodedata.normalize("NFKC", name)
    return name.strip().rstrip(".:").lower().replace(" ", "_").replace("-", "_")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """The Latin words of a name, in small letters: `question` and `id`, for `questionID` or `question_id`."""
    return tuple(word.lower() for word in _WORD.findall(name))


def size_of(text: str) -> int:
    """A text's bytes in UTF-8. Each may become a token."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def check_size(size: int, what: str) -> None:
    """Raises BadRow for a size above MAX_TEXT. `what` continues "4 Mi", as in "B of text"."""
    if size > MAX_TEXT:
        raise BadRow(f"it has more than the limit of {MAX_TEXT >> 20} Mi{what}", "split it into several rows.")


def as_text(value: object, name: str) -> str:
    """A column's value as text. A number is taken as JSON writes it."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        reason = f"its {name} is {json.dumps(value)}, which stands for a missing value"
        raise BadRow(reason, "fill it in, or remove the row.")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"its {name} is {value!r:.60}, and must be text")


def parsed(value: object) -> object:
    """The list or mapping that a cell holds as JSON, or as Python or NumPy print it. Other values stay as they are."""
    if not isinstance(value, str) or len(value) > MAX_TEXT or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        try:
            result = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(result, list | dict):
            return result
    return value


def _python_literal(text: str) -> object:
    """Parses Python's print of a value, or NumPy's, which has no commas in a list and wraps inner ones in `array()`."""
    pieces = []
    follows_value = False
    for match in _NUMPY_PIECE.finditer(text):
        piece = match[0]
        if piece == "...":
            raise ValueError("NumPy has left out the middle of a long list")
        if piece in ("'", '"'):
            raise ValueError("a quote is not closed")
        if match["added"]:
            continue
        if follows_value and piece not in (",", ":", "]", "}"):
            pieces.append(",")
        if piece == "(":  # of a tuple, whose end looks like that of an array
            return ast.literal_eval(text)
        pieces.append(piece)
        follows_value = bool(match["value"])
    return ast.literal_eval("".join(pieces))


def texts_in(value: object) -> Iterator[tuple[str, str]]:
    """Yields each text in a nested value, with the nearest key above it, or "" if there is none."""
    pending = [("", value)]
    while pending:
        key, item = pending.pop()
        if isinstance(item, str):
            yield key, item
        elif isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, list | tuple):
            pending += [(key, inner) for inner in item]


def squeezed(text: str) -> str:
    """The text with one space in place of each run of blanks, for comparing copies of it."""
    return " ".join(text.split())
