"""What NVML's facts say of a GPU's health, before a run and during it."""

import asyncio
import contextlib
import json
import subprocess
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mnlaunch.cluster.gpus import NVML_SCRIPT, Gpu, visible_gpus
from mnlaunch.findings import Finding
from mnlaunch.runtime.blocking import bounded

REPAIR = "exclude the node, and have its GPU reset (`nvidia-smi --gpu-reset`) or replaced."

# From NVIDIA's catalogue of Xids. These are the hardware's or the driver's; a program's own bug gives 13, 31, 43 or 45.
_FATAL_XIDS = {
    48: "an uncorrectable ECC error",
    62: "an internal controller has halted",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its GSP does not answer",
    120: "its GSP has failed",
    140: "an ECC error that it could not recover from",
}
_PROGRAM_XIDS = (13, 31, 43, 45)


class _Symptom(NamedTuple):
    """Something wrong with one GPU."""

    text: str
    is_fatal: bool


def symptoms_of(gpus: Sequence[Gpu], peers: Sequence[Gpu]) -> list[Finding]:
    """A finding for each symptom of one node's GPUs.

    Args:
        peers: The GPUs to compare them with. Models differ in how many NVLinks they have, so each GPU is held against
            the best of its model.
    """
    findings = []
    for index, gpu in enumerate(gpus):
        usual_nvlinks = max((peer.nvlinks or 0 for peer in peers if peer.name == gpu.name), default=0)
        for symptom in _symptoms(gpu, usual_nvlinks):
            message = f"GPU {index} ({gpu.uuid}) {symptom.text}."
            if symptom.is_fatal:
                findings.append(Finding("gpu-unhealthy", message, REPAIR))
            else:
                fix = "tell the cluster's operators, and exclude the node if the run suffers."
                findings.append(Finding("gpu-unhealthy", message, fix, "warning"))
    return findings


def _symptoms(gpu: Gpu, usual_nvlinks: int) -> Iterator[_Symptom]:
    if gpu.xid in _FATAL_XIDS:
        yield _Symptom(f"reported Xid {gpu.xid}: {_FATAL_XIDS[gpu.xid]}", is_fatal=True)
    elif gpu.xid and gpu.xid not in _PROGRAM_XIDS:
        yield _Symptom(f"reported Xid {gpu.xid}", is_fatal=False)
    if gpu.remap_failed:
        yield _Symptom("has a bad row of memory, and no spare one for it", is_fatal=True)
    elif gpu.remap_pending:
        yield _Symptom("has a bad row of memory, which only a reset remaps", is_fatal=True)
    if gpu.ecc_errors:
        text = f"has had uncorrectable ECC errors ({gpu.ecc_errors}) since its driver was loaded"
        yield _Symptom(text, is_fatal=False)
    if gpu.nvlinks is not None and gpu.nvlinks < usual_nvlinks:
        yield _Symptom(f"has {gpu.nvlinks} of {usual_nvlinks} NVLinks up", is_fatal=False)
    if gpu.slowed_by:
        yield _Symptom(f"is slowed down by {gpu.slowed_by}", is_fatal=False)


async def watch(environ: Mapping[str, str], procs: int) -> AsyncGenerator[Finding, None]:
    """Yield each new symptom of the GPUs of this node's `procs` ranks, once. It ends if they cannot be watched."""
    visible = await bounded(partial(visible_gpus, environ), None, list[Gpu]())
    before = visible[:procs]
    gpus = {gpu.uuid: gpu for gpu in before}
    reported = set(symptoms_of(before, before))
    if not gpus:
        return
    # Popen, since asyncio would wait for a process that is stuck in the driver.
    process = subprocess.Popen(
        [*NVML_SCRIPT, *gpus], env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    lines = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    try:
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), process.stdout)
        with contextlib.closing(pipe):
            async for line in lines:
                news = json.loads(line) if line.startswith(b"{") else {}
                if news.get("uuid") in gpus:
                    gpus[news["uuid"]] = replace(gpus[news["uuid"]], **news)
                for finding in symptoms_of(list(gpus.values()), before):
                    if finding not in reported:
                        reported.add(finding)
                        yield finding
    finally:
        process.kill()
