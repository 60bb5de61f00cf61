"""Who printed a line, and when: the labels that torch, torchrun, NCCL, pdsh and Slurm put on it."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeVar

MAX_NAMES = 1 << 14  # of each sort, for one error
SUMMARY_SPAN = 600  # bytes from the host's line of torchrun's summary to its exit code

_RANK = re.compile(rb"\[rank ?(\d{1,7})\]")
_RANK_IN_TEXT = re.compile(rb"[\[ ]Rank (\d{1,7})\]")
_LOCAL_RANK = re.compile(rb"(?:\[default|local_rank: )(\d{1,4})\b")
_TASK = re.compile(rb" *(\d{1,6}): ")  # srun --label
_HOST = re.compile(
    rb"([a-z][\w.-]{0,62}\d[\w.-]{0,62}|\d+\.\d+\.\d+\.\d+): "  # pdsh; the digit tells a host from `srun:` or `error:`
    rb"|(?:\d+: )?(?:\[\S{1,40} \S{1,20}\] )?([\w.-]{1,64}):\d+:\d+ \[\d+\] "  # NCCL
    rb"|srun: error: (?:Node failure on )?([\w.-]{1,64})(?:: tasks? |$)"
    rb"|(?:\S{1,40} )?slurmstepd-([\w.-]{1,64}): "
)
_SUMMARY = re.compile(rb"host +: (\S{1,255})\s[^\n]{0,80}?rank +: (\d{1,7}) [^\n]*\n[^\n]*$")  # torchrun's
_STAMP = re.compile(rb"(?:\b[IWEF](\d\d?)(\d\d) |\b20\d\d-(\d\d)-(\d\d)[ T])(\d\d:\d\d:\d\d(?:[.,]\d{3})?)")

_Name = TypeVar("_Name", int, str)


@dataclass
class Origin:
    """The ranks, Slurm tasks and hosts that printed something, as far as the lines' labels tell."""

    ranks: set[int] = field(default_factory=set)
    local_ranks: set[int] = field(default_factory=set)
    tasks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    @classmethod
    def of_file(cls, name: str) -> "Origin":
        """What a log's path tells of who wrote it."""
        origin = cls()
        if rank := re.search(r"(?<!local.)(?<!node.)rank[-_]?(\d{1,7})\b", PurePath(name).name):
            origin.ranks.add(int(rank[1]))
        if local := re.search(r"attempt_\d+/(\d{1,4})/std\w+\.log$", name):  # torchrun --log-dir
            origin.local_ranks.add(int(local[1]))
        return origin

    def add_line(self, line: bytes, data: bytes, start: int) -> bool:
        """Note who printed `line`, which lies at `start` in `data`. Returns whether it names a rank."""
        ranks = _RANK.findall(line) or _RANK_IN_TEXT.findall(line)
        if line[:1] != b"[":
            if task := _TASK.match(line):
                _add(self.tasks, int(task[1]))
            if host := _HOST.match(line):
                _add(self.hosts, host[host.lastindex or 0].decode())
        if not ranks:
            if local := _LOCAL_RANK.search(line):
                self.local_ranks.add(int(local[1]))
            elif b"exitcode  :" in line:  # torchrun's summary names the host and the rank on the lines above
                summary = _SUMMARY.search(data, max(0, start - SUMMARY_SPAN), start)
                if summary:
                    _add(self.hosts, summary[1].decode(errors="replace"))
                    ranks = [summary[2]]
        for rank in ranks:
            _add(self.ranks, int(rank))
        return bool(ranks)

    def add_labels(self, data: bytes) -> None:
        """Note every rank whose label is anywhere in `data`."""
        for rank in set(_RANK.findall(data)):
            _add(self.ranks, int(rank))

    def update(self, other: "Origin") -> None:
        self.ranks |= other.ranks
        self.local_ranks |= other.local_ranks
        self.tasks |= other.tasks
        self.hosts |= other.hosts

    def __str__(self) -> str:
        """The most exact description there is, such as `ranks 0-3, 6`; empty when the lines had no labels."""
        for noun, numbers in (("rank", self.ranks), ("local rank", self.local_ranks), ("Slurm task", self.tasks)):
            if numbers:
                return numbered(noun, numbers)
        return ""


def numbered(noun: str, numbers: set[int]) -> str:
    """As in `rank 3`, or `ranks 0-3, 6`."""
    plural = "s" if len(numbers) > 1 else ""
    return f"{noun}{plural} {spans(numbers)}"


def spans(numbers: set[int], most: int = 16) -> str:
    """Numbers with their runs joined, as in `0-3, 6`. Only the first `most` runs are shown."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    if len(parts) > most:
        parts[most:] = [f"... ({len(numbers)} in all)"]
    return ", ".join(parts)


def stamp_near(data: bytes, start: int) -> str | None:
    """The time of this line or of the next that has one, as sortable text. Tracebacks carry none of their own."""
    found = _STAMP.search(data, start, start + (1 << 16))
    if not found:
        return None
    month, day, time = (part.decode() for part in found.groups() if part)
    return f"{month:0>2}-{day} {time.replace(',', '.')}"


def _add(names: set[_Name], name: _Name) -> None:
    if len(names) < MAX_NAMES:
        names.add(name)
