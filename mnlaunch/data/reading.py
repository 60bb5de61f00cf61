"""Reads the splits of a mixture into one table in the cache, in bounded memory, and checks every row on the way."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from datasets import Dataset, Features, Value

from mnlaunch.data import skipping
from mnlaunch.data.cells import BadRow
from mnlaunch.data.formats import Reading, Standardizer
from mnlaunch.data.image_files import as_data_url
from mnlaunch.data.mixing import copies_of_rows
from mnlaunch.data.progress import progress
from mnlaunch.data.reshaping import reshaped
from mnlaunch.data.skipping import SkippedRow
from mnlaunch.data.sources import ReadRow, SourceSplit
from mnlaunch.data.table import BATCH_BYTES, BATCH_ROWS, IMAGE_COLUMNS, Columns, Row, write_table
from mnlaunch.findings import Failure, Finding, nearest
from mnlaunch.job.mixture import DataSource

MOST_BAD_ROWS = 10

_MOST_LAYOUTS = 1000
# A row that lacks its instruction or its question would be read as one of these.
_PARTIAL_FORMS = {
    "question and answer": "a question and an answer",
    "context and response": "only a context and a response",
    "source and target": "only a source and a target",
}
_ROWS_FILE = "rows.arrow"
_ORIGINS_FILE = "places.arrow"
_COPIES_FILE = "copies.npy"
_SUMMARY_FILE = "summary.json"
# Where each row is from: an index into the files of all parts, a line or 0, and the row's number in its file.
_ORIGINS = Features({"place": Value("int32"), "line": Value("int64"), "number": Value("int64")})


@dataclass
class FormUsed:
    """How some rows of a data set were read.

    Attributes:
        name: The name of the form that they came in.
        is_chat: Whether they became messages.
        columns: All the columns that they fill.
        read: The columns that the form has read.
    """

    name: str
    is_chat: bool
    columns: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)

    @property
    def unused(self) -> list[str]:
        return [name for name in self.columns if name not in (*self.read, *IMAGE_COLUMNS)]


@dataclass
class PartSummary:
    """What reading one data set's split has found.

    Attributes:
        forms: Each form that its rows have.
        good: How many rows can be used.
        taken: How many rows the mixture has of it, with repeats.
        bad: How many rows are left out as bad.
        first_bad: The first of those, with an index into the part's files in place of a name.
    """

    forms: list[FormUsed] = field(default_factory=list)
    good: int = 0
    taken: int = 0
    bad: int = 0
    first_bad: list[tuple[int, int | None, int, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._layouts: set[object] = set()  # most rows are laid out like one before them

    def add(self, given: object, reading: Reading) -> None:
        """Counts a good row, and notes its form and its columns."""
        self.good += 1
        filled = tuple(name for name, value in given.items() if value is not None) if isinstance(given, dict) else ()
        layout = (filled, reading.is_chat, len(reading.columns))
        if layout in self._layouts or len(self._layouts) > _MOST_LAYOUTS:
            return
        self._layouts.add(layout)
        same = [form for form in self.forms if (form.name, form.is_chat) == (reading.convention, reading.is_chat)]
        form = same[0] if same else FormUsed(reading.convention, reading.is_chat)
        if not same:
            self.forms.append(form)
        form.columns = list(dict.fromkeys([*form.columns, *filled]))
        form.read = [name for name in form.columns if name in reading.columns or name in form.read]

    def skipped(self, files: list[str]) -> list[SkippedRow]:
        """The first rows that are left out. `files` are the part's."""
        return [SkippedRow(files[file], line, number, reason) for file, line, number, reason in self.first_bad]


@dataclass(frozen=True)
class ReadingRules:
    """What decides the stored rows, beside the data sets themselves.

    Attributes:
        standard: Brings a row into its form.
        sample: If set, only this many rows of each part are read, and each of them is kept once.
        seed: Chooses the rows that a fraction takes. With None they are the first.
        most_bad: How many bad rows may be left out.
    """

    standard: Standardizer
    sample: int | None
    seed: int | None
    most_bad: int


@dataclass(frozen=True)
class StoredSplit:
    """What `write_split` has left in a folder.

    Attributes:
        rows: The rows that the mixture takes of all parts, once each, in a standard form.
        origins: For each row, its file's index as `place`, its `line` and its `number`.
        copies: For each row, how many times the mixture has it.
        parts: What was found in each part.
    """

    rows: Dataset
    origins: Dataset
    copies: np.ndarray
    parts: list[PartSummary]


def open_split(folder: Path) -> StoredSplit:
    """Maps the files that `write_split` wrote."""
    parts = []
    for fields in json.loads((folder / _SUMMARY_FILE).read_text()):
        forms = [FormUsed(**form) for form in fields.pop("forms")]
        parts.append(PartSummary(forms, **fields))
    return StoredSplit(
        rows=Dataset.from_file(str(folder / _ROWS_FILE)),
        origins=Dataset.from_file(str(folder / _ORIGINS_FILE)),
        copies=np.load(folder / _COPIES_FILE),
        parts=parts,
    )


