"""The hosts and GPUs that DeepSpeed's launcher takes from a hostfile and from --include."""

import re
from typing import NamedTuple

from mnlaunch.findings import Finding
from mnlaunch.job.text import read_text

Slots = dict[str, int | None]  # each host's count of GPUs, where it is stated


class Hostfile(NamedTuple):
    """A hostfile's hosts. If DeepSpeed would reject it, there are none, and a finding says why."""

    slots: Slots
    findings: list[Finding]


def read_hostfile(file: str) -> Hostfile:
    """Read a hostfile as DeepSpeed does. Raises UsageError if the file cannot be read."""
    slots: Slots = {}
    for number, raw_line in enumerate(read_text(file).split("\n"), 1):
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        entry = re.match(r"(\S+)\s+slots=(\d{1,6})", line)
        if not entry:
            return _rejected(file, number, "a line like this")
        host = entry[1]
        if host in slots:
            return _rejected(file, number, "a host listed twice")
        slots[host] = int(entry[2])
    return Hostfile(slots, [])


def _rejected(file: str, line: int, fault: str) -> Hostfile:
    message = f"DeepSpeed rejects a hostfile with {fault}."
    fix = "give each host one line, such as `node-a slots=8`."
    return Hostfile({}, [Finding("file-rejected", message, fix, file=file, line=line)])


def included_gpus(text: str) -> dict[str, list[str]]:
    """The GPU ids on each host in a value of --include.

    `a:0,1@b` names GPUs 0 and 1 of a, and all of b. An empty list stands for all.
    """
    gpus = {}
    for part in text.split("@"):
        if part:
            host, _, ids = part.partition(":")
            gpus[host] = ids.split(",") if ids else []
    return gpus
