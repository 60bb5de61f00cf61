"""The length of sequence that `mnlaunch plan` assumes for a job that sets no max_length."""

from importlib.util import find_spec

from mnlaunch.artifacts import row_rules
from mnlaunch.cli.data import LIBRARIES, as_on_a_rank
from mnlaunch.data.paths import is_here, local_files
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.schema import Job
from mnlaunch.job.train import row_rules_of
from mnlaunch.planning.setup import USUAL_LENGTH

_MOST_BYTES = 64 << 20  # of data files that are measured in full
_FIX = "run `mnlaunch data JOB` to see the longest row, and plan with --set train.max_length=N."


def with_length_of_data(job: Job) -> tuple[Job, list[Finding]]:
    """The job with its longest sequence as max_length, where its data can be measured here, and a note on that."""
    has_data = job.train.get("dataset_name") or job.train.get("datasets")
    has_length = job.train.get("max_length") is not None or row_rules_of(job) == row_rules.FIRST
    if job.script or has_length or not has_data:
        return job, []
    try:
        length, is_complete = _measured(job)
    except Failure:  # `mnlaunch data` says why
        length, is_complete = None, False

    if length is None:
        guess = "the model's context" if "max_length" in job.train else f"{USUAL_LENGTH:,} tokens"
        message = f"No max_length is set, and the rows cannot be measured here. The longest is taken to fill {guess}."
        return job, [Finding("estimate-rough", message, _FIX, "info")]
    if is_complete:
        message = f"No max_length is set, so this is for the data's longest sequence, of {length:,} tokens."
        note = Finding("estimate-rough", message, severity="info")
    else:
        message = f"No max_length is set. The longest of the first rows has {length:,} tokens; others may have more."
        note = Finding("estimate-rough", message, _FIX, "warning")
    return job.model_copy(update={"train": job.train | {"max_length": length}}), [note]


def _measured(job: Job) -> tuple[int | None, bool]:
    """The longest sequence, if it can be found, and whether all rows were measured."""
    if not all(map(is_here, sources_of(job.train))) or not all(map(find_spec, LIBRARIES)):
        return None, False
    is_complete = sum(file.stat().st_size for file in local_files(job.train)) <= _MOST_BYTES
    with as_on_a_rank(job):
        from mnlaunch.data.preview import sequence_length

        return sequence_length(job, sample=not is_complete), is_complete
