"""The collective on one node: imports torch once, then forks the node's ranks.

It is told what to do in one JSON line on stdin, reports in JSON lines on the descriptor that its argument names, and
kills its process group when stdin closes.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import TypedDict

import torch
import torch.distributed as dist

from mnlaunch.compat.torch.distributed import all_gather_single, reduce_scatter_single

_TIMEOUT = timedelta(minutes=10)  # the coordinator gives up long before
_SMALLEST_BYTES = 1 << 18
_LARGEST_BYTES = {"cpu": 1 << 22, "cuda": 1 << 28}
_LONG_ENOUGH_SECONDS = 0.1
_PRODUCT_SIZE = {"cpu": 32, "cuda": 4096}
_PRODUCT_ROUNDS, _PRODUCTS_A_ROUND = 5, 20


class Plan(TypedDict):
    node: int
    procs: int
    world: int
    device: str
    address: str  # of node 0's store
    port: int
    groups: dict[str, list[list[int]]]
    env: dict[str, str]


class WrongResult(Exception):
    pass


def main() -> None:
    def report(**event: object) -> None:
        os.write(int(sys.argv[1]), json.dumps(event).encode() + b"\n")  # short enough to be atomic

    report(ready=True)
    if line := sys.stdin.readline():
        plan: Plan = json.loads(line)
        os.environ.update(plan["env"])
        torch.set_num_threads(1)
        gc.freeze()
        ranks = {}
        for local_rank in range(plan["procs"]):
            rank = plan["node"] * plan["procs"] + local_rank
            if not (pid := os.fork()):  # CUDA is untouched so far, so each child can start its own
                _run_rank(plan, rank, local_rank, lambda **event: report(rank=rank, **event))  # noqa: B023
            report(rank=rank, pid=pid)
            ranks[pid] = rank
        threading.Thread(target=_report_deaths, args=(ranks, report), daemon=True).start()
        sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


def _report_deaths(ranks: dict[int, int], report: Callable[..., None]) -> None:
    for _ in ranks:
        pid, status = os.wait()
        code = os.waitstatus_to_exitcode(status)
        report(rank=ranks[pid], error=f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}")


def _run_rank(plan: Plan, rank: int, local_rank: int, report: Callable[..., None]) -> None:
    """A rank stays after its end, good or bad: its leaving would show as errors on the others."""
    try:
        try:
            _run_collectives(plan, rank, local_rank, report)
            report(phase="done")
        except Exception as problem:
            said = str(problem) if isinstance(problem, WrongResult) else traceback.format_exception_only(problem)[0]
            report(error=" ".join(said.split())[:500].encode("ascii", "replace").decode())
        signal.pause()
    finally:
        os._exit(1)


def _run_collectives(plan: Plan, rank: int, local_rank: int, report: Callable[..., None]) -> None:
    world, on_gpu = plan["world"], plan["device"] == "cuda"
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    report(phase="device")
    if on_gpu and not torch.backends.cuda.is_built():
        raise RuntimeError(f"torch {torch.__version__} is a build without CUDA")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()

    report(phase="product")
    report(flops=check_product(device))

    report(phase="rendezvous")
    serving = {"master_listen_fd": int(sys.argv[2])} if rank == 0 else {}
    store = dist.TCPStore(plan["address"], plan["port"], world, rank == 0, _TIMEOUT, wait_for_workers=False, **serving)
    report(phase="connect")
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world, timeout=_TIMEOUT)
    everyone = list(range(world))
    report(phase="world")
    _check_values(None, everyone, rank, device)
    speeds = {"world": _bus_bandwidth(None, world, device, report)} if world > 1 else {}

    for kind, groups in plan["groups"].items():
        report(phase=kind)
        if len(groups[0]) == world and world > 1:
            speeds[kind] = speeds["world"]
        elif len(groups[0]) > 1:
            group, _ = dist.new_subgroups_by_enumeration(groups, timeout=_TIMEOUT)
            members = next(ranks for ranks in groups if rank in ranks)
            _check_values(group, members, rank, device)
            speeds[kind] = _bus_bandwidth(group, len(members), device, report)
    report(speeds=speeds)


def check_product(device: torch.device) -> float:
    """Every device multiplies the same matrices. Returns the operations a second of its best round.

    Their entries are -1, 0 and 1, so the product is exact in fp16, and its row sums are known without computing it.
    """
    size, dtype = _PRODUCT_SIZE[device.type], torch.float16 if device.type == "cuda" else torch.float32
    seeded = torch.Generator(device).manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=seeded, device=device).to(dtype)
    row_sums = (left.float() * right.float().sum(1)).sum(1)
    seconds = []
    for _ in range(_PRODUCT_ROUNDS):
        start = time.perf_counter()
        for _ in range(_PRODUCTS_A_ROUND):
            product = left @ right
        product[0, 0].item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
        _expect("the sum of a row of it", product.float().sum(1), row_sums)
    return 2 * size**3 * _PRODUCTS_A_ROUND / min(seconds)


def _check_values(group: dist.ProcessGroup | None, members: list[int], rank: int, device: torch.device) -> None:
    """The collectives that ZeRO and TP use. Whole numbers, which fp32 adds exactly in any order."""

    def of(member: int) -> torch.Tensor:
        return (torch.arange(64 * len(members), device=device) % 7 + member % 251 + 1).float()

    total = torch.zeros_like(of(0))
    for member in members:
        total += of(member)
    summed, sent = of(rank), of(rank)
    gathered, scattered = torch.empty(64 * len(members), device=device), torch.empty(64, device=device)
    dist.all_reduce(summed, group=group)
    dist.broadcast(sent, members[0], group=group)
    all_gather_single(gathered, of(rank)[:64].clone(), group=group)
    reduce_scatter_single(scattered, of(rank), group=group)
    _expect("all-reduce", summed, total)
    _expect("broadcast", sent, of(members[0]))
    _expect("all-gather", gathered, torch.cat([of(member)[:64] for member in members]))
    _expect("reduce-scatter", scattered, total.chunk(len(members))[members.index(rank)])


def _expect(operation: str, got: torch.Tensor, wanted: torch.Tensor) -> None:
    if not torch.equal(got, wanted):
        index = int((got != wanted).nonzero()[0])
        raise WrongResult(f"{operation} gave {got[index].item():g} where {wanted[index].item():g} is right")


def _bus_bandwidth(
    group: dist.ProcessGroup | None, size: int, device: torch.device, report: Callable[..., None]
) -> float:
    """As nccl-tests defines it for all-reduce. The message grows until it takes a while, so slow links stay quick."""
    count, repeats = _SMALLEST_BYTES, 4 if device.type == "cuda" else 1
    while True:
        data = torch.ones(count // 4, device=device)
        dist.all_reduce(data, group=group)  # sets up the buffers for this size, and lines the ranks up
        _expect(f"all-reduce of {count} bytes", data, torch.full_like(data, size))
        data.zero_()[0].item()
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(data, group=group)
        data[0].item()  # waits for the GPU
        seconds = torch.tensor([(time.perf_counter() - start) / repeats], device=device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX, group=group)  # so that all stop at the same size
        report(tested=count)
        if count >= _LARGEST_BYTES[device.type] or seconds.item() > _LONG_ENOUGH_SECONDS:
            return float(count * 2 * (size - 1) / size / seconds.item())
        count *= 4


if __name__ == "__main__":
    main()
