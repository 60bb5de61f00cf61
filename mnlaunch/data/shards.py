"""Checks that numbered shards, such as train-00001-of-00004.parquet, make a whole."""

import re
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

from mnlaunch.findings import Failure, Finding, listed

_NUMBERED = re.compile(r"(?P<prefix>.*?)(?P<index>\d{1,9})[-_]of[-_](?P<total>\d{1,9})(?!\d)")
# With no total in their names, as in part-3.jsonl. Spark's names go on after the number, and may skip some.
_COUNTED = re.compile(r"(?P<prefix>.*(?:part|shard|chunk|train)[-_.]?)(?P<index>\d{1,6})(?P<suffix>\.[a-z\d.]+)", re.I)
_FIX = "download or copy the rest. To train on a part, name each of its files in `data_files`."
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
        _refuse_missing(folder, _missing(folder, prefix, shards[0]))

    series = {}
    for file in files:
        if counted := _COUNTED.fullmatch(file.name):
            series[file.parent, counted["prefix"], counted["suffix"]] = len(counted["index"])
    for (folder, prefix, suffix), width in series.items():
        gap = _first_gap(folder, prefix, suffix)
        _refuse_missing(folder, f"{prefix}{gap:0{width}}{suffix}" if gap else "")


def _refuse_missing(folder: Path, missing: str) -> None:
    if missing:
        message = f"Its numbered shards are not complete: it lacks {missing}."
        raise Failure(Finding("data-shards-incomplete", message, _FIX, file=str(folder)))


def _first_gap(folder: Path, prefix: str, suffix: str) -> int | None:
    """The first number that a series of files skips. One that starts above 1, or is sparse, is no series of shards."""
    matches = (_COUNTED.fullmatch(file.name) for file in folder.iterdir())
    present = {int(each["index"]) for each in matches if each and (each["prefix"], each["suffix"]) == (prefix, suffix)}
    if min(present) > 1 or max(present) > 2 * len(present):
        return None
    return next((index for index in range(min(present), max(present)) if index not in present), None)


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
