"""Reads a JSON, CSV or Parquet file as people save it, row by row, or names the line that is wrong.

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

from mnlaunch.data.table import python_rows
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.text import HAS_ZERO_BYTES, json_mistake

MAX_ROW = 1 << 27  # characters

_CHUNK = 1 << 20
_DECOMPRESS: dict[str, Callable[[BinaryIO], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files that were joined with `cat` have a byte-order mark in the middle
_DELIMITERS = ",;\t|"
_QUOTING = 'put quotes around a cell that holds a quote, a delimiter or a line break, and write each " in it as "".'

Lines = Iterator[tuple[int | None, object]]  # each row, with the line that it starts on


@dataclass
class _BadLine(Exception):
    """The file cannot be read on from this line."""

    line: int
    reason: str
    fix: str = "correct it there."


def read_rows(path: Path, advance: Callable[[int], None]) -> Lines:
    """Yields each row of a file, with the line that it starts on. Parquet has no lines.

    Args:
        path: The file. Its suffixes tell its format and its compression.
        advance: Told how many more bytes of the file have been read.

    Raises:
        Failure: The file is not what its name says, or a line is malformed.
    """
    decompress = _DECOMPRESS.get(path.suffix.lower())
    name = path.stem if decompress else path.name
    kind = Path(name).suffix.lower()
    try:
        with open(path, "rb") as raw:
            stream = decompress(raw) if decompress else raw
            rows = _parquet_rows(stream) if kind == ".parquet" else _text_rows(stream, kind)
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


def _text_rows(stream: io.BufferedReader, kind: str) -> Lines:
    if b"\0" in stream.peek(16)[:16]:
        raise _BadLine(1, f"it is {HAS_ZERO_BYTES}", "save it as UTF-8.")
    # An invalid byte is kept for now, so that the check of its row can name the line.
    with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape") as file:
        if kind in (".csv", ".tsv"):
            yield from _csv_rows(file)
        else:
            yield from _json_rows(file)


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

    def value(self) -> object:
        """Decodes the value that starts here. The window grows until it holds all of it."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as problem:
                may_go_on = problem.msg.startswith("Unterminated string") or problem.pos > len(self._text) - 16
                if may_go_on and self._read_more():
                    continue
                raise self._mistake(problem) from None
            except RecursionError:
                raise _BadLine(self.line, "it is nested too deeply") from None
            self._move_to(end)
            return value

    def _mistake(self, problem: json.JSONDecodeError) -> _BadLine:
        before = self._text[self._position : problem.pos]
        # Where a row lacks its end, the decoder stumbles only over the next one.
        is_one_full_line = "\n" in before and "\n" not in before.rstrip()
        stumbled_over = problem.doc[problem.pos : problem.pos + 1]
        if is_one_full_line and stumbled_over in ("{", ""):
            return _BadLine(self.line, "it is not valid JSON (the row does not end)")
        return _BadLine(self.line + before.count("\n"), f"it is not valid JSON ({json_mistake(problem)})")

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drops what is decoded from the window, and at least doubles the rest. False at the end of the file."""
        rest = self._text[self._position :]
        if len(rest) > MAX_ROW:
            reason = f"this row is longer than the limit of {MAX_ROW >> 20} Mi characters"
            raise _BadLine(self.line, reason, "write one row on each line, or one list of rows with nothing around it.")
        more = self._file.read(max(_CHUNK, len(rest)))
        if more:
            self._text = rest + more
            self._position = 0
        return bool(more)


def _json_rows(file: TextIO) -> Lines:
    """Any suffix may hold any form: a row on each line, indented rows one after another, or a list of rows."""
    scanner = _JsonScanner(file)
    while first := scanner.peek():
        if first == "[":
            yield from _json_list(scanner)
        elif first == ",":
            raise _BadLine(scanner.line, "it is not valid JSON (it has a trailing comma)")
        else:
            yield scanner.line, scanner.value()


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
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                _check_cells(cells, header, delimiter, line)
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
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


def _check_cells(cells: list[str], header: list[str], delimiter: str, line: int) -> None:
    if len(cells) < len(header) or any(cells[len(header) :]):
        reason = f"this row has {len(cells)} cells, and the header ({', '.join(header):.200}) has {len(header)}"
        raise _BadLine(line, reason, f"the first line must name the columns; {_QUOTING}")
    # Many programs write tabs with no quoting, so a cell's own quote would swallow the rows up to the next quote.
    if delimiter == "\t" and any("\n" in cell for cell in cells):
        lines = "\t".join(cells).split("\n")
        if all(part.count("\t") == len(cells) - 1 for part in lines if part):
            reason = f"a quote opens here and closes {len(lines) - 1} lines on, but each of them looks like a row"
            raise _BadLine(line, reason, _QUOTING)
