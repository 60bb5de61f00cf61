"""What `torch.cuda` finds in a CUDA build: the driver, streams, events, memory statistics and storages."""

import atexit
import json
import os
import sys
import warnings
from types import SimpleNamespace

import torch

from simulated_cuda import event_log, native

_CUDA_DEVICE_TYPE = 1  # c10::DeviceType::CUDA
_library = native.library()
_state = SimpleNamespace(initialised_by=None, sync_debug_mode=0)


def install():
    _library.configure(device_count(), _report)
    atexit.register(_library.configure, device_count(), None)  # Python cannot be called while it shuts down
    os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_initialized", False))
    torch._C._has_cuda = True
    torch.version.cuda = "13.0"
    _install_driver()
    _install_streams()
    _install_memory()


def _bind(**functions):
    for name, function in functions.items():
        setattr(torch._C, f"_cuda_{name}", function)


@native.Reporter
def _report(kind, text):
    if kind == b"sync":
        _note_sync()
    else:
        event_log.write(kind.decode(), text.decode())


def _note_sync():
    """Under `torch.cuda.set_sync_debug_mode`, warns at the line outside torch that made the host wait."""
    if not _state.sync_debug_mode:
        return
    internal = (os.path.dirname(torch.__file__), os.path.dirname(__file__))
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(internal):
        frame = frame.f_back
    message = "called a synchronizing CUDA operation"
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)


# The driver


def _nvml_devices():
    return json.loads(os.environ["FAKE_NVML"])["gpus"]


def device_count():
    """As NVML counts, without initialising the driver."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return len(_nvml_devices())
    return len([name for name in visible.split(",") if name])


def _driver_device_count():
    """As cudaGetDeviceCount, which initialises the driver. No later fork of this process can use it."""
    if device_count() and _state.initialised_by is None:
        _state.initialised_by = os.getpid()
        event_log.write("init", "CUDA was initialised")
    return device_count()


def _initialise():
    if not _driver_device_count():
        raise RuntimeError("No CUDA GPUs are available")
    generators = map(torch.ops.simulated_cuda.default_generator, range(device_count()))
    torch.cuda.default_generators = tuple(generators)


def _is_in_bad_fork():
    is_bad = _state.initialised_by not in (None, os.getpid())
    # Others ask in order to stay off the device, as a data loader's worker does. This caller is about to raise.
    if is_bad and sys._getframe(1).f_code.co_name == "_lazy_init":
        event_log.write("init-before-fork", "a fork of a process that had initialised CUDA tried to use it")
    return is_bad


def _exchange_device(index):
    """Returns the device that was current. A negative index changes nothing."""
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    if index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    previous = _library.get_device()
    _library.set_device(index)
    return previous


def _install_driver():
    device = _nvml_devices()[0]
    properties = SimpleNamespace(
        name=device["name"], total_memory=device["total"], uuid="0", major=9, minor=0, multi_processor_count=132
    )
    properties.memory_clock_rate = 2_619_000  # kHz. transformers chooses the experts' product by the bandwidth
    properties.memory_bus_width = 5120
    _bind(
        init=_initialise,
        getDeviceCount=_driver_device_count,
        getDevice=lambda: _library.get_device(),
        setDevice=_exchange_device,
        getArchFlags=lambda: "sm_90",
        hasPrimaryContext=lambda _index: True,
    )
    cuda = torch.cuda
    cuda._cudart = object()
    cuda._queued_calls = []  # checks of the build's architectures
    cuda._is_in_bad_fork = _is_in_bad_fork
    cuda._device_count_nvml = device_count
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo wants two distinct functions
    cuda._get_device_properties = lambda _index: properties
    cuda.nvtx._nvtx = SimpleNamespace(rangePushA=lambda _name: 0, rangePop=lambda: 0, markA=lambda _name: None)


# Streams and events


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **existing):
        torch.cuda._lazy_init()
        if existing:
            return super().__new__(cls, **existing)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @property
    def cuda_stream(self):
        return self.stream_id

    @staticmethod
    def priority_range():
        return 0, -3


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        event = super().__new__(cls, "cuda")
        event._timer = torch.Event("cuda", enable_timing=enable_timing)  # `elapsed_time` takes no subclass
        return event

    def record(self, stream=None):
        super().record(_base_stream(stream))
        self._timer.record(_base_stream(stream))

    def elapsed_time(self, end_event):
        return self._timer.elapsed_time(end_event._timer)

    def wait(self, stream=None):
        super().wait(_base_stream(stream))


def _base_stream(stream):
    """`torch.Event` takes no subclass of `torch.Stream`."""
    stream = stream or torch.cuda.current_stream()
    return torch.Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def _install_streams():
    _bind(
        getCurrentStream=lambda index: (_library.get_stream(), index, _CUDA_DEVICE_TYPE),
        getDefaultStream=lambda index: (0, index, _CUDA_DEVICE_TYPE),
        getCurrentRawStream=lambda _index: _library.get_stream(),
        setStream=lambda stream_id, **_device: _library.set_stream(stream_id),
        synchronize=lambda: torch.accelerator.synchronize(),
        set_sync_debug_mode=lambda mode: setattr(_state, "sync_debug_mode", mode),
        get_sync_debug_mode=lambda: _state.sync_debug_mode,
    )
    torch.cuda.Stream = Stream
    torch.cuda.Event = Event
    torch.cuda.is_current_stream_capturing = torch.cuda.graphs.is_current_stream_capturing = lambda: False


# Memory


def _memory_stats(_index):
    sizes = {"all": {"current": _library.get_allocated_bytes(), "peak": _library.get_peak_bytes()}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes, "active_bytes": sizes, "num_alloc_retries": 0}


def _free_and_total_bytes(_device=None):
    total = _nvml_devices()[0]["total"]
    return total - _library.get_allocated_bytes(), total


def _install_memory():
    _bind(
        emptyCache=_note_sync,
        memoryStats=_memory_stats,
        resetPeakMemoryStats=lambda _index: _library.reset_peak_bytes(),
        getAllocatorBackend=lambda: "native",
    )
    torch.cuda.mem_get_info = _free_and_total_bytes

    # The CPU build's storages have their "cuda" branches compiled out.
    stock_resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return stock_resize(storage, size)
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        torch.ops.simulated_cuda.resize_storage(tensor, size)
        return storage

    def new_storage(cls, *args, **options):
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return torch._C.StorageBase.__new__(cls, *args, **options)
        size = args[0] if args else 0
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
