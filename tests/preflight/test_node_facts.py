"""GPUs from tool output, and NCCL's own rules for interfaces and settings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cluster import gpus, nccl
from mnlaunch.cluster.interfaces import Interface
from tests.support.preflights import fake_gpus

QUERY = """\
GPU-5d5ba0d6-d33d, 81920, 4, 570.86.15, NVIDIA A100-SXM4-80GB
GPU-5d77e1f2-0c1a, 81920, [Insufficient Permissions], 570.86.15, NVIDIA A100-SXM4-80GB
Unable to determine the device handle for GPU2: 0000:47:00.0: Unknown Error
"""
LISTING = """\
GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-5d5ba0d6-d33d)
GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-5d77e1f2-0c1a)
  MIG 3g.40gb     Device  0: (UUID: MIG-c7384736-a75d)
  MIG 1g.10gb     Device  1: (UUID: MIG-a28ad590-3fda)
"""
WHOLE, BIG, SMALL = ("GPU-5d5ba0d6-d33d", 80 << 30), ("MIG-c7384736-a75d", 40e9), ("MIG-a28ad590-3fda", 10e9)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, [WHOLE, BIG]),
        ("1, 0", [BIG, WHOLE]),
        ("0,5,1", [WHOLE]),
        ("0,-1,1", [WHOLE]),
        ("GPU-5d5", [WHOLE]),
        ("GPU-5d", []),
        ("MIG-a28ad590-3fda", [SMALL]),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices(wanted, expected):
    found = gpus.parse_query(QUERY)
    visible = gpus.select(found, gpus.parse_slices(LISTING, found), wanted)
    assert [(gpu.uuid, gpu.total_bytes) for gpu in visible] == expected


@given(st.text(), st.text(), st.none() | st.text())
def test_no_tool_output_or_setting_invents_a_gpu(query, listing, wanted):
    found = gpus.parse_query(QUERY + query)
    assert all(gpu in found for gpu in gpus.select(found, gpus.parse_slices(listing, found), wanted))


def test_gpus_come_from_nvidia_smi_or_else_from_the_driver(tmp_path, monkeypatch):
    environ = fake_gpus(tmp_path / "bin", 8)
    assert gpus.visible_gpu_count(environ) == 8
    assert gpus.visible_gpu_count({**environ, "CUDA_VISIBLE_DEVICES": ""}) == 0
    (tmp_path / "0000:18:00.0").mkdir()
    (tmp_path / "0000:18:00.0" / "information").write_text(
        "Model: \t\t NVIDIA L4\nIRQ:   \t\t 16\nGPU UUID: \t GPU-77\n"
    )
    monkeypatch.setattr(gpus, "DRIVER_FOLDER", tmp_path)
    assert gpus.visible_gpus({"PATH": str(tmp_path)}) == [gpus.Gpu("GPU-77", "NVIDIA L4")]


def host(*names):
    special = {"lo": ("127.0.0.1/8", "::1/128"), "veth1": ("fe80::1/64",), "eth9": ("10.9.0.1/24", "fd00::9/64")}
    return [
        Interface(name.rstrip("!"), special.get(name, (f"10.{index}.0.1/24",)), running=name[-1] != "!")
        for index, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("names", "settings", "expected"),
    [
        ("lo eth0 ib0 ibp5s0", {}, "ib0 ibp5s0"),
        ("lo eth0 ib0!", {}, "eth0"),
        ("lo docker0 virbr0 veth1 br-5f2c eth0", {}, "br-5f2c eth0 veth1"),
        ("lo virbr0 docker0", {}, "docker0"),
        ("lo virbr0", {}, "lo"),
        ("lo eth0 eth1", {"NCCL_COMM_ID": "10.2.0.7:1234"}, "eth1"),
        ("lo eth1 eth10", {"NCCL_SOCKET_IFNAME": "eth1"}, "eth1 eth10"),
        ("lo eth1 eth10", {"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ("lo eth0 ib0", {"NCCL_SOCKET_IFNAME": "ib0,eth0"}, "eth0 ib0"),
        ("lo docker0 eth0", {"NCCL_SOCKET_IFNAME": "^docker0"}, "lo eth0"),
        ("lo eth1 eth10", {"NCCL_SOCKET_IFNAME": "^=lo,eth1"}, "eth10"),
        ("lo eth0 ib0", {"NCCL_SOCKET_IFNAME": "e"}, "ib0"),
        ("lo eth0", {"NCCL_SOCKET_IFNAME": "ens"}, ""),
        ("lo eth0 eth9", {"NCCL_SOCKET_FAMILY": "AF_INET6"}, "eth9"),
    ],
)
def test_nccl_chooses_by_its_own_rules(names, settings, expected):
    assert [one.name for one in nccl.chosen_interfaces(host(*names.split()), settings)] == expected.split()


def test_nccl_ib_hca_names_ports_too():
    ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)]
    assert [nccl.matches(name, "=mlx5_1:2", port) for name, port in ports] == [False, True, False]
    assert [nccl.matches(name, "^mlx5_1:1", port) for name, port in ports] == [False, True, False]


def test_the_environment_beats_the_users_file_which_beats_the_systems(tmp_path, monkeypatch):
    (tmp_path / ".nccl.conf").write_text("#NCCL_D=user\nNCCL_A=user\nNCCL_B=user\n")
    (tmp_path / "system").write_text("NCCL_B=system\nNCCL_C==eth0\n")
    monkeypatch.setattr(nccl, "SYSTEM_CONF", str(tmp_path / "system"))
    settings = nccl.with_conf_files({"HOME": str(tmp_path), "NCCL_A": "env"})
    assert settings == {"HOME": str(tmp_path), "NCCL_A": "env", "NCCL_B": "user", "NCCL_C": "=eth0"}
