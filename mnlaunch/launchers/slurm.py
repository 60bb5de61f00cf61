"""Talks to Slurm: submits a job, follows it, and requeues it."""

import contextlib
import getpass
import glob
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import typer

from mnlaunch.cluster.placement import unplaced
from mnlaunch.cluster.slurm import allocation
from mnlaunch.configs.sbatch import END_FILE, REQUEUE_FILE, sbatch_script
from mnlaunch.configs.sbatch_options import (
    SbatchOptions,
    default_log,
    given_options,
    job_name,
    requested_size,
    sbatch_options,
)
from mnlaunch.findings import Failure, Finding, printable, show
from mnlaunch.job.schema import Job
from mnlaunch.launchers.base import OUTAGE_SECONDS, Launcher, NodeCommand
from mnlaunch.planning.fit import checkpoint_bytes
from mnlaunch.runtime.processes import exit_status
from mnlaunch.runtime.tail import Tail

ANSWER_SECONDS = 120  # for one of Slurm's commands

_LOG_POLL_SECONDS = 0.25
_ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "SPECIAL_EXIT",
    "REVOKED",
}
# The reasons for which a job stays PENDING until someone steps in.
_NEVER_STARTS = {"DependencyNeverSatisfied", "JobHoldMaxRequeue", "launch_failed_requeued_held"}
# By default, Slurm also queues a job that asks for more than its partition, QOS or account allows any one job.
_OVER_A_LIMIT = re.compile(r"PartitionTimeLimit|BadConstraints|(QOS|Assoc)Max\w+PerJob(Limit)?")

# sbatch reads an option from SBATCH_ and its name, or else from these variables. Either beats the script's own line.
_OTHER_VARIABLES = {
    "array": ["SBATCH_ARRAY_INX"],
    "bb": ["SBATCH_BURST_BUFFER"],
    "clusters": ["SLURM_CLUSTERS"],
    "cpu-freq": ["SBATCH_CPU_FREQ_REQ"],
    "hint": ["SLURM_HINT"],
    "mem": ["SBATCH_MEM_PER_NODE"],
    "switches": ["SBATCH_REQ_SWITCH", "SBATCH_WAIT4SWITCH"],
    "time": ["SBATCH_TIMELIMIT"],
}
# Options that settle one thing between them.
_RIVAL_OPTIONS = [
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"requeue", "no-requeue"},
    {"gpus", "gpus-per-node", "gpus-per-socket"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"exclusive", "oversubscribe"},
]
_NEVER_FROM_THE_SHELL = ("array", "gpus-per-task", "wait")  # a job file cannot have these either

# Anchored to the starts of lines, since a job's name could hold any of these words.
_SCONTROL_STATE = re.compile(
    r"^ +JobState=(?P<name>\w+) Reason=(?P<reason>\S*).*\n +Requeue=.* ExitCode=(?P<status>\d+):(?P<signal>\d+)", re.M
)
_SACCT_STATE = re.compile(r"(?P<name>\w+)[^|]*\|(?P<status>\d+):(?P<signal>\d+)")


@dataclass(frozen=True)
class JobState:
    """What Slurm says of a job, such as PENDING for the reason Resources."""

    name: str
    reason: str
    exit_status: int  # as a shell reports it
    has_several_partitions: bool = False  # the reason then holds for only one of them

    @property
    def never_starts(self) -> bool:
        """Whether the job stays in the queue until someone steps in."""
        is_over_a_limit = bool(_OVER_A_LIMIT.fullmatch(self.reason)) and not self.has_several_partitions
        return self.name == "PENDING" and (self.reason in _NEVER_STARTS or is_over_a_limit)


class SlurmAnswer(NamedTuple):
    """What one of Slurm's commands said."""

    worked: bool
    text: str  # the command's output if it worked, and otherwise its complaint


