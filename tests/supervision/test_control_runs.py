"""`stop`, `save` and `logs` on real runs: local, by hand, over ssh and on Slurm. Kubernetes has its own module."""

import json
import re
import shutil

import pytest

from mnlaunch.supervision.output_dir import newest_checkpoint
from tests.support.hosts import MNLAUNCH, Network, Process
from tests.support.runs import AS_NOBODY, HELD_SFT, await_text, loop_job, processes_left, start, without_slurm
from tests.support.slurm import Slurm, until
from tests.support.sshd import SshHosts

pytestmark = pytest.mark.slow
sweep = pytest.mark.sweep

TWO_RANKS = {"nodes": 2, "procs_per_node": 1}
ENDLESS = {"max_steps": 100_000, "save_strategy": "no"}


def here(*arguments, cwd=None, before=()):
    return Process([*before, *MNLAUNCH, *arguments], without_slurm(), cwd)


def worked(process):
    result = process.wait(120)
    assert result.returncode == 0, result.output
    return result.stdout


def refused(process, code):
    result = process.wait(120)
    assert result.returncode == 1 and f"✗ {code}" in result.output, result.output
    return result.output


def step_in(answer):
    return int(re.search(r"All ranks saved a checkpoint at step (\d+)", answer)[1])


def test_a_local_run_is_followed_saved_stopped_and_resumed(workload, tmp_path, request):
    sections = {"train": {"save_strategy": "no", "save_only_model": True}, "supervise": {"max_restarts": 2}}
    job = workload.job(
        tmp_path, cluster=TWO_RANKS, script=str(HELD_SFT), env={"MNLAUNCH_SAVES": "background"}, **sections
    )
    out = tmp_path / "out"
    for step in (1, 3):
        (tmp_path / f"hold-{step}").touch()
    run = Process([*MNLAUNCH, "run", job, "--local"], cwd=tmp_path)
    request.addfinalizer(run.popen.kill)  # its nodes end with it
    await_text(run, "step 1/6")
    follow = here("logs", job, "--follow")
    for name in ("stop", "save", "logs"):
        assert "belongs to root, and you are nobody" in refused(here(name, job, before=AS_NOBODY), "not-owner")

    save = here("save", job)
    await_text(save, "Saving after")
    (tmp_path / "hold-1").unlink()
    saved = step_in(worked(save))
    assert newest_checkpoint(out).name == f"checkpoint-{saved}"

    await_text(run, "step 3/6")
    stop = here("stop", job)
    await_text(run, "mnlaunch stop: saving")
    (tmp_path / "hold-3").unlink()
    assert step_in(worked(stop)) == 4 and newest_checkpoint(out).name == "checkpoint-4"
    result = run.wait()
    assert result.returncode == 138 and "Restart" not in result.output
    assert "step 1/6" in worked(follow) and "ended with `mnlaunch stop`" in follow.so_far().stdout
    assert "The last run there stopped" in refused(here("stop", job), "not-running")

    assert "at step 4 of 6" in Process([*MNLAUNCH, "run", job, "--local"], cwd=tmp_path).wait().output
    workload.assert_matches(out)
    assert not (out / "mnlaunch/control").exists()


@sweep
def test_a_run_by_hand_is_stopped_in_preflight_and_at_once_and_by_its_own_handler(tmp_path):
    job = loop_job(tmp_path, handle_usr1=True, supervise={"max_restarts": 2})
    with Network(2) as net:
        alone = net[0].start([*MNLAUNCH, "run", job, "--node-rank=0"])
        await_text(alone, "Not arrived")
        refused(here("save", job), "not-saved")
        assert "No rank was running" in worked(here("stop", job))
        assert alone.wait().returncode == 138 and not (tmp_path / "out").exists()

        for flags, status, words in [(["--now"], 130, "without a new checkpoint"), ([], 138, "The script handled it")]:
            nodes = start(net, job)
            await_text(nodes[0], "did step 2")
            assert "No Trainer has begun" in refused(here("save", job), "not-saved")
            assert words in worked(here("stop", job, *flags))
            assert [node.wait().returncode for node in nodes] == [status, status]
        assert not processes_left(net.hosts)
    assert "rank 1 did step 1" in worked(here("logs", job, "--rank=1"))


