"""Unequal nodes on two namespace hosts train what one stock process does, however they are started."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.hosts import MNLAUNCH, Network, Process
from tests.support.runs import await_text, processes_left, start, survive
from tests.support.sshd import SshHosts
from tests.support.workload import Workload

pytestmark = pytest.mark.slow
sweep = pytest.mark.sweep

NODE_0 = {"master_addr": "node-0"}


def assert_ended_with(status, nodes):
    results = [node.wait() for node in nodes]
    assert [result.returncode for result in results] == [status] * len(nodes), [result.output for result in results]
    return results


def assert_matches_with_batch_12(work, folder):
    """A workload's own global batch, 8, is no multiple of dp 3 or 6."""
    from mnlaunch.verify.parity import Differences, train_stock

    train_stock(work.train, 12, folder / "reference", None, "sft")
    differences = Differences.between(folder / "out", folder / "reference")
    assert not differences.beyond_limits(), differences


def generated_commands(job, folder):
    """What `generate` prints for each node, for a shell."""
    result = Process([*MNLAUNCH, "generate", job, f"--out={folder}/generated"]).wait()
    assert result.returncode == 0, result.output
    programs = shlex.quote(str(Path(sys.executable).parent))
    return [f"PATH={programs}:$PATH {line}" for line in re.findall(r"^# node \d\n(.*)", result.stdout, re.M)]


def test_each_node_brings_its_own_ranks_and_a_killed_rank_is_restarted(workload, tmp_path):
    job = workload.job(tmp_path, cluster={"nodes": 2, **NODE_0}, train={"save_steps": 2}, supervise={"max_restarts": 1})
    with Network(2) as net:
        nodes = [
            net[rank].start([*MNLAUNCH, "run", job, f"--node-rank={rank}"], {"NPROC_PER_NODE": count})
            for rank, count in enumerate("13")
        ]
        await_text(nodes[0], "3/6")
        (first, second), _, _ = survive(net, nodes, "kill")
        output = assert_ended_with(0, nodes)[0].output
        assert not processes_left(net.hosts)
    assert first == second and "Rank 3 on node-1 was killed" in first
    assert "Preflight passed: 1 + 3 ranks" in output and "nodes-unequal" in output and "Resuming from" in output
    assert json.loads((tmp_path / "out/mnlaunch/preflight.json").read_text())["layout"]["procs_per_node"] == [1, 3]
    workload.assert_matches(tmp_path / "out")


@sweep
@pytest.mark.parametrize(("engine", "procs"), [("deepspeed", [3, 1]), ("fsdp2", [1, 3])])
def test_the_generated_commands_work_without_mnlaunchs_launcher(workload, tmp_path, engine, procs):
    job = workload.job(tmp_path, cluster={"procs_per_node": procs, **NODE_0}, parallel={"engine": engine})
    commands = generated_commands(job, tmp_path)
    with Network(2) as net:
        assert_ended_with(0, [host.start(["sh", "-c", line]) for host, line in zip(net.hosts, commands, strict=True)])
    workload.assert_matches(tmp_path / "out")


@sweep
def test_a_plain_launch_that_shares_the_ranks_out_evenly_is_stopped(workload, tmp_path):
    job = workload.job(tmp_path, cluster={"procs_per_node": [1, 3], **NODE_0})
    commands = [re.sub(r"--num_processes=\d+", "", line) for line in generated_commands(job, tmp_path)]
    with Network(2) as net:
        nodes = [host.start(["sh", "-c", line]) for host, line in zip(net.hosts, commands, strict=True)]
        first, second = assert_ended_with(1, nodes)
    assert "Node 0 started 2 processes, but the job gives it 1" in first.output
    assert "Node 1 started 2 processes, but the job gives it 3" in second.output


@sweep
def test_a_hostfiles_slots_over_ssh_with_tp(tmp_path):
    work = Workload(tmp_path)
    (tmp_path / "hostfile").write_text("node-0 slots=4\nnode-1 slots=2\n")
    job = work.job(tmp_path, cluster={"hosts": "hostfile"}, parallel={"tp": 2}, batch={"global": 12})
    with SshHosts(2) as ssh:
        result = ssh.run([*MNLAUNCH, "run", job], cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert "4 + 2 ranks, tp 2 x dp 3" in result.output
    assert_matches_with_batch_12(work, tmp_path)


@sweep
@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_resumes_from_equal_nodes_on_unequal_ones_and_back(workload, tmp_path, engine):
    stages = [(1, 2), ([3, 1], 4), (1, None)]  # the ranks, and the step whose checkpoint the next stage starts from
    with Network(2) as net:
        for index, (procs, kept_step) in enumerate(stages):
            cluster = {"nodes": 2, "procs_per_node": procs, **NODE_0}
            job = workload.job(tmp_path, cluster=cluster, parallel={"engine": engine}, train={"save_steps": 2})
            output = assert_ended_with(0, start(net, job, *(["--resume"] if index else [])))[0].output
            assert ("Resharding" in output) == bool(index)
            for step in range((kept_step or 6) + 2, 7, 2):
                (tmp_path / f"out/checkpoint-{step}").rename(tmp_path / f"dropped-{index}-{step}")
    workload.assert_matches(tmp_path / "out")


@sweep
def test_verify_tries_unequal_nodes(workload, tmp_path):
    job = workload.job(tmp_path, cluster={"procs_per_node": [3, 1]})
    result = Process([*MNLAUNCH, "verify", job]).wait()
    assert result.returncode == 0, result.output
    assert "dp 3, ZeRO-3, unequal nodes" in result.output


@sweep
def test_cp_across_unequal_nodes_that_share_no_storage(workload, tmp_path):
    cluster = {"procs_per_node": [1, 3], **NODE_0}
    job = workload.job(tmp_path, cluster=cluster, parallel={"cp": 2}, train={"output_dir": "out", "save_steps": 3})
    with Network(2) as net:
        nodes = []
        for rank, host in enumerate(net.hosts):
            (tmp_path / host.name).mkdir()
            nodes.append(host.start([*MNLAUNCH, "run", job, f"--node-rank={rank}"], cwd=tmp_path / host.name))
        assert_ended_with(0, nodes)
    workload.assert_matches(tmp_path / "node-0/out")


@sweep
def test_hybrid_sharding_over_local_nodes_that_form_equal_replicas(tmp_path):
    work = Workload(tmp_path)
    parallel = {"engine": "fsdp2", "shard_nodes": 2}
    job = work.job(tmp_path, cluster={"procs_per_node": [2, 1, 1, 2]}, parallel=parallel, batch={"global": 12})
    (result,) = assert_ended_with(0, [Process([*MNLAUNCH, "run", job, "--local"])])
    assert "(2 replicas x 3 shards)" in result.output
    assert_matches_with_batch_12(work, tmp_path)