def call(command: list[str], environ: Mapping[str, str], text: str = "", seconds: float | None = None) -> SlurmAnswer:
    """Runs one of Slurm's commands, with `text` as its input."""
    seconds = seconds or ANSWER_SECONDS
    try:
        done = subprocess.run(command, input=text.encode(), env=environ, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return SlurmAnswer(False, f"{command[0]} did not answer in {seconds} s")
    except OSError as problem:
        return SlurmAnswer(False, f"cannot run {command[0]}: {problem.strerror}")
    worked = done.returncode == 0
    output = done.stdout if worked else done.stderr
    return SlurmAnswer(worked, output.decode(errors="replace").strip())


class SlurmLauncher(Launcher):
    """Submits a job with sbatch, and follows its log. Once submitted, the job outlives this process.

    Attributes:
        script: The batch script.
        procs_per_node: None where it is Slurm's to choose.
    """

    def __init__(self, job: Job, command: NodeCommand, environ: Mapping[str, str]) -> None:
        super().__init__(job, command, environ)
        asked_nodes, asked_gpus = requested_size(job)
        self.nodes = job.cluster.nodes or asked_nodes or 1
        self.checkpoint_bytes = checkpoint_bytes(job)
        self._options = sbatch_options(job, self.nodes, Path.cwd(), self.checkpoint_bytes)
        is_fixed = self._options["nodes"] == str(self.nodes + job.supervise.spare_nodes)
        self.procs_per_node = (job.cluster.procs_per_node or asked_gpus) if is_fixed else None
        self.script = sbatch_script(job, self._options, Path.cwd(), list(command.flags))

    def start(self) -> None:
        options = self._options
        if not shutil.which("sbatch", path=self.environ.get("PATH")):
            fix = "run this on the cluster's login node. Without Slurm, set cluster.hosts and use `mnlaunch run`."
            raise Failure(Finding("submit-failed", "sbatch is not installed here.", fix))
        patterns = dict.fromkeys(str(options[name]) for name in ("output", "error") if name in options)
        for pattern in patterns:  # Slurm drops a job whose log it cannot open, and has nowhere to say so
            _make_folder(str(Path(pattern).parent), options)
        environ = _without_overrides(self.environ, options | given_options(self.job))  # with those that it turns off
        self._job_id, self._cluster = _sbatch(self.script, environ)
        self._logs = [_log_path(pattern, self._job_id, options) for pattern in patterns or ["slurm-%j.out"]]
        typer.echo(printable(f"Submitted job {self._job_id}\nLog: {self._logs[0]}"))

    def wait(self) -> int:
        try:
            end = self._follow()
        except KeyboardInterrupt:
            typer.echo(
                f"\nJob {self._job_id} goes on. To stop it: mnlaunch stop JOB, or scancel {self._job_id}", err=True
            )
            return 130
        if end.name == "COMPLETED":
            return 0
        message = f"Job {self._job_id} ended as {end.name}, with exit status {end.exit_status}."
        show([Finding("job-failed", message, f"see `mnlaunch explain {self._logs[0]}`.")], err=True)
        return end.exit_status or 1

    def _follow(self) -> JobState:
        """Shows the log as it grows, through any requeues, and returns the state that the job ends in."""
        tails = [Tail(path) for path in self._logs]
        began = answered = time.monotonic()
        last = None
        while True:
            if state := _state(self._job_id, self._cluster, self.environ):
                if state.never_starts:
                    message = f"Slurm will not start job {self._job_id} by itself: {state.reason}."
                    fix = f"see `scontrol show job {self._job_id}`; it stays queued until you change or cancel it."
                    raise Failure(Finding("job-failed", message, fix))
                if state != last and state.name == "PENDING" and state.reason != "None":
                    typer.echo(printable(f"Job {self._job_id} is waiting: {state.reason}"), err=True)
                last = state
                answered = time.monotonic()
            elif time.monotonic() - answered > OUTAGE_SECONDS:
                message = f"Slurm has not said for {OUTAGE_SECONDS} s how job {self._job_id} is doing."
                fix = f"it may still be running: see `squeue -j {self._job_id}`."
                raise Failure(Finding("submit-failed", message, fix))
            if state and state.name in _ENDED:
                _show_logs(tails, polls=2)
                return state
            # The log is cheap to read. The controller serves everyone, so it is asked less as the job goes on.
            seconds = time.monotonic() - began
            _show_logs(tails, polls=min(2 + int(seconds / 10), 60))


def _show_logs(tails: list[Tail], polls: int) -> None:
    for _ in range(polls):
        time.sleep(_LOG_POLL_SECONDS)
        for tail in tails:
            while text := tail.read():
                typer.echo(text, nl=False)


def _sbatch(script: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Submits the script. Returns the job's id, and its cluster, which is empty for the default one."""
    env = dict(environ)
    if "SLURM_JOB_ID" in env:  # submitted from inside another job
        env = unplaced(env)
    answer = call(["sbatch", "--parsable"], env, script)
    submitted = re.search(r"^(?P<job>[0-9]+)(?:;(?P<cluster>\S+))?$", answer.text, re.M)
    if answer.worked and submitted:
        return submitted["job"], submitted["cluster"] or ""
    fix = "correct the job's `slurm` section. `mnlaunch submit --dry-run` prints the script."
    if "gres" in answer.text.lower() or "node configuration" in answer.text:
        fix = f"compare the request with `sinfo -o '%P %D %c %G'`; without GPUs, set cluster.device to cpu. Or {fix}"
    raise Failure(Finding("submit-failed", f"Slurm did not take the job:\n{answer.text[-2000:]}", fix))


def _without_overrides(environ: Mapping[str, str], options: SbatchOptions) -> dict[str, str]:
    """The environment without the variables that would override or contradict the job's sbatch `options`."""
    settled = {*options, *_NEVER_FROM_THE_SHELL}
    if "gpu" in str(options.get("gres")):
        settled.add("gpus")
    for rivals in _RIVAL_OPTIONS:
        if settled & rivals:
            settled |= rivals
    if "gpus" in settled and "gpu" in environ.get("SBATCH_GRES", ""):  # it may ask for other things, such as a disk
        settled.add("gres")
    variables = set()
    for option in settled:
        variables.add(f"SBATCH_{option}".upper().replace("-", "_"))
        variables.update(_OTHER_VARIABLES.get(option, ()))
    return {name: value for name, value in environ.items() if name not in variables}


def _make_folder(pattern: str, options: SbatchOptions) -> None:
    folder = _log_path(pattern, "1", options)
    try:
        if folder == _log_path(pattern, "2", options):  # one that is named after the job's id is Slurm's to make
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        message = f"Cannot make the folder for Slurm's log: {problem.strerror}."
        raise Failure(Finding("path-unwritable", message, "change slurm.output.", file=str(folder))) from None


def _log_path(pattern: str, job_id: str, options: SbatchOptions) -> Path:
    """Fills in one of sbatch's file name patterns, such as `%x-%j.out`."""

    def expand(match: re.Match[str]) -> str:
        width, letter = match.groups()
        if letter == "%":
            return "%"
        if letter == "u":
            return getpass.getuser()
        if letter == "x":
            return str(options.get("job-name"))
        return job_id.zfill(min(int(width or 0), 10))

    return Path(re.sub(r"%([0-9]{0,2})([jJAux%])", expand, pattern))


def earlier_logs(job: Job) -> list[Path]:
    """The files that Slurm may have written for this job, oldest first. None if their names do not tell."""
    options: SbatchOptions = {"job-name": job_name(job), "output": default_log(job), **given_options(job)}
    any_id = "\0"
    path = str(Path(str(options.get("chdir", "")), _log_path(str(options["output"]), any_id, options)))
    if not any(name in path for name in (job_name(job), default_log(job).partition("-%j")[0])):
        return []
    parts = path.split(any_id)
    pattern = re.compile("[0-9]+".join(map(re.escape, parts)))
    found = [Path(name) for name in glob.glob("*".join(map(glob.escape, parts))) if pattern.fullmatch(name)]
    return sorted(found, key=lambda log: log.stat().st_mtime)


def _state(job_id: str, cluster: str, environ: Mapping[str, str]) -> JobState | None:
    """The job's state, or None if Slurm does not say."""
    where = [f"--clusters={cluster}"] if cluster else []
    answer = call(["scontrol", *where, "show", "job", job_id], environ)
    found = _SCONTROL_STATE.search(answer.text)
    if not answer.worked and "Invalid job id" in answer.text:  # the controller forgets a job minutes after it ends
        answer = call(["sacct", *where, "-nXP", f"--jobs={job_id}", "--format=State,ExitCode"], environ)
        found = _SACCT_STATE.match(answer.text)
    if not answer.worked or not found:
        return None
    status = int(found["status"]) or exit_status(-int(found["signal"]))
    has_several_partitions = bool(re.search(r"^ +Partition=\S*,", answer.text, re.M))
    return JobState(found["name"], found.groupdict().get("reason", ""), status, has_several_partitions)


def requeue(environ: Mapping[str, str]) -> bool:
    """Puts this job back in the queue, unless someone cancelled it, and returns whether it did.

    Slurm then ends the job's tasks.
    """
    job_id = environ.get("SLURM_JOB_ID")
    if not job_id:
        return False
    state = _state(job_id, "", environ)
    if state is None:
        return _ask_batch_script(environ)
    # A job runs on through the time-limit warning and through preemption's grace time; scancel ends it first.
    if state.name == "RUNNING" or state.reason == "TimeLimit":
        return call(["scontrol", "requeue", job_id], environ).worked or _was_requeued(job_id, environ)
    return _was_requeued(job_id, environ)


def cancel_own(job_id: str, environ: Mapping[str, str]) -> bool:
    """Cancels this process's job, which would else count as failed, if it has this id. Returns whether it did."""
    return job_id == environ.get("SLURM_JOB_ID") and call(["scancel", job_id], environ).worked


def note_end(environ: Mapping[str, str], status: int) -> None:
    """Leaves node 0's exit status for the batch script.

    In a job that can lose a node, srun neither ends nor succeeds with node 0.
    """
    with contextlib.suppress(KeyError, OSError):
        Path(environ[END_FILE]).write_text(str(status))


def first_node_is_down(environ: Mapping[str, str]) -> bool:
    """Whether Slurm has lost the node with the batch script. Under --no-kill, it leaves the job running even then."""
    given = allocation(environ)
    if not (given and given.names):
        return False
    worked, state = call(["sinfo", "--noheader", "--format=%T", f"--nodes={given.names[0]}"], environ)
    return worked and (state.startswith("down") or "*" in state)  # the star: it does not answer


def _was_requeued(job_id: str, environ: Mapping[str, str]) -> bool:
    """Whether the job has been requeued since this process began, as when another node was first."""
    answer = call(["scontrol", "show", "job", job_id], environ)
    restarts = re.search(r"^ +Requeue=\d Restarts=(\d+)", answer.text, re.M)
    return bool(restarts and restarts[1] != environ.get("SLURM_RESTART_COUNT", "0"))


def _ask_batch_script(environ: Mapping[str, str]) -> bool:
    """Asks the batch script to requeue the job, from a container without scontrol.

    scancel ends the batch script too, so it never requeues a cancelled job.
    """
    try:
        Path(environ[REQUEUE_FILE]).touch()
    except (KeyError, OSError):
        return False
    return True
