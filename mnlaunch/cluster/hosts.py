"""`cluster.hosts`: a list of ssh destinations, or the path of a DeepSpeed hostfile."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mnlaunch.cluster.slurm import MAX_HOSTS, expand_hostlist
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.conflicts import unequal_spares
from mnlaunch.job.procs import Procs, by_node, simplest
from mnlaunch.job.schema import Job
from mnlaunch.job.text import decode, read_bytes

# No leading dash, which ssh would read as an option, and nothing that a ProxyCommand's shell would interpret.
_DESTINATION = re.compile(r"(\w[\w.@-]{0,99}@)?(\w[\w.-]{0,252}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)", re.ASCII | re.I)
_LINE = re.compile(r"(\S+)(?:\s+slots\s*=\s*([1-9][0-9]{0,2}))?(?:\s+max[-_]slots\s*=\s*[0-9]+)?", re.I)
_INVISIBLE = re.compile("[\u200b\ufeff\x1a]")


@dataclass(frozen=True)
class Host:
    """One entry of `cluster.hosts`."""

    destination: str  # what ssh is given: a name, an address or an alias, perhaps after `user@`
    slots: int | None = None

    @property
    def name(self) -> str:
        return self.destination.rpartition("@")[2]


class _HostEntry(NamedTuple):
    """A line of a hostfile, or an item of the job's list."""

    text: str
    place: Finding  # with no message yet

    def refusal(self, message: str, fix: str) -> UsageError:
        return UsageError(replace(self.place, message=message, fix=fix))


def hosts_of(job: Job) -> list[Host]:
    """The job's hosts in rank order, checked against the rest of `cluster`."""
    if not job.cluster.hosts:
        return []
    by_name: dict[str, Host] = {}
    for entry in _entries(job):
        for host in _hosts_in(entry):
            if host.name.lower() in by_name:
                fix = "list each host once. To try several nodes on one machine, use --local."
                raise entry.refusal(f"{host.name} is listed twice.", fix)
            by_name[host.name.lower()] = host
        if len(by_name) > MAX_HOSTS:
            raise entry.refusal(f"There are more than {MAX_HOSTS:,} hosts.", "list fewer.")
    hosts = list(by_name.values())
    _require_agreement(job, hosts)
    return hosts


def _hosts_in(entry: _HostEntry) -> list[Host]:
    """An entry can stand for several hosts, as gpu-[01-04] does."""
    if match := _LINE.fullmatch(entry.text):
        destinations = expand_hostlist(match[1])
        slots = int(match[2]) if match[2] else None
        if destinations and all(map(_DESTINATION.fullmatch, destinations)):
            return [Host(destination, slots) for destination in destinations]
    fix = "write a name, an address or user@name, and perhaps slots=N. Ports and keys go in ~/.ssh/config."
    raise entry.refusal(f"{entry.text!r:.80} is not a host.", fix)


def slots_of(hosts: Sequence[Host]) -> Procs | None:
    """The ranks on each node, as the hosts' slots give them. A host without slots has as many as the others."""
    slots = [host.slots for host in hosts if host.slots]
    return simplest(slots) if slots else None


def with_hosts_listed(job: Job) -> Job:
    """The same job for a machine that does not have its hostfile."""
    hosts = hosts_of(job)
    if not hosts:
        return job
    procs = job.cluster.procs_per_node or slots_of(hosts)
    nodes = job.cluster.nodes or len(hosts)  # any others are spares
    return job.with_cluster(hosts=[host.destination for host in hosts], nodes=nodes, procs_per_node=procs)


def _entries(job: Job) -> Iterator[_HostEntry]:
    listed = job.cluster.hosts
    if isinstance(listed, list):
        for index, text in enumerate(listed):
            yield _HostEntry(text.strip(), job.finding("invalid-value", ("cluster", "hosts", index), "", ""))
        return
    try:
        path = Path(listed).expanduser()
        data = read_bytes(path)
    except (UsageError, RuntimeError):  # the latter is for an unknown ~user
        message = f"cluster.hosts is {listed!r:.200}, which is not a hostfile that can be read."
        fix = "check the path, or write the hosts as a list: [node-a, node-b]."
        raise UsageError(job.finding("file-unreadable", "cluster.hosts", message, fix)) from None
    lines = decode(data, path).split("\n")
    for number, line in enumerate(lines, 1):
        text = _INVISIBLE.sub("", line).partition("#")[0].strip()
        if text:
            yield _HostEntry(text, Finding("invalid-value", "", file=listed, line=number))


def _require_agreement(job: Job, hosts: list[Host]) -> None:
    def contradiction(key: str, message: str, fix: str) -> UsageError:
        return UsageError(job.finding("contradiction", key, message, fix))

    nodes = job.nodes_with_spares
    procs = job.cluster.procs_per_node
    if not hosts:
        raise contradiction("cluster.hosts", "The hostfile lists no host.", "add a line such as `node-a slots=8`.")
    if isinstance(procs, tuple) and len(procs) != len(hosts):
        message = f"cluster.procs_per_node lists {len(procs)} nodes, but cluster.hosts lists {len(hosts)}."
        raise contradiction("cluster.procs_per_node", message, "give one count for each host, in the same order.")
    if nodes and nodes != len(hosts):
        message = f"{job.nodes_text}, but cluster.hosts lists {len(hosts)}."
        raise contradiction("cluster.nodes", message, "remove cluster.nodes, or list that many hosts.")
    if procs:
        for host, wanted in zip(hosts, by_node(len(hosts), procs), strict=True):
            if host.slots and wanted > host.slots:
                message = f"cluster.procs_per_node gives {host.name} {wanted} ranks, but it has slots={host.slots}."
                fix = "remove cluster.procs_per_node, or raise the slots."
                raise contradiction("cluster.procs_per_node", message, fix)
    elif isinstance(slots_of(hosts), tuple):
        if job.supervise.survives_a_node:
            raise UsageError(unequal_spares(job))
        for host in hosts:
            if not host.slots:
                message = f"The hosts have different numbers of slots, and {host.name} has none."
                raise contradiction("cluster.hosts", message, f"write `{host.destination} slots=N`.")
