"""Small programs with one mistake each, beside their corrections. `python planted_faults.py NAME...` runs them.

Each gets a process of its own, and a log folder named after it under $SIMULATED_CUDA_LOG.
"""

import contextlib
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist


def read_another_streams_result(waits):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = torch.ones(8, device="cuda")
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    values.sum()


def read_a_collectives_result(waits):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    values = torch.ones(8, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    if waits:
        work.wait()
    values.sum()


def free_what_another_stream_reads(records_stream):
    values = torch.ones(8, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if records_stream:
        values.record_stream(side)
    del values
    torch.zeros(8, device="cuda")


def free_a_collectives_input(records_stream):
    """As ZeRO-3 does when it prefetches on one stream and waits on another."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = torch.ones(8, device="cuda")
        work = dist.all_reduce(values, async_op=True)
    work.wait()
    if records_stream:
        values.record_stream(torch.cuda.current_stream())
    del values
    with torch.cuda.stream(side):
        torch.zeros(8, device="cuda")


def drop_a_collectives_handle():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(8, device="cuda"), async_op=True)
    torch.zeros(8, device="cuda")


def all_reduce_on(device):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.suppress(RuntimeError):  # hiding the error must not hide the fault
        dist.all_reduce(torch.ones(8, device=device))


def use_cuda_in_a_fork(before_the_fork):
    before_the_fork()
    in_a_fork(lambda: torch.ones(8, device="cuda"))


def rules_that_raise_or_show_in_values():
    with contextlib.suppress(RuntimeError):
        torch.ones(8, device="cuda") + torch.ones(8)
        raise AssertionError("mixed devices were accepted")
    assert torch.empty(8, device="cuda").isnan().all()

    pinned = torch.zeros(8, pin_memory=True)
    pinned.copy_(torch.ones(8, device="cuda"), non_blocking=True)
    assert not pinned.any()
    torch.cuda.synchronize()
    assert pinned.all()

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = time.monotonic()
    start.record()
    time.sleep(0.05)
    end.record()
    end.synchronize()
    assert 50 <= start.elapsed_time(end) <= 1000 * (time.monotonic() - before)


PROGRAMS = {
    "stream-without-wait": lambda: read_another_streams_result(waits=False),
    "stream-with-wait": lambda: read_another_streams_result(waits=True),
    "collective-without-wait": lambda: read_a_collectives_result(waits=False),
    "collective-with-wait": lambda: read_a_collectives_result(waits=True),
    "free-without-record-stream": lambda: free_what_another_stream_reads(records_stream=False),
    "free-with-record-stream": lambda: free_what_another_stream_reads(records_stream=True),
    "prefetch-without-record-stream": lambda: free_a_collectives_input(records_stream=False),
    "prefetch-with-record-stream": lambda: free_a_collectives_input(records_stream=True),
    "dropped-handle": drop_a_collectives_handle,
    "all-reduce-on-host": lambda: all_reduce_on("cpu"),
    "all-reduce-on-device": lambda: all_reduce_on("cuda"),
    "fork-after-init": lambda: use_cuda_in_a_fork(torch.cuda.init),
    "fork-after-device-count": lambda: use_cuda_in_a_fork(torch.cuda.device_count),  # which asks NVML
    "other-rules": rules_that_raise_or_show_in_values,
}


def in_a_fork(function):
    """Returns whether it ended without an exception."""
    pid = os.fork()
    if pid:
        return os.waitpid(pid, 0)[1] == 0
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    logs = os.environ["SIMULATED_CUDA_LOG"]
    for name in sys.argv[1:]:
        os.environ["SIMULATED_CUDA_LOG"] = f"{logs}/{name}"
        os.mkdir(f"{logs}/{name}")
        if not in_a_fork(PROGRAMS[name]):
            sys.exit(f"{name} raised an exception")
