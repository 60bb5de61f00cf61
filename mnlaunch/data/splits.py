"""The training and evaluation rows of a job, and where each row came from."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset, IterableDataset

from mnlaunch.data import reading
from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.formats import BadRow, Standardizer
from mnlaunch.data.paths import EVALUATION_SPLITS
from mnlaunch.data.sources import IMAGE_COLUMNS, Part, open_source
from mnlaunch.data.table import Row, rows_per_batch
from mnlaunch.findings import Failure, Finding, nearest, ok
from mnlaunch.job.mixture import Source, sources_of
from mnlaunch.methods import method_of

if TYPE_CHECKING:
    from transformers import TrainingArguments
    from trl import ScriptArguments

logger = logging.getLogger("mnlaunch")

HELD_OUT = 0.05

Rows: TypeAlias = Dataset | IterableDataset
Options = Mapping[str, Any]  # TRL's data and training options, by name


@dataclass(frozen=True)
class Place:
    file: str | None  # or a data set's name
    line: int | None
    row: int  # from 1


@dataclass(frozen=True)
class DataSplit:
    rows: Rows
    key: str | None = None  # stands for the rows' content
    files: list[str] = field(default_factory=list)
    places: Dataset | None = None  # for each row as it was read: an index into `files`, a line and a number
    picked: np.ndarray | range | None = None  # which of those rows these are, unless all
    streaming: bool = False  # whether the trainer gets a stream, even of a table

    @classmethod
    def of(cls, rows: Rows) -> "DataSplit":
        """Rows that a script has changed or made are known by their number and their content alone."""
        known = _LOADED.get(rows)
        return known or cls(rows, streaming=isinstance(rows, IterableDataset))

    def place(self, index: int) -> Place:
        index = index if self.picked is None else int(self.picked[index])
        if self.places is None:
            return Place(next(iter(self.files), None), None, index + 1)
        place = self.places[index]
        return Place(self.files[place["place"]], place["line"] or None, place["number"])

    def select(self, indices: np.ndarray) -> "DataSplit":
        picked = indices if self.picked is None else np.asarray(self.picked)[indices]
        key = self.key and key_of(self.key, hashlib.sha256(indices.tobytes()).hexdigest())
        return replace(self, rows=self.rows.select(indices, keep_in_memory=True), key=key, picked=picked)

    def content_key(self) -> str:
        if self.key:
            return self.key
        digest = hashlib.sha256(repr(self.rows.features).encode())
        for table in self.rows.with_format("arrow").iter(rows_per_batch(self.rows)):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


@dataclass(frozen=True)
class Splits:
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
    """Every rank has found the same. All raise the errors, and one shows the rest."""
    if not ok(findings):
        raise Failure(*sorted(findings, key=lambda finding: finding.severity != "error"))
    for finding in findings if rank == 0 else ():
        if finding.severity == "info":
            logger.info(finding.message)
        else:
            logger.warning(str(finding))


def _handed_out(split: DataSplit) -> Rows:
    is_table = isinstance(split.rows, Dataset)
    rows = split.rows.to_iterable_dataset() if split.streaming and is_table else split.rows.with_format(None)
    _LOADED[rows] = split
    return rows


def open_splits(options: Options, cache: Cache, sample: int | None = None) -> Splits:
    """With `sample`, only that many rows of each data set are read."""
    sources = sources_of(options)
    if not sources:
        raise Failure(Finding("missing-key", "dataset_name is not set.", "pass --dataset_name, or --datasets."))
    findings: list[Finding] = []
    opened = []
    for source in sources:
        parts, found = open_source(source, cache, streaming=options["dataset_streaming"] or bool(sample))
        opened.append((source, parts))
        findings += found
    join = partial(_joined, options=options, cache=cache, sample=sample, findings=findings)
    train = join([_pick(source, parts, source.split_name) for source, parts in opened])
    if options["eval_strategy"] == "no" and not options["eval_on_start"]:
        return Splits(train, None, findings)

    size = options.get("test_split_size")
    if not size and (evaluation := _evaluation_parts(opened, options["dataset_test_split"])):
        return Splits(train, join(evaluation), findings)
    if isinstance(train.rows, IterableDataset) or len(train.rows) < 2:
        message = (
            f"{sources[0].label} has no evaluation split, and rows cannot be held out of a stream or a single row."
        )
        raise Failure(Finding("data-invalid", message, "give it a test split, or turn evaluation off."))
    return _held_out(train, sources, size, options["seed"], findings, sample)


def _pick(source: Source, parts: dict[str, Part], split: str) -> Part:
    if split not in parts:
        guess = nearest(split, parts) or next(iter(parts))
        fix = f"set dataset_train_split, dataset_test_split or the entry's `split`, perhaps to {guess}."
        raise Failure(
            Finding("data-invalid", f"{source.label} has the splits {', '.join(parts)}, and no {split}.", fix)
        )
    return parts[split]


def _evaluation_parts(opened: list[tuple[Source, dict[str, Part]]], wanted: str) -> list[Part]:
    """The whole evaluation split of each data set that has one."""
    names = EVALUATION_SPLITS if wanted == "test" else (wanted,)
    found = []
    for source, parts in opened:
        if name := next((name for name in names if name in parts), None):
            found.append(Part(replace(source, split=name, fraction=None), parts[name].content))
    return found if found or wanted == "test" else [_pick(*opened[0], wanted)]


def _held_out(
    whole: DataSplit, sources: list[Source], size: float | None, seed: int, findings: list[Finding], sample: int | None
) -> Splits:
    """The rows that `Dataset.train_test_split` would choose."""
    total = len(whole.rows)
    count = int(size) if size and size >= 1 else math.ceil((size or HELD_OUT) * total)
    if sample:
        count = min(count, total // 2)
    if count >= total:
        message = f"test_split_size is {size:g}, which leaves none of the {total} rows to train on."
        raise Failure(Finding("data-invalid", message, "lower it."))
    order = np.random.default_rng(seed).permutation(total)
    name = sources[0].label if len(sources) == 1 else "The mixture"
    cause = "test_split_size is set" if size else f"{name} has no test split"
    if not sample:
        findings.append(Finding("data-held-out", f"{cause}: {count} of its {total} rows are held out.", "", "info"))
    return Splits(whole.select(order[count:]), whole.select(order[:count]), findings)


def _joined(
    parts: list[Part], options: Options, cache: Cache, sample: int | None, findings: list[Finding]
) -> DataSplit:
    standard, streaming = Standardizer.of(options), options["dataset_streaming"]
    files = [place for part in parts for place in part.places]
    if len(parts) == 1 and not isinstance(parts[0].content, list) and not sample:
        return replace(_as_it_is(parts[0], standard, cache), streaming=streaming)
    for part in parts:
        if isinstance(part.content, Dataset) and IMAGE_COLUMNS & set(part.content.column_names) and not sample:
            message = f"{part.source.label} has images, and a mixture holds only text."
            raise Failure(Finding("data-invalid", message, "train on it alone, or leave them out with `columns`."))
    if any(isinstance(part.content, IterableDataset) for part in parts) and not sample:
        for part in parts:
            _refuse_window(part)
        return DataSplit(IterableDataset.from_generator(partial(_stream, parts, standard)), streaming=True)

    identities = [part.places if sample else part.identity(cache) for part in parts]
    key = key_of(identities, standard, sample)
    folder = cache.folder(f"rows-{key}", partial(reading.write_split, parts=parts, standard=standard, sample=sample))
    counts = json.loads((folder / reading.COUNTS_FILE).read_text())
    if not any(kept for kept, _ in counts):
        message = f"`split` and `fraction` leave no rows of {parts[0].source.label}."
        raise Failure(Finding("data-invalid", message, "take a larger part."))
    if len(parts) > 1 and parts[0].source.fraction is not None and not sample:
        shares = [
            f"{kept:,} of {rows:,} rows of {part.source.label}"
            for part, (kept, rows) in zip(parts, counts, strict=True)
        ]
        findings.append(Finding("data-mixture", f"The mixture has the first {', '.join(shares)}.", "", "info"))
    rows, places = (Dataset.from_file(str(folder / name)) for name in (reading.ROWS_FILE, reading.PLACES_FILE))
    return DataSplit(rows, key, files, places, streaming=streaming)


def _as_it_is(part: Part, standard: Standardizer, cache: Cache) -> DataSplit:
    """A table or a stream of `datasets` is not copied. Its rows are brought into form as they are tokenized."""
    rows: Rows = part.content
    source = part.source
    if isinstance(rows, Dataset) and not len(rows):
        raise Failure(Finding("data-invalid", "It has no rows.", "name another split.", file=source.label))
    columns = set(rows.column_names or next(iter(rows), ()))
    if unknown := {*source.rename, *(source.columns or ())} - columns:
        raise Failure(reading.unknown_column(source, min(unknown), columns))
    if source.columns or source.rename:
        replaced = set(source.rename.values()) - source.rename.keys()
        kept = [name for name in source.columns or sorted(columns) if name not in replaced]
        rows = rows.select_columns(kept).rename_columns({old: new for old, new in source.rename.items() if old in kept})
    try:
        standard(next(iter(rows), {}))
    except BadRow as problem:
        raise Failure(Finding("data-invalid", f"Row 1: {problem}.", problem.fix, file=source.label)) from None
    if isinstance(rows, IterableDataset):
        _refuse_window(part)
        return DataSplit(rows, files=[source.label])
    window = source.window(len(rows))
    key = key_of(part.identity(cache)) if rows.cache_files else None
    return DataSplit(rows if len(window) == len(rows) else rows.select(window), key, [source.label], picked=window)


def _refuse_window(part: Part) -> None:
    if "[" in part.source.split:
        message = f"The split {part.source.split} needs the number of rows, which a stream does not tell."
        raise Failure(Finding("data-invalid", message, "name the whole split, or remove dataset_streaming."))


def _stream(parts: list[Part], standard: Standardizer) -> Iterator[Row]:
    for part in parts:
        for *_, row, _text in reading.checked_rows(part, standard, lambda _: None):
            yield row
