"""`mnlaunch run` with a small script: the console, the logs, and how it ends."""

import contextlib
import json
import os
import re
import signal

import psutil
import pytest

from mnlaunch.supervision.status import RunStatus
from tests.support.hosts import MNLAUNCH, Network, Process
from tests.support.runs import await_condition, await_text, loop_job, processes_left, rank_process, start, verdicts


@pytest.fixture
def net():
    with Network(2) as network:
        yield network


def common_verdict(nodes, status=1):
    results = [node.wait() for node in nodes]
    assert [result.returncode for result in results] == [status] * len(nodes), results
    assert all(verdicts(result.stdout) == verdicts(results[0].stdout) for result in results), results
    assert not any("Traceback" in result.output for result in results), results
    return verdicts(results[0].stdout)[-1]


def test_as_a_pods_process_1_it_ends_on_sigterm_before_it_has_read_its_job(net, tmp_path):
    os.mkfifo(job := tmp_path / "job.yaml")
    pod, writers = net[0].start(["unshare", "--pid", "--fork", *MNLAUNCH, "run", job]), []

    def open_once_it_is_read():
        with contextlib.suppress(OSError):
            writers.append(os.open(job, os.O_WRONLY | os.O_NONBLOCK))
        return writers

    await_condition(open_once_it_is_read, [pod])
    psutil.Process(pod.popen.pid).children()[0].terminate()
    assert pod.wait().returncode == 143
    for writer in writers:
        os.close(writer)


def test_local_run_shows_rank_0_once_and_is_not_repeated(tmp_path):
    job = loop_job(tmp_path, steps=3)
    result = Process([*MNLAUNCH, "run", job, "--local"], cwd=tmp_path).wait()
    assert result.returncode == 0, result.output
    assert result.stdout.count("did step 3.") == result.stdout.count("rank 0 did step 3.") == 1
    own = tmp_path / "out/mnlaunch"
    for rank in (0, 1):
        assert f"rank {rank} did step 3." in (own / f"logs/rank-{rank}.log").read_text()
    assert "starts are slower" not in result.stdout
    assert json.loads((own / "verdict.json").read_text())["ok"]
    assert {"accelerate.yaml", "ds_config.json", "job.yaml", "preflight.json"} <= set(os.listdir(own))
    assert sorted(os.listdir(tmp_path)) == ["job.yaml", "out"]

    again = Process([*MNLAUNCH, "run", job, "--local"], cwd=tmp_path).wait()
    assert again.returncode == 1 and "run-finished" in again.stdout and "did step" not in again.stdout


def test_a_second_start_leaves_the_run_alone_and_a_killed_rank_is_named_on_every_node(net, tmp_path):
    job = loop_job(tmp_path)
    nodes = start(net, job)
    await_text(nodes[0], "did step 40.")
    for again in start(net, job, "--overwrite"):
        assert again.wait().returncode == 1 and "is running here already" in again.so_far().stdout
    assert RunStatus.of(tmp_path / "out").record.state == "running"

    rank_process(net[1], 1).kill()
    verdict = common_verdict(nodes)
    assert "rank-killed   node-1" in verdict and "Rank 1 on node-1 was killed by SIGKILL" in verdict
    assert f"{tmp_path}/out/mnlaunch/logs/rank-1.log" in verdict and "Connection" not in verdict
    assert not processes_left(net.hosts)
    status = RunStatus.of(tmp_path / "out")
    assert (status.record.state, status.verdict[0].code) == ("failed", "rank-killed")


@pytest.mark.slow
@pytest.mark.sweep
def test_a_stopped_rank_is_named_with_its_stack(net, tmp_path):
    nodes = start(net, loop_job(tmp_path, supervise={"stall_timeout": 5}))
    await_text(nodes[0], "did step 3.")
    rank_process(net[0], 0).suspend()
    verdict = common_verdict(nodes)
    assert "Rank 0 on node-0 is stopped" in verdict and "loop.py:" in verdict
    assert b"all_reduce" in (tmp_path / "out/mnlaunch/logs/flight-recorder/rank_1").read_bytes()
    assert not processes_left(net.hosts)


