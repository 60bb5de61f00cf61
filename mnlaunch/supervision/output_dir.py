"""Decides whether a job may write to its output_dir. Only a flag overwrites a finished run or another job's results."""

import contextlib
import json
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from mnlaunch.artifacts import options, results
from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.artifacts.manifest import checkpoints_in, is_resumable, manifest_of
from mnlaunch.artifacts.options import INCIDENTAL
from mnlaunch.configs.files import as_json, write_file
from mnlaunch.findings import Failure, Finding, first_lines, listed
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.supervision.lease import IN_USE, Lease, unusable
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.submission import Submission

Mode = Literal["safe", "resume", "overwrite"]

_FORMAT = 1
_CLOCK_SKEW_SECONDS = 3600  # that a file server may be behind this machine
# What describes the run. A resume that ends before its first step leaves them as they were.
_RECORDS = ("run.json", "job.yaml", "accelerate.yaml", "ds_config.json", "rank.json")
_DATA_REVISIONS = "data-revisions.json"  # the commits of hub data sets, which a fresh start pins anew
_OVERWRITE = (
    "choose another train.output_dir; or pass --overwrite to start afresh, which moves the checkpoints, "
    "metrics and model to mnlaunch/replaced-*/ and deletes nothing"
)


def identity(job: Job, layout: Layout) -> dict[str, Any]:
    """The settings that make two runs the same job, as run.json holds them. The cluster, layout and name do not."""
    values: dict[str, Any] = {"script": job.script, "precision": job.precision, "batch.global": layout.global_batch}
    if job.method != "sft":  # older records have no method
        values["method"] = job.method
    values["script_args"] = " ".join(job.script_args) or None
    for name, value in job.train.items():
        if not INCIDENTAL.fullmatch(name):
            values[f"train.{name}"] = value
    for key in ("optimizer", "scheduler", "gradient_clipping"):
        values[f"deepspeed.{key}"] = job.deepspeed.get(key)
    given = {key: value for key, value in values.items() if value is not None}
    return json.loads(json.dumps(given, default=str))


def newest_checkpoint(output_dir: Path) -> Path | None:
    """The newest checkpoint that a run can resume from."""
    return next(filter(is_resumable, checkpoints_in(output_dir).values()), None)


