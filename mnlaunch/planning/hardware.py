"""What the plan takes the machines to be: given by flags, measured by preflight, or assumed."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.text import read_text

GIB = 1 << 30
USABLE = 0.9  # the rest is for the CUDA context, NCCL's buffers and the allocator's fragments


@dataclass(frozen=True)
class Hardware:
    """Rates are per second. They only rank layouts against each other, so their ratios matter, not their sizes."""

    cuda: bool
    device_bytes: float
    host_bytes: float | None
    network: float  # bytes out of one node
    local: float  # bytes between the ranks of a node
    flops: float
    half_speed_tokens: float  # a forward pass of this many tokens runs at half of `flops`
    memory_rate: float  # bytes through an optimizer step or a norm
    latency: float  # of one step of a ring
    overlap: float  # the share of the compute that DP traffic can hide behind
    hook: float  # seconds that a pass loses when ZeRO-3 fetches and releases one tensor

    @property
    def usable_bytes(self) -> float:
        return self.device_bytes * USABLE


# An 80 GB data-centre GPU with NVLink, on 100 Gbit/s.
GPU = Hardware(True, 80 * GIB, None, 12.5e9, 200e9, 400e12, 500, 2e12, 10e-6, 0.6, 100e-6)
# One core, with gloo. gloo moves bytes with the cores that compute, so nothing overlaps.
CPU = Hardware(False, 4 * GIB, None, 1.25e9, 1.25e9, 60e9, 32, 8e9, 500e-6, 0.0, 700e-6)


@dataclass(frozen=True)
class Measured:
    """What a report of `mnlaunch preflight --json` says. None where it has no figure."""

    nodes: int | None = None
    procs_per_node: int | None = None
    cuda: bool | None = None
    device_bytes: float | None = None
    host_bytes: float | None = None
    network: float | None = None
    local: float | None = None


def read_report(path: Path) -> Measured:
    try:
        report = json.loads(read_text(path))
        if report["format"] != 1:
            raise ValueError
        layout, nodes, bus = report["layout"], report["nodes"], report.get("bus_bytes_per_s") or {}
        count, procs = int(layout["nodes"]), int(layout["procs_per_node"])
        if not (1 <= count <= 65536 and 1 <= procs <= 256):
            raise ValueError
        # A ring over all ranks leaves each node once, so its bus bandwidth is that of the way out of a node.
        network = _least([bus], "world") or _least(nodes, "tcp_bytes_per_s")
        inside = "world" if count == 1 else "tp" if procs % int(layout["tp"]) == 0 else ""
        return Measured(
            count,
            procs,
            all(node["device"] == "cuda" for node in nodes) if nodes else None,
            _least(nodes, "device_bytes"),
            _least(nodes, "memory_bytes"),
            network if count > 1 else None,
            _least([bus], inside),
        )
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        message = "It is not a preflight report that this version can read."
        fix = "make one with `mnlaunch preflight JOB --json > report.json`."
        raise UsageError(Finding("file-unreadable", message, fix, file=str(path))) from None


def _least(records: list[dict[str, Any]], key: str) -> float | None:
    values = [float(record[key]) for record in records if record.get(key) is not None]
    return min((value for value in values if 1 <= value < math.inf), default=None)


def hardware_of(cuda: bool, procs_per_node: int, facts: Measured) -> Hardware:
    """On CPUs the device is a rank's share of its host's memory."""
    base = GPU if cuda else CPU
    shared = facts.host_bytes / procs_per_node if facts.host_bytes and not cuda else None
    return replace(
        base,
        device_bytes=facts.device_bytes or shared or base.device_bytes,
        host_bytes=facts.host_bytes,
        network=facts.network or base.network,
        local=facts.local or base.local,
    )


def parse_memory(text: str, flag: str) -> float:
    """Memory is sold in powers of two, so 80GB is 80 GiB, as it is to Slurm. A bare number counts GiB."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *(?:([mgt])(?:i?b?))?", text.strip().lower(), re.ASCII)
    if not found or not float(found[1]) or (not found[2] and float(found[1]) > 1 << 14):
        raise _invalid(flag, text, "write a size like 80GB or 40960MiB.")
    return float(found[1]) * (1 << {"m": 20, "t": 40}.get(found[2], 30))


def parse_bandwidth(text: str, flag: str) -> float:
    """Bytes a second. `Gbit`, `Gb` and `Gbps` count bits; `GB` counts bytes."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *([MGTmgt])([Bb]its?|b|B)(?:/s|ps)?", text.strip(), re.ASCII)
    if not found or not float(found[1]):
        raise _invalid(flag, text, "write a rate with its unit, like 100Gbit or 12.5GB.")
    return float(found[1]) * {"m": 1e6, "g": 1e9, "t": 1e12}[found[2].lower()] / (1 if found[3] == "B" else 8)


def _invalid(flag: str, text: str, fix: str) -> UsageError:
    return UsageError(Finding("invalid-value", f"{flag} is {text!r:.80}.", fix, file="command line"))
