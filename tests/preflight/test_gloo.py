"""gloo's interface on nodes with GPUs, where a gloo group can appear beside NCCL."""

import json
import sys

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from tests.support.gpus import fake_gpus
from tests.support.preflights import fault, found, passed, run_all

OFFLOAD = ["--set=parallel.engine=fsdp2", "--set=parallel.offload=all"]


def on_gpus(net, *flags, env=None):
    each = {rank: {"env": fake_gpus(1, tag=tag)} for rank, tag in enumerate("ab")}
    return run_all(net, *flags, env=env, each=each)


def gloo_interfaces(report):
    return [node["env"]["GLOO_SOCKET_IFNAME"] for node in report["nodes"]]


def resolve_own_names_to_loopback(net):
    for host in net.hosts:
        hosts = host.etc / "hosts"
        hosts.write_text(hosts.read_text().replace(f"{host.address} {host.name}\n", f"127.0.1.1 {host.name}\n"))


def test_an_interface_that_gloo_cannot_use_stops_fsdp2_offload_and_warns_any_other_job(two):
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    error = fault(on_gpus(two, *OFFLOAD, env=env), "interface-unreachable", ["node-0", "node-1"])
    assert "gloo would use lo" in error["message"] and "export GLOO_SOCKET_IFNAME=eth0" in error["fix"]

    warning = found(passed(on_gpus(two, env=env)), "interface-unreachable")
    assert warning["severity"] == "warning" and "only with a gloo group" in warning["message"]


def test_gloo_gets_the_interface_that_was_proved_for_nccl(two):
    """eth0 carries only the rendezvous, and `auto` never considers a tunnel."""
    two.add_network(["tun0"] * 2, ["10.78.0.1/24", "10.78.0.2/24"])
    resolve_own_names_to_loopback(two)
    for host in two.hosts:
        host.filter("iifname eth0 tcp flags & (syn|ack) == syn tcp dport != 29500 reject with tcp reset")
    report = passed(on_gpus(two, *OFFLOAD, env={"NCCL_SOCKET_IFNAME": "tun0"}))
    assert gloo_interfaces(report) == ["tun0", "tun0"]
    assert "export GLOO_SOCKET_IFNAME=tun0" in found(report, "hostname-loopback")["fix"]


def test_gloos_interface_in_nccl_conf_does_not_count_as_set(two, tmp_path):
    (tmp_path / ".nccl.conf").write_text("GLOO_SOCKET_IFNAME=eth9\n")
    assert gloo_interfaces(passed(on_gpus(two, env={"HOME": str(tmp_path)}))) == ["eth0", "eth0"]


def test_generated_commands_send_nccl_and_gloo_through_the_jobs_interface(tmp_path):
    cluster = {"nodes": 2, "procs_per_node": 1, "interface": "ib0"}
    job = {"cluster": cluster, "train": {"model_name_or_path": "./model", "dataset_name": "data.jsonl"}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    result = CliRunner().invoke(app, ["generate", str(tmp_path / "job.json"), f"--out={tmp_path}"])
    commands = [line for line in result.stdout.splitlines() if " accelerate launch " in line]
    assert len(commands) == 2, result.output
    assert all("NCCL_SOCKET_IFNAME==ib0 GLOO_SOCKET_IFNAME=ib0" in command for command in commands)


_CHOICES = """
import json, os
from mnlaunch.cluster.gloo import gloo_environment
rank = {"MASTER_ADDR": "node-0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
changes = [{}, {"NCCL_SOCKET_IFNAME": "ens"}, {"GLOO_SOCKET_IFNAME": "ens5"}]
changes += [{"WORLD_SIZE": "2"}, {"MASTER_ADDR": "::1"}]
print(json.dumps([gloo_environment(rank | change).get("GLOO_SOCKET_IFNAME") for change in changes]))
"""


@pytest.mark.parametrize(("looped", "expected"), [(True, ["eth0", "ens5", None, None, None]), (False, [None] * 5)])
def test_a_plain_launch_names_an_interface_only_where_gloo_would_advertise_loopback(two, looped, expected):
    two.add_network(["ens5"] * 2, ["10.78.0.1/24", "10.78.0.2/24"])
    if looped:
        resolve_own_names_to_loopback(two)
    for process in [host.start([sys.executable, "-c", _CHOICES]) for host in two.hosts]:
        assert json.loads(process.wait().stdout) == expected
