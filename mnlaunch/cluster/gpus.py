"""This node's GPUs, found without importing torch."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

DRIVER_FOLDER = Path("/proc/driver/nvidia/gpus")

_QUERY = ("--query-gpu=uuid,memory.total,memory.used,driver_version,name", "--format=csv,noheader,nounits")
_LISTED = re.compile(r"^\s*(?:GPU \d+:|MIG (?P<profile>\S+)).*\(UUID: (?P<uuid>[^)]+)\)", re.M)


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    driver: str = ""


def visible_gpu_count(environ: Mapping[str, str]) -> int:
    return len(visible_gpus(environ))


def visible_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    """The devices that CUDA would number 0, 1, ... One that CUDA_VISIBLE_DEVICES names twice is listed twice."""
    wanted = environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is not None and wanted.strip() in ("", "-1"):
        return []
    if not (program := shutil.which("nvidia-smi", path=environ.get("PATH"))):
        return select(_from_driver(), {}, wanted)
    gpus = parse_query(_output(program, *_QUERY))
    return select(gpus, parse_slices(_output(program, "-L"), gpus) if gpus else {}, wanted)


def select(gpus: list[Gpu], slices: Mapping[str, list[Gpu]], wanted: str | None) -> list[Gpu]:
    """CUDA's reading of CUDA_VISIBLE_DEVICES: indices, or unique starts of UUIDs, up to the first invalid entry."""
    # A GPU that is split with MIG stands for its first slice.
    whole = [(slices.get(gpu.uuid) or [gpu])[0] for gpu in gpus]
    if wanted is None:
        return whole
    by_uuid = {gpu.uuid: device for gpu, device in zip(gpus, whole, strict=True)}
    by_uuid |= {part.uuid: part for parts in slices.values() for part in parts}
    chosen = []
    for entry in map(str.strip, wanted.split(",")):
        if re.fullmatch(r"[0-9]{1,6}", entry):
            matches = whole[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for uuid, gpu in by_uuid.items() if len(entry) > 4 and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def parse_query(text: str) -> list[Gpu]:
    rows = [[field.strip() for field in line.split(",", 4)] for line in text.splitlines()]
    return [
        Gpu(uuid, name, _from_mib(total), _from_mib(used), driver)
        for uuid, total, used, driver, name in (row for row in rows if len(row) == 5 and row[0].startswith("GPU-"))
    ]


def parse_slices(listing: str, gpus: list[Gpu]) -> dict[str, list[Gpu]]:
    """Each GPU's MIG slices, from `nvidia-smi -L`. A slice's size is in its profile's name, as in 3g.40gb."""
    parents = {gpu.uuid: gpu for gpu in gpus}
    slices: dict[str, list[Gpu]] = {}
    parent = None
    for line in _LISTED.finditer(listing):
        if not line["profile"]:
            parent = parents.get(line["uuid"])
        elif parent:
            size = re.search(r"(\d+)gb", line["profile"])
            part = replace(parent, uuid=line["uuid"], name=f"{parent.name} MIG {line['profile']}", used_bytes=None)
            slices.setdefault(parent.uuid, []).append(replace(part, total_bytes=size and int(size[1]) * 10**9))
    return slices


def _from_mib(text: str) -> int | None:
    return int(text) << 20 if text.isdecimal() else None


def _output(*command: str) -> str:
    """What nvidia-smi printed, whatever its status: with one GPU off the bus it fails, yet lists the others."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _from_driver() -> list[Gpu]:
    """Some containers have the driver without nvidia-smi. Its folders sort by PCI address; memory is unknown."""
    gpus = []
    for path in sorted(DRIVER_FOLDER.glob("*/information")):
        try:
            fields = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", path.read_text(errors="replace"), re.M))
        except OSError:
            continue
        gpus.append(Gpu(fields.get("GPU UUID", path.parent.name), fields.get("Model", "GPU")))
    return gpus
