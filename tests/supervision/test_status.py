"""`mnlaunch status`, from what a run leaves in its folder."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.cli.curves import sparkline
from mnlaunch.supervision.lease import Beat
from mnlaunch.supervision.status import DEAD_SECONDS, Record, RunStatus, StatusFile

RELEASED = Path(__file__).parents[1] / "released/0fc37e3"


def write_run(folder, **record):
    """Ten steps of 2 s, logged at steps 4, 8 and 10, in 40 s."""
    (folder / "mnlaunch").mkdir(exist_ok=True)
    record = {"name": "[b]job", "host": "gpu-0", "updated": time.time(), "seconds": 40, "step": 10, **record}
    (folder / "mnlaunch/status.json").write_text(Record(total_steps=20, restarts=1, **record).model_dump_json())
    speed = {"step_time": 2.0, "tokens_per_second": 500.0, "seconds_left": 20}
    lines = [{"step": step, "loss": loss, "grad_norm": None, **speed} for step, loss in ((4, 3.0), (8, 2.0), (10, 1.0))]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 11, "lo')


def status(*arguments):
    return CliRunner().invoke(app, ["status", *map(str, arguments)])


def test_a_running_job(tmp_path):
    write_run(tmp_path)
    result = status(tmp_path)
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "[b]job: running, step 10/20",
        "2 s/step  500 tokens/s  0:00:20 left",
        "ran 0:00:40  restarts 1  goodput 50%  checkpoint none",
        "loss              █▅▁  3 → 1",
        "tokens_per_second ▁▁▁  500 → 500",
    ]


def test_a_job_that_gives_no_sign_of_life_is_dead(tmp_path):
    write_run(tmp_path, updated=time.time() - DEAD_SECONDS - 1)
    result = status(tmp_path, "--watch")
    assert result.exit_code == 1 and "dead, step 10/20" in result.stdout and "gpu-0 has given no sign" in result.stdout
    assert " left" not in result.stdout


def test_a_failed_job_shows_its_verdict_and_is_found_by_its_job_file(tmp_path):
    write_run(tmp_path, state="failed")
    finding = {"code": "rank-killed", "severity": "error", "message": "Rank 1 was killed.", "fix": "", "nodes": []}
    (tmp_path / "mnlaunch/verdict.json").write_text(json.dumps({"outcome": "failed", "findings": [finding]}))
    job = tmp_path / "job.yaml"
    job.write_text(json.dumps({"script": "t.py", "train": {"output_dir": str(tmp_path)}}))
    assert "Rank 1 was killed." in status(job).stdout
    facts = json.loads(status(job, "--json").stdout)
    assert (facts["ok"], facts["state"], facts["goodput"], facts["metrics"]["step"]) == (False, "failed", 0.5, 10)
    assert facts["findings"][0]["code"] == "rank-killed"


def test_the_released_run_opens():
    (record,) = RELEASED.glob("**/mnlaunch/run.json")
    facts = json.loads(status(record.parents[1], "--json").stdout)
    verdict = json.loads(record.with_name("verdict.json").read_text())
    assert (facts["state"], facts["step"]) == (verdict["outcome"], verdict["step"])


@pytest.mark.parametrize("damage", ["", "[]", '{"state": 7}', "[" * 100_000], ids=range(4))
def test_a_folder_without_a_run_is_named(tmp_path, damage):
    (tmp_path / "mnlaunch").mkdir()
    for name in ("mnlaunch/status.json", "mnlaunch/verdict.json", "metrics.jsonl"):
        (tmp_path / name).write_text(damage)
    result = status(tmp_path)
    assert result.exit_code == 1 and "No run has started here" in result.stdout


def test_watching_waits_for_a_queued_job(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: write_run(tmp_path, state="finished"))
    result = status(tmp_path, "--watch")
    assert result.exit_code == 0 and "Waiting for a run to start" in result.stderr and "finished" in result.stdout


def test_the_plot(tmp_path):
    write_run(tmp_path, name="$\\x$")
    assert status(tmp_path, "--plot", tmp_path / "curves.svg").exit_code == 0
    assert "tokens_per_second" in (tmp_path / "curves.svg").read_text()
    assert status(tmp_path, "--plot", tmp_path / "curves.txt").exit_code == 2


def write_stock_run(folder, steps=(2, 4, 6), max_steps=6, **state):
    """A stock Trainer's checkpoints, each after an evaluation. The loss is lowest at step 4, the F1 highest at 2."""
    history = []
    for step in steps:
        history.append({"step": step, "loss": 6 / step, "grad_norm": 0.5, "learning_rate": 1e-4 / step})
        history.append({"step": step, "eval_loss": 1 + abs(step - 4), "eval_f1": 1 / step, "eval_runtime": 3})
        checkpoint = folder / f"checkpoint-{step}"
        checkpoint.mkdir(parents=True)
        for name in ("model.safetensors", "optimizer.pt"):
            (checkpoint / name).touch()
        contents = {"global_step": step, "max_steps": max_steps, "log_history": history, **state}
        (checkpoint / "trainer_state.json").write_text(json.dumps(contents))


