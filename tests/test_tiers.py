"""The plugin that makes the tiers, on a small suite of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITE = """
import importlib.util, os, subprocess, pytest

@pytest.fixture
def pool(): pass

@pytest.fixture(scope="session")
def model():
    import torch

def test_pure(): assert importlib.util.find_spec("torch")
def test_wrong(): assert False
def test_on_ranks(pool): pass
def test_import(): importlib.import_module("torch")
def test_fixture(model): pass
def test_fixture_again(model): pass
def test_command(): subprocess.run(["touch", "ran"])
def test_caught():
    try:
        os.system("touch ran")
    except BaseException:
        pass
"""


@pytest.fixture
def outcomes(tmp_path):
    def run(*arguments):
        (tmp_path / "test_suite.py").write_text(SUITE)
        (tmp_path / "test_module.py").write_text("import torch\ndef test_in_module(): pass")
        (tmp_path / "torch.py").write_text("open('ran', 'w').close()")
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.tiers", "-v", "-o", "markers=slow", *arguments]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60).stdout
        lines = [line.partition("::")[2].split() for line in output.splitlines() if line.startswith("test_")]
        return {words[0]: words[1] for words in lines if words}

    return run


def test_the_unit_tier_imports_no_torch_starts_no_process_and_hides_no_failure(outcomes, tmp_path):
    left_out = ["test_import", "test_fixture", "test_fixture_again", "test_command", "test_caught"]
    expected = {"test_pure": "PASSED", "test_wrong": "FAILED", **dict.fromkeys(left_out, "LEFT")}
    assert outcomes("--unit", "-m", "not slow") == expected
    assert not (tmp_path / "ran").exists()


def test_a_test_on_ranks_is_slow_without_a_mark(outcomes):
    assert outcomes("-m", "slow") == {"test_on_ranks": "PASSED"}
