"""Loads the signatures of signatures.yaml."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml

from mnlaunch.explain.pattern import Pattern

Kind = Literal["cause", "unknown", "place", "symptom", "consequence"]


@dataclass(frozen=True)
class Signature:
    code: str
    summary: str
    fix: str
    kind: Kind = "cause"
    repeats: bool = False  # a restart cannot help
    pattern: Pattern | None = None
    needs: str | None = None  # a clue that must be somewhere in the logs too
    unless: str | None = None  # a clue after which the pattern no longer counts
    frame: str | None = None  # a pattern for the traceback's innermost frame

    @property
    def consequence(self) -> bool:
        """It is what a rank reports when another one has failed or fallen behind."""
        return self.kind in ("symptom", "consequence")


@dataclass(frozen=True)
class Catalogue:
    words: tuple[bytes, ...]
    harmless: Pattern
    clues: dict[str, Pattern]
    signatures: tuple[Signature, ...]

    def narrowed(self, text: str) -> "Catalogue":
        """Without what cannot be found anywhere in `text`."""
        clues = {name: pattern for name, pattern in self.clues.items() if pattern.possible(text)}
        signatures = tuple(one for one in self.signatures if one.pattern and one.pattern.possible(text))
        return replace(self, clues=clues, signatures=signatures)


@cache
def catalogue() -> Catalogue:
    text = files("mnlaunch.explain").joinpath("signatures.yaml").read_text(encoding="utf-8")
    data = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return Catalogue(
        tuple(word.encode() for word in data["words"]),
        Pattern(*data["harmless"]),
        {name: Pattern(*patterns) for name, patterns in data["clues"].items()},
        tuple(_signature(**entry) for entry in data["signatures"]),
    )


def _signature(patterns: list[str], **fields: Any) -> Signature:
    return Signature(pattern=Pattern(*patterns), **fields)
