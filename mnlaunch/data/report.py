"""What tokenizing a split found: its counts, and its rows' faults as findings."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple

from mnlaunch.data.splits import DataSplit, Place
from mnlaunch.findings import Finding, Severity

MOST_VARIANTS = 10  # of faults with one code and severity; a fault that quotes its row has no end of them
LISTED_ROWS = 4  # of each fault


class Fault(NamedTuple):
    """Something wrong with a row. Rows with the same fault make one finding."""

    code: str
    severity: Severity
    what: str
    fix: str


@dataclass
class Occurrences:
    count: int = 0
    first_rows: list[int] = field(default_factory=list)


@dataclass
class Counts:
    rows: int = 0
    rows_cut: int = 0  # by max_length, with something left to learn
    rows_dropped: int = 0  # left with nothing to learn
    tokens: int = 0  # after cutting
    trained_tokens: int = 0
    sequences: int = 0  # that the trainer draws its batches from: rows, or packs of rows


@dataclass
class DataReport:
    counts: Counts = field(default_factory=Counts)
    lengths: Counter[int] = field(default_factory=Counter)  # how many rows have each length, before cutting
    faults: dict[Fault, Occurrences] = field(default_factory=dict)
    has_chats: bool = False  # whether any row went through the chat template

    def note(self, fault: Fault, rows: list[int], count: int = 1) -> None:
        alike = (other for other in self.faults if other[:2] == fault[:2])
        if fault in self.faults or len(list(alike)) < MOST_VARIANTS:
            seen = self.faults.setdefault(fault, Occurrences())
            seen.count += count
            seen.first_rows += rows[: LISTED_ROWS - len(seen.first_rows)]

    def add(self, later: "DataReport") -> None:
        for item in fields(Counts):
            setattr(self.counts, item.name, getattr(self.counts, item.name) + getattr(later.counts, item.name))
        self.lengths += later.lengths
        self.has_chats |= later.has_chats
        for fault, seen in later.faults.items():
            self.note(fault, seen.first_rows, seen.count)

    def to_json(self) -> str:
        faults = [[fault, asdict(seen)] for fault, seen in self.faults.items()]
        return json.dumps([asdict(self.counts), list(self.lengths.items()), faults, self.has_chats])

    @classmethod
    def from_json(cls, text: str) -> "DataReport":
        counts, lengths, faults, has_chats = json.loads(text)
        occurrences = {Fault(*fault): Occurrences(**seen) for fault, seen in faults}
        return cls(Counts(**counts), Counter(dict(lengths)), occurrences, has_chats)


def finding_of(fault: Fault, seen: Occurrences, split: DataSplit, total: int, noun: str) -> Finding:
    """It points at the first row with the fault, and lists the next few. `noun` is as in "training rows"."""
    first, *others = map(split.place, seen.first_rows)
    message = f"Row {first.row}: {fault.what}."
    if seen.count > 1:
        more = ", ".join(_label(place, first) for place in others) + ", ..." * (seen.count > len(seen.first_rows))
        message += f" That holds for {seen.count:,} of the {total:,} {noun}: also {more}".removesuffix(".") + "."
    return Finding(fault.code, message, fault.fix, fault.severity, file=first.file, line=first.line)


def _label(place: Place, first: Place) -> str:
    within = f"line {place.line}" if place.line and place.line != first.line else f"row {place.row}"
    return within if place.file == first.file else f"{place.file} {within}"
