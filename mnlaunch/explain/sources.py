"""Opens logs as they are kept: files, folders, pipes and gzip. Yields their bytes in chunks of bounded size."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from mnlaunch.job.text import unreadable

STDIN = "-"
CHUNK = 1 << 20
_LOG_SUFFIXES = {".log", ".out", ".err", ".txt"}
# A tokenizer's vocabulary lies beside the logs in output_dir, and holds every word that the scan looks for.
_VOCABULARIES = ("merges.txt", "vocab.txt")
_GZIP = b"\x1f\x8b"
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_SAMPLE = 4096  # bytes from which an encoding is told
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
    """The bytes of one log as UTF-8, unzipped if need be. Raises UsageError if it cannot be read."""
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if name == STDIN else stack.enter_context(open(name, "rb"))
            stream: io.BufferedIOBase = stack.enter_context(io.BufferedReader(file))  # type: ignore[type-var]
            if stream.peek(2).startswith(_GZIP):  # type: ignore[attr-defined]
                stream = gzip.GzipFile(fileobj=stream)
            log = _full_chunks(stream)
            first = next(log, b"")
            _refuse_archives(name, first)
            yield from _as_utf8(chain([first], log), _wide_encoding(first))
    except (OSError, ValueError, zlib.error) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise unreadable(name, f"Cannot read it: {reason}.", "check the path.") from None


def _refuse_archives(name: str, head: bytes) -> None:
    """Refuse what would otherwise pass for a log without errors."""
    for mark, packer in _PACKED.items():
        if head.startswith(mark):
            raise unreadable(name, f"It is a {packer} file.", "unpack it, or pipe its text in.")


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, as PowerShell and Windows' editors write them, with or without a byte order mark."""
    for encoding in _WIDE_ENCODINGS:
        text = head[:_SAMPLE].decode(encoding, errors="replace")
        printable_ascii = sum(" " <= character <= "~" for character in text)
        if text.startswith("\ufeff") or printable_ascii > len(text) / 2:
            return encoding
    return None


def _as_utf8(log: Iterable[bytes], encoding: str | None) -> Iterator[bytes]:
    if encoding:
        log = (text.encode() for text in codecs.iterdecode(log, encoding, errors="replace"))
    for number, chunk in enumerate(log):
        if number == 0:
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        # Truncation under a writer leaves a hole of zeros, and UTF-16 that was appended has one in each letter.
        yield chunk.replace(b"\0", b"")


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
