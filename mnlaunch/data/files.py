"""Reads a JSON, CSV, text or Parquet file as people save it, row by row, or names the line that is wrong.

Parquet is pyarrow's. The text readers of `datasets` and pyarrow are of no use here: they hold a JSON array in memory,
fix the columns by the first rows, and turn `007` into 7.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from mnlaunch.data.cells import BadRow, parsed, plain_name
from mnlaunch.data.messages import is_plainly_message
from mnlaunch.data.table import python_rows
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.text import HAS_ZERO_BYTES, json_mistake

MAX_ROW = 32 << 20  # characters of a row in its file, with escapes and unused columns

_CHUNK = 1 << 20
_DECOMPRESS: dict[str, Callable[[BinaryIO], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined with `cat` have a byte-order mark in the middle
_LIST_START = re.compile(r"\[\s*")
# A line that is neither indented nor the end of an indented row; or a whole object that no comma or bracket follows.
_ROW_START = re.compile(r"\n(?=[^\s}\]]|[ \t]+\{.*\}[ \t]*(?:\n\s*\{|\s*\Z))")
_BETWEEN_ROWS = re.compile(r"\}[ \t]*\n\s*\{")
_DELIMITERS = ",;\t|"
_LONGEST_NAME = 200  # of a column, for telling a header from a row quickly
# Texts with no comma between them, an array inside a mapping, or messages in Python's quotes.
_PRINTED_LIST = re.compile(
    r"""\[(?:'[^']*+'|"[^"]*+")\s+['"]|\{'[^{}]{1,200}?': array\(\[|\[\{'(?:role|content)': .*'(?:role|content)': """,
    re.DOTALL,
)
_QUOTING = 'put quotes around a cell that holds a quote, a delimiter or a line break, and write each " in it as "".'

# The keys under which a file of one object has its list of rows, and those that may stand beside them.
_ROW_LISTS = {"data", "rows", "records", "items", "examples", "instances", "samples", "train"}
_FILE_METADATA = {"type", "version", "name", "description", "metadata", "meta", "info", "license", "source", "schema"}

# Each row, with the line that it starts on. A BadRow stands for a line that cannot be read, and that others follow.
Lines = Iterator[tuple[int | None, object]]


@dataclass
class _BadLine(Exception):
    """The file cannot be read on from this line."""

    line: int
    reason: str
    fix: str = "correct it there."


class _NotJson(_BadLine):
    """A value is malformed. Where each line has a row, the next line can still be read."""


def read_rows(path: Path, advance: Callable[[int], None], sample_by: str | None = None) -> Lines:
    """Yields each row of a file, with the line that it starts on. Parquet has no lines.

    Args:
        path: The file. Its suffixes tell its format and its compression.
        advance: Told how many more bytes of the file have been read.
        sample_by: What a row of a .txt file is: a "line", which is the default, a "paragraph" or the "document".

    Raises:
        Failure: The file is not what its name says, or cannot be read on from a malformed line.
    """
    decompress = _DECOMPRESS.get(path.suffix.lower())
    name = path.stem if decompress else path.name
    kind = Path(name).suffix.lower()
    try:
        with open(path, "rb") as raw:
            stream = decompress(raw) if decompress else raw
            rows = _parquet_rows(stream) if kind == ".parquet" else _text_rows(stream, kind, sample_by)
            reported = 0
            for line, row in rows:
                yield line, row
                position = max(raw.tell(), reported)  # Parquet is not read in order
                advance(position - reported)
                reported = position
    except _BadLine as problem:
        message = f"Cannot read it: {problem.reason}."
        raise Failure(Finding("data-invalid", message, problem.fix, file=str(path), line=problem.line)) from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, pa.ArrowException) as problem:
        reason = getattr(problem, "strerror", None) or str(problem).partition("\n")[0]
        fix = "check that the file is complete, and is what its name says."
        raise Failure(Finding("data-invalid", f"Cannot read it: {reason.rstrip('.')}.", fix, file=str(path))) from None


def _parquet_rows(stream: BinaryIO) -> Lines:
    file = pq.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
    features = datasets.Features.from_arrow_schema(file.schema_arrow)
    for batch in file.iter_batches(256, use_threads=False):
        for row in python_rows(batch, features):
            yield None, row


def _text_rows(stream: io.BufferedReader, kind: str, sample_by: str | None) -> Lines:
    if b"\0" in stream.peek(16)[:16]:
        raise _BadLine(1, f"it is {HAS_ZERO_BYTES}", "save it as UTF-8.")
    # An invalid byte is kept for now, so that the check of its row can name the line.
    with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape") as file:
        if kind in (".csv", ".tsv"):
            yield from _csv_rows(file)
        elif kind == ".txt":
            yield from _plain_rows(file, sample_by or "line")
        else:
            yield from _json_rows(file)