@sweep
def test_over_ssh_where_only_each_host_sees_its_output_dir(workload, tmp_path):
    (tmp_path / "out").mkdir()
    programs = tmp_path / "programs"
    programs.mkdir()
    (programs / "ssh").symlink_to(shutil.which("ssh"))
    (programs / "sh").symlink_to(shutil.which("sh"))
    job = workload.job(tmp_path, cluster={"hosts": ["node-0", "node-1"]}, train=ENDLESS)
    with SshHosts(2) as ssh, ssh.without(0, tmp_path / "out"), ssh.without(1, tmp_path / "out"):

        def on_desk(*arguments):
            return ssh.start(["env", f"PATH={programs}", *MNLAUNCH, *arguments], cwd=tmp_path)  # with no squeue

        refused(on_desk("stop", job), "not-running")
        run = ssh.start([*MNLAUNCH, "run", job], cwd=tmp_path)
        await_text(run, "step 2/")
        follow = on_desk("logs", job, "--follow")
        await_text(follow, "step 2/")
        assert "--- mnlaunch: started" in worked(on_desk("logs", job, "--rank=1"))
        saved = step_in(worked(on_desk("save", job)))
        assert step_in(worked(on_desk("stop", job))) > saved
        assert run.wait().returncode == 138
        assert "ended with `mnlaunch stop`" in worked(follow)
        assert "ended with `mnlaunch stop`" in worked(on_desk("logs", job))
    assert not list((tmp_path / "out").iterdir())


@pytest.fixture(scope="module")
def slurm():
    with Slurm(2) as cluster:
        yield cluster


@sweep
def test_on_slurm_queued_and_running_jobs_end_and_no_other_does(slurm, workload, tmp_path):
    def on_login(*arguments, before=()):
        return slurm.start([*before, *MNLAUNCH, *arguments], cwd=tmp_path)

    job = workload.job(tmp_path, cluster=TWO_RANKS, train=ENDLESS)
    running, _ = slurm.submit(job, tmp_path, "--no-data-check")
    follow = on_login("logs", job, "--follow")
    again, _ = slurm.submit(job, tmp_path, "--no-data-check")
    elsewhere = "--set=train.output_dir=other"
    namesake, _ = slurm.submit(job, tmp_path, "--no-data-check", elsewhere)
    assert "waiting in the queue" in refused(on_login("save", job, elsewhere), "not-saved")
    slurm.run(["scontrol", "hold", namesake])
    await_text(follow, "step 2/")

    refused(on_login("stop", job, before=AS_NOBODY), "not-owner")
    refused(on_login("stop", job, elsewhere, before=AS_NOBODY), "not-running")
    assert "--- mnlaunch: started" in worked(on_login("logs", job, "--rank=1"))
    saved = step_in(worked(on_login("save", job)))
    stopped = step_in(worked(on_login("stop", job)))
    assert stopped > saved and newest_checkpoint(tmp_path / "out").name == f"checkpoint-{stopped}"
    states = [slurm.show(job_id) for job_id in (running, again, namesake)]
    assert [state["JobState"] for state in states] == ["CANCELLED", "CANCELLED", "PENDING"]
    assert (states[0]["Restarts"], states[0]["Requeue"]) == ("0", "0")
    assert json.loads((tmp_path / "out/mnlaunch/status.json").read_text())["state"] == "stopped"
    assert "ended with `mnlaunch stop`" in worked(follow)
    assert f"Cancelled Slurm job {namesake}" in worked(on_login("stop", job, elsewhere))
    refused(on_login("stop", job), "not-running")


@sweep
def test_on_slurm_status_knows_the_queue_and_submit_a_finished_job(slurm, tmp_path):
    job = loop_job(tmp_path, cluster={"master_addr": None}, steps=2)
    section = "--set=slurm.time=10"

    def status():
        return worked(slurm.start([*MNLAUNCH, "status", job, section], cwd=tmp_path))

    held, _ = slurm.submit(job, tmp_path, section, "--set=slurm.hold=true")
    assert "job: queued" in status()
    slurm.run(["scontrol", "release", held])
    until(lambda: slurm.show(held)["JobState"] == "COMPLETED", "its end")
    assert "job: finished" in status()
    refused(slurm.start([*MNLAUNCH, "submit", job, section], cwd=tmp_path), "run-finished")
    slurm.submit(job, tmp_path, section, "--set=slurm.hold=true", "--overwrite")
    assert "job: queued" in status()


