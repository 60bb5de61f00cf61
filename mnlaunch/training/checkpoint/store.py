"""A run's checkpoint folders: each appears whole or not at all, on shared or node-local storage."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import (
    FORMAT,
    MANIFEST,
    FileEntry,
    Manifest,
    checkpoints_in,
    damage,
    damage_text,
    describe,
    is_resumable,
)
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.staged_save import Stages
from mnlaunch.training.mesh import Mesh

logger = logging.getLogger("mnlaunch")


class Store:
    """Every rank makes each call."""

    def __init__(self, folder: Path, mesh: Mesh, first_on_node: bool) -> None:
        self.folder, self.mesh = folder, mesh
        self.scratch = folder / ".partial"
        self.first_rank = self._first_rank_on_storage(first_on_node)
        self.writer = mesh.rank == self.first_rank  # the rank that writes what is not sharded
        self.peers = [rank for rank, first in enumerate(mesh.gather(self.first_rank)) if first == self.first_rank]
        self.shared = len(self.peers) == mesh.world_size
        self._damaged: set[int] = set()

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

    def newest(self) -> Path | None:
        """The newest intact checkpoint that every node has. Stock ones count only where we have none."""
        resumable = [step for step, path in checkpoints_in(self.folder).items() if is_resumable(path)]
        ours = [step for step in resumable if (self.path(step) / MANIFEST).exists()]
        by_rank = self.mesh.gather(ours or resumable)
        if not any(by_rank):
            return None
        steps = sorted(set.intersection(*map(set, by_rank)), reverse=True)
        if not steps:
            lacking = ", ".join(str(rank) for rank, held in enumerate(by_rank) if held[:1] != max(by_rank)[:1])
            message = f"No checkpoint is on every node: the storage of ranks {lacking} lacks the newest."
            fix = "use the same machines at the same node ranks, or pass --overwrite to start afresh."
            raise Failure(Finding("checkpoint-mismatch", message, fix))
        unknown = [step for step in resumable if step > steps[0] and step not in ours]
        faults = [f"{self.path(step) / MANIFEST} is missing." for step in unknown]
        for step in steps:
            if fault := self._damage(self.path(step)):
                self._damaged.add(step)
                faults.append(fault)
                continue
            if faults and self.mesh.rank == 0:
                message = "\n".join([*faults, f"The newest intact checkpoint is {self.path(step).name}."])
                logger.warning(Finding("checkpoint-damaged", message, "check the storage.", "warning"))
            return self.path(step)
        message = "\n".join(["No checkpoint is intact.", *faults])
        raise Failure(Finding("checkpoint-damaged", message, "restore the files, or pass --overwrite to start afresh."))

    def verify(self, checkpoint: Path) -> None:
        if fault := self._damage(checkpoint):
            raise Failure(Finding("checkpoint-damaged", fault, "restore the files, or use another checkpoint."))

    def _damage(self, checkpoint: Path) -> str:
        """The ranks on one storage each read their share of it."""
        mine = damage(checkpoint, self.peers.index(self.mesh.rank), len(self.peers))
        if not self.shared:
            mine = {name: f"{fault} on node {self.mesh.node}" for name, fault in mine.items()}
        faults = {name: fault for found in self.mesh.gather(mine) for name, fault in found.items()}
        return damage_text(checkpoint, faults)

    def keep_results(self, *, checkpoints: bool) -> None:
        """Move aside the final model, and if asked the checkpoints, before training replaces them."""
        stamp = self.mesh.gather(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
        if self.writer:
            old = results.entries(self.folder, results.CHECKPOINT) if checkpoints else []
            if moved := [*old, *results.entries(self.folder, results.WEIGHTS)]:
                # A script may have saved its tokenizer already, and the metrics go on.
                copied = {*results.final_model(self.folder), self.folder / results.METRICS} - set(moved)
                logger.info(f"The earlier results are now in {results.keep(self.folder, stamp, moved, copied)}")
        self.mesh.barrier()

    def staging_folder(self) -> Path:
        """Each rank gets a folder of its own for a save, and so knows which files are its to sync and to sum."""
        if self.writer:
            shutil.rmtree(self.scratch, ignore_errors=True)
        # A fresh name, since other NFS clients may still remember the folders of the last save.
        return self.scratch / self.mesh.gather(secrets.token_hex(4))[0] / f"rank-{self.mesh.rank}"

    def commit(
        self, own: Path, fill: Callable[[], None], manifest: Manifest, limit: int | None, best: int | None
    ) -> Stages:
        """Older checkpoints go only after every shard is on disk, and the new one has its name on every node."""
        staging, step = own.parent, manifest["step"]

        def write() -> dict[str, FileEntry]:
            own.mkdir(parents=True, exist_ok=True)
            fill()
            results.sync(*own.rglob("*"))
            return describe(own)

        def assemble() -> None:
            if self.writer:
                self._assemble(staging, {rank: written[rank] for rank in self.peers}, manifest)

        def name() -> None:
            if self.writer:
                self._retire(step)
                (staging / "checkpoint").rename(self.path(step))
                results.sync(self.folder)
            self._damaged.discard(step)

        def rotate() -> None:
            if self.writer:
                self._rotate(step, limit, best)
                shutil.rmtree(self.scratch, ignore_errors=True)

        written = yield write
        yield assemble
        yield name
        yield rotate

    def _assemble(self, staging: Path, written: dict[int, dict[str, FileEntry]], manifest: Manifest) -> None:
        files: dict[str, FileEntry] = {}
        whole = staging / "checkpoint"
        whole.mkdir()
        for rank, entries in written.items():
            for name in entries:
                (whole / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / f"rank-{rank}" / name).rename(whole / name)
            files |= entries
        (whole / MANIFEST).write_text(json.dumps({"format": FORMAT, **manifest, "files": files}, indent=2) + "\n")
        results.sync(whole / MANIFEST, whole, *{(whole / name).parent for name in files})

    def _rotate(self, step: int, limit: int | None, best: int | None) -> None:
        """A damaged checkpoint never takes the place of an intact one."""
        if not limit or limit < 0:
            return
        older = [old for old, path in checkpoints_in(self.folder).items() if old < step and (path / MANIFEST).exists()]
        older.sort(key=lambda old: (old != best, old in self._damaged))
        for old in older[max(limit - 1, best in older) :]:
            self._retire(old)

    def _retire(self, step: int) -> None:
        """Moved aside in one go, so that a half-deleted checkpoint never looks complete."""
        if self.path(step).exists():
            self.path(step).rename(self.scratch / f"retired-{step}")