def _plain_rows(file: TextIO, sample_by: str) -> Lines:
    """A text for each line, for each run of lines between empty ones, or for the whole file."""
    lines: list[str] = []
    start = size = number = 0
    while line := file.readline(MAX_ROW + 1):
        number += 1
        line = line.removeprefix("\ufeff")  # of a file that `cat` has appended
        if not start and isinstance(parsed(line), dict):
            raise _BadLine(number, "it holds JSON, which would be trained as it is written", "rename it to .jsonl.")
        if line.strip() or (lines and sample_by == "document"):
            if not lines:
                start = number
            lines.append(line)
            size += len(line)
        if size > MAX_ROW:
            raise _too_long(start, "split it, or set the entry's `sample_by` to line or paragraph.")
        is_end = sample_by == "line" or (sample_by == "paragraph" and not line.strip())
        if lines and is_end:
            yield start, {"text": "".join(lines).rstrip("\n")}
            lines = []
            size = 0
    if lines:
        yield start, {"text": "".join(lines).rstrip("\n")}


def _too_long(line: int, fix: str) -> _BadLine:
    return _BadLine(line, f"this row is longer than the limit of {MAX_ROW >> 20} Mi characters", fix)


class _JsonScanner:
    """Decodes one JSON value at a time from a window on the file. `line` is the line that it has reached."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Moves to the next character that is not blank, and returns it. Empty at the end of the file."""
        while True:
            match = _NOT_BLANK.search(self._text, self._position)
            if match:
                self._move_to(match.start())
                return match[0]
            self._move_to(len(self._text))
            if not self._read_more():
                return ""

    def skip(self) -> None:
        """Moves past the character that `peek` returned."""
        self._move_to(self._position + 1)

    def skip_row(self) -> None:
        """Moves past a malformed row, to the next line that starts another."""
        while not (match := _ROW_START.search(self._text, self._position)):
            last_full_line = self._text.rfind("\n", 0, self._text.rfind("\n"))  # what follows it may yet make it a row
            self._move_to(max(last_full_line, self._position))
            if not self._read_more():
                self._move_to(len(self._text))
                return
        self._move_to(match.end())

    def value(self) -> object:
        """Decodes the value that starts here, and moves past it."""
        value, end = self._decode(is_inside=False)
        self._move_to(end)
        return value

    def first_item(self) -> object:
        """The first item of the list that starts here, without moving. None if it has none that can be read."""
        try:
            return self._decode(is_inside=True)[0]
        except _NotJson:
            return None

    def _decode(self, is_inside: bool) -> tuple[object, int]:
        """The value here, or the first inside the list here, and its end. The window grows until it holds all of it."""
        while True:
            opening = _LIST_START.match(self._text, self._position) if is_inside else None
            try:
                return self._decoder.raw_decode(self._text, opening.end() if opening else self._position)
            except json.JSONDecodeError as problem:
                may_go_on = problem.msg.startswith("Unterminated string") or problem.pos > len(self._text) - 16
                if may_go_on and self._read_more():
                    continue
                raise self._mistake(problem) from None
            except RecursionError:
                raise _NotJson(self.line, "it is nested too deeply") from None

    def _mistake(self, problem: json.JSONDecodeError) -> _NotJson:
        before = self._text[self._position : problem.pos]
        # Where a row lacks its end, the decoder stumbles only over the next one.
        is_one_full_line = "\n" in before and "\n" not in before.rstrip()
        stumbled_over = problem.doc[problem.pos : problem.pos + 1]
        has_passed_a_row = _BETWEEN_ROWS.search(problem.doc, self._position, problem.pos + 1) is not None
        if has_passed_a_row or (is_one_full_line and stumbled_over in ("{", "")):
            return _NotJson(self.line, "it is not valid JSON (the row does not end)")
        return _NotJson(self.line + before.count("\n"), f"it is not valid JSON ({json_mistake(problem)})")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drops what is decoded from the window, and at least doubles the rest. False at the end of the file."""
        rest = self._text[self._position :]
        if len(rest) > MAX_ROW:
            raise _too_long(self.line, "write one row on each line, or one list of rows with nothing around it.")
        more = self._file.read(min(max(_CHUNK, len(rest)), MAX_ROW + 1 - len(rest)))
        if more:
            self._text = rest + more
            self._position = 0
        return bool(more)


def _json_rows(file: TextIO) -> Lines:
    """Any suffix may hold any form: a row on each line, indented rows one after another, or a list of rows.

    A list of messages is one row.
    """
    scanner = _JsonScanner(file)
    has_conversations = False
    is_first = True
    while first := scanner.peek():
        line = scanner.line
        if first == ",":
            raise _BadLine(line, "it is not valid JSON (it has a trailing comma)")
        if first == "[":
            has_conversations = has_conversations or is_plainly_message(scanner.first_item())
            if not has_conversations:
                yield from _json_list(scanner)
                continue
        try:
            row = scanner.value()
        except _NotJson as problem:
            yield problem.line, BadRow(problem.reason)
            scanner.skip_row()
        else:
            is_whole_file = is_first and not scanner.peek()
            for inner in _rows_inside(row) if is_whole_file else [row]:
                yield line if inner is row else None, inner
        is_first = False


def _rows_inside(content: object) -> list[object]:
    """The rows of a file that is one value: those of `{"version": 1, "data": [...]}`, or else that value."""
    if not isinstance(content, dict):
        return [content]
    keys = [key for key in content if plain_name(key) not in _FILE_METADATA]
    if len(keys) != 1 or plain_name(keys[0]) not in _ROW_LISTS:
        return [content]
    rows = content[keys[0]]
    if not isinstance(rows, list) or not rows or not isinstance(rows[0], dict | list) or is_plainly_message(rows[0]):
        return [content]
    return rows


def _json_list(scanner: _JsonScanner) -> Lines:
    """The rows of the list whose `[` the scanner is at."""
    scanner.skip()
    following = scanner.peek()
    while following != "]":
        yield scanner.line, scanner.value()
        following = scanner.peek()
        if following == ",":
            scanner.skip()
            if scanner.peek() == "]":
                raise _BadLine(scanner.line, "it is not valid JSON (it has a trailing comma)")
        elif following != "]":
            reason = "a comma is missing before this" if following else "the list does not end"
            raise _BadLine(scanner.line, f"it is not valid JSON ({reason})")
    scanner.skip()


def _csv_rows(file: TextIO) -> Lines:
    """The rows of a table whose header shows its delimiter. Every cell is text: `007` and `NA` stay as they are."""
    csv.field_size_limit(MAX_ROW)
    header_line, header_text = _find_header(file)
    delimiter = max(_DELIMITERS, key=header_text.count)
    names = next(csv.reader([header_text], delimiter=delimiter, skipinitialspace=True), [])
    header = [name.strip() for name in names]
    for name in header:
        if name and header.count(name) > 1:
            raise _BadLine(header_line, f"the header has two columns named {name:.80}")

    # A space after a delimiter belongs to the cell, unless the header has one after each of its own.
    is_spaced = len(header) > 1 and header_text.count(delimiter) == header_text.count(f"{delimiter} ")
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    line = header_line + 1
    first_line = first_width = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not _is_header_again(cells, header, line):
                _check_quotes(cells, delimiter, line)
                if not first_line and not any(cells[len(header) :]):
                    first_line = line
                    first_width = len(cells)
                # Some programs end every row with a delimiter. In only some rows, it shows that cells have shifted.
                if first_width > len(header) == len(cells):
                    raise _BadLine(first_line, _wrong_width(first_width, header), _QUOTING)
                yield line, _csv_row(cells, header, max(first_width, len(header)))
            line = header_line + reader.line_num + 1
    except csv.Error as problem:
        raise _BadLine(line, f"its quotes do not match ({problem})", _QUOTING) from None


def _find_header(file: TextIO) -> tuple[int, str]:
    """The number and the text of the first line that is neither an empty row nor Excel's `sep=;`."""
    line = 1
    while text := file.readline(MAX_ROW):
        has_cells = text.strip(_DELIMITERS + '\n "')
        if has_cells and text[:4].lower() != "sep=":
            break
        line += 1
    return line, text


