"""Which jobs may write into an output_dir."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from mnlaunch.cluster.placement import place
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.supervision import lease
from mnlaunch.supervision.node import Run
from mnlaunch.supervision.output_dir import OutputDir
from mnlaunch.supervision.submission import Submission
from mnlaunch.supervision.verdict import Verdict


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def folder(out, mode="safe", nodes=2, train=(), **sections):
    options = {"model_name_or_path": "m", "dataset_name": "d", "output_dir": str(out), "learning_rate": 1e-4}
    job = job_from({"batch": {"global": 8}, "train": {**options, **dict(train)}, **sections})
    return OutputDir(job, layout_of(job, nodes, 2), 0, mode)


def codes(output):
    return [finding.code for finding in refusals(output)]


def refusals(output):
    try:
        return output.refusals()
    finally:
        output.lease.release()


def used(out, finished=False, **changes):
    first = folder(out, **changes)
    assert not first.refusals()
    first.claim("then")
    (out / "checkpoint-4").mkdir()
    (out / "metrics.jsonl").write_text("{}\n")
    first.record(finished=finished)
    first.lease.release()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nodes": 1, "parallel": {"tp": 2, "zero_stage": 1}, "batch": {"global": 8, "micro": 2}},
        {"name": "other", "cluster": {"master_port": 1234}, "supervise": {"max_restarts": 3}, "env": {"A": "b"}},
        {"train": {"save_steps": 5, "logging_steps": 1, "learning_rate": "0.0001", "gradient_checkpointing": True}},
    ],
)
def test_the_same_job_resumes(out, changes):
    used(out)
    assert not codes(folder(out, **changes))


def test_another_job_is_refused_with_the_keys_that_differ(out):
    used(out)
    (finding,) = refusals(folder(out, train={"learning_rate": 0.5}))
    assert finding.code == "output-taken" and "train.learning_rate was 0.0001, and is 0.5" in finding.message
    assert not codes(folder(out, "resume", train={"learning_rate": 0.5}))


def test_a_global_batch_that_follows_the_layout_is_pointed_out(out):
    used(out, batch={})
    assert "set batch.global to 4" in folder(out, nodes=1, batch={}).refusals()[0].fix


def test_a_finished_run_is_refused(out):
    used(out, finished=True)
    assert codes(folder(out)) == ["run-finished"]


def test_a_job_that_produced_nothing_holds_no_claim(out):
    folder(out).claim("then")
    (out / "metrics.jsonl").touch()
    assert not codes(folder(out, train={"model_name_or_path": "spelt-right"}))


@pytest.mark.parametrize("record", [None, b"", b"[1]", b"\xff", b'{"format": 1, "job": 3}', b"[" * 100_000])
def test_results_of_unknown_origin_are_refused(out, record):
    used(out)
    path = out / "mnlaunch/run.json"
    path.unlink() if record is None else path.write_bytes(record)
    assert codes(folder(out)) == ["output-taken"]


def test_overwrite_moves_results_aside_once_and_touches_nothing_else(out):
    used(out, finished=True)
    for name in ("model.safetensors", "config.json", "notes.txt", "checkpoint-best"):
        (out / name).write_text(name)
    output = folder(out, "overwrite")
    assert not output.refusals()
    aside = output.claim("now")
    assert {path.name for path in aside.iterdir()} == {
        "checkpoint-4",
        "metrics.jsonl",
        "model.safetensors",
        "config.json",
        "run.json",
    }
    assert {path.name for path in out.iterdir()} == {"mnlaunch", "notes.txt", "checkpoint-best"}
    (out / "checkpoint-2").mkdir()
    assert not output.refusals() and output.claim("a restart") is None and (out / "checkpoint-2").exists()


def test_overwrite_never_moves_the_model_that_the_job_starts_from(out):
    used(out)
    assert codes(folder(out, "overwrite", train={"model_name_or_path": str(out / "checkpoint-4")})) == ["output-taken"]


def test_overwrite_takes_a_scripts_later_trainings_along(out):
    used(out)
    (out / "training-2/checkpoint-1").mkdir(parents=True)
    (out / "training-3").mkdir()  # the user's
    aside = folder(out, "overwrite").claim("now")
    assert (aside / "training-2/checkpoint-1").exists() and (out / "training-3").exists()


def node_run(out, monkeypatch, mode, environ):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its handlers
    job = job_from({"script": "train.py", "cluster": {"device": "cpu"}, "train": {"output_dir": str(out)}})
    return Run(job, place(job, 0, {}), 60, mode, environ)


@pytest.mark.parametrize(
    "starts",
    [
        [("7", "0", True), ("7", "1", False), ("7", "2", False)],
        [("7", "1", True), ("7", "2", False)],  # it was requeued before it ever started
        [("7", "0", True), ("8", "3", True), ("7", "1", False)],
        [("7", "0", True), ("7", "0", True)],  # two commands in one allocation
    ],
)
@pytest.mark.parametrize("fans_out", [False, True])
def test_overwrite_acts_exactly_once_in_a_slurm_job(out, monkeypatch, starts, fans_out):
    used(out)
    for job_id, restarts, acts in starts:
        (out / "checkpoint-4").mkdir(exist_ok=True)
        environ = {"SLURM_JOB_ID": job_id, "SLURM_RESTART_COUNT": restarts}
        if fans_out:
            environ = Submission.of(environ).variables
        output = node_run(out, monkeypatch, "overwrite", environ)._storage.output
        assert not codes(output)
        output.claim(f"{job_id}-{len(os.listdir(output.own))}")
        assert (out / "checkpoint-4").exists() != acts


def test_a_run_is_marked_as_finished_only_after_its_files_are_synced(out, monkeypatch):
    output, synced = folder(out), []
    output.claim("now")
    (out / "final").mkdir()
    (out / "final/weights.pt").write_text("a script's own")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(Path(os.readlink(f"/proc/self/fd/{file}")).name))
    output.record(finished=True)
    assert synced[-2].startswith(".run.json") and {"weights.pt", "final", "out"} <= set(synced[:-2])


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as on a mount whose locks exclude nobody


@pytest.mark.parametrize("clock_ahead", [0, -10_000, 10_000])
def test_two_runs_at_once_are_refused_whatever_the_flag_and_the_clocks(out, quick_beats, monkeypatch, clock_ahead):
    monkeypatch.setattr(lease, "_LEAST_BEATS_WATCHED", 3000)  # a busy machine may delay a beat
    monkeypatch.setattr(lease.Beat, "age", clock_ahead)
    first = folder(out)
    assert not first.refusals()
    assert codes(folder(out, "overwrite")) == ["output-in-use"]
    first.lease.release()
    assert not codes(folder(out, "overwrite"))


@pytest.mark.parametrize("left", ["on a dead machine", "by a killed process", "by a power cut"])
def test_a_lease_without_a_heartbeat_is_taken_over(out, quick_beats, monkeypatch, left):
    used(out)
    last = {"on a dead machine": {"machine": "another"}, "by a killed process": {"pid": 1 << 23}}.get(left)
    path = out / "mnlaunch/.node-0-lease-1"
    path.write_text(lease.Beat.now().model_copy(update=last).model_dump_json() if last else "")
    if left == "by a killed process":  # which needs no wait
        monkeypatch.setattr(lease, "time", type("NoSleep", (), {"time": lease.time.time}))
    assert not codes(folder(out)) and not path.exists()


def test_a_run_that_was_displaced_ends_and_writes_no_more(out, quick_beats, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(
        "mnlaunch.supervision.storage.os", type("Os", (), {"kill": lambda *_: ended.set(), "getpid": int})
    )
    storage = node_run(out, monkeypatch, "safe", {})._storage
    assert not storage.output.refusals()
    storage.claim("now")
    next(out.glob("mnlaunch/.node-0-lease-*")).unlink()  # as by a run that found it frozen
    assert ended.wait(60) and storage.displacement.code == "output-in-use"

    storage.end_attempt(Verdict("finished"), 0)
    storage.end_run(Verdict("finished"), 0)
    assert not (out / "mnlaunch/verdict.json").exists()
    assert not json.loads((out / "mnlaunch/run.json").read_text())["finished"]


def test_a_file_in_its_place(out):
    out.touch()
    assert codes(folder(out)) == ["path-unwritable"]


@pytest.mark.parametrize("changes", [{}, {"learning_rate": 0.5}])
@pytest.mark.parametrize("checkpoint", ["none", "weights only"])
def test_resume_without_a_checkpoint_leaves_a_finished_model_alone(out, changes, checkpoint):
    used(out, finished=True)
    (out / "model.safetensors").write_text("weights")
    if checkpoint == "none":
        shutil.rmtree(out / "checkpoint-4")
    else:
        (out / "checkpoint-4/mnlaunch.json").write_text('{"format": 1, "resumable": false}')
    (finding,) = refusals(folder(out, "resume", train=changes))
    assert finding.code == "nothing-to-resume" and "model.safetensors" in finding.message
    assert "--resume" not in folder(out, train=changes).refusals()[0].fix


def test_a_requeued_resume_may_start_before_its_first_checkpoint(out):
    assert not codes(folder(out, "resume"))
    used(out)
    shutil.rmtree(out / "checkpoint-4")
    assert not codes(folder(out, "resume"))


@pytest.mark.parametrize("change", [{"seed": 1}, {"optim": "sgd"}, {"lora_alpha": 64}, {"packing": True}])
def test_what_cannot_change_is_refused_for_a_checkpoint_that_recorded_no_options(out, change):
    used(out)
    (finding,) = folder(out, "resume", train=change).refusals()
    assert finding.code == "checkpoint-mismatch" and f"{next(iter(change))} was unset" in finding.message


def test_spelling_out_a_default_is_no_change(out):
    used(out, train={"data_seed": 1})
    (out / "checkpoint-4/mnlaunch.json").write_text('{"format": 1, "options": {"seed": 42, "data_seed": 1}}')
    assert not codes(folder(out, "resume", train={"data_seed": 1, "seed": 42}))
    assert codes(folder(out, "resume", train={"data_seed": 2})) == ["checkpoint-mismatch"]
    assert codes(folder(out, "resume", train={"data_seed": 1}, batch={"global": 16})) == ["checkpoint-mismatch"]


@pytest.mark.parametrize("trained", [True, False])
def test_the_record_names_the_new_options_only_if_they_were_trained_with(out, trained):
    used(out, finished=True)
    before = json.loads((out / "mnlaunch/run.json").read_text())
    output = folder(out, "resume", train={"learning_rate": 0.5})
    assert not output.refusals()
    output.claim("now")
    output.end_attempt(trained=trained)

    record = json.loads((out / "mnlaunch/run.json").read_text())
    if trained:
        assert record["job"]["train.learning_rate"] == 0.5 and record["earlier"] == [before["job"]]
    else:
        assert record == before
    assert not output.refusals()  # a restart
    output.claim("later")
    assert json.loads((out / "mnlaunch/run.json").read_text())["earlier"] == [before["job"]]


def test_an_edited_script_is_another_job(out, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("rate = 1")
    used(out, script=str(script))
    assert not codes(folder(out, script=str(script)))
    script.write_text("rate = 2")
    (finding,) = refusals(folder(out, script=str(script)))
    assert finding.code == "output-taken" and str(script) in finding.message
    assert not codes(folder(out, "resume", script=str(script)))
