"""The data sets that a job names: `dataset_name`, or the entries of TRL's mixture, `datasets`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from mnlaunch.findings import Finding, UsageError, nearest
from mnlaunch.hub import HUB_NAME
from mnlaunch.job.document import KeyPath, as_number
from mnlaunch.job.option_types import as_list
from mnlaunch.job.schema import Job, folded

# Errors that rest on a judgement, which `dataset_accept` turns into warnings.
ACCEPTABLE = (
    "data-rows-dropped",
    "data-template-drops",
    "data-column-unread",
    "data-nothing-to-learn",
    "data-image-missing",
    "packing-unchecked",
)
BUILDERS = ("json", "csv", "parquet")  # as a `path`, these only say that `data_files` are of that kind
ALL_BUILDERS = (*BUILDERS, "text", "arrow")  # with those whose files only `datasets` reads
DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz|\.bz2|\.xz)?", re.IGNORECASE | re.DOTALL)
TEXT_FILE = re.compile(r".*\.txt(\.gz|\.bz2|\.xz)?", re.IGNORECASE | re.DOTALL)
MOST_REPEATS = 1000
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}")  # in a template of `format`

_SPLIT = re.compile(r"[\w.-]+(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_OTHER_NAMES = {
    **dict.fromkeys(("weight", "ratio", "probability"), "fraction"),
    **dict.fromkeys(("epochs", "upsample", "oversample", "times"), "repeat"),
}
# What to give for each key of an entry.
_EXPECTED = {
    "path": "a file, a folder, a pattern or a hub name",
    "name": "the name of one of the data set's configurations",
    "data_dir": "a folder inside the data set",
    "data_files": "a file or pattern, a list of them, or those for each split",
    "split": "a split such as train, or a part of one such as train[:10%]",
    "columns": "a list of column names",
    "fraction": "a number from 0 upwards, such as 0.3",
    "repeat": f"a whole number from 1 to {MOST_REPEATS:,}",
    "sample_by": "line, paragraph or document",
    "rename": "old and new column names, as in {question: prompt}",
    "revision": "a branch, a tag or a commit of the data set on the hub",
    "format": 'new columns with their templates, as in {prompt: "Q: {question} A:", completion: " {answer}"}',
    "turn_keys": "old and new keys of a conversation's turns, as in {who: role}",
    "roles": "old and new roles, as in {customer: user}",
    "evaluation": "true or false",
}


def is_data_file(name: str) -> bool:
    """Whether mnlaunch reads a file of this name itself, when a job names it."""
    return bool(DATA_FILE.fullmatch(name) or TEXT_FILE.fullmatch(name))


def _scalar_text(value: Any) -> Any:
    """YAML reads `name: 2024` as a number."""
    return value if isinstance(value, dict | list) else str(value)


def _by_split(value: Any) -> dict[str, Any]:
    """Files that are not given for a split are the training split."""
    return value if isinstance(value, dict) else {"train": value}


def _checked_split(text: str) -> str:
    if not _SPLIT.fullmatch(text):
        raise ValueError("it is not a split")
    return text


_Name = Annotated[str, Field(strict=True, min_length=1)]
_Names = Annotated[list[_Name], Field(min_length=1), BeforeValidator(as_list)]
_Text = Annotated[_Name, BeforeValidator(_scalar_text)]
_Key = Annotated[str, BeforeValidator(lambda key: str(key))]
_FilesBySplit = Annotated[dict[_Key, _Names], Field(min_length=1), BeforeValidator(_by_split)]
_Templates = Annotated[list[Annotated[str, Field(strict=True)]], Field(min_length=1), BeforeValidator(as_list)]
_Fraction = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(as_number)]
_Repeat = Annotated[int, Field(ge=1, le=MOST_REPEATS), BeforeValidator(as_number)]


@dataclass(frozen=True)
class DataSource:
    """One data set of a job. Its fields are the keys of TRL's DatasetConfig, and a few more.

    Attributes:
        path: A file, a folder, a pattern, a hub name, or one of `BUILDERS`.
        name: The data set's configuration on the hub.
        data_dir: A folder inside the data set.
        data_files: The files or patterns of each split.
        split: The split to train on, or a part of it such as `train[:10%]`.
        columns: The columns to keep, or None for all.
        fraction: Its share of a mixture's rows.
        rename: The new name of each column that is renamed.
        revision: A branch, tag or commit of a data set on the hub.
        repeat: How many times an epoch has each of its rows. With fractions, the most times.
        sample_by: What a row of a .txt file is. By default its first lines decide between a line and a paragraph.
        format: The columns of a new row that replaces each row, with their templates. See `data.reshaping`.
        turn_keys: The new name of each key that is renamed in a conversation's turns.
        roles: The new name of each role that is renamed.
        evaluation: Whether it is evaluated on, and not trained on.
    """

    path: Annotated[_Text, AfterValidator(lambda path: os.path.expanduser(path))]
    name: _Text | None = None
    data_dir: _Text | None = None
    data_files: _FilesBySplit | None = None
    split: Annotated[_Text, AfterValidator(_checked_split)] = "train"
    columns: _Names | None = None
    fraction: _Fraction | None = None
    rename: dict[_Key, _Name] = field(default_factory=dict)
    revision: _Text | None = None
    repeat: _Repeat = 1
    sample_by: Literal["line", "paragraph", "document"] | None = None
    format: dict[_Key, _Templates] = field(default_factory=dict)
    turn_keys: dict[_Key, _Name] = field(default_factory=dict)
    roles: dict[_Key, _Name] = field(default_factory=dict)
    evaluation: bool = False

    @property
    def reshaping(self) -> list[Mapping[str, object]]:
        """Its `format`, `turn_keys` and `roles`, or an empty list if it has none of them."""
        keys: list[Mapping[str, object]] = [self.format, self.turn_keys, self.roles]
        return keys if any(keys) else []

    @property
    def is_local(self) -> bool:
        """Whether it is read without the network."""
        locations = [self.path]
        for files in (self.data_files or {}).values():
            locations += files
        if any("://" in location for location in locations):
            return False
        if os.path.exists(self.path):
            return True
        if self.data_files and self.path in ALL_BUILDERS:
            return True
        return is_data_file(self.path) or not HUB_NAME.fullmatch(self.path)

    @property
    def label(self) -> str:
        """Its name in messages: its path, or its first file where the path only says what kind they are."""
        if self.data_files and self.path in BUILDERS:
            first_split = next(iter(self.data_files.values()))
            return first_split[0]
        return self.path

    @property
    def split_name(self) -> str:
        """The split without its slice: `train`, for `train[:10%]`."""
        return self.split.partition("[")[0]

    def window(self, rows: int) -> range:
        """The rows that `split` takes from a split of this size."""
        match = _SPLIT.fullmatch(self.split)
        if match is None:
            return range(rows)
        start = _boundary(match["start"], rows)
        stop = _boundary(match["stop"], rows)
        return range(rows)[start:stop]


def _boundary(bound: str | None, rows: int) -> int | None:
    """One end of a slice, as an index. It is given as an index or as a percentage."""
    if bound is None:
        return None
    if bound.endswith("%"):
        return round(int(bound[:-1]) * rows / 100)
    return int(bound)


@dataclass
class _BadEntry(Exception):
    """A data option that is wrong. `where` is its path under `train`."""

    where: KeyPath
    message: str
    fix: str
    code: str = "invalid-value"

    def as_usage_error(self) -> UsageError:
        """For options that come from a script's flags, and so have no line in a job file."""
        return UsageError(Finding(self.code, self.message, self.fix))


