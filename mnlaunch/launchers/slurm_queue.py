"""Finds a job among the user's own in Slurm's queue, and acts on it.

No id is ever stored, since Slurm gives ids out again. A job is known by the script that Slurm holds for it.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mnlaunch.cluster.placement import unplaced
from mnlaunch.cluster.slurm import expand_hostlist
from mnlaunch.configs.pyxis import with_pyxis_folder
from mnlaunch.configs.sbatch import job_text_in
from mnlaunch.configs.sbatch_options import given_options, job_name, srun_words
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.document import parse
from mnlaunch.job.load import name_and_output_dir
from mnlaunch.job.schema import Job
from mnlaunch.launchers.base import OUTAGE_SECONDS
from mnlaunch.launchers.slurm import SlurmAnswer, call

_ANSWER_SECONDS = 45
_WATCH_SECONDS = (1, 15)  # between questions: at first, and at most, since the controller serves everyone
# Id, state, nodes, script, folder and name. The last three may hold any printable character.
_SEPARATOR = "\x1f"
_FORMAT = _SEPARATOR.join(["%i", "%T", "%N", "%o", "%Z", "%j"])
_FROM_STANDARD_INPUT = ("(null)", "")


@dataclass(frozen=True)
class QueuedJob:
    """A job that has not ended.

    Attributes:
        cluster: Empty for the default one.
        has_script_file: Whether sbatch was given a file, and so perhaps arguments, which Slurm does not tell.
    """

    id: str
    cluster: str
    state: str
    nodes: tuple[str, ...]
    has_script_file: bool
    folder: Path
    name: str

    @property
    def is_pending(self) -> bool:
        return self.state == "PENDING"


class SlurmQueue:
    """The user's own jobs, as they concern one job file. A method raises Failure if Slurm does not answer."""

    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        self._job = job
        self._options = given_options(job)
        # These would filter squeue's list, or make scancel ask a question.
        outside_any_job = unplaced(environ) if "SLURM_JOB_ID" in environ else environ
        self.environ = {
            name: value for name, value in outside_any_job.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))
        }

    def find(self, output_dir: Path) -> tuple[list[QueuedJob], list[QueuedJob]]:
        """The jobs that `mnlaunch submit` queued for this output_dir, and those of its name that sbatch did."""
        name = str(self._options.get("job-name") or job_name(self._job))
        clusters = str(self._options.get("clusters", "")).split(",")
        submitted = []
        by_hand = []
        for cluster in clusters:
            for queued in self._listed(cluster):
                if queued.name != name:
                    continue
                if queued.has_script_file:
                    by_hand.append(queued)
                elif self._writes_to(queued, output_dir):
                    submitted.append(queued)
        return submitted, by_hand

    def _listed(self, cluster: str) -> list[QueuedJob]:
        arguments = ["--all", "--noheader", f"--user={os.geteuid()}", f"--format={_FORMAT}"]
        answer = self._call("squeue", cluster, *arguments)
        if not answer.worked:
            raise _unreachable(answer)
        jobs = []
        for line in answer.text.split("\n"):
            fields = line.split(_SEPARATOR)
            if len(fields) == 6 and fields[0].isdecimal():
                job_id, state, nodes, script, folder, name = fields
                hosts = tuple(expand_hostlist(nodes)) if state == "RUNNING" else ()
                has_file = script not in _FROM_STANDARD_INPUT
                jobs.append(QueuedJob(job_id, cluster, state, hosts, has_file, Path(folder), name))
        return jobs

    def _writes_to(self, queued: QueuedJob, output_dir: Path) -> bool:
        answer = self._call("scontrol", queued.cluster, "write", "batch_script", queued.id, "-")
        try:
            theirs = name_and_output_dir(parse(job_text_in(answer.text), "batch script"))
        except UsageError:
            return False
        if theirs is None:  # it is no script of ours, or has just ended
            return False
        name, folder = theirs
        return name == self._job.name and os.path.normpath(queued.folder / folder) == os.path.normpath(output_dir)

    def refreshed(self, queued: QueuedJob) -> QueuedJob | None:
        """The job as it is now, or None once it has left the queue."""
        return next((now for now in self._listed(queued.cluster) if now.id == queued.id), None)

    def is_running(self, queued: QueuedJob) -> bool:
        now = self.refreshed(queued)
        return now is not None and now.state == "RUNNING"

    def watch(self, queued: QueuedJob) -> Callable[[], bool]:
        """A function that says whether the job is still in the queue, and may be called often."""
        began = asked = answered = time.monotonic()
        least, most = _WATCH_SECONDS

        def goes_on() -> bool:
            nonlocal asked, answered
            now = time.monotonic()
            if now - asked < min(least + (now - began) / 40, most):
                return True
            asked = now
            try:
                is_there = self.refreshed(queued) is not None
            except Failure:
                if now - answered > OUTAGE_SECONDS:
                    raise
                return True
            answered = now
            return is_there

        return goes_on

    def log_of(self, queued: QueuedJob) -> Path | None:
        """The file that gets the job's output."""
        answer = self._call("scontrol", queued.cluster, "show", "job", queued.id)
        found = re.search(r"^ +StdOut=(/.*)$", answer.text, re.M)
        return Path(found[1]) if found and found[1] != os.devnull else None

    def forbid_requeue(self, queued: QueuedJob) -> None:
        """Keeps preemption, a lost node or the time limit from bringing the job back while it saves."""
        self._call("scontrol", queued.cluster, "update", f"JobId={queued.id}", "Requeue=0")

    def cancel(self, queued: QueuedJob, only_pending: bool = False) -> bool:
        """Returns whether the job has then left the queue already."""
        state = ["--state=PENDING"] if only_pending else []
        answer = self._call("scancel", queued.cluster, *state, queued.id)
        now = self.refreshed(queued)
        if now and now.state != "COMPLETING" and not answer.worked:
            raise _unreachable(answer)
        return now is None

    def signal_tasks(self, queued: QueuedJob) -> bool:
        """Sends SIGUSR1 to the job's tasks. Returns False if its script has not started any."""
        steps = self._call("squeue", queued.cluster, "--steps", "--noheader", "--format=%i", f"--jobs={queued.id}")
        if not re.search(r"\.[0-9]+$", steps.text, re.M):
            return False
        return self._call("scancel", queued.cluster, "--signal=USR1", queued.id).worked

    def command_on(self, queued: QueuedJob, host: str, arguments: Sequence[str]) -> list[str]:
        """The command that runs mnlaunch on one of the job's nodes, beside the job's task and in its container."""
        wrapper = with_pyxis_folder(srun_words(self._job), queued.folder)
        program = ["mnlaunch"] if wrapper else [sys.executable, "-m", "mnlaunch"]
        step = [f"--jobid={queued.id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}"]
        step += ["--quiet", "--export=ALL", "--job-name=mnlaunch-relay", f"--chdir={queued.folder}"]
        return ["srun", *_on_cluster(queued.cluster), *step, *wrapper, *program, *arguments]

    def _call(self, program: str, cluster: str, *arguments: str) -> SlurmAnswer:
        return call([program, *_on_cluster(cluster), *arguments], self.environ, seconds=_ANSWER_SECONDS)


def _on_cluster(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _unreachable(answer: SlurmAnswer) -> Failure:
    message = f"Slurm could not be asked about the job:\n{answer.text[-1000:]}"
    return Failure(Finding("scheduler-unreachable", message, "if the job is on Slurm, try again once `squeue` works."))
