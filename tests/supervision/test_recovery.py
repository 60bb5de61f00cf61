"""Real SFT that is hit by faults or stopped by Slurm, and still ends as an uninterrupted run does."""

import json
import re

import pytest

from tests.support.hosts import MNLAUNCH, Network
from tests.support.runs import LOOP, await_text, processes_left, rank_process, start, survive, verdicts
from tests.support.slurm import Slurm, until

pytestmark = pytest.mark.slow


def logged_steps(out):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row["step"] for row in rows if "loss" in row]


def test_one_run_survives_a_kill_a_stop_and_a_cut_link(workload, tmp_path):
    job = workload.job(
        tmp_path,
        cluster={"nodes": 2, "procs_per_node": 2, "master_addr": "node-0"},
        parallel={"tp": 2},
        train={"save_steps": 2},
        supervise={"max_restarts": 3, "stall_timeout": 12},
    )
    with Network(2) as net:
        nodes = start(net, job)
        await_text(nodes[0], "step 3/6")
        server = rank_process(net[1], 3).parents()[2]

        (first, second), _, _ = survive(net, nodes, "kill")
        assert first == second
        assert re.search(r"Rank 3 on node-1 was killed by SIGKILL after step [34]", first)
        assert rank_process(net[1], 3).cmdline() == server.cmdline(), "the restart did its imports again"

        (first, second), _, _ = survive(net, nodes, "stop")
        assert first == second
        assert "Rank 3 on node-1 is stopped" in first and "Stack of rank 3" in first

        both, _, _ = survive(net, nodes, "cut")
        assert all("Node 1 (node-1, ranks 2-3) was lost" in verdict for verdict in both)

        results = [node.wait() for node in nodes]
        assert [result.returncode for result in results] == [0, 0], results
        assert not processes_left(net.hosts)
    assert results[0].stdout.count("Resuming from") == 3 and "starts are slower" not in results[0].stdout
    assert logged_steps(tmp_path / "out") == [1, 2, 3, 4, 5, 6]
    workload.assert_matches(tmp_path / "out")


def test_a_users_trainer_that_spins_is_named_and_resumes_from_unshared_storage(workload, tmp_path):
    job = workload.job(
        tmp_path,
        cluster={"nodes": 2, "procs_per_node": 1, "master_addr": "node-0"},
        script=str(LOOP.with_name("spinning_sft.py")),
        train={"save_steps": 2, "output_dir": "out"},
        supervise={"max_restarts": 1, "stall_timeout": 8},
    )
    with Network(2) as net:
        nodes = []
        for rank, host in enumerate(net.hosts):
            (tmp_path / host.name).mkdir()
            nodes.append(host.start([*MNLAUNCH, "run", job, f"--node-rank={rank}"], cwd=tmp_path / host.name))
        results = [node.wait(600) for node in nodes]
        assert [result.returncode for result in results] == [0, 0], results
        assert not processes_left(net.hosts)
    (verdict,) = verdicts(results[0].stdout)
    assert verdicts(results[1].stdout) == [verdict]
    assert "Rank 1 on node-1 is stuck after step 3" in verdict and "in on_step_begin" in verdict
    assert f"{tmp_path}/node-1/out/mnlaunch/logs/rank-1.log" in verdict
    assert logged_steps(tmp_path / "node-0/out") == [1, 2, 3, 4, 5, 6]
    workload.assert_matches(tmp_path / "node-0/out")


@pytest.mark.sweep
def test_a_trainer_with_a_slow_data_loader_on_one_rank_gets_a_warning(workload, tmp_path):
    job = workload.job(
        tmp_path,
        cluster={"nodes": 2, "procs_per_node": 1, "master_addr": "node-0"},
        script=str(LOOP.with_name("slow_loader_sft.py")),
        train={"max_steps": 1000, "save_strategy": "no"},
    )
    with Network(2) as net:
        nodes = start(net, job)
        await_text(nodes[0], "is persistently slow")
        assert "Rank 1 on node-1 is persistently slow: the other ranks wait" in nodes[0].so_far().stdout


def ours_left(slurm):
    return [command for command in processes_left(slurm.nodes) if "mnlaunch" in " ".join(command[1:])]


def await_log(log, text):
    until(lambda: log.exists() and text in log.read_text(), lambda: f"{text!r} in:\n{log.read_text()}", 300)


def test_slurms_warning_saves_requeues_and_resumes(workload, tmp_path):
    background = {"MNLAUNCH_SAVES": "background"}  # which the save on a signal must not use
    job = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 1}, train={"save_steps": 100}, env=background)
    with Slurm(2) as slurm:
        job_id, log = slurm.submit(job, tmp_path)
        await_log(tmp_path / log, "step 1/6")
        slurm.run(["scancel", "--signal=USR1", job_id])
        await_log(tmp_path / log, "All ranks saved")
        assert not (tmp_path / "out/model.safetensors").exists()
        slurm.release(job_id)
        assert slurm.wait(job_id) == "COMPLETED", (tmp_path / log).read_text()
        assert slurm.show(job_id)["Restarts"] == "1" and not ours_left(slurm)
    text = (tmp_path / log).read_text()
    (step,) = set(re.findall(r"All ranks saved a checkpoint at step (\d)", text))
    assert f"checkpoint-{step}, at step {step} of 6" in text
    assert logged_steps(tmp_path / "out") == [1, 2, 3, 4, 5, 6]
    workload.assert_matches(tmp_path / "out")


def test_preemption_requeues_and_scancel_does_not(workload, tmp_path):
    train = {"save_steps": 10_000, "max_steps": 10_000, "dataloader_num_workers": 1}
    job = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 1}, train=train)
    with Slurm(2) as slurm:
        job_id, log = slurm.submit(job, tmp_path)
        await_log(tmp_path / log, "step 2/")
        slurm.preempt()
        await_log(tmp_path / log, "got SIGTERM. All ranks saved")
        slurm.release(job_id)
        until(lambda: re.search(r"Resuming.*\bstep \d+/", (tmp_path / log).read_text(), re.S), "a resumed step", 300)
        slurm.run(["scancel", job_id])
        assert slurm.wait(job_id) == "CANCELLED"
        assert slurm.show(job_id)["Restarts"] == "1" and not ours_left(slurm)
    steps = logged_steps(tmp_path / "out")
    assert steps == list(range(1, len(steps) + 1))
