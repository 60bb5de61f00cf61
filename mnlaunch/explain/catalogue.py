"""The signatures under signatures/, and the patterns that find them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal

import yaml

from mnlaunch.job.document import LOADER

# What a signature says about the cause of a failure, the most telling first. signatures/index.yaml describes each.
Kind = Literal["cause", "unknown", "place", "symptom", "consequence"]


class Pattern:
    """A regular expression behind a plain substring test, which is much faster at saying no."""

    def __init__(self, *alternatives: str, lowered: bool = False) -> None:
        """With `lowered`, letter case does not count, and the caller passes its texts in lower case."""
        self._source = "|".join(alternatives)
        self._flags = re.NOFLAG
        self._literals = _required_literals(_parser.parse(self._source))
        if lowered:
            self._flags = re.IGNORECASE
            self._literals = [literal.lower() for literal in self._literals]

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._source, self._flags)

    def possible(self, text: str) -> bool:
        """False if the pattern certainly does not match anywhere in `text`."""
        for literal in self._literals:  # noqa: SIM110 (a generator would double the time)
            if literal in text:
                return True
        return False

    def search(self, text: str) -> re.Match[str] | None:
        return self._regex.search(text) if self.possible(text) else None


def _required_literals(parsed: _parser.SubPattern, prefix: str = "") -> list[str]:
    """Literal texts of which every match holds at least one.

    Args:
        parsed: A regular expression, or a part of one.
        prefix: The literal text that comes just before that part.
    """
    options = []
    run = prefix
    for operation, argument in parsed:
        if operation is _parser.LITERAL:
            run += chr(argument)
            continue
        options.append([run])
        if operation is _parser.SUBPATTERN:
            options.append(_required_literals(argument[-1], run))
        elif operation is _parser.BRANCH:
            one_for_each_branch = []
            for branch in argument[1]:
                one_for_each_branch += _required_literals(branch, run)
            options.append(one_for_each_branch)
        run = ""
    options.append([run])
    return max(options, key=lambda literals: min(map(len, literals)))  # the longer, the rarer


@dataclass(frozen=True)
class Signature:
    """One known failure: how to recognise it in a log, and what to tell the user."""

    code: str
    summary: str
    fix: str
    kind: Kind = "cause"
    repeats: bool = False  # a restart cannot help
    pattern: Pattern | None = None
    needs: str | None = None  # a clue that must be somewhere in the logs too
    unless: str | None = None  # a clue after which the pattern no longer counts
    explains: tuple[str, ...] = ()  # the codes of later errors that follow from it
    frame: str | None = None  # a pattern for the traceback's innermost frame
    fallback: bool = False  # with a frame: only for an error that no other signature knows

    @property
    def key(self) -> str:
        """What tells it from other signatures. Entries may share a code, and still rank apart."""
        return f"{self.code} {self.kind} {self.needs} {bool(self.explains)}"

    @property
    def consequence(self) -> bool:
        """Whether it is what a rank reports when another one has failed or fallen behind."""
        return self.kind in ("symptom", "consequence")


@dataclass(frozen=True)
class Catalogue:
    """All the signatures, and the other patterns of signatures/index.yaml."""

    words: tuple[bytes, ...]  # a line that holds none of these is not looked at
    harmless: Pattern  # lines that only look like errors
    finished: Pattern  # the end of training
    clues: dict[str, Pattern]  # by name, for a signature's `needs` and `unless`
    signatures: tuple[Signature, ...]

    def narrowed(self, text: str) -> "Catalogue":
        """The catalogue without what cannot be found anywhere in `text`, which is in lower case."""
        clues = {name: pattern for name, pattern in self.clues.items() if pattern.possible(text)}
        signatures = tuple(one for one in self.signatures if one.pattern and one.pattern.possible(text))
        return replace(self, clues=clues, signatures=signatures)


@cache
def catalogue() -> Catalogue:
    """The catalogue, read from the package's files once."""
    index = _load("index")
    signatures = []
    for topic in index["topics"]:
        signatures += [_signature(**entry) for entry in _load(topic)]
    return Catalogue(
        words=tuple(word.encode() for word in index["words"]),
        harmless=Pattern(*index["harmless"]),
        finished=Pattern(*index["finished"]),
        clues={name: Pattern(*patterns, lowered=True) for name, patterns in index["clues"].items()},
        signatures=tuple(signatures),
    )


def _load(name: str) -> Any:
    text = files("mnlaunch.explain.signatures").joinpath(f"{name}.yaml").read_text(encoding="utf-8")
    return yaml.load(text, LOADER)


def _signature(patterns: list[str], explains: Sequence[str] = (), **fields: Any) -> Signature:
    return Signature(pattern=Pattern(*patterns, lowered=True), explains=tuple(explains), **fields)
