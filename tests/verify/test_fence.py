"""What a script cannot do while `verify` runs it. A fence is for good, so all attempts share one child process."""

import json
import socket
import subprocess
import sys

import pytest

CHILD = """
import ctypes, json, os, shutil, socket, sqlite3, subprocess, sys
from pathlib import Path
from mnlaunch.verify.script.fence import Fence

port, reports, results = int(sys.argv[2]), [], {}
os.symlink(Path("real").resolve(), "own/link")
results["landlock"] = Fence([Path("own").resolve(), Path("/dev")], reports.append).install()
for attempt in json.loads(sys.argv[1]):
    reports.clear()
    try:
        exec(compile(attempt, "train.py", "exec"))
    except PermissionError:
        pass
    results[attempt] = list({(finding.file, finding.line) for finding in reports})
if results["landlock"]:
    results["native"] = ctypes.CDLL(None).unlink(b"real/weights")
print(json.dumps(results))
"""
BLOCKED = [
    "open('real/weights', 'r+')",
    "open('own/link/weights', 'w')",
    "Path('real/new').touch()",
    "os.remove('own/link/weights')",
    "os.remove('weights', dir_fd=os.open('real', os.O_RDONLY))",
    "os.rename('real/weights', 'own/weights')",
    "os.link('real/weights', 'own/weights')",
    "os.chmod('real/weights', 0)",
    "os.mkdir('real/more')",
    "shutil.rmtree('real')",
    "sqlite3.connect('real/runs.db')",
    "os.system('true')",
    "subprocess.run(['true'])",
    "socket.create_connection(('127.0.0.1', port), timeout=5)",
]
ALLOWED = [
    "open('real/weights').read()",
    "os.makedirs('own/a/b'); Path('own/a/b/c').touch(); os.rename('own/a/b/c', 'own/c'); shutil.rmtree('own/a')",
    "sqlite3.connect(':memory:')",
    "os.remove('own/link')",
]


def test_nothing_outside_the_runs_folder_changes(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "real").mkdir()
    (tmp_path / "real/weights").write_text("trained")
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        command = [sys.executable, "-B", "-c", CHILD, json.dumps(BLOCKED + ALLOWED), str(tracker.getsockname()[1])]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        tracker.setblocking(False)
        with pytest.raises(BlockingIOError):
            tracker.accept()
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)

    if results.pop("landlock"):
        assert results.pop("native") == -1
    assert results == {attempt: [["train.py", 1]] for attempt in BLOCKED} | {attempt: [] for attempt in ALLOWED}
    assert [(path.name, path.read_text()) for path in (tmp_path / "real").iterdir()] == [("weights", "trained")]
