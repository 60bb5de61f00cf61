"""A frozen process is killed, and one that was paused along with its watchdog is not."""

import os
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

WATCHED = """
import ctypes, sys
from mnlaunch.runtime.watchdog import killed_if_frozen
with killed_if_frozen(2, "it's $(frozen)", sys.argv[1]):
    print("ready", flush=True)
    if sys.stdin.readline():
        ctypes.CDLL(None).system(b"read line")  # like a call on a dead mount, it lets other threads run
"""


@pytest.fixture
def watched(tmp_path):
    command = [sys.executable, "-c", WATCHED, tmp_path / "status"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.kill()


def test_a_frozen_process_is_killed(watched, tmp_path):
    watched.send_signal(signal.SIGSTOP)
    assert watched.wait(60) == -signal.SIGKILL
    assert (watched.stderr.read(), (tmp_path / "status").read_text()) == ("it's $(frozen)\n", "1\n")


def test_a_process_whose_main_thread_is_stuck_is_killed(watched):
    print("get stuck", file=watched.stdin, flush=True)
    assert watched.wait(60) == -signal.SIGKILL


def test_neither_a_pause_of_the_whole_job_nor_a_long_wait_is_a_freeze(watched):
    os.killpg(watched.pid, signal.SIGSTOP)
    time.sleep(3)
    os.killpg(watched.pid, signal.SIGCONT)
    time.sleep(3.5)
    assert watched.communicate(timeout=60) == ("", "") and watched.returncode == 0
