"""`stop`, `save` and `logs` against a node's mailbox in this process, and the coordinator's part in them."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.configs.sbatch import job_text_in, sbatch_script
from mnlaunch.configs.sbatch_options import sbatch_options
from mnlaunch.job.document import parse
from mnlaunch.job.load import job_from, load_job, name_and_output_dir
from mnlaunch.launchers.base import job_for_nodes
from mnlaunch.runtime.processes import wait_until
from mnlaunch.supervision import messages
from mnlaunch.supervision.control import mailbox, nodes
from mnlaunch.supervision.control.files import Answer, ControlFiles, NodeState, Request, control_folder
from mnlaunch.supervision.control.mailbox import Mailbox
from mnlaunch.supervision.lease import Beat
from mnlaunch.supervision.saving import RequestedSaves
from tests.support.runs import without_slurm


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module, name in [(mailbox, "_POLL_SECONDS"), (mailbox, "_RELAY_SECONDS"), (nodes, "_POLL_SECONDS")]:
        monkeypatch.setattr(module, name, 0.005)
    monkeypatch.setattr(nodes, "_WATCH_SECONDS", 0.05)
    (tmp_path / "job.yaml").write_text("train: {output_dir: out}\n")
    return tmp_path / "job.yaml"


@pytest.fixture
def signals(monkeypatch):
    """Those that mailboxes send their process."""
    sent = []
    monkeypatch.setattr(mailbox, "_signal_self", sent.append)
    return sent


@pytest.fixture
def run(job, signals, monkeypatch):
    monkeypatch.setattr(nodes, "_WATCH_SECONDS", 60)
    box = opened(job.parent / "out")
    yield box
    box.close(Answer(ok=True, text=""))


def opened(folder):
    box = Mailbox(folder, "job", 0, {})
    box.open()
    assert wait_until(lambda: any(state.beat.pid == os.getpid() for state in states(folder)), 30)
    return box


def states(folder):
    return filter(None, (files.read_state() for files in ControlFiles.all_in(folder)))


def left_behind(folder, seconds_ago):
    """The files of a node that was killed on another machine."""
    files = ControlFiles(control_folder(folder) / "node-0-earlier.state")
    files.create()
    beat = Beat(host="gpu-9", machine="another", pid=os.getpid() + 1, time=time.time() - seconds_ago)
    files.write_state(NodeState(job="job", node=0, user=os.geteuid(), beat=beat))
    return files


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env=without_slurm())


@pytest.mark.parametrize(("name", "code"), [("stop", "not-running"), ("save", "not-running"), ("logs", "log-missing")])
def test_nothing_is_running(job, name, code):
    result = command(name, job)
    assert result.exit_code == 1 and code in result.output
    assert not (job.parent / "out").exists()


@pytest.mark.parametrize(("flags", "signum"), [([], signal.SIGUSR1), (["--now"], signal.SIGINT)])
def test_a_stop_waits_for_the_runs_answer_and_leaves_nothing_behind(job, run, signals, flags, signum):
    def end():
        wait_until(lambda: signals, 30)
        run.close(Answer(ok=True, text="Saved step 7."))

    ending = threading.Thread(target=end)
    ending.start()
    result = command("stop", job, *flags)
    ending.join()
    assert (result.exit_code, result.stdout, signals) == (0, "Saved step 7.\n", [signum])
    assert not (job.parent / "out").exists()


def test_a_save_gets_the_ranks_answer_or_says_that_there_are_none(job, run, signals):
    assert "no new steps to save" in command("save", job).output
    run.on_save = lambda: run.answer_saves(Answer(ok=True, text="Saved step 7."))
    assert command("save", job.parent / "out").stdout == "Saved step 7.\n"
    assert not signals


def test_another_job_in_the_same_folder_is_left_alone(job, run, signals):
    result = command("stop", job, "--set=name=other")
    assert result.exit_code == 1 and "is named job, and not other" in result.output
    assert not signals


def test_a_request_that_a_killed_run_never_read_does_not_stop_the_next(job, signals):
    files = left_behind(job.parent / "out", seconds_ago=100)
    files.write_request(Request(id="1", action="stop"))
    assert "not-running" in command("stop", job).output
    box = opened(job.parent / "out")
    box.close(Answer(ok=True, text=""))
    assert not signals and not files.state.exists()


def test_a_request_that_nobody_takes_is_taken_back(job, monkeypatch):
    monkeypatch.setattr(nodes, "_WATCH_SECONDS", 60)
    monkeypatch.setattr(nodes, "TAKING_SECONDS", 0.05)
    files = left_behind(job.parent / "out", seconds_ago=0)
    result = command("stop", job)
    assert result.exit_code == 1 and "on gpu-9) does not answer" in result.output
    assert files.read_request(os.geteuid()) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make another user's file")
def test_a_request_file_that_another_user_put_in_place_is_not_obeyed(job, run, signals):
    (files,) = ControlFiles.all_in(job.parent / "out")
    assert files.request.stat().st_mode & 0o777 == 0o600
    planted = job.parent / "planted"
    planted.write_text(Request(id="1", action="stop").model_dump_json())
    os.chown(planted, 65534, 65534)
    planted.replace(files.request)
    assert wait_until(lambda: os.access(files.request, os.F_OK) and "stop" not in files.request.read_text(), 30)
    assert not signals


def test_a_log_is_shown_as_text_and_a_missing_rank_is_told_from_the_others(job):
    logs = job.parent / "out/mnlaunch/logs"
    logs.mkdir(parents=True)
    (logs / "console").write_text("step 1/6\n")
    (logs / "rank-1.log").write_bytes(b"10%\r100%\n\x1b]0;title\x07\xff\nno line end")
    assert command("logs", job, "--follow").stdout == "step 1/6\n"
    assert command("logs", job, "--rank=1").stdout == "100%\n\\x1b]0;title\\x07\ufffd\nno line end\n"
    missing = command("logs", job, "--rank=5")
    assert (missing.exit_code, missing.stdout) == (1, "") and "Those that have one are 1" in missing.stderr


@pytest.mark.parametrize(
    ("phases", "saved", "step", "words"),
    [
        (("training", "evaluating"), (9, 9), 9, "at step 9"),
        (("training", "training"), (None, None), 9, "Training ended before"),
        (("training", "starting"), (), None, "No Trainer has begun"),
        (("finishing", "training"), (), None, "Training has ended"),
    ],
)
def test_the_ranks_agree_on_one_step_to_save_or_are_all_let_go(phases, saved, step, words):
    orders = []
    saves = RequestedSaves(2, orders.append)
    for _ in range(2):
        orders.clear()
        saves.hear(messages.SaveWanted())
        saves.hear(messages.SaveWanted())
        for rank, phase in enumerate(phases):
            saves.hear(messages.SaveOffer(rank, phase, 8 + rank))
        for rank, saved_step in enumerate(saved):
            saves.hear(messages.SaveReport(rank, saved_step))
        request, chosen, outcome = orders
        assert (request, chosen) == (messages.RequestSave(), messages.SaveAt(step))
        assert words in outcome.text and outcome.is_saved == (saved == (9, 9))


@given(st.text("a é\n\r\t'\"#$<:\\", max_size=12))
def test_a_batch_script_tells_which_job_it_holds(text):
    job = job_from({"name": "n", "train": {"output_dir": f"out{text}\nJOB\n"}}, trains=False)
    script = sbatch_script(job, sbatch_options(job, 1, Path("/runs")), Path("/runs"))
    assert name_and_output_dir(parse(job_text_in(script), "script")) == (job.name, job.output_dir)


def test_a_nodes_findings_point_into_the_users_file(tmp_path, monkeypatch):
    path = tmp_path / 'my "job".yaml'
    path.write_text("# A comment.\n\nprecision: fp32\nparallel:\n  zero_stage: 2\n  tp: 2\n")
    text = job_for_nodes(load_job(path, ["batch.micro=2"], trains=False))
    monkeypatch.setattr("mnlaunch.job.load.read_job_text", lambda _: text)
    on_a_node = load_job("/dev/stdin", trains=False)
    finding = on_a_node.finding("", "parallel.tp", "", "")
    assert (finding.file, finding.line) == (str(path), 6)
    assert on_a_node.finding("", "batch.micro", "", "").file == "command line"
    assert load_job("a-copy.yaml", trains=False).file == "a-copy.yaml"
