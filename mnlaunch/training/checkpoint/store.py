"""A run's checkpoint folders. Each appears complete or not at all, on shared or node-local storage."""

import logging
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    checkpoints_in,
    damage,
    damage_text,
    describe,
    is_resumable,
)
from mnlaunch.cluster.shared_storage import Marker
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.checkpoint.staged_save import Stages
from mnlaunch.training.mesh import Mesh

logger = logging.getLogger("mnlaunch")


@dataclass(frozen=True)
class Storage:
    """The disk or file system on which this rank sees output_dir.

    Attributes:
        ranks: All ranks that see the same one, in order.
        is_shared: Whether those are all the ranks of the run.
    """

    ranks: list[int]
    is_shared: bool

    @property
    def first_rank(self) -> int:
        """The rank that writes the files that are not sharded."""
        return self.ranks[0]

    @classmethod
    def probe(cls, folder: Path, mesh: Mesh, is_first_on_node: bool) -> "Storage":
        """A collective. Each node leaves a marker in `folder`, and every rank looks for the first one that it sees."""
        rows = mesh.exchange([secrets.randbits(48), is_first_on_node])
        token = int(rows[0][0])
        markers = {rank: Marker(folder, f"{token:x}-{rank}") for rank, (_, is_first) in enumerate(rows) if is_first}
        if is_first_on_node:
            markers[mesh.rank].leave()
        mesh.barrier()
        first_rank = next(rank for rank, marker in markers.items() if marker.is_visible())
        first_rank_of = mesh.gather(first_rank)  # after which every rank has looked
        if is_first_on_node:
            markers[mesh.rank].remove()
        ranks = [rank for rank, first in enumerate(first_rank_of) if first == first_rank]
        return cls(ranks, is_shared=len(ranks) == mesh.world_size)


