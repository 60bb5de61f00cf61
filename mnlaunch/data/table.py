"""Rows of any shape as an Arrow table, and back, with no column or value lost on the way."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Json, LargeList, List, Value

Row = dict[str, Any]

PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")  # of a tokenized preference pair, as TRL names them
IMAGE_COLUMNS = ("image", "images")  # of a row as it is given, as TRL names them
# Of a tokenized row. A run's fingerprint covers each column that ends in _ids, and so the images' content.
IMAGE_SOURCES = "image_sources"
IMAGE_CHECKSUMS = "image_ids"
DATA_FILE_KEY = "<data file>"  # under which a row may carry the file that it is from, where its images' paths start
# A batch of rows in memory stays within both.
BATCH_ROWS = 1000
BATCH_BYTES = 4 << 20

_SCALARS = {str: "string", bool: "bool", float: "float64"}
_LISTS = {
    "numbers": List(Value("int64")),
    "messages": List({"role": Value("string"), "content": Value("string")}),
}


class Columns:
    """Finds each column's type from all rows.

    A column of mixed or nested values is stored as JSON: Arrow's structs would give every tool call every other call's
    keys.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, set[str]] = defaultdict(set)

    def add(self, row: Row) -> None:
        for name, value in row.items():
            kinds = self._kinds[name]
            if value is not None and "json" not in kinds:
                kinds.add(_kind(value))

    def features(self) -> Features:
        """The columns of all the rows that were added, each with a type that holds all its values."""
        return Features({name: _feature(kinds) for name, kinds in self._kinds.items()})


def _kind(value: object) -> str:
    """The name of an Arrow scalar type, a key of _LISTS, or "json" for everything else."""
    if type(value) is int:
        return "int64" if abs(value) < 1 << 63 else "json"
    if not isinstance(value, list):
        return _SCALARS.get(type(value), "json")
    if set(map(type, value)) <= {int}:
        return "numbers" if max(map(abs, value), default=0) < 1 << 63 else "json"
    return "messages" if all(map(_is_plain_message, value)) else "json"


def _is_plain_message(turn: object) -> bool:
    """Whether it has a role and a content, both as text, and nothing else."""
    if not isinstance(turn, dict) or len(turn) != 2:
        return False
    return type(turn.get("role")) is str and type(turn.get("content")) is str


def _feature(kinds: set[str]) -> object:
    kind = next(iter(kinds), "null")
    if len(kinds) > 1 or kind == "json":
        return Json()
    return _LISTS.get(kind) or Value(kind)


def write_table(path: Path, features: Features, batches: Iterable[list[Row]]) -> None:
    """Writes batches of rows as a file that `Dataset.from_file` opens."""
    schema = features.arrow_schema
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for rows in batches:
            columns = []
            for column in schema:
                values = [row.get(column.name) for row in rows]
                columns.append(_column(values, column.type))
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _column(values: list[object], kind: pa.DataType) -> pa.Array:
    if kind == Json.pa_type:  # not through `datasets`, whose JSON library rounds numbers
        values = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array(values, kind)


def python_rows(batch: pa.Table | pa.RecordBatch, features: Features) -> list[Row]:
    """The rows of an Arrow batch, as they were before they were stored."""
    rows = []
    for stored in batch.to_pylist():
        rows.append({name: _decoded(value, features[name]) for name, value in stored.items()})
    return rows


def rows_of(dataset: Dataset, rows: range) -> Iterator[Row]:
    """Yields a range of a table's rows, with one batch in memory at a time."""
    arrow = dataset.with_format("arrow")
    step = rows_per_batch(dataset)
    for start in range(rows.start, rows.stop, step):
        stop = min(start + step, rows.stop)
        yield from python_rows(arrow[start:stop], dataset.features)


def rows_per_batch(dataset: Dataset, size: int = BATCH_BYTES) -> int:
    """How many of a table's rows take about `size` bytes: at least one, and at most BATCH_ROWS."""
    row_bytes = dataset.data.nbytes // max(dataset.data.num_rows, 1)
    fitting = size // max(row_bytes, 1)
    return max(min(fitting, BATCH_ROWS), 1)


def _decoded(value: Any, feature: Any) -> object:
    if value is None:
        return None
    if isinstance(feature, Json):
        return json.loads(value)
    if isinstance(feature, dict):  # a null in a struct is a key that only other rows have
        return {key: _decoded(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(feature, List | LargeList) and not isinstance(feature.feature, Value):
        return [_decoded(item, feature.feature) for item in value]
    return value
