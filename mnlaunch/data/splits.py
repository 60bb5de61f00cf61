"""The training and evaluation rows of a job, and where each row came from."""

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset, IterableDataset

from mnlaunch.data import reading, skipping
from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.cells import BadRow
from mnlaunch.data.formats import Standardizer
from mnlaunch.data.paths import EVALUATION_SPLITS
from mnlaunch.data.reading import FormUsed, PartSummary, ReadingRules
from mnlaunch.data.revisions import pinned
from mnlaunch.data.shards import check_shards
from mnlaunch.data.sources import OpenedSource, Rows, SourceSplit, open_source, undecoded_rows
from mnlaunch.data.table import DATA_FILE_KEY, Row, rows_of, rows_per_batch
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
        forms: How each data set was read, beside its name. Of a stream or a lone table, the first row tells.
        skipped: How many bad rows were left out as it was read.
        copies: For each row as it was read, how many times it is to be trained on. None once that is done, or needless.
    """

    rows: Rows
    key: str | None = None
    files: list[str] = field(default_factory=list)
    origins: Dataset | None = None
    picked: np.ndarray | range | None = None
    streaming: bool = False
    forms: list[tuple[str, FormUsed]] = field(default_factory=list)
    skipped: int = 0
    copies: np.ndarray | None = None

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

    def rows_with_files(self, indices: range) -> Iterator[Row]:
        """These rows of a table, each with the file that it is from under DATA_FILE_KEY."""
        for index, row in zip(indices, rows_of(self.rows, indices), strict=True):
            file = self.origin(index).file if len(self.files) > 1 else self.first_file
            yield row | {DATA_FILE_KEY: file}

    def select(self, indices: np.ndarray) -> "DataSplit":
        """These rows of a table, in this order."""
        picked = indices
        if self.picked is not None:
            picked = np.asarray(self.picked)[indices]
        key = None
        if self.key:
            key = key_of(self.key, hashlib.sha256(indices.tobytes()).hexdigest())
        return replace(self, rows=self.rows.select(indices, keep_in_memory=True), key=key, picked=picked)

    def count_distinct(self, indices: list[int]) -> int:
        """How many of the rows that were read are among these. A repeated row counts once."""
        if self.picked is None:
            return len(indices)
        return len({int(self.picked[index]) for index in indices})

    def repeated(self) -> "DataSplit":
        """With each row as many times as its data set's `repeat` asks. All rows come once before any comes again."""
        if self.copies is None:
            return self
        copies = self.copies if self.picked is None else self.copies[self.picked]
        rounds = [np.flatnonzero(copies > count) for count in range(int(copies.max()))]
        return replace(self.select(np.concatenate(rounds)), copies=None)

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
    splits = open_splits(merged, Cache.default(), keeps_pins=True)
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


