"""The command on this machine: --local, and an accelerate config in place of a job."""

import json
import os
import pty
import signal
import socket
import subprocess

import pytest

from mnlaunch.findings import UsageError
from mnlaunch.preflight.accelerate import AccelerateConfig, read_accelerate_config
from tests.support.gpus import fake_gpus
from tests.support.hosts import MNLAUNCH, Process
from tests.support.preflights import command, fault, passed

CONFIG = """\
compute_environment: LOCAL_MACHINE
deepspeed_config:
  deepspeed_config_file: ds.json
gpu_ids: 2,3
machine_rank: 1
main_process_ip: node-0
main_process_port: '9686'
num_machines: 2
num_processes: 4
use_cpu: false
"""


def local(*flags):
    return passed([Process([*MNLAUNCH, "preflight", "--local", "--json", *flags]).wait()])


def test_local_nodes_pass_cleanly_with_tp_groups_that_span_them():
    report = local("--num_machines=4", "--num_processes=4", "--set=parallel.tp=2", "--set=cluster.device=cpu")
    assert [one for one in report["findings"] if one["code"] != "host-limit"] == []
    assert report["coverage"]["collective"] == "gloo" and set(report["bus_bytes_per_s"]) == {"world", "tp", "dp"}


def test_a_port_that_is_in_use_on_a_single_machine():
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        result = Process(
            [*MNLAUNCH, "preflight", "--no-collective", "--timeout=0.1", f"--main_process_port={port}"]
        ).wait()
    assert result.returncode == 1 and "✗ port-in-use" in result.stdout and f"pid {os.getpid()}" in result.stdout


def test_a_terminal_gets_a_live_line_and_ctrl_c_leaves_no_process(two):
    terminal, inner = pty.openpty()
    node = subprocess.Popen(
        two[0].wrap(command(two, 0, collective=True)), stderr=inner, env={**os.environ, "TERM": "xterm"}
    )
    os.close(inner)
    shown = b""
    while b"Not arrived: 1" not in shown:  # ends with an error when the node does, at its timeout
        shown += os.read(terminal, 4096)
    assert b"\n" not in shown and len(two[0].pids()) == 2
    node.send_signal(signal.SIGINT)
    assert (node.wait(30), two[0].pids()) == (130, [])
    os.close(terminal)


@pytest.mark.slow
def test_gpus_that_torch_cannot_open():
    env = {**fake_gpus(1), "CUDA_VISIBLE_DEVICES": "GPU-aaaaaaaa-0000"}
    finding = fault([Process([*MNLAUNCH, "preflight", "--local", "--json"], env).wait()], "collective-failed")
    assert "Rank 0" in finding["message"] and "in opening the device" in finding["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_accelerate_config_describes_the_cluster(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps({"tensor_parallel": {"autotp_size": 2}}), encoding)
    (tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    sets = ("cluster.nodes=2", 'cluster.master_addr="node-0"', "cluster.master_port=9686", "parallel.tp=2")
    assert read_accelerate_config(tmp_path / "config.yaml") == AccelerateConfig(sets, 1, 4, "2,3")


def test_an_accelerate_config_that_is_not_utf_8_is_refused_for_that(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG, "utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        read_accelerate_config(tmp_path / "config.yaml")


def test_a_bad_value_in_an_accelerate_config_has_its_line(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG.replace("num_machines: 2", "num_machines: $NNODES"))
    with pytest.raises(UsageError, match=r"config.yaml:8\n  num_machines is '\$NNODES'"):
        read_accelerate_config(tmp_path / "config.yaml")
