"""Opens a data set, whether it is in files, in a saved folder or on the hub, and tells where each row is from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset

from mnlaunch.data import downloads
from mnlaunch.data.cache import Cache
from mnlaunch.data.files import read_rows
from mnlaunch.data.paragraphs import has_paragraphs
from mnlaunch.data.paths import DataFiles, data_files, is_saved
from mnlaunch.data.shards import check_shards
from mnlaunch.data.table import IMAGE_COLUMNS, Row, rows_of
from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.job.mixture import TEXT_FILE, DataSource

Rows: TypeAlias = Dataset | IterableDataset
Content: TypeAlias = list[Path] | Rows


class ReadRow(NamedTuple):
    """A row as it was read, and where it is from.

    Attributes:
        file: An index into its split's `files`.
        line: The line that it starts on, in a text file.
        number: Its number in that file, from 1.
        row: Its content, which may be any JSON value until it has been checked, or a BadRow for a malformed line.
    """

    file: int
    line: int | None
    number: int
    row: Any


@dataclass(frozen=True)
class SourceSplit:
    """One split of one data set.

    Attributes:
        source: The job's entry for the data set.
        content: The files that we read ourselves, or the table or stream that `datasets` has opened.
    """

    source: DataSource
    content: Content

    @property
    def files(self) -> list[str]:
        """The names of its files, or else the data set's name."""
        if isinstance(self.content, list):
            return [str(file) for file in self.content]
        return [self.source.path]

    @property
    def size(self) -> int:
        """Its bytes, as `rows` reports them. 0 for a stream."""
        if isinstance(self.content, list):
            return sum(file.stat().st_size for file in self.content)
        if isinstance(self.content, Dataset):
            return self.content.data.nbytes
        return 0

    def identity(self, cache: Cache) -> object:
        """Everything that decides its rows, for a cache key. Where they are kept is no part of it."""
        files = []
        if isinstance(self.content, list):
            for file in self.content:
                format_and_compression = "".join(file.suffixes[-2:]).lower()
                files.append((format_and_compression, cache.digest(file)))
        else:
            for entry in self.content.cache_files:
                files.append(("", cache.digest(Path(entry["filename"]))))
        source = self.source
        chosen = (source.split, source.columns, source.rename, source.fraction, source.repeat, source.sample_by)
        return files, *chosen, *source.reshaping

    def rows(self, advance: Callable[[int], None]) -> Iterator[ReadRow]:
        """Yields each row. `advance` is told how many more bytes have been read."""
        if isinstance(self.content, list):
            for index, file in enumerate(self.content):
                for number, (line, row) in enumerate(read_rows(file, advance, self.source.sample_by), 1):
                    yield ReadRow(index, line, number, row)
            return
        row_bytes = 0
        if isinstance(self.content, Dataset):
            row_bytes = self.size // max(len(self.content), 1)
        for number, row in enumerate(undecoded_rows(self.content), 1):
            yield ReadRow(0, None, number, row)
            advance(row_bytes)


def undecoded_rows(rows: Rows) -> Iterator[Row]:
    """The rows with their images as they are stored. To decode one, `datasets` would fetch any URL that it names."""
    if isinstance(rows, Dataset):
        return rows_of(rows, range(len(rows)))
    return iter(rows.decode(False) if rows.features else rows)


@dataclass(frozen=True)
class OpenedSource:
    """A data set's splits by name, and the warnings from opening it."""

    source: DataSource
    splits: dict[str, SourceSplit]
    findings: list[Finding]


def open_source(source: DataSource, cache: Cache, streaming: bool) -> OpenedSource:
    """Finds a data set's splits. With `streaming`, one that `datasets` opens is not downloaded."""
    try:
        found = data_files(source)
        if found:
            contents = {name: _with_images(files, cache) or files for name, files in found.splits.items()}
        else:
            _check_shards_of(source)
            contents = _open_with_datasets(source, cache, streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError, pa.ArrowException) as problem:
        reason = str(problem.__cause__ or problem).partition("\n")[0]
        fix = "give a hub name, a folder, or a JSONL, JSON, CSV, text or Parquet file."
        raise Failure(Finding("path-missing", f"Cannot load the data set {source.path}: {reason}", fix)) from None
    findings = []
    if found and not source.sample_by and _is_text_in_paragraphs(found):
        source = replace(source, sample_by="paragraph")
        message = "Its lines are parts of longer texts, so a row is all the lines between two empty ones."
        fix = "for other rows, set `sample_by` to line or document in an entry of `datasets`."
        findings.append(Finding("data-paragraphs", message, fix, "info", file=source.label))
    splits = {str(name): SourceSplit(source, content) for name, content in contents.items()}
    if found and found.left_out:
        findings.append(_left_out(source, found))
    return OpenedSource(source, splits, findings)


def _is_text_in_paragraphs(found: DataFiles) -> bool:
    first = next(iter(found.splits.values()))[0]
    return bool(TEXT_FILE.fullmatch(first.name)) and has_paragraphs(first)


def _check_shards_of(source: DataSource) -> None:
    """Checks the files that `datasets` will take from a local folder, as by its card, for the split to train on."""
    folder = Path(source.path)
    if source.data_files or not folder.is_dir() or is_saved(folder):
        return
    builder = datasets.load_dataset_builder(source.path, source.name, data_dir=source.data_dir)
    check_shards([Path(name) for name in (builder.config.data_files or {}).get(source.split_name, ())])


def _left_out(source: DataSource, found: DataFiles) -> Finding:
    used = "; ".join(f"{name}: {_names(files)}" for name, files in found.splits.items())
    message = f"Left out: {_names(found.left_out)}. The splits are {used}."
    fix = "to train on other files, list them in `datasets`, or give a pattern such as 'data/train*.jsonl'."
    return Finding("data-files-left-out", message, fix, "warning", file=source.path)


def _names(files: list[Path]) -> str:
    return listed([file.name for file in files], most=8)


def _with_images(files: list[Path], cache: Cache) -> Dataset | None:
    """The table of Parquet files that hold images' bytes, which `datasets` stores best. None for other files."""
    if files[0].suffix.lower() != ".parquet":
        return None
    try:
        columns = pq.read_schema(files[0])
    except (OSError, pa.ArrowException):  # reading its rows will say what is wrong
        return None
    if not any(column.name in IMAGE_COLUMNS and "binary" in str(column.type) for column in columns):
        return None
    source = DataSource("parquet", data_files={"train": [str(file) for file in files]})
    return downloads.load_tables(source, cache)["train"]


def _open_with_datasets(source: DataSource, cache: Cache, streaming: bool) -> dict[str, Content]:
    if is_saved(Path(source.path)):
        saved = datasets.load_from_disk(source.path)
        return dict(saved) if isinstance(saved, dict) else {"train": saved}
    if streaming:
        return dict(downloads.load_streams(source))
    return dict(downloads.load_tables(source, cache))
