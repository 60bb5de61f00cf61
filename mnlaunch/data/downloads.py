"""Data sets that `datasets` loads, and so keeps as Arrow files in its own cache.

A note in our cache lists those files with their hashes. With it, damaged files are made again, and only one of the
processes that share the cache asks the hub.
"""

import json
import logging
import os
import re
import secrets
import time
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import pyarrow as pa
import xxhash
from datasets import Dataset, DownloadMode, IterableDataset

from mnlaunch import hub
from mnlaunch.data.cache import Cache
from mnlaunch.data.pruning import DOWNLOADS
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import DataSource

logger = logging.getLogger("mnlaunch")

FRESH_SECONDS = 600  # for this long, what one process learnt from the hub holds for the others

_Files = dict[str, dict[str, str]]  # by split: each Arrow file's path, in order, with its hash


class Note:
    """What one process has learnt about `subject`, for the others. It outlasts upgrades, unlike the cache's entries."""

    def __init__(self, cache: Cache, *subject: object) -> None:
        self.name = xxhash.xxh3_128_hexdigest(json.dumps(subject).encode())
        self._path = cache.root / DOWNLOADS / f"{self.name}.json"

    def read(self) -> Any:
        """Its content, or None if it is absent or damaged."""
        try:
            return json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, content: object) -> None:
        self._path.parent.mkdir(exist_ok=True)
        draft = self._path.with_suffix(f".{secrets.token_hex(4)}")
        draft.write_text(json.dumps(content))
        draft.replace(self._path)

    def holds(self) -> bool:
        """Whether to rely on it: it is fresh, or the hub cannot be asked."""
        is_fresh = time.time() - self._path.stat().st_mtime < FRESH_SECONDS
        return is_fresh or is_offline()


def is_offline() -> bool:
    return huggingface_hub.is_offline_mode() or not hub.answers()


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def load_streams(source: DataSource) -> dict[str, IterableDataset]:
    """A data set's splits, with nothing downloaded."""
    return _load(source, streaming=True)


def load_tables(source: DataSource, cache: Cache) -> dict[str, Dataset]:
    """A data set's splits, from intact files."""
    location = os.path.abspath(source.path) if source.is_local else source.path
    note = Note(cache, "files", location, source.name, _arguments(source))
    with cache.lock(note.name):
        noted: _Files = note.read() or {}
        damaged = _damaged(noted, cache)
        # A local data set's own files may have changed, which `datasets` finds out.
        if noted and not damaged and not source.is_local and (is_commit(source.revision) or note.holds()):
            return {split: _open(files) for split, files in noted.items()}

        splits = _load_again(source, damaged) if damaged else _load_or_repair(source)
        found: _Files = {}
        for split, rows in splits.items():
            paths = [entry["filename"] for entry in rows.cache_files]
            found[split] = {path: cache.digest(Path(path)) for path in paths}
            _require_commit(source, paths)
        if all(found.values()):
            note.write(found)
    return splits


def _open(files: dict[str, str]) -> Dataset:
    return datasets.concatenate_datasets([Dataset.from_file(path) for path in files])


def _damaged(noted: _Files, cache: Cache) -> list[Path]:
    damaged = []
    for files in noted.values():
        for name, noted_hash in files.items():
            if not os.path.isfile(name) or cache.digest(Path(name)) != noted_hash:
                damaged.append(Path(name))
    return damaged


def _load_or_repair(source: DataSource) -> dict[str, Dataset]:
    """A purge of old files may have taken the note too, and left the folder by which `datasets` judges its cache."""
    try:
        return _load(source)
    except (FileNotFoundError, pa.ArrowInvalid):
        return _load_again(source, [])


def _load_again(source: DataSource, damaged: list[Path]) -> dict[str, Dataset]:
    """Has `datasets` make its Arrow files anew, from the files that it has downloaded if they are still there."""
    for path in damaged:
        logger.info(f"{path} is lost or damaged, so it is made again.")
        path.unlink(missing_ok=True)  # or `datasets` would fall back on it where the hub does not answer
    return _load(source, download_mode=DownloadMode.REUSE_CACHE_IF_EXISTS)


def _require_commit(source: DataSource, paths: list[str]) -> None:
    """Where the hub does not answer, `datasets` gives whichever commit it has. Its folders are named by commit."""
    for path in paths:
        commit = Path(path).parent.name
        if is_commit(commit) and is_commit(source.revision) and commit != source.revision:
            message = f"{source.path} is needed at commit {source.revision}, and the cache has only {commit}."
            fix = "run `mnlaunch data JOB` where there is internet, with the same cache and output_dir."
            raise Failure(Finding("hub-unavailable", message, fix))


def _arguments(source: DataSource) -> dict[str, object]:
    given = {"data_dir": source.data_dir, "data_files": source.data_files, "revision": source.revision}
    given["sample_by"] = source.sample_by
    return {name: value for name, value in given.items() if value}


def _load(source: DataSource, **options: object) -> dict[str, Any]:
    return dict(datasets.load_dataset(source.path, source.name, **_arguments(source), **options))
