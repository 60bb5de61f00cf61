"""Pyxis, Slurm's plugin for containers. It mounts none of the job's folders, and discards what is written elsewhere."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mnlaunch.findings import UsageError
from mnlaunch.job.schema import Job

_Flags = dict[str, list[str]]  # each flag's values, in order


class _Mount(NamedTuple):
    target: Path
    keeps_files: bool


def with_pyxis_folder(words: list[str], folder: Path) -> list[str]:
    """srun's words, with `folder` mounted as the working folder if they start a Pyxis container and name none."""
    flags = _values_by_flag(words)
    if not _starts_a_container(flags) or "--container-workdir" in flags:
        return words
    added = []
    if not _mount_of(folder, flags):
        added.append(f"--container-mounts={folder}:{folder}")
    added.append(f"--container-workdir={folder}")
    return added + words


def require_kept_output(job: Job, words: Sequence[str], folder: Path) -> None:
    """Raises UsageError if these words start a Pyxis container that would take output_dir with it.

    Args:
        folder: The working folder, unless the words name one.
    """
    flags = _values_by_flag(words)
    if not _starts_a_container(flags):
        return
    working_folder = flags.get("--container-workdir", [str(folder)])[-1]
    output = Path(os.path.normpath(Path(working_folder, os.path.expanduser(job.output_dir))))
    mount = _mount_of(output, flags)
    if mount and mount.keeps_files:
        return
    message = f"In the container, {output} is on no writable mount, so the checkpoints and the model would be lost."
    fix = f"add `--container-mounts={output.parent}:{output.parent}` to slurm.srun, or change train.output_dir."
    raise UsageError(job.finding("output-not-kept", "train.output_dir", message, fix))


def _values_by_flag(words: Sequence[str]) -> _Flags:
    """Each word taken as a flag, with the text after its `=`, or else the next word."""
    values: _Flags = {}
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        values.setdefault(flag, []).append(value if equals else next_word)
    return values


def _starts_a_container(flags: _Flags) -> bool:
    return "--container-image" in flags or "--container-name" in flags


def _mount_of(path: Path, flags: _Flags) -> _Mount | None:
    """The innermost mount that holds a path of the container."""
    mounts = []
    if "--container-mount-home" in flags:
        mounts.append(_Mount(Path.home(), keeps_files=True))
    for listed in flags.get("--container-mounts", ()):
        mounts += map(_parse_mount, listed.split(","))
    holders = [mount for mount in mounts if path.is_relative_to(mount.target)]
    return max(holders, key=lambda mount: len(mount.target.parts), default=None)


def _parse_mount(text: str) -> _Mount:
    """Reads SOURCE[:TARGET[:FLAG+FLAG]]."""
    source, _, rest = text.partition(":")
    target, _, options = rest.partition(":")
    keeps_files = source not in ("tmpfs", "umount") and "ro" not in options.split("+")
    return _Mount(Path(target or source), keeps_files)
