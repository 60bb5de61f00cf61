"""Notices a job that is about to write into a Pyxis container, whichever script or `srun` started that."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from mnlaunch.findings import Finding

_MOUNT_TABLE = Path("/proc/self/mountinfo")
# Pyxis unpacks an unnamed container into pyxis_JOB.STEP, mounts that as the root, and deletes it after the step.
_TEMPORARY_ROOT = re.compile(r"/pyxis_[0-9_]+\.[0-9]+\b")


class _Mount(NamedTuple):
    point: Path
    line: str  # of the mount table, which also says what is mounted there


def output_problem(output_dir: str) -> Finding | None:
    """The error for an output_dir that Pyxis will delete with the container."""
    mounts = _mounts()
    if not any(mount.point == Path("/") and _TEMPORARY_ROOT.search(mount.line) for mount in mounts):
        return None
    output = Path(os.path.realpath(os.path.expanduser(output_dir)))
    if any(mount.point != Path("/") and output.is_relative_to(mount.point) for mount in mounts):
        return None
    message = f"In the container, {output} is on no mount, so the checkpoints and the model would be lost."
    fix = f"give srun `--container-mounts={output.parent}:{output.parent}`, or change train.output_dir."
    return Finding("output-not-kept", message, fix)


def _mounts() -> list[_Mount]:
    try:
        table = os.fsdecode(_MOUNT_TABLE.read_bytes())
    except OSError:
        return []
    mounts = []
    for line in filter(None, table.split("\n")):
        escaped_point = line.split(" ")[4]
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped_point)
        mounts.append(_Mount(Path(point), line))
    return mounts
