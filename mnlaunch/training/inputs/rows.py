"""Fingerprints the training rows as they are trained on, column by column."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.compute
import xxhash
from datasets.fingerprint import Hasher
from torch.utils.data import IterableDataset

from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.artifacts.inputs import ROWS, Inputs, RunInput
from mnlaunch.artifacts.known_hashes import FileVersion
from mnlaunch.data.cache import Cache
from mnlaunch.data.table import IMAGE_CHECKSUMS, PAIR_COLUMNS

# These decide which rows are read. Checkpoints hold the result, so they cannot change.
_SAMPLED_RUNS = 32
_ROWS_OF_A_RUN = 64
_ROWS_AT_A_TIME = 1024

_REMEMBERED_ROWS = 10_000  # a smaller set is hashed at every start

# Other columns may hold what differs between nodes for good reasons, such as paths.
_TOKEN_COLUMNS = re.compile(r".*_ids|labels?")
_TEXT_COLUMNS = re.compile(r"text|prompt|completion|messages|labels?")


def of_rows(dataset: object, *, peek: bool = False, thorough: bool = False) -> Inputs:
    """The fingerprints of the rows. There are none for a kind of data set that cannot be read twice alike.

    Args:
        dataset: The training set.
        peek: Whether a stream may be started, to read its first rows.
        thorough: Whether every row of a table is read, and not only a sample. It is for data whose files are not known.
    """
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":  # a transform may be random
        return _of_table(dataset, thorough or IMAGE_CHECKSUMS in dataset.column_names)  # images are other files
    if peek and isinstance(dataset, IterableDataset):
        return _of_stream(dataset)
    return {}


def _of_table(dataset: datasets.Dataset, thorough: bool) -> Inputs:
    table = dataset.with_format("arrow")
    count = len(dataset)
    stride = max(math.ceil(count / _SAMPLED_RUNS), _ROWS_OF_A_RUN)
    sampled = _checksums(table[start : start + _ROWS_OF_A_RUN] for start in range(0, count, stride))
    full = _remembered_checksums(dataset) if thorough else {}
    return _as_inputs(count, sampled, full)


def _remembered_checksums(dataset: datasets.Dataset) -> dict[str, str]:
    """The checksums of all rows. A large set is read again only if its files, or what was done to it, have changed."""
    if len(dataset) < _REMEMBERED_ROWS or not dataset.cache_files:
        return _full_checksums(dataset)
    try:
        versions = [FileVersion.of(Path(entry["filename"])) for entry in dataset.cache_files]
    except OSError:  # a temporary file, which is still mapped
        return _full_checksums(dataset)
    # Hasher takes in the path of each mapped file, what was done to its table, and the content of any other table.
    facts = [Hasher.hash(dataset), *(version.identity for version in versions)]
    identity = xxhash.xxh3_128_hexdigest(" ".join(facts).encode())

    memory = Cache.default().hashes
    if remembered := memory.get(identity):
        return dict(json.loads(remembered))
    checksums = _full_checksums(dataset)
    if all(version.is_settled for version in versions):
        memory.put(identity, json.dumps(checksums))
    return checksums


def _full_checksums(dataset: datasets.Dataset) -> dict[str, str]:
    table = dataset.with_format("arrow")
    return _checksums(table[start : start + _ROWS_AT_A_TIME] for start in range(0, len(dataset), _ROWS_AT_A_TIME))


def _of_stream(dataset: IterableDataset) -> Inputs:
    first_rows = list(islice(dataset, _ROWS_OF_A_RUN))
    has_pairs = bool(first_rows) and PAIR_COLUMNS[0] in first_rows[0]
    columns = PAIR_COLUMNS if has_pairs else ("input_ids",)
    tokens = []
    for row in first_rows:
        tokens.append({column: list(map(int, row.get(column, ()))) for column in columns})
    return _as_inputs(len(tokens), _checksums([pa.Table.from_pylist(tokens)]), {})


def _as_inputs(count: int, sampled: Mapping[str, str], full: Mapping[str, str]) -> Inputs:
    found = {}
    for column, checksum in sampled.items():
        fingerprint = Fingerprint(count, checksum, full.get(column))
        found[ROWS + column] = RunInput(f"The training rows' column {column}", fingerprint)
    return found


def _checksums(tables: Iterable[pa.Table]) -> dict[str, str]:
    """By column: of the tokens, or if the rows have none, of the text."""
    digests: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for table in tables:
        is_tokenized = any(name.endswith("_ids") for name in table.column_names)
        wanted = _TOKEN_COLUMNS if is_tokenized else _TEXT_COLUMNS
        for name in filter(wanted.fullmatch, table.column_names):
            digests[name].update(_content(table[name]))
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _content(column: pa.ChunkedArray) -> bytes:
    """A column's bytes, which are the same for any integer width, and however the table is cut into chunks."""
    kind = column.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if is_list and pa.types.is_integer(kind.value_type):
        parts = (pa.compute.list_value_length(column), pa.compute.list_flatten(column))
        return b"".join(part.cast(pa.int64()).to_numpy().tobytes() for part in parts)
    return repr(column.to_pylist()).encode()
