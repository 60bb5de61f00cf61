"""The "nccl" backend. Its groups are gloo's, under NCCL's rules: device tensors only, and a stream of their own."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_cuda import event_log, native

# Methods of ProcessGroup, under the names of several releases. Each writes its first argument and reads the others.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter"),
    *("allgather", "all_gather_single", "_allgather_base"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("all_to_all_single", "alltoall_base"),
)


@dataclass
class _NcclGroup:
    has_gloo: bool  # as with the backend "cuda:nccl,cpu:gloo", which takes host tensors too
    stream: torch.Stream | None = None  # of its asynchronous collectives


_groups: dict[str, _NcclGroup] = {}  # by name


def install():
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    c10d.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    c10d._new_process_group_helper = _creating_nccl_groups(c10d._new_process_group_helper)

    group_class = dist.ProcessGroup
    group_class._device_types = _device_types(group_class._device_types)
    group_class.barrier = _barrier(group_class.barrier)
    for name in _COLLECTIVES:
        if hasattr(group_class, name):
            setattr(group_class, name, _collective(name, getattr(group_class, name)))


def _creating_nccl_groups(stock):
    def create(size, rank, ranks, backend, *args, **options):
        if backend == "fake":  # `plan --measure` has groups that send nothing
            return stock(size, rank, ranks, backend, *args, **options)
        options.pop("device_id", None)
        options["backend_options"] = None
        group, store = stock(size, rank, ranks, dist.Backend("gloo"), *args, **options)
        if not isinstance(group, dist.ProcessGroup):  # this rank is not a member
            return group, store

        backend = str(backend)
        if "nccl" not in backend and backend != "undefined":
            _groups.pop(group.group_name, None)  # a destroyed group may have had this name
            return group, store
        has_gloo = "gloo" in backend
        _groups[group.group_name] = _NcclGroup(has_gloo)
        c10d._world.pg_map[group] = (backend if has_gloo else "nccl", store)
        c10d._world.pg_backend_config[group] = backend if has_gloo else "cuda:nccl"
        _write_debug_log()
        return group, store

    return create


def _write_debug_log():
    """Preflight learns the transport from it."""
    if path := os.environ.get("NCCL_DEBUG_FILE"):
        with open(path.replace("%p", str(os.getpid())), "a") as log:
            log.write("NCCL INFO NCCL version 2.29.7+simulated\nNCCL INFO Using network Socket\n")


def _device_types(stock):
    """torch reads from this where to put the tensors of `all_gather_object` and its kin."""

    def device_types(group):
        nccl = _groups.get(group.group_name)
        if nccl and not nccl.has_gloo:
            return [torch.device("cuda")]
        return stock.__get__(group)

    return property(device_types)


class _Work(dist.Work):
    """An asynchronous collective. As with NCCL, `wait` holds up the current stream and not the host."""

    def __init__(self, tensors):
        super().__init__()
        self._stream = torch.cuda.current_stream()
        self._finished = self._stream.record_event()
        self._kept_alive = tensors

    def wait(self, timeout=None):
        self._finished.wait()
        self._kept_alive = []
        return True

    def __del__(self):
        """If nobody waits, torch's watchdog keeps the tensors until the collective has finished."""
        for tensor in self._kept_alive:
            tensor.record_stream(self._stream)

    def is_completed(self):
        return self._finished.query()


def _barrier(stock):
    def barrier(group, *args, **named):
        if group.group_name not in _groups:
            return stock(group, *args, **named)
        options = dist.BarrierOptions()
        options.device = torch.device("cpu")
        stock(group, opts=options).wait()
        torch.cuda.current_stream().synchronize()
        return _Work([])

    return barrier


def _collective(name, stock):
    def collective(group, *args, **named):
        nccl = _groups.get(group.group_name)
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if not nccl or (nccl.has_gloo and not any(tensor.is_cuda for tensor in tensors)):
            return stock(group, *args, **named)
        for tensor in tensors:
            _check(name, tensor)

        options = named.get("opts", args[-1])
        if not getattr(options, "asyncOp", True):
            run_over_gloo(group, args, named, options)
            return None
        nccl.stream = nccl.stream or torch.cuda.Stream()
        nccl.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(nccl.stream):
            run_over_gloo(group, args, named, options)
            return _Work(tensors)

    def run_over_gloo(group, args, named, options):
        native.library().begin_launch()
        outputs = tree_map_only(torch.Tensor, lambda tensor: native.on_host(tensor, name, writes=True), args[0])
        others = tree_map_only(torch.Tensor, lambda tensor: native.on_host(tensor, name), args[1:])
        averages = hasattr(options, "reduceOp") and options.reduceOp == dist.ReduceOp.AVG
        if averages:  # which gloo cannot do
            options.reduceOp = dist.ReduceOp.SUM
        if work := stock(group, outputs, *others, **named):
            work.wait()
        if averages:
            for tensor in tree_leaves(outputs):
                tensor /= group.size()

    return collective


def _check(collective, tensor):
    """Raises what torch's NCCL backend raises."""
    if not tensor.is_cuda:
        event_log.write("host-tensor", f"{collective} got a tensor on {tensor.device}")  # the error may be caught
        raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype == torch.int16:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    local_rank = int(os.environ.get("LOCAL_RANK", tensor.device.index))
    if tensor.device.index != local_rank:
        raise RuntimeError(f"Duplicate GPU detected: local rank {local_rank} sends from {tensor.device}")
