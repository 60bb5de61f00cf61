"""Hashes the nodes' files in the background, with each file read once for each storage."""

import os
import queue
import threading
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

from mnlaunch.artifacts.fingerprints import THREADS, joined, piece_hash, piece_starts
from mnlaunch.artifacts.known_hashes import FileVersion
from mnlaunch.data.cache import Cache
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.mesh import Mesh

# The pieces that this process has begun to hash, by `_piece_name`. A later `Hashing` of the same files takes them over.
_begun: dict[str, Future[str]] = {}


class Hashing:
    """The hashing of some files on all nodes. Making one is a collective, which returns as soon as the work has begun.

    Nodes that give a file the same identity have it on shared storage. Unless one of them knows its hash already, the
    ranks of those nodes share out its pieces.

    Args:
        paths: This node's files, by names such as model/config.json.
        mesh: All its ranks take part.
    """

    def __init__(self, paths: dict[str, Path], mesh: Mesh) -> None:
        self._mesh = mesh
        self._memory = Cache.default().hashes
        self._is_first_on_node = mesh.rank == mesh.node_ranks.start
        self._files_by_node: list[dict[str, FileVersion]] = []
        self._known: dict[str, str] = {}  # the hashes that need no reading, by identity
        self._gather_files(paths)

        self._own_pieces: dict[str, FileVersion] = {}
        work: queue.SimpleQueue[tuple[Path, int, Future[str]]] = queue.SimpleQueue()
        for file, start in self._deal_pieces():
            name = _piece_name(file, start)
            self._own_pieces[name] = file
            if name not in _begun:
                _begun[name] = Future()
                work.put((Path(file.path), start, _begun[name]))
        # Python would wait for an executor's threads at exit, and so hold up the error of a start that fails.
        for _ in range(min(THREADS, work.qsize())):
            threading.Thread(target=_hash_pieces, args=(work,), daemon=True).start()

    def _gather_files(self, paths: dict[str, Path]) -> None:
        """The first rank of each node tells the others which files the node has, and which hashes it remembers."""
        own = {}
        if self._is_first_on_node:
            for name, path in paths.items():
                if os.path.isfile(path):
                    file = FileVersion.of(path)
                    own[name] = [asdict(file), self._memory.of_file(file)]
        layout = self._mesh.layout
        by_rank = self._mesh.gather(own)
        for node in range(layout.nodes):
            told = by_rank[layout.ranks_of(node).start]
            files = {}
            for name, (fields, remembered) in told.items():
                files[name] = FileVersion(**fields)
                if remembered:
                    self._known[files[name].identity] = remembered
            self._files_by_node.append(files)

    def _deal_pieces(self) -> list[tuple[FileVersion, int]]:
        """This rank's pieces, each as its file and its offset."""
        holders: dict[str, list[int]] = defaultdict(list)  # the nodes that have each file that must be read
        first_seen: dict[str, tuple[str, int]] = {}  # its name and size
        for node, files in enumerate(self._files_by_node):
            for name, file in sorted(files.items()):
                if file.identity not in self._known:
                    holders[file.identity].append(node)
                    first_seen.setdefault(file.identity, (name, file.size))

        own = []
        own_files = {file.identity: file for file in self._files_by_node[self._mesh.node].values()}
        dealt: Counter[object] = Counter()
        for identity, nodes in holders.items():
            name, size = first_seen[identity]
            # The model's pieces are dealt apart from the others, so that each stays with the rank that has begun it.
            deck = (tuple(nodes), name.partition("/")[0])
            for start in piece_starts(size):
                # Each node gets a piece before any gets a second, since a node's link is what limits its reading.
                round_number, place = divmod(dealt[deck], len(nodes))
                dealt[deck] += 1
                readers = self._mesh.layout.ranks_of(nodes[place])
                reader = readers[round_number % len(readers)]
                if reader == self._mesh.rank:
                    own.append((own_files[identity], start))
        return own

    def result(self) -> list[dict[str, str]]:
        """A collective that waits for the hashes. It returns each node's, by the files' names."""
        own_hashes = {}
        own_faults = []
        for name, file in self._own_pieces.items():
            try:
                own_hashes[name] = _begun.pop(name).result()
            except OSError as problem:
                message = f"Cannot read it: {problem.strerror}."
                own_faults.append(Finding("file-unreadable", message, "restore the file.", file=file.path).to_dict())

        pieces: dict[str, str] = {}
        for hashes, faults in self._mesh.gather([own_hashes, own_faults[:1]]):
            if faults:
                raise Failure(Finding.from_dict(faults[0]))
            pieces |= hashes

        by_node = []
        for files in self._files_by_node:
            by_node.append({name: self._hash_of(file, pieces) for name, file in files.items()})
        if self._is_first_on_node:
            for name, file in self._files_by_node[self._mesh.node].items():
                if self._memory.of_file(file) is None:
                    self._memory.remember(file, by_node[self._mesh.node][name])
        self._mesh.barrier()  # the other ranks may look for those notes next
        return by_node

    def _hash_of(self, file: FileVersion, pieces: dict[str, str]) -> str:
        if file.identity in self._known:
            return self._known[file.identity]
        return joined([pieces[_piece_name(file, start)] for start in piece_starts(file.size)])


def _piece_name(file: FileVersion, start: int) -> str:
    return f"{file.identity}+{start}"


def _hash_pieces(work: "queue.SimpleQueue[tuple[Path, int, Future[str]]]") -> None:
    while True:
        try:
            path, start, result = work.get_nowait()
        except queue.Empty:
            return
        try:
            result.set_result(piece_hash(path, start))
        except Exception as problem:
            result.set_exception(problem)
