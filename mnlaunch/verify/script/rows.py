"""Gives a script only the first rows of each data set that it loads."""

from collections.abc import Callable
from typing import Any

import datasets

from mnlaunch.compat import interception

TRAIN_ROWS = 64
OTHER_ROWS = 16


def first_rows(rows: Any, count: int) -> Any:
    """The first rows of a data set, or of each in a mapping. Any other kind of data is returned as it is."""
    if isinstance(rows, dict):
        return type(rows)({name: first_rows(split, count) for name, split in rows.items()})
    if isinstance(rows, datasets.IterableDataset):
        return rows.take(count)
    if isinstance(rows, datasets.Dataset) and len(rows) > count:
        return rows.select(range(count))
    return rows


def cut_on_loading(note_cut: Callable[[], None]) -> None:
    """From now on, `datasets` loads only a few rows of each split. `note_cut` is called if that leaves any out."""

    def cut(split: Any, count: int) -> Any:
        kept = first_rows(split, count)
        if kept is not split:
            note_cut()
        return kept

    def load(stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loaded = stock(*args, **kwargs)
        if isinstance(loaded, list):  # for a list of splits
            return [cut(split, TRAIN_ROWS) for split in loaded]
        if not isinstance(loaded, dict):
            return cut(loaded, TRAIN_ROWS)
        for name, split in loaded.items():
            loaded[name] = cut(split, TRAIN_ROWS if name.startswith("train") else OTHER_ROWS)
        return loaded

    for target in interception.LOAD_ROWS:
        target.wrap(load)
