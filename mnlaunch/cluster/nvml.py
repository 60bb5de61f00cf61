"""Prints this node's GPUs as JSON. A script, because a call into a wedged driver never returns.

With UUIDs as arguments it watches those GPUs, and prints one whenever its health changes, until its parent is gone.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import c_void_p

import pynvml

_WATCH_SECONDS = 5
_MOST_NVLINKS = 18
# nvmlClocksEventReason's bits for what the hardware does in distress. A power cap is an everyday thing.
_SLOWDOWNS = {0x40: "heat", 0x80: "the power supply", 0x08: "the hardware"}


def _active_nvlinks(gpu: c_void_p) -> int:
    active = int(pynvml.nvmlDeviceGetNvLinkState(gpu, 0))
    for link in range(1, _MOST_NVLINKS):
        with contextlib.suppress(pynvml.NVMLError):  # this model has fewer
            active += pynvml.nvmlDeviceGetNvLinkState(gpu, link)
    return active


def _slowed_by(gpu: c_void_p) -> str:
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return next((cause for bit, cause in _SLOWDOWNS.items() if reasons & bit), "")


def _ecc_errors(gpu: c_void_p) -> int:
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return int(pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC))


_HEALTH: dict[str, Callable[[c_void_p], object]] = {
    "ecc_errors": _ecc_errors,
    # nvmlDeviceGetRemappedRows gives two counts of rows, then these two flags.
    "remap_pending": lambda gpu: bool(pynvml.nvmlDeviceGetRemappedRows(gpu)[2]),
    "remap_failed": lambda gpu: bool(pynvml.nvmlDeviceGetRemappedRows(gpu)[3]),
    "nvlinks": _active_nvlinks,
    "slowed_by": _slowed_by,
}


def _health(gpu: c_void_p) -> dict[str, object]:
    facts = {}
    for name, read in _HEALTH.items():
        with contextlib.suppress(pynvml.NVMLError, AttributeError):  # not on this model, driver or binding
            facts[name] = read(gpu)
    return facts


def _describe(handle: c_void_p) -> dict[str, object]:
    device = {"uuid": pynvml.nvmlDeviceGetUUID(handle), "name": pynvml.nvmlDeviceGetName(handle)}
    with contextlib.suppress(pynvml.NVMLError):  # a GPU that shares the host's memory has no figure
        # Version 1 would count the driver's own reserve as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        device |= {"total_bytes": memory.total, "used_bytes": memory.used}
    return device | _health(handle) | {"driver": pynvml.nvmlSystemGetDriverVersion()}


def _mig_instances(gpu: c_void_p) -> list[c_void_p] | None:
    """One handle for each GPU instance, as CUDA takes them. None if MIG is off."""
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(gpu)
    except pynvml.NVMLError:
        return None
    if not current:
        return None
    instances: dict[int, c_void_p] = {}
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with contextlib.suppress(pynvml.NVMLError):  # an empty place, or another job's
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
            instances.setdefault(pynvml.nvmlDeviceGetGpuInstanceId(handle), handle)
    return list(instances.values())


def _devices() -> Iterator[dict[str, object]]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # CUDA too leaves out a GPU that is off the bus, or not ours
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            instances = _mig_instances(gpu)
            if instances is None:
                yield _describe(gpu)
                continue
            for instance in instances:
                yield _describe(instance) | {"parent": pynvml.nvmlDeviceGetUUID(gpu)}


def _watch(uuids: list[str]) -> None:
    parent = os.getppid()
    events = pynvml.nvmlEventSetCreate()
    gpus = {uuid: pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids}
    # Asked now, since a GPU that has fallen off the bus answers nothing.
    uuid_at = {bytes(gpu): uuid for uuid, gpu in gpus.items()}
    for gpu in gpus.values():
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
    known: dict[str, dict[str, object]] = {}
    while os.getppid() == parent:
        for uuid, gpu in gpus.items():
            health = _health(gpu)
            if health != known.get(uuid):
                known[uuid] = health
                print(json.dumps({"uuid": uuid, **health}), flush=True)
        try:
            event = pynvml.nvmlEventSetWait(events, 1000 * _WATCH_SECONDS)
            print(json.dumps({"uuid": uuid_at.get(bytes(event.device)), "xid": event.eventData}), flush=True)
        except pynvml.NVMLError as problem:
            if problem.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(_WATCH_SECONDS)


def _survey() -> dict[str, object]:
    """The devices, or the `fault` that hides them. A machine that lacks NVIDIA's library has neither."""
    try:
        pynvml.nvmlInit()
        devices = list(_devices())
        if not devices and pynvml.nvmlDeviceGetCount():
            return {"fault": "The NVIDIA driver lists GPUs, and none of them can be used."}
        return {"devices": devices}
    except pynvml.NVMLError as problem:
        if problem.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return {}
        if problem.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return {"fault": "The NVIDIA kernel module and its libraries have different versions."}
        return {"fault": f"The NVIDIA driver is installed, and fails with NVML error {problem.value}: {problem}."}


if __name__ == "__main__":
    if sys.argv[1:]:
        pynvml.nvmlInit()
        _watch(sys.argv[1:])
    else:
        print(json.dumps(_survey()))
