"""`make test-gpu` hides the GPUs from pytest, which computes the references, and names them in --gpus."""

import os

import pytest

from mnlaunch.cluster.gpus import visible_gpus
from tests.support.one_rank_nodes import OneRankNodes, OneRankPool
from tests.support.simulated_device import CannotSimulate, SimulatedDevices, summary

_SIMULATED = pytest.StashKey[SimulatedDevices]()


@pytest.fixture(scope="session")
def machine(request, tmp_path_factory):
    given = request.config.getoption("--gpus")
    if given is None:
        pytest.skip("runs under `make test-gpu`")
    if given == "none":
        return OneRankNodes(())
    if given == "simulated":
        try:
            devices = SimulatedDevices(tmp_path_factory.mktemp("device-log"))
        except CannotSimulate as problem:
            pytest.exit(str(problem), 1)
        request.config.stash[_SIMULATED] = devices
        return OneRankNodes(devices.uuids, devices.environment())

    environ = dict(os.environ)  # the query needs PYTHONPATH, where NVML's package may come from wheels/
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    if given != "all":
        environ["CUDA_VISIBLE_DEVICES"] = given
    gpus = visible_gpus(environ)
    if not gpus:
        pytest.exit("There is no GPU here. `make test-gpu GPUS=simulated` runs the same cases without one.", 1)
    return OneRankNodes(tuple(gpu.uuid for gpu in gpus))


@pytest.fixture(scope="session")
def ranks(machine, tmp_path_factory):
    pool = OneRankPool(tmp_path_factory.mktemp("pool"), machine)
    yield pool
    pool.stop()


@pytest.fixture
def simulated(machine, request):
    """The simulated devices, for a case that needs them and no other."""
    if _SIMULATED not in request.config.stash:
        pytest.skip("needs GPUS=simulated")
    return request.config.stash[_SIMULATED]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On the simulated device, a case fails if any of its processes had a fault, whatever it computed."""
    try:
        return (yield)
    finally:
        devices = item.config.stash.get(_SIMULATED, None)
        faults = devices.new_faults() if devices else []
        if faults:
            pytest.fail(summary(faults), pytrace=False)
