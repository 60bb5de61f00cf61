"""Reads the splits of a mixture into one table in the cache, in bounded memory, and checks every row on the way."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from datasets import Dataset, Features, Value

from mnlaunch.data.formats import BadRow, Form, Standardizer
from mnlaunch.data.progress import progress
from mnlaunch.data.sources import ReadRow, SourceSplit
from mnlaunch.data.table import BATCH_BYTES, BATCH_ROWS, Columns, Row, write_table
from mnlaunch.findings import Failure, Finding, nearest
from mnlaunch.job.mixture import DataSource

MOST_BAD_ROWS = 10

_ROWS_FILE = "rows.arrow"
_ORIGINS_FILE = "places.arrow"
_COUNTS_FILE = "counts.json"
# Where each row is from: an index into the files of all parts, a line or 0, and the row's number in its file.
_ORIGINS = Features({"place": Value("int32"), "line": Value("int64"), "number": Value("int64")})


@dataclass(frozen=True)
class StoredSplit:
    """What `write_split` has left in a folder.

    Attributes:
        rows: The rows of all parts, in a standard form.
        origins: For each row, its file's index as `place`, its `line` and its `number`.
        kept: How many rows of each part are among `rows`.
        read: How many rows each part has.
    """

    rows: Dataset
    origins: Dataset
    kept: list[int]
    read: list[int]


def open_split(folder: Path) -> StoredSplit:
    """Maps the files that `write_split` wrote."""
    counts = json.loads((folder / _COUNTS_FILE).read_text())
    return StoredSplit(
        rows=Dataset.from_file(str(folder / _ROWS_FILE)),
        origins=Dataset.from_file(str(folder / _ORIGINS_FILE)),
        kept=[kept for kept, _ in counts],
        read=[read for _, read in counts],
    )


def write_split(folder: Path, parts: list[SourceSplit], standard: Standardizer, sample: int | None) -> None:
    """Checks the rows of each part, and stores those that the mixture takes.

    The columns' types are known only after the last row, so the rows first go to a spool file. Each of its lines is
    one record: "FILE LINE NUMBER JSON".

    Args:
        folder: An empty folder in the cache.
        parts: The split of each data set.
        standard: Brings a row into its form.
        sample: If set, only this many rows of each part are read, and all of them are kept.
    """
    spool_path = folder / "spool"
    columns = Columns()
    counts = []
    with open(spool_path, "wb") as spool, progress("Reading the data", sum(part.size for part in parts)) as advance:
        first_file = 0
        for part in parts:
            count = 0
            for read, row, text in islice(checked_rows(part, standard, advance), sample):
                columns.add(row)
                spool.write(b"%d %d %d %b\n" % (first_file + read.file, read.line or 0, read.number, text))
                count += 1
            counts.append(count)
            first_file += len(part.files)

    windows = [range(count) for count in counts]
    if not sample:
        windows = kept_rows([part.source for part in parts], counts)
    kept = [len(window) for window in windows]
    with open(spool_path, "rb") as spool, progress("Storing the data", sum(kept)) as advance:
        write_table(folder / _ROWS_FILE, columns.features(), _batches(spool, counts, windows, _row, advance))
        write_table(folder / _ORIGINS_FILE, _ORIGINS, _batches(spool, counts, windows, _origin, lambda _: None))
    spool_path.unlink()
    (folder / _COUNTS_FILE).write_text(json.dumps(list(zip(kept, counts, strict=True))))


def kept_rows(sources: list[DataSource], counts: list[int]) -> list[range]:
    """The rows that a mixture takes of each data set, given how many each has.

    As in TRL, they are the first rows of each, for the largest mixture that has the fractions and repeats no row.
    """
    windows = [source.window(count) for source, count in zip(sources, counts, strict=True)]
    if sources[0].fraction is None:
        return windows
    fractions = [source.fraction or 0 for source in sources]
    weights = [fraction / sum(fractions) for fraction in fractions]
    total = min(len(window) / weight for window, weight in zip(windows, weights, strict=True) if weight)
    return [window[: round(weight * total)] for window, weight in zip(windows, weights, strict=True)]


def _row(record: bytes) -> Row:
    return json.loads(record.split(b" ", 3)[3])


def _origin(record: bytes) -> Row:
    file, line, number, _ = record.split(b" ", 3)
    return {"place": int(file), "line": int(line), "number": int(number)}


def _batches(
    spool: BinaryIO,
    counts: list[int],
    windows: list[range],
    parse: Callable[[bytes], Row],
    advance: Callable[[int], None],
) -> Iterator[list[Row]]:
    """Parses the spool's records in batches. Each part has `counts` of them, and keeps those in its window."""
    spool.seek(0)
    batch: list[Row] = []
    size = 0
    for count, window in zip(counts, windows, strict=True):
        for index, record in enumerate(islice(spool, count)):
            if index not in window:
                continue
            batch.append(parse(record))
            size += len(record)
            if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
                yield batch
                advance(len(batch))
                batch = []
                size = 0
    if batch:
        yield batch


