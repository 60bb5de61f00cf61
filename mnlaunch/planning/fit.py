"""What a job will need, said before it is started or queued: memory on devices and hosts, and room for its files."""

import psutil

from mnlaunch.families.adapter import with_adapter_options
from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import find_config, read_config
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.planning import memory
from mnlaunch.planning.hardware import GIB, USABLE, Hardware, Measured, hardware_of
from mnlaunch.planning.lengths import noted_lengths
from mnlaunch.planning.search import estimates
from mnlaunch.planning.setup import TrainingSetup


def setup_at_hand(job: Job, layout: Layout, cuda: bool) -> TrainingSetup | None:
    """None when the model's config.json is not at hand, or describes a model whose size would be a guess."""
    try:
        model = shape_of(read_config(find_config(job, download=False)))
        job_with_adapter = with_adapter_options(job)
    except Failure:
        return None
    return TrainingSetup(job_with_adapter, layout, model, cuda, noted_lengths(job))


def checkpoint_bytes(job: Job) -> float:
    """The size of one of the job's checkpoints, or 0 if it is not known. It hardly depends on the layout."""
    setup = setup_at_hand(job, Layout(1, 1), cuda=True)
    return memory.checkpoint_bytes(setup) if setup else 0


def fit_findings(
    job: Job, layout: Layout, device_bytes: int | None, host_bytes: int | None = None, on_cpus: bool = False
) -> list[Finding]:
    """A warning if the layout is estimated not to fit. There is none for a job whose size would be a guess.

    Args:
        job: The job.
        layout: Its layout.
        device_bytes: The memory of the smallest GPU, if it is known.
        host_bytes: The memory of the smallest host, if it is known.
        on_cpus: Whether the ranks will run on CPUs, although the job does not say so.
    """
    cuda = job.cluster.device != "cpu" and not on_cpus
    setup = setup_at_hand(job, layout, cuda)
    if setup is None or layout.tp > setup.model.max_tp:
        return []
    if setup.quantized and layout.tp == 1:  # ZeRO-3 shards some formats, and not others
        return []
    if not cuda and not device_bytes and not host_bytes:
        host_bytes = psutil.virtual_memory().total
    hardware = hardware_of(cuda, layout.procs_per_node, Measured(device_bytes=device_bytes, host_bytes=host_bytes))

    shortages = [_device_shortage(setup, hardware, assumed=not device_bytes), _host_shortage(setup, host_bytes)]
    if any(shortages):
        best = estimates(setup, hardware)[0]
        advice = f"recommends {best.choice}" if best.fits else "says how many nodes it takes"
        message = "\n".join(filter(None, shortages))
        return [job.finding("does-not-fit", "parallel", message, f"`mnlaunch plan` {advice}.", "warning")]
    if cuda and (setup.offload != "none" or setup.offloads_activations) and not host_bytes:
        message = f"With offload, a node needs about {memory.host_memory(setup) / GIB:.0f} GiB of host memory."
        fix = "check that the nodes have it, as with `sinfo -o '%P %m'`."
        return [job.finding("value-assumed", "parallel.offload", message, fix, "info")]
    return []


def _device_shortage(setup: TrainingSetup, hardware: Hardware, assumed: bool) -> str:
    """A sentence on the device's lack of memory, or nothing. `assumed` says that its size is a guess."""
    needed = memory.device_memory(setup).total
    if needed <= hardware.usable_bytes:
        return ""
    has = f"{hardware.device_bytes / GIB:.1f} GiB"
    if assumed:
        has += ", if it is an 80 GB GPU" if setup.cuda else " of this machine's memory"
    return (
        f"This layout {_verdict(needed, hardware.device_bytes)}: with sequences of {setup.length} tokens, "
        f"a rank needs about {needed / GIB:.1f} GiB, and has {has}."
    )


def _host_shortage(setup: TrainingSetup, host_bytes: int | None) -> str:
    """A sentence on the host's lack of memory, or nothing. On CPUs the host's memory is the device's."""
    needed = memory.host_memory(setup)
    if not setup.cuda or not host_bytes or needed <= USABLE * host_bytes:
        return ""
    return (
        f"This layout {_verdict(needed, host_bytes)} in host memory: "
        f"a node needs about {needed / GIB:.1f} GiB, and the job may use {host_bytes / GIB:.1f} GiB."
    )


def _verdict(needed: float, size: float) -> str:
    return "will not fit" if needed > size else "leaves too little to spare"
