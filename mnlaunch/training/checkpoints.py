"""A run's checkpoint folders: each appears whole or not at all, on shared or node-local storage."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh

MANIFEST = "mnlaunch.json"
FORMAT = 1
_CANDIDATES = 16  # how far back nodes look for a checkpoint that all of them have


def manifest_of(checkpoint: Path) -> dict[str, Any] | None:
    """What mnlaunch recorded about a checkpoint; None for one that something else wrote."""
    try:
        return dict(json.loads((checkpoint / MANIFEST).read_text()))
    except (OSError, ValueError):
        return None


class Store:
    def __init__(self, folder: Path, mesh: Mesh, first_on_node: bool) -> None:
        self.folder, self.mesh = folder, mesh
        self.scratch = folder / ".partial"
        self.first_rank = self._first_rank_on_storage(first_on_node)
        self.writer = mesh.rank == self.first_rank  # the rank that writes what is not sharded
        self.shared = not any(row[0] for row in mesh.exchange([self.first_rank]))

    def _first_rank_on_storage(self, first_on_node: bool) -> int:
        """Each node leaves a file under a fresh name, which no stale NFS cache can hide, and looks for the others'."""
        rows = self.mesh.exchange([secrets.randbits(48), first_on_node])
        marks = {rank: self.folder / f".node-{int(rows[0][0]):x}-{rank}" for rank, row in enumerate(rows) if row[1]}
        self.folder.mkdir(parents=True, exist_ok=True)
        if first_on_node:
            marks[self.mesh.rank].touch()
        self.mesh.barrier()
        first = next(rank for rank, mark in marks.items() if mark.exists())
        self.mesh.barrier()
        if first_on_node:
            marks[self.mesh.rank].unlink()
        return first

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        """Of the complete checkpoints on this storage, newest first."""
        names = (re.fullmatch(r"checkpoint-([0-9]+)", path.parent.name) for path in self.folder.glob(f"*/{MANIFEST}"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest(self) -> Path | None:
        """The newest checkpoint that every node has."""
        mine = [step for step in self.steps() if (manifest_of(self.path(step)) or {}).get("resumable")]
        rows = self.mesh.exchange((mine + [0] * _CANDIDATES)[:_CANDIDATES])
        step = int(max(set.intersection(*map(set, rows)), default=0))
        if not step and any(row[0] for row in rows):
            lacking = ", ".join(str(rank) for rank, row in enumerate(rows) if row[0] < max(rows)[0])
            message = f"No checkpoint is on every node: the storage of ranks {lacking} lacks the newest."
            fix = "use the same machines at the same node ranks, or pass --overwrite to start afresh."
            raise Failure(Finding("checkpoint-mismatch", message, fix))
        return self.path(step) if step else None

    @contextmanager
    def scratch_folder(self, name: str) -> Iterator[Path]:
        """An empty folder for all ranks. It is removed afterwards, or before the next use if the run dies."""
        if self.writer:
            shutil.rmtree(self.scratch, ignore_errors=True)
            (self.scratch / name).mkdir(parents=True)
        self.mesh.barrier()
        yield self.scratch / name
        self.mesh.barrier()
        if self.writer:
            shutil.rmtree(self.scratch, ignore_errors=True)

    @contextmanager
    def saving(self, step: int, manifest: dict[str, Any], limit: int | None, best: int | None) -> Iterator[Path]:
        """Older checkpoints go only after the new one has its name on every node."""
        with self.scratch_folder(self.path(step).name) as staged:
            yield staged
            self.mesh.barrier()
            if self.writer:
                (staged / MANIFEST).write_text(json.dumps({"format": FORMAT, **manifest}, indent=2) + "\n")
                _sync(*staged.rglob("*"), staged)
            self.mesh.barrier()
            if self.writer:
                self._retire(step)
                staged.rename(self.path(step))
                _sync(self.folder)
            self.mesh.barrier()
            if self.writer and limit and limit > 0:
                older = sorted((old for old in self.steps() if old < step), key=lambda old: old != best)
                for old in older[max(limit - 1, best in older) :]:
                    self._retire(old)

    def _retire(self, step: int) -> None:
        """Moved aside in one go, so that a half-deleted checkpoint never looks complete."""
        if self.path(step).exists():
            self.path(step).rename(self.scratch / f"retired-{step}")


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
