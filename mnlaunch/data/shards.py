"""Checks that numbered shards, such as train-00001-of-00004.parquet, make a whole."""

import re
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

from mnlaunch.findings import Failure, Finding, listed

_NUMBERED = re.compile(r"(?P<prefix>.*?)(?P<index>\d{1,9})[-_]of[-_](?P<total>\d{1,9})(?!\d)")
_SHOWN = 5


def check_shards(files: list[Path]) -> None:
    """Raises Failure if these files, which a folder or a pattern gave, are part of an incomplete or a mixed set.

    A pattern may leave out shards that are there.
    """
    groups: dict[tuple[Path, str], list[re.Match[str]]] = defaultdict(list)
    for file in files:
        if shard := _NUMBERED.match(file.name):
            groups[file.parent, shard["prefix"]].append(shard)
    for (folder, prefix), shards in groups.items():
        _check_one_set(folder, shards)
        missing = _missing(folder, prefix, shards[0])
        if missing:
            message = f"Its numbered shards are not complete: it lacks {missing}."
            fix = "download or copy the rest. To train on a part, name each of its files in `data_files`."
            raise Failure(Finding("data-shards-incomplete", message, fix, file=str(folder)))


def _check_one_set(folder: Path, shards: list[re.Match[str]]) -> None:
    """Refuses the shards of two versions of a data set, whose rows would be trained twice."""
    indices = Counter(int(shard["index"]) for shard in shards)
    by_total = {int(shard["total"]): shard.string for shard in shards}
    clashing = list(by_total.values())
    if len(by_total) == 1:
        clashing = [shard.string for shard in shards if indices[int(shard["index"])] > 1]
    if clashing:
        message = f"It has numbered shards of more than one set: {listed(clashing, _SHOWN)}."
        fix = "remove the older set, or give a pattern that matches only one."
        raise Failure(Finding("data-shards-incomplete", message, fix, file=str(folder)))


def _missing(folder: Path, prefix: str, example: re.Match[str]) -> str:
    """The names of the shards of `example`'s set that are not in the folder, for a message. Empty if none is."""
    total = int(example["total"])
    suffix = Path(example.string).suffix
    present = set()
    for file in folder.iterdir():
        shard = _NUMBERED.match(file.name)
        is_of_the_set = shard and (shard["prefix"], int(shard["total"]), file.suffix) == (prefix, total, suffix)
        if shard and is_of_the_set and file.is_file():
            present.add(int(shard["index"]))
    first = 1 if total in present and 0 not in present else 0  # some programs count from 1
    absent = (index for index in range(first, first + total) if index not in present)
    shown = list(islice(absent, _SHOWN + 1))

    width = len(example["index"])
    ending = example.string[example.end("index") : example.end("total")]
    names = [f"{prefix}{index:0{width}}{ending}" for index in shown[:_SHOWN]]
    if len(shown) > _SHOWN:
        names.append("more")
    return listed(names, _SHOWN + 1)
