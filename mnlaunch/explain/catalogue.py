"""Loads the signatures of signatures.yaml."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml

Kind = Literal["cause", "unknown", "place", "symptom", "consequence"]


@dataclass(frozen=True)
class Signature:
    code: str
    summary: str
    fix: str
    kind: Kind = "cause"
    repeats: bool = False  # a restart cannot help
    pattern: re.Pattern[str] | None = None
    needs: str | None = None  # a clue that must be somewhere in the logs too

    @property
    def consequence(self) -> bool:
        """It is what a rank reports when another one has failed or fallen behind."""
        return self.kind in ("symptom", "consequence")


@dataclass(frozen=True)
class Catalogue:
    words: tuple[bytes, ...]
    harmless: re.Pattern[str]
    clues: dict[str, re.Pattern[str]]
    signatures: tuple[Signature, ...]


@cache
def catalogue() -> Catalogue:
    text = files("mnlaunch.explain").joinpath("signatures.yaml").read_text(encoding="utf-8")
    data = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return Catalogue(
        tuple(word.encode() for word in data["words"]),
        _any_of(data["harmless"]),
        {name: _any_of(patterns) for name, patterns in data["clues"].items()},
        tuple(_signature(**entry) for entry in data["signatures"]),
    )


def _signature(patterns: list[str], **fields: Any) -> Signature:
    return Signature(pattern=_any_of(patterns), **fields)


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns))
