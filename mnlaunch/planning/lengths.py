"""The lengths of a job's sequences, as `mnlaunch data` notes them for commands that cannot tokenize.

A note lies in the data cache, under a name made of the job's data options. It holds as long as its files are unchanged.
"""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from mnlaunch.job.schema import Job

_DATA_OPTIONS = re.compile(
    r"dataset.*|(eval_)?packing.*|max_(seq_)?length|truncation_mode|test_split_size|eval_strategy"
    r"|model_name_or_path|model_revision|chat_template_path|special_tokens|image_max_pixels"
)
# The longest of n rows is about 1 + _TAIL x ln(n) times the mean, in public sets of instructions, chats and tool calls.
_TAIL = 0.65


@dataclass(frozen=True)
class Lengths:
    """The tokens of the sequences that a trainer gets, after cutting and packing.

    Attributes:
        mean: Over the training set. Under DPO, the chosen and the rejected sequence each count as one.
        longest: Of the training and the evaluation set.
        rows: The rows or packs of an epoch. 0 if they have not been counted.
        image_tokens: The mean of the tokens that a row's images take.
        most_image_tokens: The most that any row's take. 0 if the rows are text.
    """

    mean: float
    longest: int
    rows: int = 0
    image_tokens: float = 0
    most_image_tokens: int = 0

    def largest_mean(self, groups: int, size: int = 1) -> float:
        """The mean length that is to be expected in the longest of several groups of `size` random rows."""
        return min(self.longest, self.mean * (1 + _TAIL * math.log(groups) / math.sqrt(size)))


def note_lengths(job: Job, lengths: Lengths, files: Iterable[Path]) -> None:
    """Keeps the lengths for `noted_lengths`, if the cache can be written. `files` are those that they depend on."""
    with contextlib.suppress(OSError):
        note = {"lengths": asdict(lengths), "files": {str(file): _version(file) for file in files}}
        _note_file(job).write_text(json.dumps(note))


def noted_lengths(job: Job) -> Lengths | None:
    """None unless `mnlaunch data` has seen this data as it is now, from this folder and with this cache."""
    if job.script:
        return None
    try:
        note = json.loads(_note_file(job).read_bytes())
        if any(_version(Path(file)) != version for file, version in note["files"].items()):
            return None
        noted = note["lengths"]
        images = float(noted.get("image_tokens", 0)), int(noted.get("most_image_tokens", 0))
        lengths = Lengths(float(noted["mean"]), int(noted["longest"]), int(noted["rows"]), *images)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    return lengths if 0 < lengths.mean <= lengths.longest < 1 << 31 else None


def _version(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _note_file(job: Job) -> Path:
    options = {name: value for name, value in job.train.items() if _DATA_OPTIONS.fullmatch(name)}
    identity = json.dumps([os.getcwd(), job.method, options], sort_keys=True, default=str)
    return _cache_folder(job) / f"lengths-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"


def _cache_folder(job: Job) -> Path:
    """Where a rank's `datasets` puts mnlaunch's cache, found without importing it."""
    environ = {**os.environ, **job.env}
    home = environ.get("HF_HOME") or os.path.join(environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    datasets = environ.get("HF_DATASETS_CACHE") or os.path.join(home, "datasets")
    return Path(os.path.expanduser(datasets), "mnlaunch")