def test_a_stock_trainers_folder(tmp_path):
    write_stock_run(tmp_path / "stock")
    assert status(tmp_path / "stock").stdout.splitlines() == [
        "stock: finished, step 6/6",
        "checkpoint 6",
        "best checkpoint 4 (eval_loss 1)",
        "loss          █▃▁  3 → 1",
        "eval_loss     █▁█  3 → 3",
        "eval_f1       █▃▁  0.5 → 0.1667",
        "learning_rate █▃▁  5e-05 → 1.667e-05",
        "grad_norm     ▁▁▁  0.5 → 0.5",
    ]


def test_trainers_own_choice_is_the_best_and_a_half_written_state_is_passed_over(tmp_path):
    write_stock_run(tmp_path, max_steps=10, best_metric=0.5, best_model_checkpoint="/elsewhere/checkpoint-2")
    (tmp_path / "checkpoint-6/trainer_state.json").write_text('{"global_st')
    facts = json.loads(status(tmp_path, "--json").stdout)
    assert (facts["ok"], facts["state"], facts["step"]) == (True, "unfinished", 4)
    assert facts["best_checkpoint"] == {"name": "checkpoint-2", "metric": "eval_f1", "value": 0.5}


def test_a_plain_launch_runs_while_it_holds_its_lease(tmp_path):
    write_run(tmp_path)
    (tmp_path / "mnlaunch/status.json").unlink()
    os.utime(tmp_path / "metrics.jsonl", (1000, 1000))
    lease = tmp_path / "mnlaunch/.node-0-lease-a"
    lease.write_text(Beat.now().model_dump_json())
    assert RunStatus.of(tmp_path).record.state == "running"
    lease.unlink()
    assert RunStatus.of(tmp_path).record.state == "dead"
    (tmp_path / "model.safetensors").touch()
    assert RunStatus.of(tmp_path).record.state == "finished"


def test_a_plain_launch_that_went_on_replaces_the_supervisors_verdict(tmp_path):
    write_run(tmp_path, state="failed", step=4, updated=1000)
    (tmp_path / "model.safetensors").touch()
    assert status(tmp_path).stdout.splitlines()[0].endswith("finished, step 10")


def test_a_loss_that_became_nan_is_not_hidden(tmp_path):
    write_run(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n{"step": 2, "loss": null}\n')
    assert "2 → nan" in status(tmp_path).stdout
    assert "NaN" not in status(tmp_path, "--json").stdout


def test_several_runs_get_one_table_and_one_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    released = RELEASED.with_name("3696d8e")
    folders = [shutil.copytree(released / name, tmp_path / name) for name in ("dpo-lora", "fsdp2")]
    write_stock_run(tmp_path / "_$stock")
    result = status(*folders, tmp_path / "_$stock", "--plot", tmp_path / "all.svg")
    rows = {line.split("  ")[0]: line.split() for line in result.stdout.splitlines()[::-1]}
    assert result.exit_code == 0 and max(map(len, result.stdout.splitlines())) <= 80
    last = json.loads((folders[0] / "metrics.jsonl").read_text().splitlines()[-1])
    assert rows["rewards/margins"][1:3] == [f"{last['rewards/margins']:.5g}", "-"]
    assert rows["method"][1] == "dpo" and "precision" not in rows
    assert all(word in (tmp_path / "all.svg").read_text() for word in ("rewards/margins", "grad_norm", "_$stock"))


def test_a_run_that_has_not_started_does_not_hide_the_others(tmp_path):
    for name in ("a", "b", "queued"):
        (tmp_path / name).mkdir()
    write_run(tmp_path / "a")
    write_run(tmp_path / "b")
    folders = sorted(tmp_path.iterdir())
    result = status(*folders)
    assert result.exit_code == 1 and result.stdout.split()[:2] == ["a", "b"] and "No run has started" in result.stdout
    assert [run["step"] for run in json.loads(status(*folders, "--json").stdout)["runs"]] == [10, 10]


@pytest.mark.parametrize(("afresh", "restarts", "step"), [(False, 2, 10), (True, 0, None)])
def test_a_resumed_run_counts_on(tmp_path, afresh, restarts, step):
    write_run(tmp_path, seconds=1e6)
    StatusFile(tmp_path / "mnlaunch", "job", time.monotonic(), afresh, lambda: (0, 0)).end("stopped", 60)
    record = RunStatus.of(tmp_path).record
    assert (record.state, record.restarts, record.step, record.seconds >= 1e6) == (
        "stopped",
        restarts,
        step,
        not afresh,
    )


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(1, 60))
def test_a_sparkline_fits_and_rises_with_its_values(values, width):
    line = sparkline(sorted(map(round, values)), width)
    assert len(line) == min(width, len(values)) and list(line) == sorted(line)
