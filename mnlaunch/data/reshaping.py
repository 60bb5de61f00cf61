"""Applies an entry's `format`, `turn_keys` and `roles` to a row."""

import re
from collections.abc import Mapping, Sequence

from mnlaunch.data.cells import BadRow, as_text, parsed
from mnlaunch.data.formats import CONVERSATIONS
from mnlaunch.data.messages import first_of
from mnlaunch.data.table import Row
from mnlaunch.job.mixture import PLACEHOLDER, DataSource

_COLUMNS_OF_TURNS = (*CONVERSATIONS, "prompt", "completion", "chosen", "rejected")
_ROLE_KEYS = ("role", "from", "speaker")


def reshaped(row: Row, source: DataSource) -> Row:
    """The row as its entry describes it. Raises BadRow if it lacks a column that `format` needs."""
    if source.format:
        row = _formatted(row, source.format)
    if source.turn_keys or source.roles:
        row = dict(row)
        for name in _COLUMNS_OF_TURNS:
            if name in row:
                row[name] = _with_renamed_turns(row[name], source)
    if "system" in source.format and _has_own_system_message(row):
        row.pop("system", None)
    return row


def _has_own_system_message(row: Row) -> bool:
    """The `system` of a format is for the conversations that have none."""
    turns = parsed(row.get(first_of(CONVERSATIONS, row) or ""))
    if not isinstance(turns, list) or not turns or not isinstance(turns[0], dict):
        return False
    return any(turns[0].get(key) == "system" for key in _ROLE_KEYS)


def _formatted(row: Row, columns: Mapping[str, Sequence[str]]) -> Row:
    """A row of exactly these columns. Each takes the first of its templates that the row can fill, or else the last."""
    result = {}
    for name, (*preferred, last) in columns.items():
        for column in _columns_in(last):
            if column not in row:
                message = f"it has no {column:.80}, which `format` names, and has the columns: {', '.join(row):.300}"
                raise BadRow(message, "name columns as the data set does.")
        template = next((template for template in preferred if _can_fill(template, row)), last)
        if template:
            result[name] = _filled(template, row)
    return result


def _columns_in(template: str) -> list[str]:
    return [match["column"] for match in PLACEHOLDER.finditer(template) if match["column"]]


def _can_fill(template: str, row: Row) -> bool:
    return all(row.get(column) not in (None, "", []) for column in _columns_in(template))


def _filled(template: str, row: Row) -> object:
    """The template's text. One that is only a column's name gives that column's value, which may be a list."""
    alone = PLACEHOLDER.fullmatch(template)
    if alone and alone["column"]:
        return row[alone["column"]]

    def text_for(match: re.Match[str]) -> str:
        column = match["column"]
        if not column:  # a doubled brace
            return match[0][0]
        if row[column] is None:
            raise BadRow(f"its {column:.80} is null", "fill it in, or remove the row.")
        return as_text(row[column], column)

    return PLACEHOLDER.sub(text_for, template)


def _with_renamed_turns(value: object, source: DataSource) -> object:
    turns = parsed(value)
    if isinstance(turns, dict) and isinstance(value, dict):
        return _renamed_turn(turns, source)
    if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
        return [_renamed_turn(turn, source) for turn in turns]
    return value


def _renamed_turn(given: Row, source: DataSource) -> Row:
    turn = {key: value for key, value in given.items() if key not in source.turn_keys}
    for old, new in source.turn_keys.items():
        if old in given:
            turn[new] = given[old]
    for key in _ROLE_KEYS:
        if key in turn:
            turn[key] = source.roles.get(str(turn[key]), turn[key])
    return turn
