"""Spare nodes, and going on with fewer."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cluster.hosts import with_hosts_listed
from mnlaunch.cluster.placement import known
from mnlaunch.configs.sbatch_options import sbatch_options
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.supervision.assignment import PATIENCE, NodePool, layouts_of
from mnlaunch.supervision.status import RunStatus
from tests.support.hosts import MNLAUNCH, Network
from tests.support.runs import LOOP, await_text, loop_job, processes_of, rank_process, remove_node
from tests.support.slurm import Slurm, until
from tests.support.sshd import SshHosts

TIMEOUT = 600


def blame(pool, code, *numbers):
    report = SimpleNamespace(nodes=[SimpleNamespace(rank=rank, name=f"n{n}") for rank, n in enumerate(pool.assigned)])
    return pool.blame([Finding(code, "", nodes=tuple(f"n{number}" for number in numbers))], report)


def test_all_are_checked_and_a_spare_takes_the_rank_of_a_blamed_node_and_then_the_job_shrinks():
    pool = NodePool([3, 2], spares=1)
    assert not pool.choose([1, 2], PATIENCE - 1, TIMEOUT)
    assert pool.choose([1, 2, 3], 0, TIMEOUT) and (pool.assigned, pool.trains) == ([0, 1, 2, 3], False)
    assert blame(pool, "gpu-unhealthy", 1)
    assert pool.choose([1, 2, 3], 0, TIMEOUT) and (pool.assigned, pool.trains) == ([0, 3, 2], True)
    assert blame(pool, "node-lost", 3) and pool.can_go_on
    assert pool.choose([1, 2], 0, TIMEOUT) and pool.assigned == [0, 2]
    assert blame(pool, "node-lost", 2) and not pool.can_go_on and not pool.choose([1], TIMEOUT, TIMEOUT)
    assert "node 2 is missing, node 3 is missing and node 1 was blamed" in pool.too_few([1]).message
    assert pool.choose([2, 3], 0, TIMEOUT) and pool.assigned == [0, 2, 3]


def test_a_node_that_came_back_is_a_spare_and_one_that_left_is_not_waited_for():
    pool = NodePool([2, 1], spares=1)
    assert pool.choose([2], PATIENCE, TIMEOUT) and pool.assigned == [0, 2]
    pool.note_waiting([1])
    assert blame(pool, "node-lost", 2) and not pool.choose([], 0, TIMEOUT)
    assert pool.choose([1], 0, TIMEOUT) and pool.assigned == [0, 1]

    pool = NodePool([2, 1], spares=1)
    pool.note_waiting([])
    assert blame(pool, "node-lost", 1) and pool.choose([], 0, TIMEOUT) and pool.assigned == [0]


def test_a_node_with_a_gpu_too_few_is_replaced():
    assert blame(NodePool([3], spares=1), "world-size-mismatch", 2)


@pytest.mark.parametrize(("code", "numbers"), [("rank-killed", [1]), ("node-lost", [0]), ("path-missing", [0, 1])])
def test_no_node_is_replaced_for_what_is_not_its_own_fault(code, numbers):
    assert not blame(NodePool([2], spares=1), code, *numbers)


def test_a_late_node_is_waited_for_longer_before_shrinking_than_before_using_a_spare():
    assert NodePool([2, 1], spares=1).choose([2], PATIENCE, TIMEOUT)
    assert not NodePool([2, 1], spares=1).choose([], TIMEOUT - 1, TIMEOUT)


@given(st.lists(st.sets(st.integers(-1, 9)), max_size=6))
def test_the_assigned_are_distinct_nodes_that_are_there_with_node_0_first(waiting_nodes):
    pool = NodePool([6, 3, 2], spares=2)
    for present in waiting_nodes:
        if pool.choose(present, TIMEOUT, TIMEOUT):
            assert pool.assigned[0] == 0 and len(set(pool.assigned)) == len(pool.assigned)
            assert set(pool.assigned) <= {0, *present} & set(range(8))
            assert not pool.trains or len(pool.assigned) in (6, 3, 2)


def test_a_job_shrinks_only_to_sizes_that_keep_its_global_batch():
    job = job_from({"script": "t.py", "cluster": {"nodes": 6}, "parallel": {"tp": 2}, "supervise": {"min_nodes": 2}})
    layouts = layouts_of(job, layout_of(job, 6, 2))
    assert {nodes: layout.accumulation for nodes, layout in layouts.items()} == {6: 1, 3: 2, 2: 3}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"supervise": {"spare_nodes": 1}}, "needs cluster.nodes"),
        ({"cluster": {"nodes": 2}, "supervise": {"min_nodes": 3}}, "is more than cluster.nodes"),
        ({"cluster": {"nodes": 2}, "supervise": {"min_nodes": 1}, "trainer_flags": False}, "shrink the global batch"),
        (
            {"cluster": {"nodes": 2}, "supervise": {"spare_nodes": 1}, "kubernetes": {"image": "i"}},
            "not for Kubernetes",
        ),
    ],
)
def test_refused(sections, words):
    with pytest.raises(UsageError, match=words):
        job_from({"script": "t.py", **sections})


def test_hosts_and_sbatch_count_the_spares():
    job = job_from({"script": "t.py", "cluster": {"nodes": 2, "hosts": list("abc")}, "supervise": {"spare_nodes": 1}})
    assert known(with_hosts_listed(job), {}).nodes == 2
    assert sbatch_options(job, 2, Path())["nodes"] == "3"
    with pytest.raises(
        UsageError, match=r"nodes is 2, with 1 more in supervise.spare_nodes, but cluster.hosts lists 2"
    ):
        known(job.with_cluster(hosts=["a", "b"]), {})


@pytest.mark.slow
def test_a_spare_replaces_a_node_that_preflight_blames_and_all_end_with_node_0(tmp_path):
    job = loop_job(tmp_path, supervise={"spare_nodes": 1})
    with Network(3) as net:
        command = [*MNLAUNCH, "run", job]
        nodes = [
            host.start([*command, f"--node-rank={rank}"], {"GLOO_SOCKET_IFNAME": "eth9"} if rank == 1 else {}, tmp_path)
            for rank, host in enumerate(net.hosts)
        ]
        await_text(nodes[0], "did step 3.")
        assert "interface-missing   node-1" in nodes[0].so_far().stdout
        assert "Going on with nodes 0, 2." in nodes[0].so_far().stdout
        os.killpg(nodes[0].popen.pid, signal.SIGKILL)
        blamed, spare = (node.wait() for node in nodes[1:])
    assert (blamed.returncode, spare.returncode) == (1, 1) and "Node 0 (node-0, rank 0) was lost" in spare.stdout


@pytest.mark.slow
def test_nodes_that_share_a_machine_are_told_apart(tmp_path):
    job = loop_job(tmp_path, cluster={"nodes": 3}, supervise={"spare_nodes": 1})
    with Network(1) as net:
        run = net[0].start([*MNLAUNCH, "run", job, "--local"], cwd=tmp_path)
        await_text(run, "did step 3.")
        next(node for node in psutil.Process(run.popen.pid).children() if "--node-rank=1" in node.cmdline()).kill()
        await_text(run, "Going on with nodes 0, 3, 2.")
        assert "Node 1 (node-0/1, rank 1) was lost" in run.so_far().output


@pytest.mark.slow
def test_on_slurm_a_hung_node_does_not_hold_the_allocation_and_a_downed_node_0_requeues_the_job(tmp_path):
    supervise = {"spare_nodes": 1}
    with Slurm(3) as slurm:
        job_id, log = slurm.submit(loop_job(tmp_path, supervise=supervise), tmp_path)
        until(lambda: log.exists() and "did step 3." in log.read_text(), "a step")
        for process in processes_of(slurm.nodes[2]):
            process.suspend()
        rank_process(slurm.nodes[0], 0).kill()
        assert slurm.wait(job_id, 120) == "FAILED" and not list(tmp_path.glob(".end-*")), log.read_text()

        slurm.wait_until_idle()
        job_id, log = slurm.submit(loop_job(tmp_path, supervise=supervise), tmp_path)
        until(lambda: log.exists() and "did step 3." in log.read_text(), "a step")
        everything = [psutil.Process(pid) for pid in slurm.nodes[0].pids()]
        for process in everything:
            process.suspend()
        slurm.run(["scontrol", "update", "NodeName=node-0", "State=DOWN", "Reason=test"])
        # As in a power cut, srun gets no chance to end the other nodes' tasks.
        for process in sorted(everything, key=lambda process: process.name() != "srun"):
            process.kill()
        until(lambda: slurm.show(job_id)["Restarts"] == "1", lambda: str(slurm.show(job_id)), 60)


@pytest.mark.slow
@pytest.mark.sweep
def test_on_slurm_a_frozen_node_0_does_not_hold_the_allocation(tmp_path):
    with Slurm(3) as slurm:
        job_id, log = slurm.submit(loop_job(tmp_path, supervise={"spare_nodes": 1, "stall_timeout": 60}), tmp_path)
        until(lambda: log.exists() and "did step 3." in log.read_text(), "a step")
        for process in processes_of(slurm.nodes[0]):
            process.suspend()
        assert slurm.wait(job_id, 150) == "FAILED" and "has been frozen for 60 s" in log.read_text()


def elastic_job(workload, tmp_path, **cluster):
    for step in (2, 4):
        (tmp_path / f"hold-{step}").touch()
    sections = {"train": {"save_steps": 1}, "supervise": {"spare_nodes": 1, "min_nodes": 1}}
    cluster |= {"nodes": 2, "procs_per_node": 1}
    return workload.job(tmp_path, cluster=cluster, script=str(LOOP.with_name("held_sft.py")), **sections)


def lose_two_nodes(hosts, tmp_path, output):
    """Node 1 after step 2, and the spare after step 4."""
    for host, step in ((hosts[1], 2), (hosts[2], 4)):
        until(lambda step=step: f"step {step}/6" in output(), output, 300)
        remove_node(host)
        (tmp_path / f"hold-{step}").unlink()


def assert_went_on(workload, tmp_path, output):
    assert "Node 1 (node-1, rank 1) was lost" in output and "Node 1 (node-2, rank 1) was lost" in output, output
    assert "1 x 1 ranks, tp 1 x dp 1, global batch 8" in output
    record = RunStatus.of(tmp_path / "out").record
    assert (record.state, record.restarts) == ("finished", 2)
    workload.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_on_slurm_a_spare_and_then_fewer_nodes_end_as_an_uninterrupted_run(workload, tmp_path):
    with Slurm(3) as slurm:
        job_id, log = slurm.submit(elastic_job(workload, tmp_path), tmp_path)
        until(log.exists, "the log")
        lose_two_nodes(slurm.nodes, tmp_path, log.read_text)
        assert slurm.wait(job_id) == "COMPLETED", log.read_text()
    assert_went_on(workload, tmp_path, log.read_text())


@pytest.mark.slow
def test_over_ssh_a_spare_stands_in_for_a_host_that_is_down_from_the_start(tmp_path):
    job = loop_job(tmp_path, cluster={"hosts": ["node-0", "node-1", "node-2"]}, supervise={"spare_nodes": 1})
    with SshHosts(3) as ssh, ssh.stopped(1):
        run = ssh.start([*MNLAUNCH, "run", job, "--timeout=10"], cwd=tmp_path)
        await_text(run, "did step 3.")
        run.popen.send_signal(signal.SIGINT)
        result = run.wait()
    assert result.returncode == 130 and "Going on with nodes 0, 2." in result.stdout, result.output
    assert "ssh cannot log in to node-1" in result.stderr and "broke" not in result.output


@pytest.mark.slow
@pytest.mark.sweep
def test_over_ssh_a_spare_and_then_fewer_nodes_end_as_an_uninterrupted_run(workload, tmp_path):
    job = elastic_job(workload, tmp_path, hosts=["node-0", "node-1", "node-2"])
    with SshHosts(3) as ssh:
        run = ssh.start([*MNLAUNCH, "run", job, "--overwrite"], cwd=tmp_path)
        lose_two_nodes(ssh.nodes, tmp_path, lambda: run.so_far().output)
        result = run.wait()
        assert result.returncode == 0 and not ssh.leftovers(), result.output
    assert_went_on(workload, tmp_path, result.output)