def _is_header_again(cells: list[str], header: list[str], line: int) -> bool:
    """Whether these cells are the header of another file that was appended, as by `cat`."""
    if len(cells) != len(header) or len(cells[0]) > _LONGEST_NAME:
        return False
    names = [cell.lstrip("\ufeff").strip(' "').lower() for cell in cells]
    expected = [name.lower() for name in header]
    if names != expected and sorted(names) == sorted(expected):
        raise _BadLine(line, "this is a second header, with the columns in another order", "keep the two files apart.")
    return names == expected


def _wrong_width(width: int, header: list[str]) -> str:
    return f"it has {width} cells, and the header ({', '.join(header):.200}) has {len(header)}"


def _csv_row(cells: list[str], header: list[str], most_cells: int) -> dict[str, object] | BadRow:
    if not len(header) <= len(cells) <= most_cells or any(cells[len(header) :]):
        return BadRow(_wrong_width(len(cells), header), f"the first line must name the columns; {_QUOTING}")
    row: dict[str, object] = {}
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if name:
            row[name] = _cell_value(cell)
        elif cell.strip() and not cell.strip().isdigit():  # pandas writes its index under no name
            row[f"column {number}"] = cell
    return row


def _cell_value(cell: str) -> object:
    """A cell's text, unless it is plainly a list that pandas or `Dataset.to_csv` has printed, and so is no text."""
    return parsed(cell) if _PRINTED_LIST.match(cell) else cell


def _check_quotes(cells: list[str], delimiter: str, line: int) -> None:
    # Many programs write tabs with no quoting, so a cell's own quote would swallow the rows up to the next quote.
    if delimiter == "\t" and any("\n" in cell for cell in cells):
        lines = "\t".join(cells).split("\n")
        if all(part.count("\t") == len(cells) - 1 for part in lines if part):
            reason = f"a quote opens here and closes {len(lines) - 1} lines on, but each of them looks like a row"
            raise _BadLine(line, reason, _QUOTING)
