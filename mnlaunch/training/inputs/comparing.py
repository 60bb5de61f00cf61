"""Fingerprints inputs on every rank, and stops them all if the fingerprints differ."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path

from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.artifacts.inputs import ROWS, Inputs, RunInput
from mnlaunch.cluster.names import host_label
from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.training.inputs.hashing import Hashing
from mnlaunch.training.mesh import Mesh

_THREADS = 8
_SHOWN = 5  # findings, versions of an input in a finding, and places in a line


def compare_samples(paths: dict[str, Path], mesh: Mesh) -> None:
    """A collective that stops every rank at once if the nodes' files differ in their sizes or their samples."""
    _compare_nodes(*_samples_by_node(paths, mesh))


def fingerprint_files(paths: dict[str, Path], mesh: Mesh) -> Inputs:
    """A collective that returns the full fingerprints of this node's files, if all nodes have the same."""
    hosts, sampled = _samples_by_node(paths, mesh)
    hashes_by_node = Hashing(paths, mesh).result()
    by_node = []
    for samples, hashes in zip(sampled, hashes_by_node, strict=True):
        complete = {}
        for name, found in samples.items():
            if name in hashes:
                complete[name] = RunInput(found.label, replace(found.fingerprint, whole=hashes[name]))
        by_node.append(complete)
    _compare_nodes(hosts, by_node)
    return by_node[mesh.node]


def _samples_by_node(paths: dict[str, Path], mesh: Mesh) -> tuple[list[str], list[Inputs]]:
    """Each node's host, and the samples of its files. A node's ranks each read a share of them."""
    layout = mesh.layout
    own_names = sorted(paths)[mesh.node_ranks.index(mesh.rank) :: len(mesh.node_ranks)]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = list(pool.map(lambda name: _sample(paths[name]), own_names))
    own = {name: result for name, result in zip(own_names, results, strict=True) if result}

    hosts, by_rank = _gather(own, mesh)
    by_node: list[Inputs] = [{} for _ in range(layout.nodes)]
    for rank, found in enumerate(by_rank):
        by_node[layout.node_of(rank)] |= found
    return [hosts[layout.ranks_of(node).start] for node in range(layout.nodes)], by_node


def _compare_nodes(hosts: list[str], by_node: list[Inputs]) -> None:
    fix = "copy the right file to every node, or put it on storage that they share."
    _compare(by_node, hosts, "node", lambda _name: fix)


def compare_between_ranks(own: Inputs, mesh: Mesh) -> None:
    """A collective for what each rank has loaded or parsed itself."""

    def fix_for(name: str) -> str:
        if name.startswith(ROWS):
            return "give every node the same data and tokenizer, and a seed to each shuffle or split in a script."
        return "start every node with the same options and files."

    hosts, by_rank = _gather(own, mesh)
    _compare(by_rank, hosts, "rank", fix_for)


def _sample(path: Path) -> RunInput | None:
    if not os.path.isfile(path):
        return None
    try:
        status = path.stat()
        fingerprint = _cached_sample(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return None
    return RunInput(str(path), fingerprint)


@lru_cache(maxsize=1 << 16)
def _cached_sample(path: Path, *_version: int) -> Fingerprint:
    """Files are compared before the model loads, and again when training starts. `_version` changes with the file."""
    return Fingerprint.of_file(path, whole=False)


def _gather(own: Inputs, mesh: Mesh) -> tuple[list[str], list[Inputs]]:
    """Each rank's host, and each rank's inputs."""
    as_json = {name: [found.label, asdict(found.fingerprint)] for name, found in own.items()}
    hosts = []
    by_rank = []
    for host, found in mesh.gather([host_label(os.environ), as_json]):
        hosts.append(host)
        by_rank.append({name: RunInput(label, Fingerprint(**fields)) for name, (label, fields) in found.items()})
    return hosts, by_rank


def _compare(views: list[Inputs], hosts: list[str], unit: str, fix_for: Callable[[str], str]) -> None:
    """Raises a finding for each input that is not the same in all `views`, of which each "node" or "rank" has one."""
    first_seen: Inputs = {}
    for view in views:
        for name, found in view.items():
            first_seen.setdefault(name, found)

    findings = []
    for name, first in first_seen.items():
        if all(name in view and view[name].fingerprint.matches(first.fingerprint) for view in views):
            continue
        holders: dict[str, list[int]] = {}
        for index, view in enumerate(views):
            holders.setdefault(_summary(name, view), []).append(index)
        lines = []
        involved: dict[str, None] = {}  # hosts, in order
        for summary, indices in holders.items():
            places = [f"{unit} {index} ({hosts[index]})" for index in indices]
            lines.append(f"{listed(places, _SHOWN)}: {summary}")
            involved |= dict.fromkeys(hosts[index] for index in indices[:_SHOWN])
        message = "\n  ".join([f"{first.label} is not the same on every {unit}:", *lines[:_SHOWN]])
        file = first.label if unit == "node" else None
        findings.append(
            Finding("input-mismatch", message, fix_for(name), nodes=tuple(involved)[: 2 * _SHOWN], file=file)
        )
    if findings:
        raise Failure(*findings[:_SHOWN])


def _summary(name: str, view: Inputs) -> str:
    if name not in view:
        return "missing or unreadable"
    found = view[name].fingerprint
    unit = "rows" if name.startswith(ROWS) else "bytes"
    return f"{found.size:,} {unit}, checksum {found.whole or found.sample}"
