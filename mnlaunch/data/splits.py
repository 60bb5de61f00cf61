"""The training and evaluation rows of a job, and where each row came from."""

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset, IterableDataset

from mnlaunch.data import reading
from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.formats import BadRow, Standardizer
from mnlaunch.data.paths import EVALUATION_SPLITS
from mnlaunch.data.sources import IMAGE_COLUMNS, OpenedSource, Rows, SourceSplit, open_source
from mnlaunch.data.table import Row, rows_per_batch
from mnlaunch.findings import Failure, Finding, nearest, ok
from mnlaunch.job.mixture import DataSource, sources_of
from mnlaunch.methods import method_of

if TYPE_CHECKING:
    from transformers import TrainingArguments
    from trl import ScriptArguments

logger = logging.getLogger("mnlaunch")

HELD_OUT = 0.05  # the share of the rows that is evaluated on, where the data has no split for that
Options = Mapping[str, Any]  # TRL's data and training options, by name


@dataclass(frozen=True)
class RowOrigin:
    """Where a row is from, for a message.

    Attributes:
        file: A file's or a data set's name, or None for rows that a script has made.
        line: The line that it starts on, in a text file.
        row: Its number there, from 1.
    """

    file: str | None
    line: int | None
    row: int


@dataclass(frozen=True)
class DataSplit:
    """The rows to train or to evaluate on, before they are tokenized.

    Attributes:
        rows: A table, or a stream.
        key: A cache key that stands for the rows' content, where one is known without reading them.
        files: The files, or the data sets, that the rows are from.
        origins: For each row as it was read: an index into `files`, a line and a number.
        picked: Which of the rows that were read these are, or None for all.
        streaming: Whether the trainer gets a stream, even of a table.
    """

    rows: Rows
    key: str | None = None
    files: list[str] = field(default_factory=list)
    origins: Dataset | None = None
    picked: np.ndarray | range | None = None
    streaming: bool = False

    @classmethod
    def of(cls, rows: Rows) -> "DataSplit":
        """The split that `load_splits` gave these rows of. Rows that a script has changed or made get a bare one."""
        known = _LOADED.get(rows)
        return known or cls(rows, streaming=isinstance(rows, IterableDataset))

    @property
    def first_file(self) -> str | None:
        return self.files[0] if self.files else None

    def origin(self, index: int) -> RowOrigin:
        """Where the row with this index is from."""
        if self.picked is not None:
            index = int(self.picked[index])
        if self.origins is None:
            return RowOrigin(self.first_file, None, index + 1)
        stored = self.origins[index]
        return RowOrigin(self.files[stored["place"]], stored["line"] or None, stored["number"])

    def select(self, indices: np.ndarray) -> "DataSplit":
        """These rows of a table, in this order."""
        picked = indices
        if self.picked is not None:
            picked = np.asarray(self.picked)[indices]
        key = None
        if self.key:
            key = key_of(self.key, hashlib.sha256(indices.tobytes()).hexdigest())
        return replace(self, rows=self.rows.select(indices, keep_in_memory=True), key=key, picked=picked)

    def content_key(self) -> str:
        """A cache key for a table's content. Without `key`, every row is hashed."""
        if self.key:
            return self.key
        digest = hashlib.sha256(repr(self.rows.features).encode())
        for table in self.rows.with_format("arrow").iter(rows_per_batch(self.rows)):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


@dataclass(frozen=True)
class Splits:
    """A job's training rows, its evaluation rows if it evaluates, and the warnings and notes from reading them."""

    train: DataSplit
    evaluation: DataSplit | None
    findings: list[Finding]


# What `load_splits` has handed to a script, which may hand it on to `make_trainer`.
_LOADED: WeakKeyDictionary[Rows, DataSplit] = WeakKeyDictionary()


def load_splits(options: "ScriptArguments", args: "TrainingArguments") -> tuple[Rows, Rows | None]:
    """Reads and checks the data that a script's parsed flags name.

    Args:
        options: The data's options, such as `dataset_name`, `datasets` and `dataset_accept`.
        args: TRL's config. Its class decides the method, and so the form that the rows must have.

    Returns:
        The training rows, and the evaluation rows or None.
    """
    merged = {**vars(args), **vars(options), "method": method_of(args).name}
    splits = open_splits(merged, Cache.default())
    report_findings(splits.findings, args.process_index)
    train = _handed_out(splits.train)
    if splits.evaluation is None:
        return train, None
    return train, _handed_out(splits.evaluation)


