"""Turns the tools' lists of what is trained into `train.freeze`."""

import re

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.sources import Setting

_MAX_GLOBS = 100
# One piece of the regular expressions that have a glob: a class of digits, any text, or a plain character.
_PIECE = re.compile(r"(?P<digits>\[[\d-]+\]|\\d|\[\\d\])(?P<repeats>\+)?|(?P<any>\.\+)|\\?(?P<char>[\w.-])")


def globs_of_pattern(pattern: str) -> list[str] | None:
    """The globs that match what one of Axolotl's patterns matches, or None if it is no simple one.

    Such a pattern is a regular expression for the start of a name, in which a dot is a dot unless a + follows.
    """
    ending = "" if pattern.endswith("$") else "*"
    body = pattern.removeprefix("^").removesuffix("$")
    if ending:
        body = body.removesuffix(".*")
    globs = [""]
    position = 0
    while position < len(body):
        piece = _PIECE.match(body, position)
        if not piece or len(globs) > _MAX_GLOBS:
            return None
        position = piece.end()
        if piece["digits"]:
            digit = "[0-9]" if "d" in piece["digits"] else piece["digits"]
            choices = [digit, digit * 2, digit * 3] if piece["repeats"] else [digit]
        else:
            choices = [piece["char"] or "?*"]
        globs = [glob + choice for glob in globs for choice in choices]
    return [glob + ending for glob in globs]


def freeze_all_but(draft: Draft, globs: list[str], at: Setting) -> None:
    """Train only the parameters whose names match."""
    draft.set("train.freeze", ["*", *(f"!{glob}" for glob in globs)], at)
