"""One node's run in this process. The test plays the coordinator, and `accelerate launch`."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.placement import place
from mnlaunch.findings import Finding
from mnlaunch.job.load import job_from
from mnlaunch.preflight.node import Session
from mnlaunch.runtime.channel import Channel
from mnlaunch.runtime.forks import ForkServer
from mnlaunch.runtime.messages import Message
from mnlaunch.runtime.processes import is_alive
from mnlaunch.supervision import environment, node
from mnlaunch.supervision.accelerate_process import AccelerateProcess
from mnlaunch.supervision.attempt import Attempt
from mnlaunch.supervision.faults import Fault
from mnlaunch.supervision.messages import (
    Exited,
    FilesWritten,
    Launch,
    NodeHeartbeat,
    Prepare,
    RankStarted,
    Ready,
    RunAccelerate,
)
from mnlaunch.supervision.output_dir import OutputDir
from mnlaunch.supervision.spares import Role
from mnlaunch.supervision.status import RunStatus, has_started
from mnlaunch.supervision.verdict import Verdict
from tests.support.slurm import until


@pytest.fixture
def run(tmp_path, monkeypatch):
    return run_of_node(1, tmp_path, monkeypatch)


def run_of_node(node_rank, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its handlers
    monkeypatch.setattr("mnlaunch.supervision.agent.HEARTBEAT_SECONDS", 0.01)
    (tmp_path / "train.py").touch()
    cluster = {"nodes": 2, "procs_per_node": 1, "device": "cpu", "master_addr": "127.0.0.1"}
    sections = {"script": str(tmp_path / "train.py"), "train": {"output_dir": str(tmp_path / "out")}}
    job = job_from({"cluster": cluster, "supervise": {"stall_timeout": 1}, **sections})
    return node.Run(job, place(job, node_rank, {}), 60, "safe", {})


@pytest.mark.parametrize(("given", "taken"), [("overwrite", "safe"), ("resume", "resume")])
def test_a_spare_never_starts_afresh_and_keeps_leave_to_resume_a_changed_job(run, given, taken):
    run._storage.output.mode = given
    run._storage.join_started_run()
    assert run._storage.output.mode == taken


def test_a_failed_preflight_shows_in_status_unless_the_folder_is_another_runs(tmp_path, monkeypatch):
    run = run_of_node(0, tmp_path, monkeypatch)
    verdict = Verdict("failed", [Finding("node-missing", "Node 1 is missing.")])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("weights")
    run._storage.end_run(verdict, 0)
    assert not has_started(tmp_path / "out")

    (tmp_path / "out/model.safetensors").unlink()
    run._storage.end_run(verdict, 0)
    status = RunStatus.of(tmp_path / "out")
    assert (status.record.state, status.verdict) == ("failed", verdict.findings)
    assert not run._storage.output.refusals()


def play(run, script, **session):
    """Supervise while `script(coordinator, accelerate)` talks on those two channels."""

    async def both():
        (near, far), (ours, theirs) = socket.socketpair(), socket.socketpair()
        hosts = [SimpleNamespace(name=f"node-{index}") for index in range(2)]
        report = SimpleNamespace(nodes=hosts, env={}, master_addr="127.0.0.1", to_dict=dict)
        accelerate = SimpleNamespace(socket=ours, pid=os.getpid())
        attempt = Attempt(
            run._job, Role(run._placement), run._storage, run._restarts, run._console, run._signals, run._mailbox
        )
        supervising = asyncio.create_task(attempt.supervise(Session(report, Channel(near), **session), accelerate))
        with ours, contextlib.closing(Channel(far)) as coordinator, contextlib.closing(Channel(theirs)) as launcher:
            await script(coordinator, launcher)
            coordinator.send(Verdict("finished"))
            assert await supervising == Verdict("finished", relayed=True)

    asyncio.run(asyncio.wait_for(both(), 120))


async def news(coordinator):
    while isinstance(message := await coordinator.receive(Message), NodeHeartbeat):
        pass
    return message


async def only_heartbeats(coordinator):
    for _ in range(10):
        await coordinator.receive(NodeHeartbeat)


def pause(monkeypatch, name):
    """Blocks a method of OutputDir as a storage does that has paused. Returns the event that ends the pause."""
    real, over = getattr(OutputDir, name), threading.Event()

    def paused(*arguments):
        assert over.wait(100), "the event loop was blocked"
        return real(*arguments)

    monkeypatch.setattr(OutputDir, name, paused)
    return over


def test_heartbeats_go_on_while_the_storage_pauses(run, tmp_path, monkeypatch):
    checked, claimed = pause(monkeypatch, "refusals"), pause(monkeypatch, "claim")
    logs = tmp_path / "out/mnlaunch/logs"

    async def script(coordinator, accelerate):
        await only_heartbeats(coordinator)
        checked.set()
        assert await news(coordinator) == Ready(str(logs), 0, [])
        coordinator.send(Prepare("stamp", [str(logs)] * 2, 0))
        await only_heartbeats(coordinator)
        claimed.set()
        assert await news(coordinator) == FilesWritten()

        await only_heartbeats(coordinator)
        with pytest.raises(BlockingIOError):  # another node may still be writing
            accelerate.sock.recv(1)
        coordinator.send(Launch())
        assert any("accelerate.yaml" in word for word in (await accelerate.receive(RunAccelerate)).arguments)

        monkeypatch.setattr("mnlaunch.supervision.ranks._LOG_SECONDS", 0.1)
        os.mkfifo(logs / "launcher-1.log")  # opening it blocks
        accelerate.send(RankStarted(1, os.getpid()))
        accelerate.send(Exited(1, 3))
        assert (await news(coordinator)).what == "exited with status 3"

    play(run, script)


def test_storage_that_never_answers_is_a_finding_for_all_nodes(run, monkeypatch):
    monkeypatch.setattr("mnlaunch.supervision.storage._PAUSE_SECONDS", 0)
    monkeypatch.setattr(OutputDir, "refusals", lambda *_: threading.Event().wait())
    monkeypatch.setattr(OutputDir, "claim", lambda *_: threading.Event().wait())

    async def script(coordinator, _):
        (refusal,) = (await news(coordinator)).refusals
        assert refusal.code == "storage-hung" and "has not answered for 1 s" in refusal.message
        coordinator.send(Prepare("stamp", ["/logs"] * 2, 0))
        fault = await news(coordinator)
        assert isinstance(fault, Fault) and fault.findings == [refusal]

    play(run, script)


def test_heartbeats_go_on_while_preflights_ranks_are_ending(run):
    checks, ended = contextlib.AsyncExitStack(), asyncio.Event()
    checks.push_async_callback(ended.wait)

    async def script(coordinator, _):
        await only_heartbeats(coordinator)
        ended.set()
        assert isinstance(await news(coordinator), Ready)

    play(run, script, checks=checks)


@pytest.mark.parametrize("victim", ["reaper", "server"])
def test_an_attempt_is_over_only_when_its_processes_are(victim):
    with ForkServer([], os.environ) as server, AccelerateProcess(server) as accelerate:
        accelerate.start()
        processes = {"server": psutil.Process(server.pid)}
        until(lambda: len(processes["server"].children(recursive=True)) == 2, "the reaper and its child")
        processes["reaper"], child = processes["server"].children(recursive=True)
        child.suspend()  # so that it cannot leave by itself
        processes[victim].kill()
    assert not is_alive(child.pid)


def test_a_restart_waits_for_the_memory_that_its_ranks_held_and_not_for_other_programs(monkeypatch):
    def gpus(used):
        return [Gpu("GPU-a", "H100", 80 << 30, 1 << 30), Gpu("GPU-b", "H100", 80 << 30, used << 30)]

    readings = [gpus(79), gpus(40), gpus(11), gpus(0)]
    monkeypatch.setattr(environment, "visible_gpus", lambda _: readings.pop(0))
    environment.await_gpu_memory(gpus(10), {})
    assert readings == [gpus(0)]


def test_a_rank_that_sleeps_in_the_kernel_is_seen_to_wait_for_storage(run, tmp_path):
    """A process is in state D until its child has started, and this child first waits to open a FIFO."""
    os.mkfifo(fifo := tmp_path / "fifo")
    action = (os.POSIX_SPAWN_OPEN, 0, str(fifo), os.O_RDONLY, 0)
    code = f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[{action}])"

    async def script(coordinator, accelerate):
        coordinator.send(Prepare("stamp", ["/logs"] * 2, 0))
        coordinator.send(Launch())
        assert [type(await news(coordinator)) for _ in range(2)] == [Ready, FilesWritten]
        accelerate.send(RankStarted(1, rank.pid))
        while not (await coordinator.receive(NodeHeartbeat)).states[0].waits_for_storage:
            pass

    with subprocess.Popen([sys.executable, "-c", code]) as rank:
        try:
            play(run, script)
        finally:
            fifo.write_text("")


def test_a_job_that_this_nodes_files_rule_out_is_refused_for_all_nodes(run, tmp_path, monkeypatch):
    error, warning = Finding("code", "This node's config has 3 heads."), Finding("code", "Slow.", severity="warning")
    monkeypatch.setattr("mnlaunch.supervision.attempt.job_findings", lambda _: [warning, error])

    async def script(coordinator, _):
        assert (await news(coordinator)).refusals == [error]

    play(run, script)
    assert not (tmp_path / "out").exists()


def test_a_node_that_is_started_again_with_overwrite_leaves_the_running_jobs_checkpoints(run, tmp_path):
    run._storage.output.mode = "overwrite"
    (tmp_path / "out/checkpoint-4").mkdir(parents=True)

    async def script(coordinator, _):
        assert not (await news(coordinator)).has_claimed
        coordinator.send(Prepare("stamp", ["/logs"] * 2, 1, continues=True))
        assert await news(coordinator) == FilesWritten()

    play(run, script)
    assert (tmp_path / "out/checkpoint-4").exists()
