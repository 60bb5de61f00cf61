"""Reads an accelerate config that was given in place of a job file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import SWITCHES, Document, parse, scalar
from mnlaunch.job.text import read_text

_ACCELERATE_KEYS = {"distributed_type", "compute_environment", "num_processes", "num_machines", "main_process_ip"}
_JOB_KEYS = {"cluster", "train", "parallel"}


@dataclass(frozen=True)
class AccelerateConfig:
    """What preflight takes from an accelerate config. None stands for what the config leaves open."""

    overrides: tuple[str, ...] = ()  # KEY=VALUE, for `load_job`
    machine_rank: int | None = None
    num_processes: int | None = None
    gpu_ids: str | None = None


def read_accelerate_config(path: Path | None) -> AccelerateConfig | None:
    """The config at `path`, or None for a job file. A pipe is taken for a job file, since it can be read only once."""
    if path is None or not path.is_file():
        return None
    document = parse(read_text(path), str(path))
    data = document.data
    if not isinstance(data, dict) or _ACCELERATE_KEYS.isdisjoint(data) or not _JOB_KEYS.isdisjoint(data):
        return None
    return AccelerateConfig(
        overrides=_overrides(document),
        machine_rank=_number(document, "machine_rank", lowest=0),
        num_processes=_num_processes(document),
        gpu_ids=_gpu_ids(data),
    )


def _overrides(document: Document) -> tuple[str, ...]:
    data = document.data
    address = data.get("main_process_ip")
    on_cpu = SWITCHES.get(str(data.get("use_cpu")).lower()) or str(data.get("distributed_type")).upper() == "MULTI_CPU"
    values = {
        "cluster.nodes": _number(document, "num_machines"),
        "cluster.master_addr": None if address in (None, "") else str(address),
        # accelerate takes port 0 as "any", which only works on one machine.
        "cluster.master_port": _number(document, "main_process_port", lowest=0, highest=65535) or None,
        "cluster.device": "cpu" if on_cpu else None,
        "parallel.tp": _tp(document),
    }
    return tuple(f"{key}={json.dumps(value)}" for key, value in values.items() if value is not None)


def _num_processes(document: Document) -> int | None:
    if document.data.get("num_processes") == -1:  # accelerate's word for one on each GPU
        return None
    return _number(document, "num_processes", highest=1 << 24)


def _gpu_ids(data: dict[str, Any]) -> str | None:
    """As CUDA_VISIBLE_DEVICES would have them. The config may give a list, or text."""
    ids = "".join(str(data.get("gpu_ids")).strip("[]").split())
    if ids.lower() in ("none", "all", ""):
        return None
    return ids


def _tp(document: Document) -> int | None:
    """The TP size, from accelerate's own setting or from the DeepSpeed config that it names."""
    deepspeed_file = _value_at(document.data, "deepspeed_config.deepspeed_config_file")
    if not isinstance(deepspeed_file, str):
        return _number(document, "parallelism_config.parallelism_config_tp_size")
    try:
        data = json.loads(read_text(deepspeed_file))
    except (ValueError, RecursionError):
        fix = f"run `mnlaunch check` on {document.file}, which shows where."
        raise UsageError(Finding("syntax-error", "This is not valid JSON.", fix, file=deepspeed_file)) from None
    if _value_at(data, "tensor_parallel.autotp_size") == "auto":
        return None
    return _number(Document(deepspeed_file, data), "tensor_parallel.autotp_size", lowest=0) or None


def _number(document: Document, key: str, lowest: int = 1, highest: int = 65536) -> int | None:
    """The integer at a dotted key, quoted or not. None if the key is not set."""
    given = _value_at(document.data, key)
    value = scalar(given.strip()) if isinstance(given, str) else given
    if value is None:
        return None
    is_number = type(value) in (int, float)  # which a bool is not
    if is_number and lowest <= value <= highest and value == int(value):
        return int(value)
    line = document.line(tuple(key.split(".")))
    fix = f"give a whole number from {lowest} to {highest}."
    raise UsageError(Finding("invalid-value", f"{key} is {given!r:.80}.", fix, file=document.file, line=line))


def _value_at(data: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        if not isinstance(data, dict):
            return None
        data = data.get(key)
    return data
