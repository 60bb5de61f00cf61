"""The lengths of a job's data: noted by `mnlaunch data`, and found for `mnlaunch plan`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mnlaunch.cli.data import LIBRARIES, as_on_a_rank
from mnlaunch.data.paths import is_here, local_files
from mnlaunch.families.config import local_config
from mnlaunch.families.vision import VISION
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.schema import Job
from mnlaunch.methods import METHODS
from mnlaunch.planning.lengths import Lengths, note_lengths, noted_lengths
from mnlaunch.planning.setup import USUAL_LENGTH, states_length

if TYPE_CHECKING:
    from mnlaunch.data.preparing import Prepared

_MOST_BYTES = 64 << 20  # of data files that are measured in full
_FIX = "run `mnlaunch data JOB` first, or plan with --set train.max_length=N."


def note_splits(job: Job, splits: dict[str, "Prepared"]) -> None:
    """Keeps the lengths of the job's prepared splits for `plan` and `run`. A stream's first rows do not tell them."""
    lengths = _lengths_of(job, splits)
    if lengths is None or any(split.is_sample for split in splits.values()):
        return
    folders = [Path(source.path) for source in sources_of(job.train) if source.is_local and Path(source.path).is_dir()]
    note_lengths(job, lengths, [*local_files(job.train), *folders])


def lengths_of_data(job: Job) -> tuple[Lengths | None, list[Finding]]:
    """Those that `mnlaunch data` has noted. Else a job without max_length is measured here, and gets a note on that."""
    if noted := noted_lengths(job):
        return noted, []
    has_data = job.train.get("dataset_name") or job.train.get("datasets")
    if job.script or not has_data:
        return None, []
    if _has_images(job):
        return _lengths_with_images(job)
    if states_length(job):
        return None, []
    try:
        lengths, is_complete = _measured(job)
    except Failure:  # `mnlaunch data` says why
        lengths, is_complete = None, False

    if lengths is None:
        guess = "the model's context" if "max_length" in job.train else f"{USUAL_LENGTH:,} tokens"
        message = f"No max_length is set, and the rows cannot be measured here. The longest is taken to fill {guess}."
        return None, [Finding("estimate-rough", message, _FIX, "info")]
    longest = lengths.longest
    if is_complete:
        message = f"No max_length is set, so this is for the data's longest sequence, of {longest:,} tokens."
        return lengths, [Finding("estimate-rough", message, severity="info")]
    message = f"No max_length is set. The longest of the first rows has {longest:,} tokens; others may have more."
    return lengths, [Finding("estimate-rough", message, _FIX, "warning")]


def _can_measure(job: Job) -> bool:
    return all(map(is_here, sources_of(job.train))) and all(map(find_spec, LIBRARIES))


def _has_images(job: Job) -> bool:
    """Whether the model is one that is trained on images, and the first rows have some."""
    config = local_config(job)
    if config is None or config.model_type not in VISION or not _can_measure(job):
        return False
    with as_on_a_rank(job):
        from mnlaunch.data.preview import sample_has_images

        return sample_has_images(job)


def _lengths_with_images(job: Job) -> tuple[Lengths | None, list[Finding]]:
    """From the first rows alone, since each image has to be opened."""
    with as_on_a_rank(job):
        from mnlaunch.data.preview import prepared_splits

        lengths = _lengths_of(job, prepared_splits(job, sample=True))
    if lengths is None:
        return None, []
    message = (
        f"The rows have images. Of the first rows, the longest has {lengths.longest:,} tokens, and images take up to "
        f"{lengths.most_image_tokens:,} in one; others may have more."
    )
    fix = "run `mnlaunch data JOB` first, which measures all of them."
    return replace(lengths, rows=0), [Finding("estimate-rough", message, fix, "warning")]


def _measured(job: Job) -> tuple[Lengths | None, bool]:
    """The lengths, if they can be found, and whether all rows were measured."""
    if not _can_measure(job):
        return None, False
    is_complete = sum(file.stat().st_size for file in local_files(job.train)) <= _MOST_BYTES
    with as_on_a_rank(job):
        from mnlaunch.data.preview import prepared_splits

        return _lengths_of(job, prepared_splits(job, sample=not is_complete)), is_complete


def _lengths_of(job: Job, splits: dict[str, "Prepared"]) -> Lengths | None:
    """None if the rows are left to TRL, or none can be used."""
    train = splits.get("train")
    if train is None or not train.report.counts.tokens or not train.report.counts.sequences:
        return None
    counts = train.report.counts
    longest = max(split.sequence_length for split in splits.values())
    if train.fitting.packing and train.split.streaming:  # its packs are made while it trains
        return Lengths(mean=train.sequence_length, longest=longest)
    mean = counts.tokens / counts.sequences / METHODS[job.method].sequences_per_row
    most_image_tokens = max(split.report.most_image_tokens for split in splits.values())
    image_tokens = counts.image_tokens / counts.sequences
    return Lengths(min(mean, longest), longest, counts.sequences, image_tokens, most_image_tokens)
