"""The GPUs that CUDA would see, from a stand-in for the driver."""

import re
from pathlib import Path

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cluster import gpus
from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.placement import place
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from tests.support.gpus import fake_driver, fake_gpus

WHOLE = Gpu("GPU-5d5ba0d6", "A100", 80 << 30, 4 << 20, "570.86.15")
BIG = Gpu("MIG-c7384736", "A100 MIG 3g.40gb", 39 << 30, 0, "570.86.15", parent="GPU-5d77e1f2")
SMALL = Gpu("MIG-a28ad590", "A100 MIG 1g.10gb", 9 << 30, 0, "570.86.15", parent="GPU-5d77e1f2")


def node(**more):
    def handle(gpu, **rest):
        return {"uuid": gpu.uuid, "name": gpu.name, "total": gpu.total_bytes, "used": gpu.used_bytes, **rest}

    instances = [handle(BIG, instance=2), handle(BIG, instance=2, uuid="MIG-second-ci"), handle(SMALL, instance=9)]
    lost, split, unpartitioned = None, {"uuid": BIG.parent, "mig": instances}, {"uuid": "GPU-00", "mig": []}
    return fake_driver(gpus=[handle(WHOLE), lost, split, unpartitioned], **more)


def test_the_devices_are_those_that_cuda_enumerates():
    assert gpus.visible_gpus(node()) == [WHOLE, BIG, SMALL]
    assert [gpu.uuid for gpu in gpus.visible_gpus(node(driver="550.90.07"))] == [BIG.uuid]
    assert gpus.visible_gpus(fake_driver(gpus=[{"uuid": "GPU-77", "name": "GB10"}]))[0].total_bytes is None


def test_a_node_runs_a_rank_for_each_whole_gpu():
    assert gpus.visible_gpu_count(fake_gpus(8)) == 8
    assert gpus.visible_gpu_count({**fake_gpus(8), "CUDA_VISIBLE_DEVICES": ""}) == 0
    assert gpus.visible_gpu_count(node()) == 1


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("1, 0", [BIG, WHOLE]),
        ("0,5,1", [WHOLE]),
        ("0,-1,1", [WHOLE]),
        ("GPU-5d5", [WHOLE]),
        ("GPU-5d", []),
        ("MIG-a28ad590", [SMALL]),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices(wanted, expected):
    assert gpus.select([WHOLE, BIG, SMALL], wanted) == expected


@given(st.none() | st.text() | st.text("012,-GPUMI5d "))
def test_no_setting_invents_a_gpu(wanted):
    assert set(gpus.select([WHOLE, BIG, SMALL], wanted)) <= {WHOLE, BIG, SMALL}


NO_LIBRARY = fake_driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


@pytest.fixture(autouse=True)
def device_files(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_DEVICE_FOLDER", tmp_path)
    return tmp_path


@pytest.mark.parametrize("environ", [NO_LIBRARY, fake_gpus(0), fake_gpus(2) | {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}])
def test_a_machine_without_a_driver_or_with_its_gpus_hidden_has_none(environ):
    assert gpus.visible_gpus(environ) == []
    gpus.refuse_cpu_fallback(environ)


@pytest.mark.parametrize(
    ("environ", "device_file", "said"),
    [
        *((fake_driver(error=code), None, f"NVML error {code}") for code in (4, 9, 999)),
        (fake_driver(crash=True), None, "crashed"),
        (fake_driver(gpus=[None, None]), None, "none of them can be used"),
        (fake_gpus(2) | {"CUDA_VISIBLE_DEVICES": "2"}, None, "names none of its GPUs"),
        (NO_LIBRARY, "nvidia3", "libnvidia-ml"),
        (fake_gpus(0), "nvidia0", "the job was given none"),
        (NO_LIBRARY, "kfd", "AMD"),
    ],
)
def test_gpus_that_cannot_be_used_are_never_a_reason_to_train_on_the_cpu(device_files, environ, device_file, said):
    if device_file:
        (device_files / device_file).touch()
    assert place(job_from({}, trains=False), None, environ).device == "cuda"
    with pytest.raises(Failure, match=said):
        gpus.refuse_cpu_fallback(environ)


def test_a_broken_driver_is_a_fault_and_not_a_machine_without_gpus(monkeypatch):
    mismatched = fake_driver(error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert "different versions" in gpus.visible_gpus(mismatched)[0].fault
    monkeypatch.setattr(gpus, "DRIVER_SECONDS", 0.2)
    hung = gpus.visible_gpus({**fake_driver(hang=True), "CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"})
    assert [gpu.fault for gpu in hung] == ["The NVIDIA driver did not answer in 0.2 s."] * 2


def test_the_real_library_has_every_name_that_is_used():
    used = set(re.findall(r"pynvml\.(\w+)", Path(gpus.__file__).with_name("nvml.py").read_text()))
    assert len(used) > 10 and used <= set(dir(pynvml))
