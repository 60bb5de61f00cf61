"""Two nodes, with one device and with three, each use what they have."""

import pytest

from mnlaunch.verify.devices import free_port
from tests.support.hosts import MNLAUNCH, Process
from tests.support.simulated_device import SimulatedDevices

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_one_and_three_devices_match_one_cpu_process(workload, tmp_path, engine):
    (tmp_path / "devices").mkdir()
    devices = SimulatedDevices(tmp_path / "devices", count=4)
    cluster = {"nodes": 2, "device": "cuda", "master_addr": "127.0.0.1", "master_port": free_port()}
    job = workload.job(tmp_path, cluster=cluster, parallel={"engine": engine})
    nodes = []
    for rank, own in enumerate([devices.uuids[:1], devices.uuids[1:]]):
        env = devices.environment() | {"CUDA_VISIBLE_DEVICES": ",".join(own), "HF_HUB_OFFLINE": "1"}
        nodes.append(Process([*MNLAUNCH, "run", job, f"--node-rank={rank}"], env))
    results = [node.wait() for node in nodes]
    assert [result.returncode for result in results] == [0, 0], [result.output for result in results]
    assert "1 + 3 ranks, tp 1 x dp 4, nccl" in results[0].output
    assert not devices.new_faults()
    workload.assert_matches(tmp_path / "out")
