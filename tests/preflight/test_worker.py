"""The worker and its messages, with two ranks on loopback."""

import asyncio
import contextlib
import os

import pytest

from mnlaunch.preflight.collective import Worker
from mnlaunch.preflight.worker_messages import ForkRanks
from mnlaunch.runtime.forks import ForkServer

pytestmark = pytest.mark.slow


async def run_two_ranks(server, gloo_beside_nccl):
    worker = Worker(os.environ, "127.0.0.1", server)
    groups = {"tp": [[0, 1]], "dp": [[0], [1]]}
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    try:
        assert (await worker.poll(120)).ready
        worker.start(ForkRanks(0, 2, 2, "cpu", "127.0.0.1", worker.state.port, groups, gloo_beside_nccl, env))
        return await worker.poll(120)
    finally:
        await worker.stop()


@pytest.mark.parametrize(("forked", "gloo_beside_nccl"), [(False, False), (True, True)])
def test_every_rank_reports_its_measurements(forked, gloo_beside_nccl):
    with ForkServer(["torch"], os.environ) if forked else contextlib.nullcontext() as server:
        state = asyncio.run(run_two_ranks(server, gloo_beside_nccl))
    assert {number: (rank.phase, rank.error) for number, rank in state.ranks.items()} == {
        0: ("done", ""),
        1: ("done", ""),
    }
    assert all(rank.flops > 0 and set(rank.speeds) == {"world", "tp"} for rank in state.ranks.values())
