"""Turns the tools' lists of what is trained into `train.freeze`."""

import re

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.sources import Setting

# One piece of the regular expressions that have a glob: a class of digits, any text, or a plain character.
_PIECE = re.compile(r"(?P<digits>\[[\d-]+\]|\\d|\[\\d\])(?P<repeats>\+)?|(?P<any>\.\+)|\\?(?P<char>[\w.-])")


def glob_of_pattern(pattern: str) -> str | None:
    """The glob for one of Axolotl's patterns, in a model of fewer than 100 layers. None if it is no simple pattern.

    Such a pattern is a regular expression for the start of a name, in which a dot is a dot unless a + follows.
    """
    ending = "" if pattern.endswith("$") else "*"
    body = pattern.removeprefix("^").removesuffix("$")
    if ending:
        body = body.removesuffix(".*")
    glob = ""
    position = 0
    while position < len(body):
        piece = _PIECE.match(body, position)
        if not piece:
            return None
        position = piece.end()
        if not piece["digits"]:
            glob += piece["char"] or "?*"
            continue
        digit = "[0-9]" if "d" in piece["digits"] else piece["digits"]
        if not piece["repeats"] or glob[-1:].isdigit():
            glob += digit
        elif digit == "[0-9]":
            glob += f"{digit}*"
        else:
            return None
    return glob + ending


def freeze_all_but(draft: Draft, globs: list[str], at: Setting) -> None:
    """Train only the parameters whose names match."""
    draft.set("train.freeze", ["*", *(f"!{glob}" for glob in globs)], at)
