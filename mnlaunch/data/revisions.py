"""Pins each hub data set of a run to the commit that it had at the run's first start."""

import json
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mnlaunch import hub
from mnlaunch.artifacts.results import sync
from mnlaunch.data import downloads
from mnlaunch.data.cache import Cache
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import ALL_BUILDERS, DataSource

logger = logging.getLogger("mnlaunch")

PINS = Path("mnlaunch", "data-revisions.json")  # in output_dir
_FORMAT = 1


def pinned(sources: list[DataSource], options: Mapping[str, Any], cache: Cache, keep: bool) -> list[DataSource]:
    """The sources, with a commit as the `revision` of each that is on the hub.

    Args:
        sources: The job's.
        options: TRL's options, of which `output_dir` and `resume_from_checkpoint` say where the run's pins are.
        cache: Holds the hub's last answer, for the other processes and for nodes with no internet.
        keep: Whether to write new pins into output_dir. Only training does.
    """
    if not any(map(_needs_pin, sources)):
        return sources
    file = Path(options["output_dir"]).expanduser() / PINS if options.get("output_dir") else None
    stored = _read(file) if file else {}
    commits = _of_named_checkpoint(options) | stored

    result = []
    for source in sources:
        if _needs_pin(source):
            name = f"{source.path}@{source.revision or 'main'}"
            commit = commits.get(name) or _present_commit(source, cache)
            if commit:  # if not, loading it says why
                commits[name] = commit
                source = replace(source, revision=commit)
                if keep and os.environ.get("RANK", "0") == "0":
                    logger.info(f"This run reads {source.path} at commit {commit}.")
        result.append(source)
    if keep and file and commits != stored:
        _write(file, commits)
    return result


def _needs_pin(source: DataSource) -> bool:
    is_repository = hub.is_hub_name(source.path) and source.path not in ALL_BUILDERS and not source.is_local
    return is_repository and not downloads.is_commit(source.revision)


def _of_named_checkpoint(options: Mapping[str, Any]) -> dict[str, str]:
    """The pins of the run whose checkpoint this one goes on from."""
    checkpoint = options.get("resume_from_checkpoint")
    if not isinstance(checkpoint, str) or not os.path.isdir(checkpoint):
        return {}
    return _read(Path(checkpoint).resolve().parent / PINS)


def _present_commit(source: DataSource, cache: Cache) -> str | None:
    """The commit that the hub has now, or else the last one that a process with this cache saw."""
    note = downloads.Note(cache, "commit", source.path, source.revision)
    with cache.lock(note.name):
        last: str | None = note.read()
        if last and note.holds():
            return last
        commit = hub.dataset_commit(source.path, source.revision)
        if commit:
            note.write(commit)
        return commit or last


def _read(file: Path) -> dict[str, str]:
    try:
        content = json.loads(file.read_bytes())
        commits = dict(content["commits"])
        if content["format"] == _FORMAT and all(map(downloads.is_commit, commits.values())):
            return commits
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    message = "It should hold the commit of each hub data set of this run, and is damaged or from a newer mnlaunch."
    fix = "restore it, or remove it to train on the data sets as they are now."
    raise Failure(Finding("file-unreadable", message, fix, file=str(file)))


def _write(file: Path, commits: dict[str, str]) -> None:
    draft = file.with_suffix(f".{secrets.token_hex(4)}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"format": _FORMAT, "commits": commits}, indent=2) + "\n")
        sync(draft)
        draft.replace(file)
        sync(file.parent)
    except OSError as problem:
        message = f"Cannot write it: {problem.strerror}."
        raise Failure(Finding("path-unwritable", message, "choose another output_dir.", file=str(file))) from None