def sources_of(train: Mapping[str, object]) -> list[DataSource]:
    """The data sets that a job's `train`, or a script's parsed flags, name. Raises UsageError for a bad entry."""
    try:
        return _sources(train)
    except _BadEntry as problem:
        raise problem.as_usage_error() from None


def findings(job: Job) -> list[Finding]:
    """The first problem with the job's data options. A user's script reads them in its own way, so it has none."""
    if job.script:
        return []
    try:
        _check_evaluation(_sources(job.train), job.train)
        _check_held_out(job.train.get("test_split_size"))
        _check_skipped(job.train.get("dataset_skip_invalid"))
        _accepted(job.train)
    except _BadEntry as problem:
        return [job.finding(problem.code, ("train", *problem.where), problem.message, problem.fix)]
    return []


def accepted(train: Mapping[str, object]) -> tuple[str, ...]:
    """The finding codes that `dataset_accept` turns into warnings. Raises UsageError for any other code in it."""
    try:
        return _accepted(train)
    except _BadEntry as problem:
        raise problem.as_usage_error() from None


def _accepted(train: Mapping[str, object]) -> tuple[str, ...]:
    given = as_list(train.get("dataset_accept") or [])
    codes = tuple(str(code) for code in given)
    for code in codes:
        if code not in ACCEPTABLE:
            message = f"dataset_accept has {code!r:.80}."
            raise _BadEntry(("dataset_accept",), message, f"list some of {', '.join(ACCEPTABLE)}.")
    return codes


def _check_evaluation(sources: list[DataSource], train: Mapping[str, object]) -> None:
    """An entry with `evaluation` must have an effect, unless the job turns evaluation off itself."""
    if not any(source.evaluation for source in sources):
        return
    if train.get("test_split_size"):
        message = "test_split_size holds out rows, and an entry of datasets is for evaluation."
        raise _BadEntry(("test_split_size",), message, "keep one.", "contradiction")
    if train.get("eval_strategy") is None and not train.get("eval_on_start"):
        message = "An entry of datasets is for evaluation, and the job never evaluates."
        raise _BadEntry(("datasets",), message, "set eval_strategy to steps or epoch.", "missing-key")