@pytest.mark.parametrize("sent", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_ctrl_c_or_a_closed_terminal_on_one_node_ends_all_and_leaves_nothing(net, tmp_path, sent):
    nodes = start(net, loop_job(tmp_path, supervise={"max_restarts": 3}))
    await_text(nodes[0], "did step 3.")
    os.killpg(nodes[1].popen.pid, sent)
    for node in nodes:
        result = node.wait()
        assert result.returncode == 128 + sent and f"Node 1 (node-1) got {sent.name}" in result.stdout, result
    assert not processes_left(net.hosts)


@pytest.mark.slow
def test_a_killed_launcher_reaper_or_server_leaves_no_child_of_a_script(net, tmp_path):
    nodes = start(net, loop_job(tmp_path, child=True, supervise={"max_restarts": 2}))
    for attempt in (1, 2, 3):
        await_text(nodes[0], "did step 3.", attempt)
        assert processes_left(net.hosts).count(["sleep", "3600"]) == 2
        launcher, reaper, server = rank_process(net[1], 1).parents()[:3]
        if attempt == 2:
            server.kill()  # which the attempt survives, and the next must replace
        (launcher if attempt == 2 else reaper).kill()
    assert "launcher-killed   node-1" in common_verdict(nodes)
    assert nodes[0].so_far().stdout.count("launcher-killed   node-1") == 3
    assert not processes_left(net.hosts)


@pytest.mark.slow
def test_a_script_that_sets_a_variable_before_its_imports_gets_what_it_set(tmp_path):
    code = "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch\nprint('threads:', torch.get_num_threads())"
    (tmp_path / "own.py").write_text(code)
    job = loop_job(tmp_path, cluster={"nodes": 1})
    result = Process(
        [*MNLAUNCH, "run", job, "--local", "--set=script=own.py"], {"OMP_NUM_THREADS": "1"}, tmp_path
    ).wait()
    assert result.returncode == 0 and "threads: 2" in result.stdout, result
    assert "own.py:2 changes the environment" in result.stdout


@pytest.mark.slow
def test_a_launcher_that_cannot_start_is_named(net, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/deepspeed.py").write_text("raise RuntimeError('this install is damaged')")
    command = [*MNLAUNCH, "run", loop_job(tmp_path)]
    envs = [{}, {"PYTHONPATH": str(tmp_path / "broken")}]
    nodes = [net[rank].start([*command, f"--node-rank={rank}"], env, tmp_path) for rank, env in enumerate(envs)]
    verdict = common_verdict(nodes)
    assert "launcher-failed   node-1" in verdict and "this install is damaged" in verdict
    assert not processes_left(net.hosts)


@pytest.mark.slow
def test_a_killed_supervisor_takes_its_ranks_along(net, tmp_path):
    nodes = start(net, loop_job(tmp_path))
    await_text(nodes[0], "did step 3.")
    rank_process(net[0], 0).suspend()  # so that it cannot leave by itself
    os.killpg(nodes[0].popen.pid, signal.SIGKILL)
    result = nodes[1].wait()
    assert result.returncode == 1 and "Node 0 (node-0, rank 0) was lost" in result.stdout, result
    await_condition(lambda: not net[0].pids() and not net[1].pids(), [], timeout=120)


@pytest.mark.slow
def test_an_error_is_retried_until_it_comes_back_the_same(net, tmp_path):
    nodes = start(net, loop_job(tmp_path, fault="raise", supervise={"max_restarts": 5}))
    verdict = common_verdict(nodes)
    assert "Rank 1 on node-1 raised" in verdict and "ValueError: row 17 has no label" in verdict
    assert "in misbehave" in verdict
    for node in nodes:
        output = node.so_far().stdout
        assert output.count("Restart ") == 1 and "Not restarting: the same error came back" in output
    log = (tmp_path / "out/mnlaunch/logs/rank-1.log").read_text()
    assert log.count("Traceback") == 2
    assert len(set(re.findall("drew .*", log))) == 2, "two forks of one server drew the same random number"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "restarts", "words"),
    [
        ("import", 5, ["module-missing", "a_module_that_is_not_installed", "Fix: "]),
        ("leave", 0, ["rank-left-early", "Rank 1 on node-1 exited with status 0"]),
    ],
)
def test_the_first_cause_is_named(net, tmp_path, fault, restarts, words):
    nodes = start(net, loop_job(tmp_path, fault=fault, supervise={"max_restarts": restarts}))
    verdict = common_verdict(nodes)
    assert all(word in verdict for word in words), verdict
    assert "Restart " not in nodes[0].so_far().stdout


@pytest.mark.slow
def test_long_work_is_no_stall_a_slow_rank_is_a_warning_and_a_sleeper_is_named(net, tmp_path):
    job = loop_job(tmp_path, prepare=9, lag=0.2, fault="sleep", at=90, supervise={"stall_timeout": 4})
    nodes = start(net, job)
    verdict = common_verdict(nodes)
    output = nodes[0].so_far().stdout
    assert "rank 0 did step 89." in output
    assert output.count("Rank 1 on node-1 is persistently slow") == output.count("rank-slow") == 1
    assert "Rank 1 on node-1 is stuck after 89 collectives" in verdict and "in misbehave" in verdict
    assert not processes_left(net.hosts)


@pytest.mark.slow
def test_a_collective_that_one_rank_calls_alone_is_named(net, tmp_path):
    verdict = common_verdict(start(net, loop_job(tmp_path, fault="alone", supervise={"stall_timeout": 5})))
    assert "collective-mismatch" in verdict and "network" not in verdict
    assert re.search(r"Rank 1 on node-1: in all_reduce, .*loop.py:\d+ in misbehave", verdict), verdict
    assert re.search(r"Rank 0 on node-0: in all_reduce, .*loop.py:\d+ in <module>", verdict), verdict
    assert b"all_reduce" in (tmp_path / "out/mnlaunch/logs/flight-recorder/rank_0").read_bytes()


@pytest.mark.slow
def test_usr1_reaches_a_script_with_its_own_handler(net, tmp_path):
    nodes = start(net, loop_job(tmp_path, handle_usr1=True))
    await_text(nodes[0], "did step 3.")
    nodes[1].popen.send_signal(signal.SIGUSR1)
    results = [node.wait(60) for node in nodes]
    assert [result.returncode for result in results] == [128 + signal.SIGUSR1] * 2, results
    assert "saved in its own way" in results[0].stdout
    assert not json.loads((tmp_path / "out/mnlaunch/run.json").read_text())["finished"]