def report_findings(findings: list[Finding], rank: int) -> None:
    """Raises the findings if one is an error, and else logs them on rank 0. Every rank has found the same."""
    if not ok(findings):
        errors_first = sorted(findings, key=lambda finding: finding.severity != "error")
        raise Failure(*errors_first)
    if rank != 0:
        return
    for finding in findings:
        if finding.severity == "info":
            logger.info(finding.message)
        else:
            logger.warning(str(finding))


def _handed_out(split: DataSplit) -> Rows:
    """The split's rows as a new object, by which `DataSplit.of` finds the split again."""
    if split.streaming and isinstance(split.rows, Dataset):
        rows = split.rows.to_iterable_dataset()
    else:
        rows = split.rows.with_format(None)
    _LOADED[rows] = split
    return rows


def open_splits(options: Options, cache: Cache, sample: int | None = None) -> Splits:
    """Reads, checks and mixes the data sets that the options name.

    Args:
        options: TRL's data and training options, and "method".
        cache: Where the rows of files are stored as a table.
        sample: If set, only this many rows of each data set are read.
    """
    sources = sources_of(options)
    if not sources:
        raise Failure(Finding("missing-key", "dataset_name is not set.", "pass --dataset_name, or --datasets."))
    streams = options["dataset_streaming"] or bool(sample)
    opened = [open_source(source, cache, streams) for source in sources]
    findings: list[Finding] = []
    for data_set in opened:
        findings += data_set.findings

    mixer = _Mixer(Standardizer.of(options), options["dataset_streaming"], cache, sample, findings)
    train = mixer.join([_pick(data_set, data_set.source.split_name) for data_set in opened])
    if options["eval_strategy"] == "no" and not options["eval_on_start"]:
        return Splits(train, None, findings)

    size = options.get("test_split_size")
    if not size:
        parts = _evaluation_parts(opened, options["dataset_test_split"])
        if parts:
            return Splits(train, mixer.join(parts), findings)
    return _held_out(train, sources, size, options["seed"], findings, sample)


def _pick(data_set: OpenedSource, split: str) -> SourceSplit:
    splits = data_set.splits
    if split not in splits:
        guess = nearest(split, splits) or next(iter(splits))
        message = f"{data_set.source.label} has the splits {', '.join(splits)}, and no {split}."
        fix = f"set dataset_train_split, dataset_test_split or the entry's `split`, perhaps to {guess}."
        raise Failure(Finding("data-invalid", message, fix))
    return splits[split]


def _evaluation_parts(opened: list[OpenedSource], wanted: str) -> list[SourceSplit]:
    """The full evaluation split of each data set that has one. TRL's default, `test`, stands for any usual name."""
    names = EVALUATION_SPLITS if wanted == "test" else (wanted,)
    found = []
    for data_set in opened:
        present = [name for name in names if name in data_set.splits]
        if present:
            source = replace(data_set.source, split=present[0], fraction=None)
            found.append(SourceSplit(source, data_set.splits[present[0]].content))
    if not found and wanted != "test":
        return [_pick(opened[0], wanted)]  # raises, with the splits that there are
    return found