def write_split(folder: Path, parts: list[SourceSplit], rules: ReadingRules) -> None:
    """Checks the rows of each part, and stores those that the mixture takes in an empty folder of the cache.

    The columns' types are known only after the last row, so the rows first go to a spool file. Each of its lines is
    one record: "FILE LINE NUMBER JSON".
    """
    spool_path = folder / "spool"
    columns = Columns()
    summaries = [PartSummary() for _ in parts]
    with open(spool_path, "wb") as spool, progress("Reading the data", sum(part.size for part in parts)) as advance:
        first_file = 0
        for part, summary in zip(parts, summaries, strict=True):
            for read, row, text in islice(checked_rows(part, rules, summary, advance), rules.sample):
                columns.add(row)
                spool.write(b"%d %d %d %b\n" % (first_file + read.file, read.line or 0, read.number, text))
            first_file += len(part.files)

    counts = [summary.good for summary in summaries]
    if rules.sample:
        by_part = [np.ones(count, np.uint16) for count in counts]
    else:
        by_part = copies_of_rows([part.source for part in parts], counts, rules.seed)
    for summary, of_part in zip(summaries, by_part, strict=True):
        summary.taken = int(of_part.sum())
    copies = np.concatenate(by_part)
    with open(spool_path, "rb") as spool, progress("Storing the data", int(np.count_nonzero(copies))) as advance:
        write_table(folder / _ROWS_FILE, columns.features(), _batches(spool, copies, _row, advance))
        write_table(folder / _ORIGINS_FILE, _ORIGINS, _batches(spool, copies, _origin, lambda _: None))
    spool_path.unlink()
    np.save(folder / _COPIES_FILE, copies[copies > 0])
    (folder / _SUMMARY_FILE).write_text(json.dumps([asdict(summary) for summary in summaries]))


def _row(record: bytes) -> Row:
    return json.loads(record.split(b" ", 3)[3])


def _origin(record: bytes) -> Row:
    file, line, number, _ = record.split(b" ", 3)
    return {"place": int(file), "line": int(line), "number": int(number)}


def _batches(
    spool: BinaryIO, copies: np.ndarray, parse: Callable[[bytes], Row], advance: Callable[[int], None]
) -> Iterator[list[Row]]:
    """Parses, in batches, those of the spool's records that the mixture has `copies` of."""
    spool.seek(0)
    batch: list[Row] = []
    size = 0
    for record in compress(spool, copies):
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
    part: SourceSplit, rules: ReadingRules, summary: PartSummary, advance: Callable[[int], None]
) -> Iterator[tuple[ReadRow, Row, bytes]]:
    """Yields each good row three ways: as it was read, in its standard form, and that form as JSON.

    After more bad rows than the rules allow it yields no more, but reads on, so that up to MOST_BAD_ROWS are raised
    in one Failure. `summary` is filled on the way.
    """
    source = part.source
    files = part.files
    unseen_columns = {*source.rename, *(source.columns or ())}  # those that the job names, and no row has had yet
    seen_columns: set[str] = set()
    shapes: dict[int, str] = {}  # of each file's first good row
    findings: dict[str, Finding] = {}
    try:
        for read in part.rows(advance):
            if unseen_columns and isinstance(read.row, dict):
                seen_columns |= read.row.keys()
                unseen_columns -= seen_columns
            try:
                given = _selected(read.row, source)
                if isinstance(given, dict):
                    given = reshaped(given, source)
                reading = rules.standard.read(given)
                text = _as_json(reading.row)
                _check_shape(reading, shapes.setdefault(read.file, _shape(reading)))
            except BadRow as problem:
                summary.bad += 1
                if summary.bad <= skipping.MOST_LISTED:
                    summary.first_bad.append((read.file, read.line, read.number, str(problem)))
                if len(findings) < MOST_BAD_ROWS:
                    message = f"Row {read.number}: {problem}."
                    finding = Finding("data-invalid", message, problem.fix, file=files[read.file], line=read.line)
                    # In a file with no good row yet, all rows are likely wrong in one way, which is said once.
                    key = f"{read.file}:{read.number}" if read.file in shapes else str(problem)
                    findings.setdefault(key, finding)
                if summary.bad > rules.most_bad and summary.bad >= MOST_BAD_ROWS:
                    break
            else:
                if summary.bad <= rules.most_bad:
                    summary.add(given, reading)
                    yield read, reading.row, text
    except Failure as failure:
        raise Failure(*findings.values(), *failure.findings) from None

    # Where no row is good, a misspelt column is the likely cause.
    has_too_many = summary.bad > rules.most_bad
    if unseen_columns and seen_columns and (not has_too_many or not shapes):
        raise Failure(unknown_column(source, min(unseen_columns), seen_columns))
    if has_too_many and rules.most_bad:
        raise Failure(*findings.values(), skipping.too_many(rules.most_bad))
    if findings and (has_too_many or not shapes):
        raise Failure(*_with_way_out(list(findings.values()), has_good_rows=bool(shapes)))
    for index, name in enumerate(files):
        if index not in shapes:
            raise Failure(
                Finding("data-invalid", "It has no rows to train on.", "fill it, or leave it out.", file=name)
            )


def _with_way_out(findings: list[Finding], has_good_rows: bool) -> list[Finding]:
    """The last of the findings on bad rows also says how to train on the good ones."""
    if not has_good_rows:
        return findings
    *others, last = findings
    return [*others, replace(last, fix=f"{last.fix} {skipping.WAY_OUT}")]


def _shape(reading: Reading) -> str:
    """What the rows of one file must have in common."""
    if reading.form == "prompt and completion" and not reading.is_chat:
        return "prompt and completion as plain text"
    if reading.convention in _PARTIAL_FORMS:
        return _PARTIAL_FORMS[reading.convention]
    return reading.form


def _check_shape(reading: Reading, first: str) -> None:
    if _shape(reading) != first:
        reason = f"it has {_shape(reading)}, and the first row has {first}"
        raise BadRow(reason, "give a file's rows one form; `datasets` mixes files of any forms.")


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
    if isinstance(row, BadRow):
        raise row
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
        row.update(json.loads(json.dumps(row, default=_as_text)))
        return _as_json(row)


def _as_text(value: object) -> str:
    """A value that JSON has no type for. Bytes that are no text, such as an image's, are kept as they are."""
    if isinstance(value, bytes):
        try:
            value.decode()
        except UnicodeDecodeError:
            return as_data_url(value)
    return str(value)