class CheckpointStore:
    """Writes, finds and prunes the checkpoints in one output folder.

    Every method but `path` is a collective: all ranks must call it, in the same order.

    Attributes:
        is_writer: Whether this rank is its storage's first, which alone renames, deletes and writes shared files.
    """

    def __init__(self, folder: Path, mesh: Mesh, is_first_on_node: bool) -> None:
        self.folder = folder
        self.mesh = mesh
        self.storage = Storage.probe(folder, mesh, is_first_on_node)
        self.is_writer = mesh.rank == self.storage.first_rank
        self._scratch = folder / ".partial"
        self._damaged_steps: set[int] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def newest(self) -> Path | None:
        """The newest intact checkpoint that every node has. Stock ones count only if there are none of ours."""
        resumable = [step for step, path in checkpoints_in(self.folder).items() if is_resumable(path)]
        with_manifest = [step for step in resumable if (self.path(step) / MANIFEST).exists()]
        steps = self._on_every_node(with_manifest or resumable)
        if not steps:
            return None

        faults = []
        for step in resumable:
            if step > steps[0] and step not in with_manifest:
                faults.append(f"{self.path(step) / MANIFEST} is missing.")
        for step in steps:
            if fault := self._damage(self.path(step)):
                self._damaged_steps.add(step)
                faults.append(fault)
                continue
            if faults:
                message = "\n".join([*faults, f"The newest intact checkpoint is {self.path(step).name}."])
                self.mesh.say(Finding("checkpoint-damaged", message, "check the storage.", "warning"), logging.WARNING)
            return self.path(step)
        message = "\n".join(["No checkpoint is intact.", *faults])
        raise Failure(Finding("checkpoint-damaged", message, "restore the files, or pass --overwrite to start afresh."))

    def _on_every_node(self, own_steps: list[int]) -> list[int]:
        """The steps that all ranks have, newest first. It is an error if they have some, but none in common."""
        by_rank = self.mesh.gather(own_steps)
        common = set.intersection(*map(set, by_rank))
        if any(by_rank) and not common:
            newest = max(steps[0] for steps in by_rank if steps)
            lacking = ", ".join(str(rank) for rank, steps in enumerate(by_rank) if newest not in steps)
            message = f"No checkpoint is on every node: the storage of ranks {lacking} lacks the newest."
            fix = "use the same machines at the same node ranks, or pass --overwrite to start afresh."
            raise Failure(Finding("checkpoint-mismatch", message, fix))
        return sorted(common, reverse=True)

    def verify(self, checkpoint: Path) -> None:
        """Refuses a checkpoint whose files do not match its manifest."""
        if fault := self._damage(checkpoint):
            raise Failure(Finding("checkpoint-damaged", fault, "restore the files, or use another checkpoint."))

    def _damage(self, checkpoint: Path) -> str:
        """What is wrong with a checkpoint, or "". The ranks on one storage each read their share of it."""
        readers = self.storage.ranks
        own = damage(checkpoint, readers.index(self.mesh.rank), len(readers))
        if not self.storage.is_shared:
            own = {name: f"{fault} on node {self.mesh.node}" for name, fault in own.items()}
        faults: dict[str, str] = {}
        for found in self.mesh.gather(own):
            faults |= found
        return damage_text(checkpoint, faults)

    def keep_results(self, *, checkpoints: bool) -> None:
        """Moves aside the final model, and if asked the checkpoints, before training replaces them."""
        stamp = self.mesh.gather(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")[0]
        if self.is_writer:
            moved = list(results.entries(self.folder, results.CHECKPOINT)) if checkpoints else []
            moved += results.entries(self.folder, results.WEIGHTS)
            if moved:
                # The rest is only copied: a script may have saved its tokenizer already, and the metrics go on.
                copied = {*results.final_model(self.folder), self.folder / results.METRICS} - set(moved)
                logger.info(f"The earlier results are now in {results.keep(self.folder, stamp, moved, copied)}")
        self.mesh.barrier()

    def staging_folder(self) -> Path:
        """This rank's own folder for the next save, so that it knows which files are its to sync and to checksum."""
        if self.is_writer:
            shutil.rmtree(self._scratch, ignore_errors=True)
        # A fresh name, since other NFS clients may still remember the folders of the last save.
        name = self.mesh.gather(secrets.token_hex(4))[0]
        return self._scratch / name / f"rank-{self.mesh.rank}"

    def commit(
        self, own: Path, fill: Callable[[], None], manifest: Manifest, limit: int | None, best: int | None
    ) -> Stages:
        """The stages that turn the ranks' staging folders into a checkpoint, for `StagedSave` to run.

        Older checkpoints go only after every shard is on disk, and the new one has its name on every node.

        Args:
            own: This rank's `staging_folder`.
            fill: Puts this rank's files there, if they are not there yet.
            manifest: The checkpoint's, still without its files.
            limit: How many checkpoints to keep. None keeps all.
            best: The step of the checkpoint that is always kept.
        """
        staging = own.parent
        step = manifest.step

        def write() -> dict[str, FileEntry]:
            own.mkdir(parents=True, exist_ok=True)
            fill()
            results.sync(*own.rglob("*"))
            return describe(own)

        def assemble() -> None:
            if self.is_writer:
                self._assemble(staging, {rank: files_by_rank[rank] for rank in self.storage.ranks}, manifest)

        def name() -> None:
            if self.is_writer:
                self._retire(step)
                (staging / "checkpoint").rename(self.path(step))
                results.sync(self.folder)
            self._damaged_steps.discard(step)

        def prune() -> None:
            if self.is_writer:
                self._prune(step, limit, best)
                shutil.rmtree(self._scratch, ignore_errors=True)

        files_by_rank = yield write
        yield assemble
        yield name
        yield prune

    def _assemble(self, staging: Path, files_by_rank: dict[int, dict[str, FileEntry]], manifest: Manifest) -> None:
        """Moves the ranks' files into one folder, and adds the manifest."""
        files: dict[str, FileEntry] = {}
        checkpoint = staging / "checkpoint"
        checkpoint.mkdir()
        for rank, entries in files_by_rank.items():
            for name in entries:
                (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / f"rank-{rank}" / name).rename(checkpoint / name)
            files |= entries
        manifest.model_copy(update={"files": files}).write(checkpoint)
        folders = {(checkpoint / name).parent for name in files}
        results.sync(checkpoint / MANIFEST, checkpoint, *folders)

    def _prune(self, new_step: int, limit: int | None, best: int | None) -> None:
        if not limit or limit < 0:
            return
        older = []
        for step, path in checkpoints_in(self.folder).items():
            if step < new_step and (path / MANIFEST).exists():
                older.append(step)

        # The new checkpoint takes one place. The best one is always kept, and intact ones go before damaged ones.
        places = limit - 1
        if best in older:
            places = max(places, 1)
        ranked = sorted(older, key=lambda step: (step != best, step in self._damaged_steps))
        for step in ranked[places:]:
            self._retire(step)

    def _retire(self, step: int) -> None:
        """Moves a checkpoint away in one go, so that a half-deleted one never looks complete."""
        if self.path(step).exists():
            self.path(step).rename(self._scratch / f"retired-{step}")