@sweep
def test_on_slurm_where_the_login_node_does_not_see_output_dir(slurm, workload, tmp_path):
    (tmp_path / "out").mkdir()
    unseen = ["sh", "-c", f'mount -t tmpfs none {tmp_path}/out && exec "$@"', "sh", *MNLAUNCH]
    job = workload.job(tmp_path, cluster=TWO_RANKS, train=ENDLESS)
    job_id, log = slurm.submit(job, tmp_path, "--no-data-check")
    until(lambda: log.exists() and "step 2/" in log.read_text(), "a step")
    assert "--- mnlaunch: started" in worked(slurm.start([*unseen, "logs", job, "--rank=1"], cwd=tmp_path))
    saved = step_in(worked(slurm.start([*unseen, "save", job], cwd=tmp_path)))
    assert step_in(worked(slurm.start([*unseen, "stop", job], cwd=tmp_path))) > saved
    assert (slurm.show(job_id)["JobState"], slurm.show(job_id)["Restarts"]) == ("CANCELLED", "0")
    assert "ended with `mnlaunch stop`" in worked(slurm.start([*unseen, "logs", job], cwd=tmp_path))


@sweep
def test_on_slurm_a_job_in_its_setup_is_cancelled_and_one_from_plain_sbatch_is_not_guessed_at(slurm, tmp_path):
    job = loop_job(tmp_path, cluster={"master_addr": None})
    job_id, _ = slurm.submit(job, tmp_path, "--set=slurm.setup=sleep 600")
    until(lambda: slurm.show(job_id)["JobState"] == "RUNNING", "its start")
    worked(slurm.start([*MNLAUNCH, "generate", job], cwd=tmp_path))
    by_hand = slurm.sbatch("--hold", "generated/job.sbatch", "--set", "train.output_dir=other", cwd=tmp_path)
    assert "is cancelled" in worked(slurm.start([*MNLAUNCH, "stop", job], cwd=tmp_path))
    assert f"scancel {by_hand}" in refused(slurm.start([*MNLAUNCH, "stop", job], cwd=tmp_path), "not-running")
    assert [slurm.show(one)["JobState"] for one in (job_id, by_hand)] == ["CANCELLED", "PENDING"]


@sweep
def test_a_stop_also_ends_a_spare_node(tmp_path, request):
    job = loop_job(tmp_path, supervise={"spare_nodes": 1, "max_restarts": 2}, cluster={"master_addr": None})
    run = Process([*MNLAUNCH, "run", job, "--local"])
    request.addfinalizer(run.popen.kill)
    await_text(run, "did step 2")
    assert "nothing to save" in worked(here("stop", job))
    result = run.wait(60)
    assert result.returncode == 138 and "Restart" not in result.output


@sweep
def test_on_slurm_a_stop_at_once_and_a_stop_of_a_job_from_plain_sbatch_are_not_requeued(slurm, tmp_path):
    job = loop_job(tmp_path, handle_usr1=True, cluster={"master_addr": None})
    job_id, log = slurm.submit(job, tmp_path)
    until(lambda: log.exists() and "did step 2" in log.read_text(), "a step")
    assert "without a new checkpoint" in worked(slurm.start([*MNLAUNCH, "stop", job, "--now"], cwd=tmp_path))
    assert slurm.show(job_id)["JobState"] == "CANCELLED"

    worked(slurm.start([*MNLAUNCH, "generate", job], cwd=tmp_path))
    job_id = slurm.sbatch("generated/job.sbatch", cwd=tmp_path)
    log = tmp_path / f"job-{job_id}.log"
    until(lambda: log.exists() and "did step 2" in log.read_text(), "a step")
    assert "The script handled it" in worked(slurm.start([*MNLAUNCH, "stop", job], cwd=tmp_path))
    assert (slurm.wait(job_id), slurm.show(job_id)["Restarts"]) == ("FAILED", "0")
