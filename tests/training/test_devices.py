"""A plain launch has no preflight, and must still not take a broken GPU for none."""

import sys

import pytest

from mnlaunch.findings import Failure
from mnlaunch.training import devices
from tests.support.gpus import fake_driver
from tests.support.hosts import Process

BROKEN = fake_driver(error=999) | {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def broken_driver(monkeypatch):
    monkeypatch.setattr(devices.torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    for name, value in BROKEN.items():
        monkeypatch.setenv(name, value)


def test_the_cpu_is_used_only_on_request(broken_driver, monkeypatch):
    for flags in ([], ["--use_cpu", "False"], ["--use_cpu=false"]):
        with pytest.raises(Failure, match="NVML error 999"):
            devices.require_working_gpus(flags)
    devices.require_working_gpus(["--use_cpu", "--seed=0"])
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    devices.require_working_gpus([])


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("flag", ["--model_name_or_path=.", "--script=train.py"])
def test_a_rank_of_a_plain_launch_stops_at_a_broken_driver(tmp_path, flag):
    (tmp_path / "train.py").write_text("import accelerate\nprint('trains')")
    result = Process([sys.executable, "-m", "mnlaunch.training.rank", flag], BROKEN, tmp_path).wait()
    assert result.returncode == 1 and "gpu-unavailable" in result.stderr, result.output
    assert "Traceback" not in result.stderr and "trains" not in result.stdout
