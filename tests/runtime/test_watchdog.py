"""A frozen process is killed, and one that was paused along with its watchdog is not."""

import os
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

WATCHED = """
import sys
from mnlaunch.runtime.watchdog import killed_if_frozen
with killed_if_frozen(3, "it's $(frozen)", sys.argv[1]):
    print("ready", flush=True)
    sys.stdin.read()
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


def test_a_pause_of_the_whole_job_is_no_freeze(watched):
    os.killpg(watched.pid, signal.SIGSTOP)
    time.sleep(4)
    os.killpg(watched.pid, signal.SIGCONT)
    time.sleep(1.5)
    assert watched.communicate(timeout=60) == ("", "") and watched.returncode == 0
