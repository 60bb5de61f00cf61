"""`--help`, `init` and `generate` as real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAINING_LIBRARIES = {"torch", "transformers", "accelerate", "deepspeed", "trl", "peft", "datasets", "numpy", "pyarrow"}


def mnlaunch(folder, *arguments, python=()):
    command = [sys.executable, *python, "-m", "mnlaunch", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("arguments", ["--help", "init --force", "generate job.yaml"])
def test_it_imports_nothing_heavy(tmp_path, arguments):
    """benchmarks/commands.py times the same commands."""
    mnlaunch(tmp_path, "init")
    result = mnlaunch(tmp_path, *arguments.split(), python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.split("\n")}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & TRAINING_LIBRARIES
    assert arguments != "--help" or not imported & {"pydantic", "yaml", "ruamel", "psutil", "asyncio", "rich"}


def test_init_keeps_a_file_that_exists(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    result = mnlaunch(tmp_path, "init")
    assert (result.returncode, (tmp_path / "job.yaml").read_text()) == (2, "mine")
    assert "--force" in result.stderr


def test_an_invalid_job_exits_2_without_a_traceback_or_any_file(tmp_path):
    (tmp_path / "job.yaml").write_text("script: a.py\nparallel: {tpp: 2}\n")
    result = mnlaunch(tmp_path, "generate", "job.yaml")
    assert result.returncode == 2 and "job.yaml:2" in result.stderr and "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == ["job.yaml"]
