"""Decides what a row of a .txt file is, where the job does not say."""

from itertools import islice, pairwise
from pathlib import Path

from mnlaunch.data.files import read_rows

_SAMPLE_LINES = 1000
_FEWEST_PARAGRAPHS = 3  # of several lines each. A stray empty line among rows makes two
_MOST_LINES = 50  # of a paragraph, on average. Rarer empty lines part chapters, whose lines are the paragraphs
_SHORTEST_WRAPPED_LINE = 30
_WRAPPED_SHARE = 0.25


def has_paragraphs(path: Path) -> bool:
    """Whether the file's lines are parts of longer texts, so that an end token after each line would be wrong.

    That is so if empty lines part them into paragraphs, or if sentences run on from one line to the next.
    """
    lines = []
    for number, row in islice(read_rows(path, lambda _: None, "line"), _SAMPLE_LINES):
        if number and isinstance(row, dict):
            lines.append((number, row["text"].strip()))

    paragraphs = 0
    wrapped = 0
    is_in_paragraph = False
    for (number, text), (next_number, next_text) in pairwise(lines):
        are_adjacent = next_number == number + 1
        if are_adjacent and not is_in_paragraph:
            paragraphs += 1
        if are_adjacent and _runs_on(text, next_text):
            wrapped += 1
        is_in_paragraph = are_adjacent
    has_capitals = any(text != text.lower() for _, text in lines)  # or a small letter first says nothing
    is_parted = paragraphs >= max(_FEWEST_PARAGRAPHS, len(lines) / _MOST_LINES)
    return is_parted or (has_capitals and wrapped > _WRAPPED_SHARE * len(lines))


def _runs_on(line: str, next_line: str) -> bool:
    return len(line) >= _SHORTEST_WRAPPED_LINE and line[-1] not in ".?!" and next_line[0].islower()
