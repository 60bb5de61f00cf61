"""`script` takes a module's name, as well as a path."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.job.script import existing_file_of, is_module, run_as_main
from mnlaunch.supervision.preload import read_script
from mnlaunch.validation.trl_scripts import name_findings
from mnlaunch.validation.trl_trainers import doubt_of_plan, unchecked_data

FILES = ("plain.py", "kit/__init__.py", "kit/__main__.py", "kit/fit.py", "loose/deep/fit.py", "src/away.py", "bare")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('it was imported')")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("script", "file"),
    [
        ("plain", "plain.py"),
        ("plain.py", "plain.py"),
        ("bare", "bare"),
        ("kit", "kit/__main__.py"),
        ("kit.fit", "kit/fit.py"),
        ("loose.deep.fit", "loose/deep/fit.py"),
        ("away", "src/away.py"),
    ],
)
def test_the_file_is_found_without_an_import(tmp_path, script, file):
    job = job_from({"script": script, "env": {"PYTHONPATH": "src"}})
    assert Path(job.script_file).resolve() == tmp_path / file


@pytest.mark.parametrize("script", ["absent.fit", "kit.absent", "plain.inside", "loose.deep", "sys", "a/b", "b.py"])
def test_one_that_is_not_here_loads_but_does_not_run(script):
    assert job_from({"script": script}).script_file == script
    with pytest.raises(Failure, match="no such module" if is_module(script) else "does not exist"):
        existing_file_of(script)


def test_a_folder_does_not_hide_an_installed_package(tmp_path):
    (tmp_path / "trl").mkdir()
    assert job_from({"script": "trl.scripts.grpo"}).script_file.endswith("site-packages/trl/scripts/grpo.py")


def test_a_module_runs_with_its_package(tmp_path, monkeypatch, capsys):
    (tmp_path / "loose/deep/rate.py").write_text("RATE = 3")
    (tmp_path / "loose/deep/fit.py").write_text(
        "import sys\nfrom .rate import RATE\nprint(__name__, RATE, sys.argv[1:])"
    )
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_as_main("loose.deep.fit", ["--a=1"])
    assert capsys.readouterr().out == "__main__ 3 ['--a=1']\n"


def test_a_misspelt_script_of_trl_is_refused():
    (finding,) = name_findings(job_from({"script": "trl.scripts.grop"}))
    assert (finding.severity, finding.fix) == ("error", "did you mean trl.scripts.grpo?")
    assert name_findings(job_from({"script": "trl.scripts.grpo"})) == []


def test_the_ranks_share_the_imports_of_trls_scripts():
    imports = read_script("trl.scripts.grpo")
    assert imports.obstacle is None and "trl:GRPOTrainer" in imports.libraries


def test_data_and_plan_say_what_they_cannot_judge(tmp_path):
    (tmp_path / "plain.py").write_text("import trl\nclass Mine(trl.KTOTrainer): ...")
    assert "`label`" in unchecked_data(job_from({"script": "plain.py"})).message
    assert "the teacher" in doubt_of_plan(job_from({"script": "trl.scripts.distillation"}))
    dpo = job_from({"script": "trl.scripts.dpo"})
    assert (dpo.method, unchecked_data(dpo)) == ("dpo", None)


@pytest.mark.parametrize("command", ["trl kto", "accelerate launch -m trl.scripts.kto"])
def test_init_carries_the_module_over(tmp_path, command):
    (tmp_path / "go.sh").write_text(f"#!/bin/bash\n{command} --model_name_or_path m --dataset_name d --beta 0.2\n")
    result = CliRunner().invoke(app, ["init", "job.yaml", "--from", "go.sh"])
    assert "script: trl.scripts.kto" in (tmp_path / "job.yaml").read_text(), result.output


def test_status_shows_the_reward(tmp_path):
    (tmp_path / "mnlaunch").mkdir()
    (tmp_path / "mnlaunch/verdict.json").write_text('{"outcome": "finished"}')
    lines = [{"step": 1, "loss": 0.0, "reward": 0.25}, {"step": 2, "loss": 0.0, "reward": 0.75}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "reward ▁█  0.25 → 0.75" in CliRunner().invoke(app, ["status", "."]).output
