"""This node's GPUs, found through NVML and without importing torch."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mnlaunch.findings import Failure, Finding

DRIVER_SECONDS = 60  # without persistence mode, waking eight GPUs takes a good part of this
NVML_SCRIPT = (sys.executable, "-P", str(Path(__file__).with_name("nvml.py")))

_DRIVER_FOLDER = Path("/proc/driver/nvidia/gpus")
_DEVICE_FOLDER = Path("/dev")
_SEVERAL_MIG_SINCE = 570  # the driver's major version


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance, as NVML describes it."""

    uuid: str
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    driver: str = ""
    parent: str = ""  # of a MIG instance, the UUID of its GPU
    fault: str = ""  # why the driver could not describe it
    # Its health. A fact that the driver does not give keeps its default.
    ecc_errors: int = 0  # uncorrectable ones, since the driver was loaded
    remap_pending: bool = False
    remap_failed: bool = False
    nvlinks: int | None = None  # that are up
    slowed_by: str = ""
    xid: int = 0  # the latest event, while it is watched


def visible_gpu_count(environ: Mapping[str, str]) -> int:
    """How many ranks the node runs by default. NCCL does not support MIG, so its instances count as one."""
    gpus = visible_gpus(environ)
    return 1 if any(gpu.parent for gpu in gpus) else len(gpus)


def visible_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    """The devices that CUDA would number 0, 1, ... One that CUDA_VISIBLE_DEVICES names twice is listed twice."""
    wanted = environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is not None and wanted.strip() in ("", "-1"):
        return []
    devices, fault = _ask_driver(environ)
    chosen = select(devices, wanted)
    fault = fault or ("" if chosen else _why_none(devices, wanted))
    if not fault:
        return chosen
    # Placeholders that carry the fault. With no GPUs at all, `device: auto` would train on the CPU.
    count = len(wanted.split(",")) if wanted else len(list(_DRIVER_FOLDER.glob("*")))
    return [Gpu(f"unknown-{index}", "GPU", fault=fault) for index in range(count or 1)]


def _why_none(devices: Sequence[Gpu], wanted: str | None) -> str:
    """What is wrong with a machine on which CUDA finds no device. Empty if it simply has none."""
    if devices:
        names_a_gpu = re.match(r"\s*([0-9]|GPU-|MIG-)", wanted or "")  # any other word hides them all, on purpose
        return f"CUDA_VISIBLE_DEVICES is {wanted!r:.100}, which names none of its GPUs." if names_a_gpu else ""
    if any(_DEVICE_FOLDER.glob("nvidia[0-9]*")):
        return "It has NVIDIA GPUs, but the job was given none, or the driver's libnvidia-ml.so.1 is not found."
    if (_DEVICE_FOLDER / "kfd").exists():
        return "It has an AMD GPU, and mnlaunch trains only on NVIDIA's."
    return ""


def refuse_cpu_fallback(environ: Mapping[str, str]) -> None:
    """For a process whose torch sees no GPU: raises Failure unless the machine has none, or they were all hidden."""
    gpus = visible_gpus(environ)
    if gpus:
        message = gpus[0].fault or "This machine has GPUs, and torch cannot use them."
        fix = "repair the driver, or install torch's build for it. To use the CPU, export CUDA_VISIBLE_DEVICES=''"
        raise Failure(Finding("gpu-unavailable", message, fix))


def select(devices: Sequence[Gpu], wanted: str | None) -> list[Gpu]:
    """The devices that a process sees if CUDA_VISIBLE_DEVICES is `wanted`, which is None if it is not set."""
    chosen = list(devices) if wanted is None else _named_in(wanted, devices)
    instance = next((gpu for gpu in chosen if gpu.parent), None)
    if instance and int(instance.driver.partition(".")[0]) < _SEVERAL_MIG_SINCE:
        return [instance]  # older drivers show a process one instance, and nothing beside it
    return chosen


def _named_in(wanted: str, devices: Sequence[Gpu]) -> list[Gpu]:
    """CUDA's reading of the list: indices, or unique starts of UUIDs, up to the first invalid entry."""
    # A GPU that is split with MIG stands for its first instance.
    physical: dict[str, Gpu] = {}
    for device in devices:
        physical.setdefault(device.parent or device.uuid, device)
    by_index = list(physical.values())
    by_uuid = physical | {device.uuid: device for device in devices}

    chosen = []
    for entry in map(str.strip, wanted.split(",")):
        if re.fullmatch(r"[0-9]{1,6}", entry):
            index = int(entry)
            matches = by_index[index : index + 1]
        else:
            matches = [gpu for uuid, gpu in by_uuid.items() if len(entry) > len("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def _ask_driver(environ: Mapping[str, str]) -> tuple[list[Gpu], str]:
    """The devices in PCI order, or what is wrong with the driver. A machine without a driver has neither."""
    process = subprocess.Popen(
        NVML_SCRIPT, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = process.communicate(timeout=DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait: a process that is stuck in the kernel outlives SIGKILL
        return [], f"The NVIDIA driver did not answer in {DRIVER_SECONDS} s."
    last_line = output.strip().rpartition(b"\n")[2]
    if not last_line.startswith(b"{"):
        return [], f"Asking the NVIDIA driver for its GPUs crashed, with status {process.returncode}."
    answer = json.loads(last_line)
    return [Gpu(**device) for device in answer.get("devices", ())], answer.get("fault", "")