def _check_held_out(size: object) -> None:
    if not isinstance(size, int | float):
        return
    is_share = 0 < size < 1
    is_row_count = size >= 1 and size % 1 == 0
    if not is_share and not is_row_count:
        fix = "give a share such as 0.05, or a number of rows."
        raise _BadEntry(("test_split_size",), f"test_split_size is {size}.", fix)


def _check_skipped(count: object) -> None:
    if isinstance(count, int) and count < 0:
        message = f"dataset_skip_invalid is {count}."
        raise _BadEntry(("dataset_skip_invalid",), message, "give the most rows that may be left out, such as 10.")


def _sources(train: Mapping[str, object]) -> list[DataSource]:
    name = train.get("dataset_name")
    config = train.get("dataset_config")
    given = train.get("datasets")
    split = str(train.get("dataset_train_split") or "train")
    if given in (None, []):
        if not name:
            return []
        return [DataSource(os.path.expanduser(str(name)), str(config) if config else None, split=split)]

    if not given:
        raise _BadEntry(("datasets",), f"datasets is {given!r}.", "list the data sets, or remove it.")
    if name:
        raise _BadEntry(("datasets",), "Both dataset_name and datasets are set.", "keep one.", "contradiction")
    if config:
        message = "dataset_config belongs to dataset_name, and datasets is set."
        raise _BadEntry(("dataset_config",), message, "give it as `name` in its entry.", "contradiction")
    entries = []
    for item in as_list(given):
        entries += _from_flag(item)
    sources = [_source(entry, index, split) for index, entry in enumerate(entries)]
    if all(source.evaluation for source in sources):
        raise _BadEntry(("datasets",), "Every entry of datasets is for evaluation.", "add one to train on.")
    _check_fractions(sources, bool(train.get("dataset_streaming")))
    return sources


def _check_fractions(sources: list[DataSource], streaming: bool) -> None:
    fractions = [source.fraction for source in sources if source.fraction is not None]
    if not fractions:
        return
    for index, source in enumerate(sources):
        if source.fraction is None and not source.evaluation:
            message = f"datasets[{index}] has no fraction, and another entry has."
            raise _BadEntry(("datasets", index), message, "give every entry a fraction, or none.")
    if not any(fractions):
        raise _BadEntry(("datasets",), "Every fraction in datasets is 0.", "give each entry its share of the rows.")
    if streaming:
        message = "A fraction needs the number of rows, which a stream does not tell."
        raise _BadEntry(("datasets",), message, "remove the fractions, or dataset_streaming.", "contradiction")


@cache
def _source_adapter() -> TypeAdapter[DataSource]:
    return TypeAdapter(DataSource)


def _source(entry: object, index: int, default_split: str) -> DataSource:
    """Reads one entry of `datasets`: a mapping, or a path alone. Its first bad key is raised."""
    where = ("datasets", index)
    label = f"datasets[{index}]"
    given: dict[str, object] = {}
    if isinstance(entry, str):
        given = {"path": entry}
    elif isinstance(entry, dict):
        given = {folded(str(key)): value for key, value in entry.items()}
    values = {key: value for key, value in given.items() if value is not None}

    source = None
    invalid_keys = set()
    try:
        source = _source_adapter().validate_python(values)
    except ValidationError as invalid:
        invalid_keys = {error["loc"][0] for error in invalid.errors() if error["type"] != "missing"}

    for key, value in given.items():
        if key not in _EXPECTED:
            raise _BadEntry((*where, key), f"{label} has the key {key:.80}.", _unknown_key_fix(key), "unknown-key")
        if key in invalid_keys:
            raise _BadEntry((*where, key), f"{label}.{key} is {value!r:.80}.", f"give {_EXPECTED[key]}.")
    if source is None:
        raise _BadEntry(where, f"{label} has no path.", "write each entry as `- {path: FILE}`.", "missing-key")
    if source.evaluation and (source.fraction is not None or source.repeat != 1):
        message = f"{label} is for evaluation, which takes each row once."
        raise _BadEntry(where, message, "remove its fraction and repeat.", "contradiction")
    if "split" in values:
        return source
    return replace(source, split=default_split)


def _unknown_key_fix(key: str) -> str:
    guess = _OTHER_NAMES.get(key) or nearest(key, _EXPECTED)
    if guess:
        return f"did you mean {guess}?"
    return f"use {', '.join(_EXPECTED)}."


def _from_flag(item: object) -> list[object]:
    """On a command line, an entry or the whole list is JSON."""
    if not isinstance(item, str) or not item.lstrip().startswith(("{", "[")):
        return [item]
    try:
        parsed = json.loads(item)
    except (ValueError, RecursionError):
        raise _BadEntry(("datasets",), f"datasets has {item!r:.80}, which is not valid JSON.", "correct it.") from None
    return as_list(parsed)