@dataclass
class OutputDir:
    """One node's view of a job's output_dir: it checks the folder, leases it, claims it and keeps run.json.

    Every method may block on the storage.

    Attributes:
        mode: "safe" resumes only the same, unfinished job. "resume" and "overwrite" are the flags of those names.
    """

    job: Job
    layout: Layout
    node: int
    mode: Mode = "safe"
    submission: Submission = field(default_factory=Submission)
    _claimed_at: float = 0  # Unix time, of the first claim
    _found: dict[str, str] = field(default_factory=dict)  # the records, as they were before any node claimed it
    _resuming: bool = False  # this attempt began with --resume
    _claimed: dict[str, Any] = field(default_factory=dict)  # what run.json says of this job

    @property
    def path(self) -> Path:
        return Path(self.job.output_dir).absolute()

    @property
    def own(self) -> Path:
        """The folder for mnlaunch's own files."""
        return self.path / "mnlaunch"

    @property
    def logs(self) -> Logs:
        return Logs(self.own / "logs")

    @cached_property
    def lease(self) -> Lease:
        return Lease(self.own, self.node)

    def refusals(self, mode: Mode | None = None) -> list[Finding]:
        """Why this job may not write here, in its own mode unless one is given.

        It takes this node's lease, and changes nothing that was there.
        """
        try:
            problem = None if self.lease.take() else IN_USE
            self._found = self._read_records()
            is_repeat = self.submission.may_be_repeated and self.submission.name in self._submissions()
            if self.mode == "overwrite" and is_repeat:
                self.mode = "safe"  # it has started afresh here already
            checks = {"safe": self._taken, "resume": self._not_resumable, "overwrite": self._holds_input}
            problem = problem or checks[mode or self.mode]()
        except OSError as error:
            problem = unusable("Cannot use output_dir", error)
        return [replace(problem, file=self.job.output_dir)] if problem else []

    def refusal_before_queue(self) -> Finding | None:
        """What a run with neither flag would be refused for, as far as this machine sees. It writes nothing."""
        with contextlib.suppress(OSError):
            self._found = self._read_records()
            problem = self._taken()
            return problem and replace(problem, file=self.job.output_dir)
        return None

    def _read_records(self) -> dict[str, str]:
        paths = [self.own / name for name in _RECORDS]
        return {path.name: path.read_text(errors="replace") for path in paths if path.exists()}

    def running_here(self) -> Finding | None:
        """The refusal for a node that is running on this machine already.

        Ask before preflight, which would find the master port taken, and blame the job's own ranks.
        """
        with contextlib.suppress(OSError):
            if holder := self.lease.local_holder():
                message = f"Node {self.node} of this job is running here already, as pid {holder.pid}."
                fix = "none, if that is your run: `mnlaunch status` shows it. A second job needs its own output_dir."
                return Finding("output-in-use", message, fix, file=self.job.output_dir)
        return None

    def _holds_input(self) -> Finding | None:
        """The refusal under --overwrite, if there is one."""
        for name in ("model_name_or_path", "resume_from_checkpoint"):
            value = self.job.train.get(name)
            if value and results.holds(self.path, Path(str(value))):
                message = f"--overwrite would move away what this job starts from, train.{name}."
                return Finding("output-taken", message, "choose another train.output_dir.")
        return None

    def _taken(self) -> Finding | None:
        """The refusal for a run with neither flag, if there is one."""
        record = self._record()
        held = self._held()
        changes = self._changes()
        fix = f"{_OVERWRITE}."
        if newest_checkpoint(self.path):
            fix = f"{_OVERWRITE}; or --resume to go on from its checkpoints."

        job_is_recorded = isinstance(record.get("job"), dict)
        if job_is_recorded and not changes:
            if record.get("finished"):
                return Finding("run-finished", "This job has already run to its end here.", fix)
            return self._other_engine()
        if not held and not record.get("finished"):
            return None
        if not job_is_recorded:
            return Finding("output-taken", f"It holds {listed(held)}, and no record of the job that wrote them.", fix)

        if list(changes) == ["batch.global"]:
            recorded_batch, _ = changes["batch.global"]
            fix = f"to resume, set batch.global to {recorded_batch}. Otherwise {fix}"
        lines = [options.change_text(key, *change) for key, change in changes.items()]
        message = "\n  ".join(["It holds the results of another job:", *first_lines(lines, 10)])
        return Finding("output-taken", message, fix)

    def _not_resumable(self) -> Finding | None:
        """The refusal under --resume, if there is one."""
        checkpoint = newest_checkpoint(self.path)
        if checkpoint is None:
            return self._nothing_to_resume()
        if refusal := self._other_engine():
            return refusal
        manifest = manifest_of(checkpoint)
        recorded = manifest.options if manifest else {}
        changes = {}
        for key, (was, now) in self._changes().items():
            name = key.removeprefix("train.")
            # An option that is unset, or is now spelt out, may have the same value. The ranks see the defaults.
            left_to_ranks = was is None or now is None or recorded.get(name) == now
            if not (recorded and left_to_ranks):
                changes[name] = (was, now)
        return options.refusal(checkpoint.name, changes, self.job.train)

    def _nothing_to_resume(self) -> Finding | None:
        held = self._held()
        if self.job.script:  # one without a Trainer may keep checkpoints that we do not know, beside its metrics
            held = [name for name in held if name != results.METRICS]
        resumes_from_elsewhere = Path(str(self.job.train.get("resume_from_checkpoint"))).is_dir()
        if not held or resumes_from_elsewhere or not self._taken():
            return None
        message = f"There is no checkpoint to resume from, and starting again would replace {listed(held)}."
        fix = f"{_OVERWRITE}. To train its model further, {options.START_AFRESH}"
        return Finding("nothing-to-resume", message, fix)

    def _other_engine(self) -> Finding | None:
        checkpoint = newest_checkpoint(self.path)
        if checkpoint is None:
            return None
        manifest = manifest_of(checkpoint)
        if manifest is None:
            return None
        return options.unreadable(checkpoint, manifest, self.job.parallel.engine)

    def _results(self) -> list[Path]:
        """What training has left here. Checkpoints come first, so that a kill while they move leaves none to resume."""
        found = list(results.entries(self.path, results.CHECKPOINT))
        trainings = results.entries(self.path, results.LATER_TRAINING)
        found += [folder for folder in trainings if (folder / results.METRICS).exists() or checkpoints_in(folder)]
        if (self.path / results.METRICS).exists():
            found.append(self.path / results.METRICS)
        return [*found, *results.weights(self.path)]

    def _held(self) -> list[str]:
        """The names of the results, without empty files."""
        return [entry.name for entry in self._results() if entry.is_dir() or entry.stat().st_size]

    def _record(self) -> dict[str, Any]:
        """The run.json that was found here. Empty if there was none that can be read."""
        try:
            record = json.loads(self._found.get("run.json", ""))
        except (ValueError, RecursionError):
            return {}
        return record if isinstance(record, dict) and record.get("format") == _FORMAT else {}

    def _submissions(self) -> list[str]:
        """The submissions that have claimed this folder, oldest first."""
        record = self._record()
        recorded = record.get("submissions", [record.get("submission")])  # the second is an earlier release's key
        return [name for name in recorded if name] if isinstance(recorded, list) else []

    def _changes(self) -> options.Changes:
        """How this job differs from the recorded one."""
        record = self._record()
        if not isinstance(record.get("job"), dict):
            return {}
        changes = options.changes_between(record["job"], identity(self.job, self.layout))
        was = record.get("script")
        now = self._script_checksum()
        if was and now and was != now:
            changes[f"the checksum of {self.job.script}"] = was, now
        return changes

    def _script_checksum(self) -> str | None:
        if not self.job.script_file:
            return None
        try:
            return Fingerprint.of_file(Path(self.job.script_file), whole=True).whole
        except OSError:  # preflight reports a missing script
            return None

    def claim(self, stamp: str) -> Path | None:
        """Makes the folder this job's. Returns the folder that --overwrite moved earlier results to, if it did.

        Args:
            stamp: Names that folder, and is the same on all nodes.
        """
        moved_to = None
        try:
            self.logs.folder.mkdir(parents=True, exist_ok=True)
            if self.mode == "overwrite":
                moved_to = self._move_results_aside(stamp)
        except OSError as error:
            raise Failure(replace(unusable("Cannot prepare output_dir", error), file=str(self.path))) from None

        self._claimed = {"job": identity(self.job, self.layout)}
        submissions = self._submissions()
        if self.submission.name and self.submission.name not in submissions:
            submissions.append(self.submission.name)
        optional = {"script": self._script_checksum(), "earlier": self._earlier_jobs(), "submissions": submissions}
        self._claimed |= {key: value for key, value in optional.items() if value}
        self._claimed_at = self._claimed_at or time.time()
        self._resuming = self.mode == "resume"
        self.mode = "safe"  # a restart resumes
        self.record(finished=False)
        return moved_to

    def _move_results_aside(self, stamp: str) -> Path | None:
        old_results = [*self._results(), *results.final_model(self.path)]
        if (self.own / _DATA_REVISIONS).exists():
            old_results.append(self.own / _DATA_REVISIONS)
        if not old_results:
            return None
        folder = results.keep(self.path, stamp, old_results)
        self._write_found(folder)
        return folder

    def _earlier_jobs(self) -> list[dict[str, Any]]:
        """The other settings that the checkpoints here were trained with, oldest first."""
        if not newest_checkpoint(self.path):
            return []
        record = self._record()
        earlier = record.get("earlier", [])
        if self._changes():
            return [*earlier, record["job"]]
        return earlier

    def end_attempt(self, *, trained: bool) -> None:
        """Puts the earlier job's records back if a --resume never trained, since the ranks may have refused it."""
        if self._resuming and not trained:
            self._write_found(self.own)
            self.mode = "resume"
        self._resuming = False

    def _write_found(self, folder: Path) -> None:
        for name, text in self._found.items():
            write_file(folder / name, text, synced=True)

    def record(self, *, finished: bool) -> None:
        """Writes run.json. A run is marked as finished only once its results are on storage."""
        if finished:  # for what a script saved without its Trainer
            results.follow_umask(self.path)
            self._sync_new_files()
        record = {"format": _FORMAT, "finished": finished, **self._claimed}
        write_file(self.own / "run.json", as_json(record), synced=True)

    def _sync_new_files(self) -> None:
        """Those in output_dir and in its subfolders, without the checkpoints, which are synced already."""
        folders = [self.path]
        for folder in self.path.glob("*/"):
            if folder != self.own and not results.CHECKPOINT.fullmatch(folder.name):
                folders.append(folder)
        for folder in folders:
            for path in [*folder.glob("*"), folder]:
                try:
                    is_new = path.stat().st_mtime > self._claimed_at - _CLOCK_SKEW_SECONDS
                    if is_new and (path.is_file() or path.is_dir()):
                        results.sync(path)
                except (FileNotFoundError, PermissionError):  # it is not this run's
                    pass
                except OSError as error:
                    raise Failure(replace(unusable("Cannot sync it", error), file=str(path))) from None
