"""Opens logs as they are kept: files, folders, pipes and gzip. Yields their bytes in chunks of bounded size."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from mnlaunch.job.text import unreadable

STDIN = "-"
CHUNK = 1 << 20
_LOG_SUFFIXES = {".log", ".out", ".err", ".txt"}
# A tokenizer's vocabulary lies beside the logs in output_dir, and holds every word that the scan looks for.
_VOCABULARIES = ("merges.txt", "vocab.txt")
_GZIP = b"\x1f\x8b"
_PACKED = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}


def expand(paths: Sequence[str]) -> list[str]:
    """The logs that the arguments name, each once. A folder stands for the logs below it."""
    names = []
    for name in paths:
        if name != STDIN and Path(name).is_dir():
            names += _logs_below(name)
        else:
            names.append(name)
    return list(dict.fromkeys(names))


def _logs_below(folder: str) -> list[str]:
    logs = []
    for path in Path(folder).rglob("*"):
        if _LOG_SUFFIXES & set(path.suffixes) and path.name not in _VOCABULARIES and path.is_file():
            logs.append(str(path))
    if not logs:
        raise unreadable(folder, "This folder holds no .log, .out, .err or .txt file.", "name the files themselves.")
    return sorted(logs)


def chunks(name: str) -> Iterator[bytes]:
    """The bytes of one log, unzipped if need be. Raises UsageError if it cannot be read."""
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if name == STDIN else stack.enter_context(open(name, "rb"))
            stream: io.BufferedIOBase = stack.enter_context(io.BufferedReader(file))  # type: ignore[type-var]
            if stream.peek(2).startswith(_GZIP):  # type: ignore[attr-defined]
                stream = gzip.GzipFile(fileobj=stream)
            log = _full_chunks(stream)
            first = next(log, b"")
            _require_utf8_text(name, first)
            yield first.removeprefix(codecs.BOM_UTF8).lstrip(b"\0")  # truncation under a writer leaves a hole
            yield from log
    except (OSError, ValueError, zlib.error) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise unreadable(name, f"Cannot read it: {reason}.", "check the path.") from None


def _require_utf8_text(name: str, head: bytes) -> None:
    """Refuse what would otherwise pass for a log without errors."""
    for mark, packer in _PACKED.items():
        if head.startswith(mark):
            raise unreadable(name, f"It is a {packer} file.", "unpack it, or pipe its text in.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise unreadable(name, "It is not UTF-8 text.", "save it as UTF-8. PowerShell's `>` writes UTF-16.")


def _full_chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Pipes and gzip give small reads. They are joined, so that a traceback is seldom split."""
    pending = bytearray()
    try:
        while data := stream.read1(CHUNK):
            pending += data
            if len(pending) >= CHUNK:
                yield bytes(pending)
                pending.clear()
    except EOFError:
        pass  # a gzip file that was cut off is a truncated log like any other
    if pending:
        yield bytes(pending)
