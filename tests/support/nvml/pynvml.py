"""Stands in for the absent driver. FAKE_NVML holds JSON: `gpus`, and perhaps `driver`, `error`, `crash` or `hang`.

`events` are [index, Xid, changes to that GPU], which come one by one to whoever waits for them.
"""

import json
import os
import signal
import time
from types import SimpleNamespace

NVML_ERROR_LIB_RM_VERSION_MISMATCH = 18
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_TIMEOUT = 10
NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, nvmlEventTypeXidCriticalError = 1, 0, 8
nvmlMemory_v2 = 0x02000028

_NODE = json.loads(os.environ["FAKE_NVML"])


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def _field(key):
    def read(handle, *_):
        if key not in handle:
            raise NVMLError(3)
        return handle[key]

    return read


def nvmlInit():
    if _NODE.get("hang"):
        signal.pause()
    if _NODE.get("crash"):
        os._exit(139)
    if "error" in _NODE:
        raise NVMLError(_NODE["error"])


def nvmlSystemGetDriverVersion():
    return _NODE.get("driver", "570.86.15")


def nvmlDeviceGetCount():
    return len(_NODE["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    if _NODE["gpus"][index] is None:
        raise NVMLError(15)
    return _NODE["gpus"][index]


def nvmlDeviceGetMemoryInfo(handle, version=None):
    total, used = _field("total")(handle), handle.get("used", 0)
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetMigMode(handle):
    return [int("mig" in handle)] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index >= len(handle["mig"]):
        raise NVMLError(6)
    return handle["mig"][index]


nvmlDeviceGetUUID, nvmlDeviceGetName, nvmlDeviceGetGpuInstanceId = map(_field, ("uuid", "name", "instance"))
nvmlDeviceGetTotalEccErrors, nvmlDeviceGetRemappedRows = _field("ecc"), _field("remapped")
nvmlDeviceGetCurrentClocksThrottleReasons = _field("throttle")


def nvmlDeviceGetNvLinkState(handle, link):
    if link >= len(handle.get("links", ())):
        raise NVMLError(2)
    return handle["links"][link]


class _Handle(dict):
    def __bytes__(self):
        return self["uuid"].encode()


def nvmlDeviceGetHandleByUUID(uuid):
    index = [gpu["uuid"] for gpu in _NODE["gpus"]].index(os.fsdecode(uuid))
    _NODE["gpus"][index] = _Handle(_NODE["gpus"][index])
    return _NODE["gpus"][index]


def nvmlEventSetCreate():
    return iter(_NODE.get("events", ()))


def nvmlDeviceRegisterEvents(handle, kinds, events):
    assert kinds == nvmlEventTypeXidCriticalError


def nvmlEventSetWait(events, milliseconds):
    for index, xid, changes in events:
        _NODE["gpus"][index].update(changes)
        return SimpleNamespace(device=_NODE["gpus"][index], eventData=xid)
    time.sleep(milliseconds / 1000)
    raise NVMLError(NVML_ERROR_TIMEOUT)
