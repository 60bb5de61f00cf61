"""Tells the files that `mnlaunch generate` wrote from a user's files of the same names, which are never replaced."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mnlaunch.artifacts.fingerprints import sha256_of
from mnlaunch.artifacts.results import new_stamp
from mnlaunch.findings import Failure, Finding

RECORD = ".mnlaunch-generated"  # the checksum and the name of each generated file, as `sha256sum` prints them


@contextlib.contextmanager
def sparing_users_files(folder: Path, names: Sequence[str], say: Callable[[str], None]) -> Iterator[None]:
    """Inside, the files of these names may be written. One that is the user's, or was edited, is first renamed."""
    record = folder / RECORD
    stamp = new_stamp()
    with _explaining(folder):
        generated = set(record.read_text(errors="replace").splitlines()) if record.is_file() else set()
        for name in names:
            path = folder / name
            if os.path.lexists(path) and not (path.is_file() and _line(path) in generated):
                kept = path.rename(f"{path}.replaced-{stamp}")
                say(f"{path} is not as mnlaunch wrote it, and is kept as {kept.name}.")
    yield
    with _explaining(folder):
        lines = [line for line in generated if line.partition("  ")[2] not in names]
        lines += [_line(folder / name) for name in names]
        record.write_text("".join(f"{line}\n" for line in sorted(lines)))


def _line(path: Path) -> str:
    return f"{sha256_of(path)}  {path.name}"


@contextlib.contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot use it: {error.strerror}."
        place = str(error.filename or folder)
        raise Failure(Finding("path-unwritable", message, "choose another folder with --out.", file=place)) from None
