"""When a pod waits for another's replacement."""

import signal
import sys

from mnlaunch.findings import Finding
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.supervision.output_dir import OutputDir
from mnlaunch.supervision.restarts import Rejoining
from mnlaunch.supervision.submission import Submission
from mnlaunch.supervision.verdict import Verdict, stopped
from tests.support.hosts import Process, require_namespaces

EVICTED = stopped(signal.SIGTERM, "Node 1", "Saved.", 3, requeue=True)


def failed(code):
    return Verdict("failed", [Finding(code, "")])


def test_evictions_are_free_and_losses_are_counted():
    rejoining = Rejoining({"MNLAUNCH_POD_RETRIES": "2"}, timeout=100)
    verdicts = [EVICTED, failed("node-lost"), failed("node-missing"), failed("node-lost"), EVICTED]
    assert [bool(rejoining.reason(verdict, 5)) for verdict in verdicts] == [True, True, True, False, True]


def test_a_bad_job_an_interrupt_and_a_wait_that_ran_out_end_the_pod():
    rejoining = Rejoining({"MNLAUNCH_POD_RETRIES": "2"}, timeout=100)
    verdicts = [
        failed("rank-failed"),
        failed("node-missing"),
        stopped(signal.SIGINT, "Node 1", ""),
        Verdict("finished"),
    ]
    assert [rejoining.reason(verdict, 100) for verdict in verdicts] == [None] * 4


def test_nothing_waits_where_no_controller_replaces_pods():
    assert Rejoining({}, timeout=100).reason(EVICTED, 5) is None


def test_only_a_new_submission_overwrites_again(tmp_path):
    job = job_from({"script": "train.py", "train": {"output_dir": str(tmp_path)}})

    def start(submission):
        output = OutputDir(
            job, layout_of(job, 1, 1), 0, "overwrite", Submission.of({"MNLAUNCH_SUBMISSION": submission})
        )
        assert output.refusals() == []
        aside = output.claim(submission)
        (tmp_path / "metrics.jsonl").write_text("{}\n")
        output.lease.release()
        return aside

    start("first")
    assert start("first") is None
    assert (start("second") / "metrics.jsonl").exists()
    assert start("first") is None


POD = """
import os, pathlib, sys
from mnlaunch.supervision.lease import Lease
os.readlink = lambda _: "pid:[1]"  # the kernel reuses a namespace's number, unless another process is quicker
lease = Lease(pathlib.Path(sys.argv[1]), 0)
print(lease.take() if sys.argv[2] == "killed" else lease.local_holder())
"""


def test_a_killed_pod_s_replacement_on_the_same_machine_does_not_take_itself_for_the_old_one(tmp_path):
    require_namespaces()
    pod = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", POD, tmp_path]
    assert [Process([*pod, role]).wait().output for role in ("killed", "replacement")] == ["True\n", "None\n"]
