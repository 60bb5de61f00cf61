"""`dataset_skip_invalid`: leaves out a bounded number of bad rows, and lists them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mnlaunch.findings import Finding

MOST_LISTED = 100
WAY_OUT = "To leave out a few bad rows, set dataset_skip_invalid to their number."


class SkippedRow(NamedTuple):
    """A row that is left out: where it is, and what is wrong with it, as in "it has no completion"."""

    file: str | None
    line: int | None
    row: int
    reason: str


def allowance(options: Mapping[str, Any]) -> int:
    """How many bad rows the job may leave out, of its training and evaluation rows together."""
    return options.get("dataset_skip_invalid") or 0


def skipped_finding(first_rows: list[SkippedRow], count: int) -> Finding:
    """The warning that `count` rows are left out, with a line for each of the first."""
    lines = ["1 bad row is left out:" if count == 1 else f"{count:,} bad rows are left out:"]
    for skipped in first_rows[:MOST_LISTED]:
        place = f"{skipped.file}:{skipped.line}" if skipped.line else skipped.file
        where = ", ".join(filter(None, [place, f"row {skipped.row}"]))
        lines.append(f"{where}: {skipped.reason}.")
    if count > MOST_LISTED:
        lines.append(f"And {count - MOST_LISTED:,} more.")
    return Finding("data-rows-skipped", "\n  ".join(lines), "correct them, to train on them too.", "warning")


def too_many(allowed: int) -> Finding:
    """The error for more bad rows than the job allows."""
    message = f"There are more bad rows than dataset_skip_invalid ({allowed:,}) allows."
    return Finding("data-invalid", message, "correct them, or raise it.")
