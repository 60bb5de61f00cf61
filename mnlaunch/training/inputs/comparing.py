"""Fingerprints inputs on every rank, and stops them all if the fingerprints differ."""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from mnlaunch.artifacts.fingerprints import Fingerprint, affordable
from mnlaunch.cluster.names import host_label
from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.training.mesh import Mesh

ROWS = "rows/"  # what the name of each column of the training rows starts with

_THREADS = 8
_SHOWN = 5  # findings, versions of an input in a finding, and places in a line


@dataclass(frozen=True)
class RunInput:
    """One file or value that a run depends on. `label` is for messages: a file's path, or words."""

    label: str
    fingerprint: Fingerprint

    @classmethod
    def of_value(cls, label: str, value: object) -> "RunInput":
        return cls(label, Fingerprint.of_bytes(json.dumps(value, sort_keys=True).encode()))


Inputs = dict[str, RunInput]  # by a name that is the same on every node, such as model/config.json


def fingerprint_files(paths: dict[str, Path], mesh: Mesh) -> Inputs:
    """A collective that returns the fingerprints of this node's files, if all nodes have the same.

    A node's ranks each read a share of its files.
    """
    sizes = {name: path.stat().st_size for name, path in paths.items() if os.path.isfile(path)}
    read_in_full = _affordable_of_each_kind(sizes)
    ranks_per_node = mesh.layout.procs_per_node
    by_size = sorted(sizes, key=lambda name: (sizes[name], name))
    own_names = by_size[mesh.rank % ranks_per_node :: ranks_per_node]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = list(pool.map(lambda name: _read(paths[name], name in read_in_full), own_names))
    own = {name: result for name, result in zip(own_names, results, strict=True) if result}

    hosts, by_rank = _gather(own, mesh)
    by_node: list[Inputs] = [{} for _ in range(mesh.layout.nodes)]
    for rank, found in enumerate(by_rank):
        by_node[rank // ranks_per_node] |= found
    fix = "copy the right file to every node, or put it on storage that they share."
    _compare(by_node, hosts[::ranks_per_node], "node", lambda _name: fix)
    return by_node[mesh.node]


def compare_between_ranks(own: Inputs, mesh: Mesh) -> None:
    """A collective for what each rank has loaded or parsed itself."""

    def fix_for(name: str) -> str:
        if name.startswith(ROWS):
            return "give every node the same data and tokenizer, and a seed to each shuffle or split in a script."
        return "start every node with the same options and files."

    hosts, by_rank = _gather(own, mesh)
    _compare(by_rank, hosts, "rank", fix_for)


def _affordable_of_each_kind(sizes: dict[str, int]) -> set[str]:
    """The files to read in full. The model, the tokenizer and the data each have a budget, and the rest is sampled."""
    chosen: set[str] = set()
    for kind in {name.partition("/")[0] for name in sizes}:
        chosen.update(affordable({name: size for name, size in sizes.items() if name.startswith(kind)}))
    return chosen


def _read(path: Path, in_full: bool) -> RunInput | None:
    try:
        status = path.stat()
        fingerprint = _cached_fingerprint(path, in_full, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return None
    return RunInput(str(path), fingerprint)


@lru_cache(maxsize=1 << 16)
def _cached_fingerprint(path: Path, in_full: bool, *_version: int) -> Fingerprint:
    """Files are compared before the model loads, and again when training starts. `_version` changes with the file."""
    return Fingerprint.of_file(path, in_full)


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