def checked_rows(
    part: SourceSplit, standard: Standardizer, advance: Callable[[int], None]
) -> Iterator[tuple[ReadRow, Row, bytes]]:
    """Yields each row three ways: as it was read, in its standard form, and that form as JSON.

    After a bad row it yields no more, but reads on, so that up to MOST_BAD_ROWS are raised in one Failure.
    """
    source = part.source
    files = part.files
    unseen_columns = {*source.rename, *(source.columns or ())}  # those that the job names, and no row has had yet
    seen_columns: set[str] = set()
    forms: dict[int, Form] = {}  # of each file's first good row
    findings: dict[str, Finding] = {}
    bad_rows = 0
    try:
        for read in part.rows(advance):
            if unseen_columns and isinstance(read.row, dict):
                seen_columns |= read.row.keys()
                unseen_columns -= seen_columns
            try:
                form, row = standard(_selected(read.row, source))
                first_form = forms.setdefault(read.file, form)
                if form != first_form:
                    reason = f"it has {form}, and the first row has {first_form}"
                    raise BadRow(reason, "give a file's rows one form; `datasets` mixes files of any forms.")
                text = _as_json(row)
            except BadRow as problem:
                message = f"Row {read.number}: {problem}."
                finding = Finding("data-invalid", message, problem.fix, file=files[read.file], line=read.line)
                # In a file with no good row yet, all rows are likely wrong in one way, which is said once.
                key = f"{read.file}:{read.number}" if read.file in forms else str(problem)
                findings.setdefault(key, finding)
                bad_rows += 1
                if bad_rows == MOST_BAD_ROWS:
                    break
            else:
                if not findings:
                    yield read, row, text
    except Failure as failure:
        raise Failure(*findings.values(), *failure.findings) from None

    # Where no row is good, a misspelt column is the likely cause.
    if unseen_columns and seen_columns and (not findings or not forms):
        raise Failure(unknown_column(source, min(unseen_columns), seen_columns))
    if findings:
        raise Failure(*findings.values())
    for index, name in enumerate(files):
        if index not in forms:
            raise Failure(Finding("data-invalid", "It has no rows.", "fill it, or leave it out.", file=name))


def unknown_column(source: DataSource, name: str, columns: set[str]) -> Finding:
    """The error for a column that the job names, and that is not among the data set's `columns`."""
    present = ", ".join(sorted(columns))
    message = f"It has no column {name:.80}, which `rename` or `columns` names. It has: {present:.300}."
    fix = "name columns as the file does; `rename` maps old names to new ones."
    if guess := nearest(name, columns):
        fix = f"did you mean {guess}?"
    return Finding("data-invalid", message, fix, file=source.label)


def _selected(row: object, source: DataSource) -> object:
    """The row with the source's `columns`, after its `rename`. A renamed column replaces one of its new name."""
    if not isinstance(row, dict) or not (source.columns or source.rename):
        return row
    kept = {name: value for name, value in row.items() if not source.columns or name in source.columns}
    renamed = {new: kept.pop(old) for old, new in source.rename.items() if old in kept}
    others = {name: value for name, value in kept.items() if name not in source.rename.values()}
    return others | renamed


def _as_json(row: Row) -> bytes:
    try:
        return json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRow("it is not UTF-8 text", "save the file as UTF-8, with no half of a surrogate pair.") from None
    except RecursionError:
        raise BadRow("it is nested too deeply") from None
    except TypeError:  # Parquet also has dates and bytes
        row.update(json.loads(json.dumps(row, default=str)))
        return _as_json(row)
