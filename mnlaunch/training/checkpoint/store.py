"""A run's checkpoint folders. Each appears complete or not at all, on shared or node-local storage."""

import logging
import secrets
import shutil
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
    manifest_of,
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
        self._foreign_steps: set[int] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def newest(self) -> Path | None:
        """The newest intact checkpoint that every node has. Stock ones count only if there are none of ours."""
        resumable = [step for step, path in checkpoints_in(self.folder).items() if is_resumable(path)]
        with_manifest = [step for step in resumable if (self.path(step) / MANIFEST).exists()]
        steps = self._on_every_node(with_manifest or resumable)
        if not steps:
            return None
        mixed = [step for step in steps if self._is_mixed(self.path(step))]
        if mixed == steps:
            raise Failure(_mixed(self.path(steps[0])))
        steps = [step for step in steps if step not in mixed]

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

    def _is_mixed(self, checkpoint: Path) -> bool:
        """Whether the nodes' folders of this name come from different saves, as they can on node-local storage."""
        if self.storage.is_shared:
            return False
        manifest = manifest_of(checkpoint)  # one that cannot be read counts as damage
        # Manifests without an id are told apart by what was trained.
        own = manifest and [manifest.save_id, manifest.options, manifest.global_batch, manifest.num_tokens]
        origins = [origin for origin in self.mesh.gather(own) if origin]
        return any(origin != origins[0] for origin in origins)

    def verify(self, checkpoint: Path) -> None:
        """Refuses a checkpoint whose files do not match its manifest, or whose parts come from different saves."""
        if self._is_mixed(checkpoint):
            raise Failure(_mixed(checkpoint))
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

    def disown(self, checkpoints: list[Path]) -> None:
        """Notes that these checkpoints are another run's, so that none of them is ever deleted."""
        self._foreign_steps = {step for step, path in checkpoints_in(self.folder).items() if path in checkpoints}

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
        manifest = manifest.model_copy(update={"save_id": staging.name})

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
                self._make_room(step)
                (staging / "checkpoint").rename(self.path(step))
                results.sync(self.folder)
            self._damaged_steps.discard(step)
            self._foreign_steps.discard(step)

        def prune() -> None:
            if self.is_writer:
                self._prune(manifest, limit, best)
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

    def _is_own(self, step: int) -> bool:
        return step not in self._foreign_steps and (self.path(step) / MANIFEST).exists()

    def _make_room(self, step: int) -> None:
        if self._is_own(step):
            self._retire(step)
        elif self.path(step).exists():
            aside = results.keep(self.folder, results.new_stamp(), [self.path(step)])
            logger.info(f"The earlier {self.path(step).name} is now in {aside}")

    def _prune(self, new: Manifest, limit: int | None, best: int | None) -> None:
        older = {}
        for step, path in checkpoints_in(self.folder).items():
            if step < new.step and self._is_own(step):
                older[step] = manifest_of(path) or Manifest(step=step)
        for step in surplus(new, older, limit, best, self._damaged_steps):
            self._retire(step)

    def _retire(self, step: int) -> None:
        """Moves a checkpoint away in one go, so that a half-deleted one never looks complete."""
        if self.path(step).exists():
            self.path(step).rename(self._scratch / f"retired-{step}")


def surplus(
    new: Manifest, older: dict[int, Manifest], limit: int | None, best: int | None, damaged: set[int]
) -> list[int]:
    """The steps of the checkpoints that can go, now that there is a new one.

    Args:
        new: The new checkpoint's manifest.
        older: Those of the run's earlier checkpoints, by step, newest first.
        limit: How many to keep, not counting an interim one. None keeps all.
        best: The step of the checkpoint that is always kept.
        damaged: The steps that are known to be damaged.
    """
    going = [step for step, manifest in older.items() if manifest.is_interim and step != best]
    if limit and limit > 0:
        places = limit if new.is_interim else limit - 1
        # The best one is always kept, and intact ones are kept before damaged ones.
        if best in older:
            places = max(places, 1)
        regular = [step for step in older if step not in going]
        ranked = sorted(regular, key=lambda step: (step != best, step in damaged))
        going += ranked[places:]
    if not new.resumable:  # weights alone never displace the checkpoint that a restart needs
        resumable = [step for step, manifest in older.items() if manifest.resumable and step not in damaged]
        going = [step for step in going if step not in resumable[:1]]
    return going


def _mixed(checkpoint: Path) -> Finding:
    message = f"The nodes' parts of {checkpoint.name} were not saved together: some come from another run."
    fix = "use the machines that trained last, at the same node ranks, or pass --overwrite to start afresh."
    return Finding("checkpoint-mismatch", message, fix)