def open_splits(options: Options, cache: Cache, sample: int | None = None, *, keeps_pins: bool = False) -> Splits:
    """Reads, checks and mixes the data sets that the options name.

    Args:
        options: TRL's data and training options, and "method".
        cache: Where the rows of files are stored as a table.
        sample: If set, only this many rows of each data set are read.
        keeps_pins: Whether to note in output_dir which commit of each hub data set was read, for later starts.
    """
    sources = sources_of(options)
    if not sources:
        raise Failure(Finding("missing-key", "dataset_name is not set.", "pass --dataset_name, or --datasets."))
    if not sample:
        sources = pinned(sources, options, cache, keeps_pins)
    streams = options["dataset_streaming"] or bool(sample)
    opened = [open_source(source, cache, streams) for source in sources]
    findings: list[Finding] = []
    for data_set in opened:
        findings += data_set.findings

    for_evaluation = [data_set for data_set in opened if data_set.source.evaluation]
    opened = [data_set for data_set in opened if not data_set.source.evaluation]
    sources = [source for source in sources if not source.evaluation]

    standard = Standardizer.of(options)
    is_sampled = any(source.fraction is not None for source in sources) and not standard.is_of_first_rules
    if is_sampled and len(sources) == 1 and sources[0].fraction != 1:
        message = (
            f"fraction is {sources[0].fraction:g}, and an entry's share of a mixture that has no other is all of it."
        )
        fix = "remove it. To train on a part of a data set, give a `split` such as train[:10%]."
        raise Failure(Finding("contradiction", message, fix, file=sources[0].label))
    rules = ReadingRules(standard, sample, options["seed"] if is_sampled else None, skipping.allowance(options))
    mixer = _Mixer(rules, options["dataset_streaming"], cache, findings)
    train = mixer.join([_pick(data_set, data_set.source.split_name) for data_set in opened])
    if options["eval_strategy"] == "no" and not options["eval_on_start"]:
        return Splits(train.repeated(), None, findings)

    size = options.get("test_split_size")
    parts = [_pick(data_set, data_set.source.split_name) for data_set in for_evaluation]
    if not parts and not size:
        parts = _evaluation_parts(opened, options["dataset_test_split"])
    if parts:
        evaluation = mixer.join(parts)
        if train.skipped + evaluation.skipped > rules.most_bad:
            raise Failure(skipping.too_many(rules.most_bad), *findings)
    else:  # before rows are repeated, so that no copy of a held-out row is trained on
        train, evaluation = _held_out(train, sources, size, options["seed"], findings, sample)
    return Splits(train.repeated(), evaluation, findings)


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
            source = replace(data_set.source, split=present[0], fraction=None, repeat=1)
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
) -> tuple[DataSplit, DataSplit]:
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
    return split.select(order[count:]), replace(split.select(order[:count]), forms=[], skipped=0, copies=None)


@dataclass(frozen=True)
class _Mixer:
    """Joins one split of each data set into a DataSplit.

    Attributes:
        rules: How rows are read and chosen.
        streaming: Whether the trainer is to get a stream.
        cache: Where the joined table is stored.
        findings: Gets a note on what a mixture holds, and the list of the rows that are left out.
    """

    rules: ReadingRules
    streaming: bool
    cache: Cache
    findings: list[Finding]

    def join(self, parts: list[SourceSplit]) -> DataSplit:
        """The parts as one table in the cache. A lone table of `datasets` is used as it is, and streams stay one."""
        for part in parts:
            if not self.rules.standard.is_of_first_rules:
                check_shards(_found_files(part))
        if self.rules.sample:
            return self._stored(parts)
        has_stream = any(isinstance(part.content, IterableDataset) for part in parts)
        if has_stream and self.rules.most_bad:
            message = "dataset_skip_invalid is set, and the bad rows of a stream cannot be counted beforehand."
            raise Failure(Finding("contradiction", message, "remove it, or dataset_streaming."))
        is_unchanged = parts[0].source.repeat == 1 and not parts[0].source.reshaping
        if len(parts) == 1 and not isinstance(parts[0].content, list) and is_unchanged:
            return replace(_as_it_is(parts[0], self.rules, self.cache), streaming=self.streaming)
        if not has_stream:
            return self._stored(parts)
        forms = []
        for part in parts:
            _refuse_window(part)
            summary = PartSummary()
            next(reading.checked_rows(part, self.rules, summary, lambda _: None))
            forms += [(part.source.label, form) for form in summary.forms]
        rows = IterableDataset.from_generator(partial(_stream, parts, self.rules))
        return DataSplit(rows, streaming=True, forms=forms)

    def _stored(self, parts: list[SourceSplit]) -> DataSplit:
        """The parts as one table in the cache. A sample's cache is thrown away, so its files are not hashed."""
        identities = [part.files if self.rules.sample else part.identity(self.cache) for part in parts]
        key = key_of(identities, self.rules)
        fill = partial(reading.write_split, parts=parts, rules=self.rules)
        stored = reading.open_split(self.cache.folder(f"rows-{key}", fill))
        if not len(stored.copies):
            message = f"`split` and `fraction` leave no rows of {parts[0].source.label}."
            raise Failure(Finding("data-invalid", message, "take a larger part."))
        has_fractions = len(parts) > 1 and parts[0].source.fraction is not None
        has_repeats = stored.copies.max() > 1
        if (has_fractions or has_repeats) and not self.rules.sample:
            self.findings.append(_mixture_note(parts, stored))

        files = []
        forms = []
        first_skipped = []
        for part, summary in zip(parts, stored.parts, strict=True):
            files += part.files
            forms += [(_label(part), form) for form in summary.forms]
            first_skipped += summary.skipped(part.files)
        skipped = sum(summary.bad for summary in stored.parts)
        if skipped:
            self.findings.append(skipping.skipped_finding(first_skipped, skipped))
        if skipped > self.rules.most_bad:
            raise Failure(skipping.too_many(self.rules.most_bad), *self.findings)
        copies = stored.copies if has_repeats else None
        return DataSplit(
            stored.rows,
            key,
            files,
            stored.origins,
            streaming=self.streaming,
            forms=forms,
            skipped=skipped,
            copies=copies,
        )


