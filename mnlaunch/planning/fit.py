"""Warns, before a job is started or queued, that its layout will not fit."""

import psutil

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.planning.hardware import GIB, Measured, hardware_of
from mnlaunch.planning.model import model_from
from mnlaunch.planning.search import estimate, estimates
from mnlaunch.planning.setup import Setup
from mnlaunch.planning.source import find_config, read_config


def fit_findings(job: Job, layout: Layout, device_bytes: int | None) -> list[Finding]:
    """Silent when the model's config.json is not at hand, or describes a model whose size would be a guess."""
    try:
        model = model_from(*read_config(find_config(job, download=False)))
    except Failure:
        return []
    cuda = job.cluster.device != "cpu"
    setup = Setup(job, layout, model, cuda)
    if setup.quantized or layout.tp > setup.max_tp:
        return []
    host_bytes = None if cuda or device_bytes else psutil.virtual_memory().total
    hardware = hardware_of(cuda, layout.procs_per_node, Measured(device_bytes=device_bytes, host_bytes=host_bytes))
    needed = estimate(setup, hardware).memory.total
    if needed <= hardware.usable_bytes:
        return []
    size = f"{hardware.device_bytes / GIB:.1f} GiB"
    has = size if device_bytes else f"{size}, if it is an 80 GB GPU" if cuda else f"{size} of this machine's memory"
    verdict = "will not fit" if needed > hardware.device_bytes else "leaves too little to spare"
    message = (
        f"This layout {verdict}: with sequences of {setup.length} tokens, "
        f"a rank needs about {needed / GIB:.1f} GiB, and has {has}."
    )
    best = estimates(setup, hardware)[0]
    fix = f"`mnlaunch plan` recommends {best.choice}." if best.fits else "`mnlaunch plan` says how many nodes it takes."
    return [job.finding("does-not-fit", "parallel", message, fix, "warning")]
