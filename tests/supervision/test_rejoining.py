"""When a pod waits for another's replacement."""

import signal

from mnlaunch.findings import Finding
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.supervision.output_dir import OutputDir
from mnlaunch.supervision.restarts import Rejoining
from mnlaunch.supervision.submission import Submission
from mnlaunch.supervision.verdict import Verdict, stopped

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
