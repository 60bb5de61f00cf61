"""What tokenizing a split found: its counts, and its rows' faults as findings."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple

from mnlaunch.data.skipping import MOST_LISTED
from mnlaunch.data.splits import DataSplit, RowOrigin
from mnlaunch.findings import Finding, Severity

MOST_VARIANTS = 10  # of faults with one code and severity; a fault that quotes its row has no end of them
LISTED_ROWS = 4  # of each fault


class RowFault(NamedTuple):
    """Something wrong with a row. Rows with the same fault make one finding.

    `what` continues "Row 3: ", and the other fields are the finding's.
    """

    code: str
    severity: Severity
    what: str
    fix: str

    @property
    def is_bad_row(self) -> bool:
        """Whether it leaves the row without tokens, as one that `dataset_skip_invalid` may leave out."""
        return self.code == "data-invalid" and self.severity == "error"


@dataclass
class Occurrences:
    """How many rows have a fault, and the indices of the first LISTED_ROWS of them."""

    count: int = 0
    first_rows: list[int] = field(default_factory=list)


@dataclass
class Counts:
    """The totals of a split, which `mnlaunch data` prints."""

    rows: int = 0
    rows_cut: int = 0  # by max_length, with something left to learn
    rows_dropped: int = 0  # left with nothing to learn, or too long
    tokens: int = 0  # after cutting
    tokens_lost: int = 0  # that max_length has cut off, or dropped with their rows
    trained_tokens: int = 0
    images: int = 0  # after cutting
    image_tokens: int = 0  # that those take among `tokens`, with the markers around them
    sequences: int = 0  # that the trainer draws its batches from: rows, or packs of rows


@dataclass
class DataReport:
    """What tokenizing some rows found. The reports of a split's chunks add up to the split's."""

    counts: Counts = field(default_factory=Counts)
    lengths: Counter[int] = field(default_factory=Counter)  # how many rows have each length, before cutting
    faults: dict[RowFault, Occurrences] = field(default_factory=dict)
    has_chats: bool = False  # whether any row went through the chat template
    most_image_tokens: int = 0  # of one row
    longest_sequence: int = 0  # that any row needs, after cutting and splitting
    has_unsplittable_rows: bool = False  # whether any row must stay in one pack
    bad_rows: list[int] = field(default_factory=list)  # the index of each row that cannot be used
    bad_reasons: list[str] = field(default_factory=list)  # what is wrong with the first MOST_LISTED of them

    def note(self, fault: RowFault, rows: list[int], count: int = 1) -> None:
        """Records that `count` more rows have this fault. `rows` are the indices of the first of them."""
        if fault.is_bad_row:
            self._note_bad(rows, [fault.what] * len(rows))
        self._count(fault, rows, count)

    def _note_bad(self, rows: list[int], reasons: list[str]) -> None:
        self.bad_rows += rows
        self.bad_reasons += reasons[: MOST_LISTED - len(self.bad_reasons)]

    def _count(self, fault: RowFault, rows: list[int], count: int) -> None:
        if fault not in self.faults:
            variants = [other for other in self.faults if (other.code, other.severity) == (fault.code, fault.severity)]
            if len(variants) >= MOST_VARIANTS:
                return
            self.faults[fault] = Occurrences()
        seen = self.faults[fault]
        seen.count += count
        seen.first_rows += rows[: LISTED_ROWS - len(seen.first_rows)]

    def add(self, later: "DataReport") -> None:
        """Adds the report of the rows that follow."""
        for name, count in asdict(later.counts).items():
            setattr(self.counts, name, getattr(self.counts, name) + count)
        self.lengths += later.lengths
        self.has_chats |= later.has_chats
        self.most_image_tokens = max(self.most_image_tokens, later.most_image_tokens)
        self.longest_sequence = max(self.longest_sequence, later.longest_sequence)
        self.has_unsplittable_rows |= later.has_unsplittable_rows
        for fault, seen in later.faults.items():
            self._count(fault, seen.first_rows, seen.count)
        self._note_bad(later.bad_rows, later.bad_reasons)

    def to_json(self) -> str:
        faults = [[fault, asdict(seen)] for fault, seen in self.faults.items()]
        others = [getattr(self, each.name) for each in fields(self)[3:]]
        return json.dumps([asdict(self.counts), list(self.lengths.items()), faults, *others])

    @classmethod
    def from_json(cls, text: str) -> "DataReport":
        counts, lengths, faults, *others = json.loads(text)
        occurrences = {RowFault(*fault): Occurrences(**seen) for fault, seen in faults}
        return cls(Counts(**counts), Counter(dict(lengths)), occurrences, *others)


def finding_of(fault: RowFault, seen: Occurrences, split: DataSplit, total: int, noun: str) -> Finding:
    """A finding that points at the first row with a fault, and lists the next few.

    Args:
        fault: What is wrong.
        seen: The rows that have it.
        split: The split that those rows are in.
        total: How many rows were checked.
        noun: What to call them, as in "training rows".
    """
    first, *others = map(split.origin, seen.first_rows)
    message = f"Row {first.row}: {fault.what}."
    if seen.count > 1:
        also = ", ".join(_label(origin, first) for origin in others)
        ending = ", ..." if seen.count > len(seen.first_rows) else "."
        message += f" That holds for {seen.count:,} of the {total:,} {noun}: also {also}{ending}"
    return Finding(fault.code, message, fault.fix, fault.severity, file=first.file, line=first.line)


def _label(origin: RowOrigin, first: RowOrigin) -> str:
    """Names a row by its line where that tells it from the first one, and with its file if that is another."""
    label = f"row {origin.row}"
    if origin.line and origin.line != first.line:
        label = f"line {origin.line}"
    if origin.file == first.file:
        return label
    return f"{origin.file} {label}"
