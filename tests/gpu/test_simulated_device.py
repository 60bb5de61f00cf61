"""The simulated device can fail a case: it reports each planted fault, and nothing once the fault is corrected."""

import os
import socket
import sys
from pathlib import Path

import pytest

from mnlaunch.runtime.forks import ForkServer
from mnlaunch.supervision.preload import COLD_VARIABLE
from tests.support import simulated_device
from tests.support.hosts import Process
from tests.support.pool import ROOT
from tests.support.simulated_device import CannotSimulate, SimulatedDevices

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]

FAULTS_OF_PROGRAMS = {
    "stream-without-wait": {"race"},
    "stream-with-wait": set(),
    "collective-without-wait": {"race"},
    "collective-with-wait": set(),
    "free-without-record-stream": {"early-free"},
    "free-with-record-stream": set(),
    "prefetch-without-record-stream": {"early-free"},
    "prefetch-with-record-stream": set(),
    "dropped-handle": set(),
    "all-reduce-on-host": {"host-tensor"},
    "all-reduce-on-device": set(),
    "fork-after-init": {"init-before-fork"},
    "fork-after-device-count": set(),
    "other-rules": set(),
}

# It has no assertion, and computes the right sum.
CASE_WITH_A_RACE = """
import sys
from tests.support.hosts import Process

def test_race(machine):
    program = "import planted_faults; planted_faults.read_another_streams_result(waits=False)"
    Process([sys.executable, "-c", program], machine.environment(0), "tests/gpu").wait()
"""


def kinds_of(devices):
    return {fault.kind for fault in devices.new_faults()}


@pytest.mark.gpu_sample
def test_each_planted_fault_is_reported_and_its_correction_is_not(machine, tmp_path):
    command = [sys.executable, Path(__file__).with_name("planted_faults.py"), *FAULTS_OF_PROGRAMS]
    result = Process(command, machine.environment(0) | SimulatedDevices(tmp_path).environment()).wait()
    assert result.returncode == 0, result.output
    assert "Exception ignored" not in result.stderr, result.stderr
    assert {name: kinds_of(SimulatedDevices(tmp_path / name)) for name in FAULTS_OF_PROGRAMS} == FAULTS_OF_PROGRAMS


@pytest.mark.gpu_sample
def test_a_fault_fails_a_case_that_would_pass(tmp_path):
    (tmp_path / "test_race.py").write_text(CASE_WITH_A_RACE)
    plugins = ["-p", "tests.conftest", "-p", "tests.gpu.conftest"]
    command = [sys.executable, "-m", "pytest", *plugins, "--gpus=simulated", tmp_path / "test_race.py"]
    result = Process(command, cwd=ROOT).wait()
    assert "1 failed" in result.stdout, result.output
    assert "race: sum reads on stream 0" in result.stdout
    assert "in read_another_streams_result" in result.stdout


@pytest.mark.gpu_sample
def test_a_fork_server_that_recovers_from_an_import_that_initialises_cuda_is_reported(tmp_path):
    (tmp_path / "eager_library.py").write_text("import torch\ntorch.zeros(1, device='cuda')\n")
    (tmp_path / "greeting.py").write_text("print('forked')\n")
    devices = SimulatedDevices(tmp_path)
    env = os.environ | devices.environment() | {"CUDA_VISIBLE_DEVICES": devices.uuids[0]}
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"

    with ForkServer(["eager_library"], env) as server:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            fork = server.fork("greeting", [], {1: theirs.fileno()}, {})
            ours.settimeout(120)
            assert ours.recv(6) == b"forked"
            fork.cancel()
    assert kinds_of(devices) == {"init-before-fork", "cold-start"}


def test_ranks_that_start_cold_are_reported(machine, simulated, workload, tmp_path):
    job = workload.job(tmp_path, cluster=machine.cluster(1), train={"max_steps": 1})
    (result,) = machine.run(1, "run", job, env={COLD_VARIABLE: "1"})
    assert result.returncode == 0, result.output
    assert kinds_of(simulated) == {"cold-start"}


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(simulated_device, "_BUILDS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CannotSimulate, match=r"g\+\+, which is not on PATH"):
        simulated_device.build()


def test_a_cuda_build_of_torch_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_cuda.so").touch()
    (tmp_path / "torch-2.13.0.dist-info").mkdir()
    (tmp_path / "torch-2.13.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CannotSimulate, match="needs a CPU build of torch"):
        simulated_device.build()
