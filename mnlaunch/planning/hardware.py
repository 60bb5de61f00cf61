"""What the plan takes the machines to be: given by flags, measured by preflight, or assumed."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.procs import Procs, least_host_memory, most, simplest
from mnlaunch.job.text import read_text
from mnlaunch.planning.gpus import MODELS, GpuModel, likely_model, model_named

GIB = 1 << 30
USABLE = 0.9  # the rest is for the CUDA context, NCCL's buffers and the allocator's fragments

_AMOUNT = r"(?P<amount>\d{1,9}(?:\.\d{1,9})?)"
_BINARY_PREFIXES = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_DECIMAL_PREFIXES = {"m": 1e6, "g": 1e9, "t": 1e12}
_MOST_BARE_GIB = 1 << 14


@dataclass(frozen=True)
class Hardware:
    """The machines that a plan is for.

    Rates are per second, as training sustains them.

    Attributes:
        cuda: Whether the devices are GPUs.
        device_bytes: The memory of one device.
        host_bytes: The memory of one node, if it is known.
        network: The bytes that one node can send.
        local: The bytes that pass between two ranks of a node.
        flops: The operations of one device.
        half_speed_tokens: A forward pass of this many tokens runs at half of `flops`.
        memory_rate: The bytes that pass through an optimizer step or a norm.
        latency: The seconds of one step of a ring.
        overlap: The share of the compute that DP traffic can hide behind.
        hook: The seconds lost when ZeRO-3 fetches and releases one tensor.
        gpu: The model of GPU whose rates these are. Empty on CPUs.
    """

    cuda: bool
    device_bytes: float
    host_bytes: float | None
    network: float
    local: float
    flops: float
    half_speed_tokens: float
    memory_rate: float
    latency: float
    overlap: float
    hook: float
    gpu: str = ""

    @property
    def usable_bytes(self) -> float:
        """The device memory that a layout may plan to use."""
        return self.device_bytes * USABLE


_H100 = MODELS["H100"]
# The usual GPU, on 100 Gbit/s.
GPU = Hardware(
    cuda=True,
    device_bytes=_H100.gib * GIB,
    host_bytes=None,
    network=12.5e9,
    local=_H100.link,
    flops=_H100.flops,
    half_speed_tokens=500,
    memory_rate=_H100.memory_rate,
    latency=10e-6,
    overlap=0.6,
    hook=100e-6,
    gpu=_H100.name,
)
# One core, with gloo. gloo moves bytes with the cores that compute, so nothing overlaps.
CPU = Hardware(
    cuda=False,
    device_bytes=4 * GIB,
    host_bytes=None,
    network=1.25e9,
    local=1.25e9,
    flops=60e9,
    half_speed_tokens=32,
    memory_rate=8e9,
    latency=500e-6,
    overlap=0.0,
    hook=700e-6,
)


@dataclass(frozen=True)
class Measured:
    """What a preflight report, a flag or this machine says about the cluster. None where it has no figure."""

    nodes: int | None = None
    procs_per_node: Procs | None = None
    cuda: bool | None = None
    device_bytes: float | None = None
    host_bytes: float | None = None
    network: float | None = None
    local: float | None = None
    gpu: GpuModel | None = None


def read_report(path: Path) -> Measured:
    """Reads the output of `mnlaunch preflight --json`. Raises UsageError for any other file."""
    try:
        return measured_in(json.loads(read_text(path)))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        message = "It is not a preflight report that this version can read."
        fix = "make one with `mnlaunch preflight JOB --json > report.json`."
        raise UsageError(Finding("file-unreadable", message, fix, file=str(path))) from None


def measured_in(report: dict[str, Any]) -> Measured:
    """The figures in a preflight report, given as plain data."""
    if report["format"] != 1:
        raise ValueError("another format")
    layout = report["layout"]
    node_count = int(layout["nodes"])
    if not 1 <= node_count <= 65536:
        raise ValueError("an impossible size")
    stated = layout["procs_per_node"]
    counts = [int(count) for count in stated] if isinstance(stated, list | tuple) else [int(stated)] * node_count
    if len(counts) != node_count or not all(1 <= count <= 256 for count in counts):
        raise ValueError("an impossible size")
    procs_per_node = simplest(counts)

    nodes = report["nodes"]
    host_bytes = _least(nodes, "memory_bytes")
    if host_bytes and isinstance(procs_per_node, tuple):
        host_bytes = least_host_memory([int(node["memory_bytes"]) for node in nodes], procs_per_node)
    bus = report.get("bus_bytes_per_s") or {}
    network = None
    local = None
    if node_count == 1:
        local = _least([bus], "world")
    else:
        # A ring over all ranks leaves each node once, so its bus bandwidth is that of the way out of a node.
        network = _least([bus], "world") or _least(nodes, "tcp_bytes_per_s")
        if all(count % int(layout["tp"]) == 0 for count in counts):  # the TP groups stay inside the nodes
            local = _least([bus], "tp")
    return Measured(
        nodes=node_count,
        procs_per_node=procs_per_node,
        cuda=all(node["device"] == "cuda" for node in nodes) if nodes else None,
        device_bytes=_least(nodes, "device_bytes"),
        host_bytes=host_bytes,
        network=network,
        local=local,
        gpu=slowest_gpu([name for node in nodes for name in node.get("gpus") or ()]),
    )


def slowest_gpu(names: list[str]) -> GpuModel | None:
    """The slowest of the known models among GPUs with these names. The others wait for it."""
    known = [model for model in map(model_named, names) if model]
    return min(known, key=lambda model: model.flops, default=None)


def _least(records: list[dict[str, Any]], key: str) -> float | None:
    """The smallest sensible figure that the records have under this key."""
    values = [float(record[key]) for record in records if record.get(key) is not None]
    return min((value for value in values if 1 <= value < math.inf), default=None)


def hardware_of(cuda: bool, procs_per_node: Procs, facts: Measured) -> Hardware:
    """The usual GPU or CPU cluster, with each figure that `facts` has in place of the usual one."""
    usual = CPU
    if cuda:
        gpu = facts.gpu or likely_model((facts.device_bytes or GPU.device_bytes) / GIB)
        usual = replace(
            GPU, gpu=gpu.name, device_bytes=gpu.gib * GIB, flops=gpu.flops, memory_rate=gpu.memory_rate, local=gpu.link
        )
    device_bytes = facts.device_bytes
    if not device_bytes and not cuda and facts.host_bytes:  # a CPU rank's device is its share of the host's memory
        device_bytes = facts.host_bytes / most(procs_per_node)
    return replace(
        usual,
        device_bytes=device_bytes or usual.device_bytes,
        host_bytes=facts.host_bytes,
        network=facts.network or usual.network,
        local=facts.local or usual.local,
    )


def parse_gpu(text: str, flag: str) -> Measured:
    """The model that the value of `flag` names, and its memory if that is a part of the name, as in A100-40GB."""
    model = model_named(text)
    if model is None:
        raise _invalid(flag, text, f"name the nearest of {', '.join(MODELS)}, and set --device-memory.")
    memory = re.search(r"\b([1-9]\d{1,2}) ?Gi?B?\b", text, re.ASCII | re.IGNORECASE)
    return Measured(gpu=model, device_bytes=int(memory[1]) * GIB if memory else None)


def parse_memory(text: str, flag: str) -> float:
    """The bytes that the value of `flag` stands for.

    Memory is sold in powers of two, so 80GB is 80 GiB, as it is to Slurm. A bare number counts GiB.
    """
    invalid = _invalid(flag, text, "write a size like 80GB or 40960MiB.")
    found = re.fullmatch(rf"{_AMOUNT} *(?:(?P<prefix>[mgt])(?:i?b?))?", text.strip().lower(), re.ASCII)
    if not found:
        raise invalid
    amount = float(found["amount"])
    is_in_another_unit = not found["prefix"] and amount > _MOST_BARE_GIB
    if not amount or is_in_another_unit:
        raise invalid
    return amount * _BINARY_PREFIXES[found["prefix"] or "g"]


def parse_bandwidth(text: str, flag: str) -> float:
    """The bytes a second that the value of `flag` stands for. `Gbit`, `Gb` and `Gbps` count bits; `GB` counts bytes."""
    pattern = rf"{_AMOUNT} *(?P<prefix>[MGTmgt])(?P<unit>[Bb]its?|b|B)(?:/s|ps)?"
    found = re.fullmatch(pattern, text.strip(), re.ASCII)
    if not found or not float(found["amount"]):
        raise _invalid(flag, text, "write a rate with its unit, like 100Gbit or 12.5GB.")
    rate = float(found["amount"]) * _DECIMAL_PREFIXES[found["prefix"].lower()]
    return rate if found["unit"] == "B" else rate / 8


def _invalid(flag: str, text: str, fix: str) -> UsageError:
    return UsageError(Finding("invalid-value", f"{flag} is {text!r:.80}.", fix, file="command line"))
