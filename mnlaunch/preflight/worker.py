"""The process that runs the test collective on one node: it imports torch once, then forks the node's ranks.

Its first argument is the descriptor of a socket to `collective.Worker`. On node 0 a second one is the listening socket
for the store. When the first socket closes, the worker kills its process group.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from mnlaunch.compat.torch.distributed import all_gather_single, reduce_scatter_single
from mnlaunch.preflight.worker_messages import (
    BusTimed,
    CollectiveError,
    CollectiveNews,
    ForkRanks,
    PhaseBegun,
    ProductTimed,
    RankForked,
    WorkerReady,
)
from mnlaunch.runtime.messages import read_messages, write_message

_TIMEOUT = timedelta(minutes=10)  # the coordinator gives up long before
_VALUES_PER_RANK = 64
_SMALLEST_BYTES = 1 << 18
_LARGEST_BYTES = {"cpu": 1 << 22, "cuda": 1 << 28}
_TIMED_REPEATS = {"cpu": 1, "cuda": 4}
_LONG_ENOUGH_SECONDS = 0.1
_PRODUCT_SIZE = {"cpu": 32, "cuda": 4096}
_PRODUCT_DTYPE = {"cpu": torch.float32, "cuda": torch.float16}
_PRODUCT_ROUNDS = 5
_PRODUCTS_PER_ROUND = 20
# The ranks share one socket. The kernel does not interleave their messages as long as each is short.
_LONGEST_ERROR = 500


class WrongResult(Exception):
    """A collective or a product ran to its end, and gave the wrong numbers."""


def main() -> None:
    """Serve the node until it closes the socket, then end together with the ranks."""
    node = socket.socket(fileno=int(sys.argv[1]))
    with contextlib.suppress(ConnectionError):
        write_message(node, WorkerReady())
        for order in read_messages(node):
            assert isinstance(order, ForkRanks)
            _fork_ranks(order, node)
    os.killpg(0, signal.SIGKILL)


def _fork_ranks(order: ForkRanks, node: socket.socket) -> None:
    os.environ.update(order.env)
    torch.set_num_threads(1)
    gc.freeze()
    rank_by_pid = {}
    for local_rank in range(order.procs):
        tester = _RankTester(order, local_rank, node)
        pid = os.fork()  # CUDA is untouched so far, so each child can start its own
        if pid == 0:
            tester.run()
        write_message(node, RankForked(tester.rank, pid))
        rank_by_pid[pid] = tester.rank
    threading.Thread(target=_report_deaths, args=(rank_by_pid, node), daemon=True).start()


def _report_deaths(rank_by_pid: dict[int, int], node: socket.socket) -> None:
    for _ in rank_by_pid:
        pid, status = os.wait()
        code = os.waitstatus_to_exitcode(status)
        how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        write_message(node, CollectiveError(rank_by_pid[pid], how))


class _RankTester:
    """One rank's tests. It announces each phase first, so that a hang can be placed."""

    def __init__(self, order: ForkRanks, local_rank: int, node: socket.socket) -> None:
        self.rank = order.first_rank + local_rank
        self._order = order
        self._node = node
        self._on_gpu = order.device == "cuda"
        self._device = torch.device("cuda", local_rank) if self._on_gpu else torch.device("cpu")
        self._everyone = list(range(order.world_size))

    def run(self) -> NoReturn:
        """The process stays after its tests, passed or not: its leaving would show as errors on the other ranks."""
        try:
            try:
                self._test()
            except Exception as problem:
                write_message(self._node, CollectiveError(self.rank, _one_line(problem)))
            signal.pause()
        finally:
            os._exit(1)

    def _test(self) -> None:
        self._begin("device")
        self._open_device()

        self._begin("product")
        write_message(self._node, ProductTimed(self.rank, check_product(self._device)))

        self._join_world()
        write_message(self._node, BusTimed(self.rank, self._test_groups()))

        if self._order.gloo_beside_nccl:
            self._begin("gloo")
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            _check_values(group, self._everyone, self.rank, torch.device("cpu"))
        self._begin("done")

    def _begin(self, phase: str) -> None:
        write_message(self._node, PhaseBegun(self.rank, phase))

    def _open_device(self) -> None:
        if self._on_gpu:
            if not torch.backends.cuda.is_built():
                raise RuntimeError(f"torch {torch.__version__} is a build without CUDA")
            torch.cuda.set_device(self._device)
        torch.ones(1, device=self._device).item()

    def _join_world(self) -> None:
        order = self._order
        self._begin("rendezvous")
        serves_store = self.rank == 0
        store = dist.TCPStore(
            order.store_address,
            order.store_port,
            order.world_size,
            serves_store,
            _TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=int(sys.argv[2]) if serves_store else None,
        )
        self._begin("connect")
        backend = "nccl" if self._on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=order.world_size, timeout=_TIMEOUT)

    def _test_groups(self) -> dict[str, float]:
        """Test the world, then this rank's group on each axis. Returns the bus bandwidth of those with a peer."""
        world_size = self._order.world_size
        speeds = {}
        self._begin("world")
        _check_values(None, self._everyone, self.rank, self._device)
        if world_size > 1:
            speeds["world"] = self._bus_bandwidth(None, world_size)

        for axis, groups in self._order.groups.items():
            self._begin(axis)
            members = next(ranks for ranks in groups if self.rank in ranks)
            if len(members) == 1:
                continue
            group = None
            if len(members) == world_size:
                speeds[axis] = speeds["world"]
            else:
                group, _ = dist.new_subgroups_by_enumeration(groups, timeout=_TIMEOUT)
                _check_values(group, members, self.rank, self._device)
                speeds[axis] = self._bus_bandwidth(group, len(members))
            if axis == "cp":
                _check_all_to_all(group, members, self.rank, self._device)
        return speeds

    def _bus_bandwidth(self, group: dist.ProcessGroup | None, group_size: int) -> float:
        """As nccl-tests defines it for all-reduce. The message grows until it takes a while, so slow links end soon."""
        message_bytes = _SMALLEST_BYTES
        while True:
            seconds = self._time_all_reduce(group, group_size, message_bytes)
            write_message(self._node, CollectiveNews(self.rank))
            if message_bytes >= _LARGEST_BYTES[self._device.type] or seconds > _LONG_ENOUGH_SECONDS:
                bus_bytes = message_bytes * 2 * (group_size - 1) / group_size
                return bus_bytes / seconds
            message_bytes *= 4

    def _time_all_reduce(self, group: dist.ProcessGroup | None, group_size: int, message_bytes: int) -> float:
        """The seconds that the group's slowest rank took, so that all ranks stop at the same size."""
        data = torch.ones(message_bytes // 4, device=self._device)
        dist.all_reduce(data, group=group)  # sets up the buffers for this size, and lines the ranks up
        _expect(f"all-reduce of {message_bytes} bytes", data, torch.full_like(data, group_size))
        data.zero_()[0].item()

        repeats = _TIMED_REPEATS[self._device.type]
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(data, group=group)
        data[0].item()  # waits for the GPU
        seconds = torch.tensor([(time.perf_counter() - start) / repeats], device=self._device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX, group=group)
        return float(seconds.item())


def _one_line(problem: Exception) -> str:
    text = str(problem) if isinstance(problem, WrongResult) else traceback.format_exception_only(problem)[0]
    line = " ".join(text.split())[:_LONGEST_ERROR]
    return line.encode("ascii", "replace").decode()


def check_product(device: torch.device) -> float:
    """Multiply the same matrices as every other device, and return the operations a second of the best round.

    Their entries are -1, 0 and 1, so the product is exact in fp16, and its row sums are known without computing it.
    """
    size = _PRODUCT_SIZE[device.type]
    seeded = torch.Generator(device).manual_seed(0)
    entries = torch.randint(-1, 2, (2, size, size), generator=seeded, device=device)
    left, right = entries.to(_PRODUCT_DTYPE[device.type])
    row_sums = (left.float() * right.float().sum(1)).sum(1)
    seconds = []
    for _ in range(_PRODUCT_ROUNDS):
        start = time.perf_counter()
        for _ in range(_PRODUCTS_PER_ROUND):
            product = left @ right
        product[0, 0].item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
        _expect("the sum of a row of it", product.float().sum(1), row_sums)
    return 2 * size**3 * _PRODUCTS_PER_ROUND / min(seconds)


def _check_values(group: dist.ProcessGroup | None, members: list[int], rank: int, device: torch.device) -> None:
    """Run the collectives that ZeRO and TP use, on integers, which fp32 adds exactly in any order."""
    length = _VALUES_PER_RANK * len(members)

    def values_of(member: int) -> torch.Tensor:
        return (torch.arange(length, device=device) % 7 + member % 251 + 1).float()

    summed = values_of(rank)
    dist.all_reduce(summed, group=group)
    sent = values_of(rank)
    dist.broadcast(sent, members[0], group=group)
    gathered = torch.empty(length, device=device)
    all_gather_single(gathered, values_of(rank)[:_VALUES_PER_RANK].clone(), group=group)
    scattered = torch.empty(_VALUES_PER_RANK, device=device)
    reduce_scatter_single(scattered, values_of(rank), group=group)

    # Only now: a rank that raised between the collectives would leave the others waiting in the next one.
    total = torch.zeros(length, device=device)
    for member in members:
        total += values_of(member)
    _expect("all-reduce", summed, total)
    _expect("broadcast", sent, values_of(members[0]))
    _expect("all-gather", gathered, torch.cat([values_of(member)[:_VALUES_PER_RANK] for member in members]))
    _expect("reduce-scatter", scattered, total.chunk(len(members))[members.index(rank)])


def _check_all_to_all(group: dist.ProcessGroup | None, members: list[int], rank: int, device: torch.device) -> None:
    """Context parallelism's collective. Unlike a ring, it needs a connection between each pair of ranks."""
    peers = torch.tensor(members, device=device).repeat_interleave(_VALUES_PER_RANK)
    received = torch.empty_like(peers)
    dist.all_to_all_single(received, 2 * peers + rank, group=group)
    _expect("all-to-all", received, 2 * rank + peers)


def _expect(operation: str, got: torch.Tensor, wanted: torch.Tensor) -> None:
    if not torch.equal(got, wanted):
        index = int((got != wanted).nonzero()[0])
        raise WrongResult(f"{operation} gave {got[index].item():g} where {wanted[index].item():g} is right")


if __name__ == "__main__":
    main()