def _held_out(
    split: DataSplit,
    sources: list[DataSource],
    size: float | None,
    seed: int,
    findings: list[Finding],
    sample: int | None,
) -> Splits:
    """Takes the evaluation rows out of `split`: those that `Dataset.train_test_split` would choose.

    `size` is `test_split_size`: a number of rows, a share, or None for the share HELD_OUT.
    """
    if isinstance(split.rows, IterableDataset) or len(split.rows) < 2:
        message = (
            f"{sources[0].label} has no evaluation split, and rows cannot be held out of a stream or a single row."
        )
        raise Failure(Finding("data-invalid", message, "give it a test split, or turn evaluation off."))
    total = len(split.rows)
    amount = size or HELD_OUT
    count = int(amount) if amount >= 1 else math.ceil(amount * total)
    if sample:
        count = min(count, total // 2)
    if count >= total:
        message = f"test_split_size is {size:g}, which leaves none of the {total} rows to train on."
        raise Failure(Finding("data-invalid", message, "lower it."))

    if not sample:
        name = sources[0].label if len(sources) == 1 else "The mixture"
        cause = "test_split_size is set" if size else f"{name} has no test split"
        findings.append(Finding("data-held-out", f"{cause}: {count} of its {total} rows are held out.", "", "info"))
    order = np.random.default_rng(seed).permutation(total)
    return Splits(split.select(order[count:]), split.select(order[:count]), findings)


@dataclass(frozen=True)
class _Mixer:
    """Joins one split of each data set into a DataSplit.

    Attributes:
        standard: Brings a row into its form.
        streaming: Whether the trainer is to get a stream.
        cache: Where the joined table is stored.
        sample: If set, only this many rows of each data set are read.
        findings: Gets a note on what a mixture with fractions holds.
    """

    standard: Standardizer
    streaming: bool
    cache: Cache
    sample: int | None
    findings: list[Finding]

    def join(self, parts: list[SourceSplit]) -> DataSplit:
        """The parts as one table in the cache. A lone table of `datasets` is used as it is, and streams stay one."""
        if self.sample:
            return self._stored(parts)
        if len(parts) == 1 and not isinstance(parts[0].content, list):
            return replace(_as_it_is(parts[0], self.standard, self.cache), streaming=self.streaming)
        for part in parts:
            _refuse_images(part)
        if not any(isinstance(part.content, IterableDataset) for part in parts):
            return self._stored(parts)
        for part in parts:
            _refuse_window(part)
        return DataSplit(IterableDataset.from_generator(partial(_stream, parts, self.standard)), streaming=True)

    def _stored(self, parts: list[SourceSplit]) -> DataSplit:
        """The parts as one table in the cache. A sample's cache is thrown away, so its files are not hashed."""
        identities = [part.files if self.sample else part.identity(self.cache) for part in parts]
        key = key_of(identities, self.standard, self.sample)
        fill = partial(reading.write_split, parts=parts, standard=self.standard, sample=self.sample)
        stored = reading.open_split(self.cache.folder(f"rows-{key}", fill))
        if not any(stored.kept):
            message = f"`split` and `fraction` leave no rows of {parts[0].source.label}."
            raise Failure(Finding("data-invalid", message, "take a larger part."))
        if len(parts) > 1 and parts[0].source.fraction is not None and not self.sample:
            self.findings.append(_mixture_note(parts, stored))
        files = []
        for part in parts:
            files += part.files
        return DataSplit(stored.rows, key, files, stored.origins, streaming=self.streaming)


def _mixture_note(parts: list[SourceSplit], stored: reading.StoredSplit) -> Finding:
    shares = []
    for part, kept, read in zip(parts, stored.kept, stored.read, strict=True):
        shares.append(f"{kept:,} of {read:,} rows of {part.source.label}")
    return Finding("data-mixture", f"The mixture has the first {', '.join(shares)}.", "", "info")


def _as_it_is(part: SourceSplit, standard: Standardizer, cache: Cache) -> DataSplit:
    """A lone table or stream of `datasets`, without a copy. Its rows are brought into form as they are tokenized."""
    source = part.source
    if isinstance(part.content, Dataset) and not len(part.content):
        raise Failure(Finding("data-invalid", "It has no rows.", "name another split.", file=source.label))
    rows = _with_named_columns(part.content, source)
    try:
        standard(next(iter(rows), {}))
    except BadRow as problem:
        raise Failure(Finding("data-invalid", f"Row 1: {problem}.", problem.fix, file=source.label)) from None
    if isinstance(rows, IterableDataset):
        _refuse_window(part)
        return DataSplit(rows, files=[source.label])

    key = key_of(part.identity(cache)) if rows.cache_files else None
    window = source.window(len(rows))
    if len(window) < len(rows):
        rows = rows.select(window)
    return DataSplit(rows, key, [source.label], picked=window)


def _with_named_columns(rows: Rows, source: DataSource) -> Rows:
    """Applies the source's `columns` and `rename`. A renamed column replaces one of its new name."""
    if not source.columns and not source.rename:
        return rows
    columns = column_names(rows)
    unknown = {*source.rename, *(source.columns or ())} - columns
    if unknown:
        raise Failure(reading.unknown_column(source, min(unknown), columns))
    replaced = set(source.rename.values()) - source.rename.keys()
    kept = [name for name in source.columns or sorted(columns) if name not in replaced]
    renames = {old: new for old, new in source.rename.items() if old in kept}
    return rows.select_columns(kept).rename_columns(renames)


def column_names(rows: Rows) -> set[str]:
    """The columns of a table or a stream. A stream that does not declare them has those of its first row."""
    return set(rows.column_names or next(iter(rows), ()))


def _refuse_images(part: SourceSplit) -> None:
    if isinstance(part.content, Dataset) and IMAGE_COLUMNS & set(part.content.column_names):
        message = f"{part.source.label} has images, and a mixture holds only text."
        raise Failure(Finding("data-invalid", message, "train on it alone, or leave them out with `columns`."))


def _refuse_window(part: SourceSplit) -> None:
    if "[" in part.source.split:
        message = f"The split {part.source.split} needs the number of rows, which a stream does not tell."
        raise Failure(Finding("data-invalid", message, "name the whole split, or remove dataset_streaming."))


def _stream(parts: list[SourceSplit], standard: Standardizer) -> Iterator[Row]:
    for part in parts:
        for _read, row, _text in reading.checked_rows(part, standard, lambda _: None):
            yield row
