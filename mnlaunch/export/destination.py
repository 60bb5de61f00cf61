"""The folder that an export goes to. It gets a whole model or none, and what a killed export left is cleared away."""

import contextlib
import fcntl
import glob
import os
import shutil
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from mnlaunch.artifacts import results
from mnlaunch.findings import Finding, UsageError

_INNER_STAGE = ".partial-export-"
_MOVING = ".moving"  # in a stage whose files are moved out one by one: their names


def require_free(out: Path) -> None:
    """Refuses a place that holds anything but a file system's own lost+found, or the remains of a killed export."""
    if not out.exists():
        return
    if out.is_dir():
        ignored = {out / "lost+found"}
        for stage in out.glob(f"{_INNER_STAGE}*"):
            ignored.update([stage, *_moved_from(stage)])
        if ignored.issuperset(out.iterdir()):
            return
    raise UsageError(Finding("file-exists", "It exists already.", "name a new folder.", file=str(out)))


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives a hidden folder to write in, whose files become those of `out` once they are all on storage."""
    outer_prefix = f".{out.name}.partial-"
    for old in [*out.parent.glob(f"{glob.escape(outer_prefix)}*"), *out.glob(f"{_INNER_STAGE}*")]:
        with _locked(old, out):
            _remove(old)

    suffix = uuid.uuid4().hex[:8]
    inner = out / f"{_INNER_STAGE}{suffix}"
    outer = out.with_name(f"{outer_prefix}{suffix}")
    with _exiting_on_signals():
        try:
            stage = _make_stage(out, inner, outer)
            with _locked(stage, out):
                yield stage
                results.follow_umask(stage)
                results.sync(*stage.rglob("*"), stage)
                if stage == outer:
                    stage.rename(out)
                    results.sync(out.parent)
                else:
                    _move_out(stage)
        finally:
            _remove(inner)
            _remove(outer)


def _make_stage(out: Path, inner: Path, outer: Path) -> Path:
    """Makes `outer` if that can later take the place of `out`, and else `inner`."""
    if not out.exists():
        outer.mkdir(parents=True)
        return outer
    is_replaceable = not any(out.iterdir()) and out != Path.cwd()
    inner.mkdir()
    if is_replaceable:
        with contextlib.suppress(OSError):  # `out` is a mount point, or its parent is not writable
            return inner.rename(outer)
    return inner


def _move_out(stage: Path) -> None:
    """Moves a stage's files to its parent. The one that `from_pretrained` looks for comes last."""
    last = results.entries(stage, results.MODEL)
    first = [path for path in stage.iterdir() if path not in last]
    (stage / _MOVING).write_text("\n".join(path.name for path in first))
    results.sync(stage / _MOVING, stage)
    for group in (first, last):
        for path in group:
            path.rename(stage.parent / path.name)
        results.sync(stage.parent)


def _moved_from(stage: Path) -> list[Path]:
    """The files that have left a stage whose export did not finish."""
    if not (stage / _MOVING).exists() or not results.entries(stage, results.MODEL):
        return []
    names = (stage / _MOVING).read_text().splitlines()
    return [path for path in stage.parent.iterdir() if path.name in names]


def _remove(stage: Path) -> None:
    for path in _moved_from(stage):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def _locked(stage: Path, out: Path) -> Iterator[None]:
    """Without locks, the later of two exports to one place removes the other's stage, and that one fails."""
    descriptor = os.open(stage, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "Another export is writing it now."
            raise UsageError(Finding("file-exists", message, "name a new folder.", file=str(out))) from None
        except OSError:  # a file system without locks
            pass
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Makes TERM and HUP raise SystemExit, so that the stage is removed. Under nohup, HUP stays ignored."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