def _label(part: SourceSplit) -> str:
    """The part's one file, or else its data set's name."""
    return part.files[0] if len(part.files) == 1 else part.source.label


def _found_files(part: SourceSplit) -> list[Path]:
    """The part's files that a folder or a pattern gave. Those that the job names one by one are meant as they are."""
    if not isinstance(part.content, list):
        return []
    named = {Path(part.source.path).name}
    for names in (part.source.data_files or {}).values():
        named |= {Path(name).name for name in names}
    return [file for file in part.content if file.name not in named]


def _mixture_note(parts: list[SourceSplit], stored: reading.StoredSplit) -> Finding:
    shares = []
    for part, summary in zip(parts, stored.parts, strict=True):
        shares.append(f"{summary.taken:,} rows from the {summary.good:,} of {part.source.label}")
    return Finding("data-mixture", f"The mixture has {', '.join(shares)}.", "", "info")


def _as_it_is(part: SourceSplit, rules: ReadingRules, cache: Cache) -> DataSplit:
    """A lone table or stream of `datasets`, without a copy. Its rows are brought into form as they are tokenized."""
    source = part.source
    if isinstance(part.content, Dataset) and not len(part.content):
        raise Failure(Finding("data-invalid", "It has no rows.", "name another split.", file=source.label))
    rows = _with_named_columns(part.content, source)
    forms = [(source.label, _first_form(rows, rules, source))]
    if isinstance(rows, IterableDataset):
        _refuse_window(part)
        return DataSplit(rows, files=[source.label], forms=forms)

    key = key_of(part.identity(cache)) if rows.cache_files else None
    window = source.window(len(rows))
    if len(window) < len(rows):
        rows = rows.select(window)
    return DataSplit(rows, key, [source.label], picked=window, forms=forms)


def _first_form(rows: Rows, rules: ReadingRules, source: DataSource) -> FormUsed:
    """How the first good row is read. Raises Failure if more bad rows than are allowed come before it."""
    first_problem = None
    for row in islice(undecoded_rows(rows), rules.most_bad + 1):
        try:
            found = rules.standard.read(row)
        except BadRow as problem:
            first_problem = first_problem or problem
        else:
            return FormUsed(found.convention, found.is_chat, list(row), [name for name in row if name in found.columns])
    if first_problem is None:
        raise Failure(Finding("data-invalid", "It has no rows.", "name another split.", file=source.label))
    raise Failure(Finding("data-invalid", f"Row 1: {first_problem}.", first_problem.fix, file=source.label))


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


def _refuse_window(part: SourceSplit) -> None:
    if "[" in part.source.split:
        message = f"The split {part.source.split} needs the number of rows, which a stream does not tell."
        raise Failure(Finding("data-invalid", message, "name the whole split, or remove dataset_streaming."))


def _stream(parts: list[SourceSplit], rules: ReadingRules) -> Iterator[Row]:
    """As in a table, all rows come once before any comes again."""
    for count in range(max(part.source.repeat for part in parts)):
        for part in parts:
            if part.source.repeat <= count:
                continue
            for _read, row, _text in reading.checked_rows(part, rules, PartSummary(), lambda _: None):
                yield row
