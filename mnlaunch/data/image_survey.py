"""Finds out whether a split has images, and whether their files have changed since its rows were tokenized."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import xxhash
from datasets import Dataset

from mnlaunch.artifacts import row_rules
from mnlaunch.data.cache import Cache, key_of
from mnlaunch.data.cells import BadRow, plain_name
from mnlaunch.data.formats import Standardizer
from mnlaunch.data.image_rows import ImageRow
from mnlaunch.data.splits import DataSplit, Options, Rows, column_names
from mnlaunch.data.table import IMAGE_COLUMNS

_SURVEY_FILE = "images.json"
_THREADS = 16  # that ask for the files' versions, since a network file system answers each slowly
_FILES_AT_A_TIME = 1000


def has_image_column(rows: Rows) -> bool:
    return any(plain_name(name) in IMAGE_COLUMNS for name in column_names(rows))


def images_key(split: DataSplit, options: Options, cache: Cache, *, has_tower: bool) -> str | None:
    """A part of a cache key that changes with any of the split's image files. None if no row has an image.

    The rows are searched only if they have a column for images or the model `has_tower`, and then only once.
    """
    if row_rules.are_first(options):  # a resumed run keeps the rows that it was trained on
        return None
    has_column = has_image_column(split.rows)
    if not isinstance(split.rows, Dataset):  # a stream with images is refused
        return "" if has_column else None
    if not has_column and not has_tower:
        return None
    places = [os.getcwd(), split.files, options.get("dataset_image_folder")]
    key = key_of(split.content_key(), Standardizer.of(options), places)
    folder = cache.folder(f"images-{key}", partial(_write_survey, split, options))
    files = json.loads((folder / _SURVEY_FILE).read_text())
    if files is None:
        return None
    chunks = [files[start : start + _FILES_AT_A_TIME] for start in range(0, len(files), _FILES_AT_A_TIME)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return key_of(list(pool.map(_version_of, chunks)))


def _write_survey(split: DataSplit, options: Options, folder: Path) -> None:
    """Writes the paths of the images that are files, or null if no row has an image of any kind."""
    standard = Standardizer.of(options)
    has_images = False
    files: dict[str, None] = {}
    for row in split.rows_with_files(range(len(split.rows))):
        try:
            form, standard_row = standard(row)
        except BadRow:  # tokenizing the row says what is wrong with it
            continue
        is_image_row = True  # only an image can be the reason why it cannot be taken apart
        with contextlib.suppress(BadRow):
            taken = ImageRow(form, standard_row, options)
            is_image_row = taken.has_images
            for source in taken.sources():
                if source.file:
                    files[source.file] = None
        has_images |= is_image_row
    (folder / _SURVEY_FILE).write_text(json.dumps(list(files) if has_images else None))


def _version_of(files: list[str]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        try:
            status = os.stat(file)
            version: object = (status.st_size, status.st_mtime_ns, status.st_mode)
        except (OSError, ValueError):
            version = None
        digest.update(ascii((file, version)).encode())
    return digest.hexdigest()
