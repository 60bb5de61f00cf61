"""`--help`, `init` and `generate` as real processes."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def mnlaunch(folder, *arguments, python=()):
    """The result, and the CPU seconds that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *python, "-m", "mnlaunch", *arguments]
    result = subprocess.run(
        command, cwd=folder, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return result, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.parametrize("arguments", ["--help", "init --force", "generate job.yaml"])
def test_it_takes_under_half_a_second_and_imports_no_torch(tmp_path, arguments):
    mnlaunch(tmp_path, "init")
    result, _ = mnlaunch(tmp_path, *arguments.split(), python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.split("\n")}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "accelerate", "deepspeed", "trl"}
    # A busy machine inflates CPU time too, so the best of a few runs counts.
    assert any(mnlaunch(tmp_path, *arguments.split())[1] < 0.5 for _ in range(5))


def test_init_keeps_a_file_that_exists(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    result, _ = mnlaunch(tmp_path, "init")
    assert (result.returncode, (tmp_path / "job.yaml").read_text()) == (2, "mine")
    assert "--force" in result.stderr


def test_an_invalid_job_exits_2_without_a_traceback_or_any_file(tmp_path):
    (tmp_path / "job.yaml").write_text("script: a.py\nparallel: {tpp: 2}\n")
    result, _ = mnlaunch(tmp_path, "generate", "job.yaml")
    assert result.returncode == 2 and "job.yaml:2" in result.stderr and "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == ["job.yaml"]
