"""An export's folder gets a whole model or none, however the export ends and wherever the folder is."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mnlaunch.export.destination import require_free, staged
from mnlaunch.findings import UsageError

FORK = multiprocessing.get_context("fork")
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def write(out, midway=lambda: None):
    require_free(out)
    with staged(out) as folder:
        for name in FILES:
            (folder / name).write_text(name)
            midway()


def exit_code(target):
    process = FORK.Process(target=target)
    process.start()
    process.join(60)
    return process.exitcode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(tmp_path, number):
    def stopped():
        signal.signal(number, signal.SIG_DFL)
        write(tmp_path / "out", lambda: os.kill(os.getpid(), number))

    assert exit_code(stopped) == 128 + number
    assert not os.listdir(tmp_path)


def test_the_next_export_clears_up_after_a_killed_one(tmp_path):
    assert exit_code(lambda: write(tmp_path / "out", lambda: os.kill(os.getpid(), signal.SIGKILL))) == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    write(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_kill_while_the_files_move_into_a_volume(tmp_path, moves):
    (tmp_path / "lost+found").mkdir()

    def killed():
        rename = Path.rename
        countdown = iter(range(moves, -1, -1))
        Path.rename = lambda path, target: rename(path, target) if next(countdown) else os._exit(9)
        write(tmp_path)

    assert exit_code(killed) == 9
    assert not (tmp_path / "model.safetensors").exists()
    write(tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted([*FILES, "lost+found"])


def test_a_second_export_leaves_a_running_one_alone(tmp_path):
    def second():
        with pytest.raises(UsageError, match="Another export"):
            write(tmp_path / "out")

    write(tmp_path / "out", second)
    assert sorted(os.listdir(tmp_path / "out")) == FILES


_INTO_A_MOUNT = """
import os, subprocess, sys
from pathlib import Path
from mnlaunch.export.destination import staged
out = Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "none", out], check=True)
with staged(out) as folder:
    (folder / "model.safetensors").touch()
print(os.listdir(out))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
def test_an_empty_mount_point(tmp_path):
    command = ["unshare", "--mount", sys.executable, "-c", _INTO_A_MOUNT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == "['model.safetensors']", result.stderr
