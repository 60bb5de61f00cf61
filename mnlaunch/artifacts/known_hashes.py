"""Remembers the hashes of large files by each file's identity, so that a restart need not read them again."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mnlaunch.artifacts.fingerprints import full_hash

REMEMBERED_BYTES = 1 << 20  # a smaller file is read about as quickly as a note on it
# Some file systems keep times to the second. A file that is younger than this could still change and keep its times.
SETTLED_SECONDS = 2.0


@dataclass(frozen=True)
class FileVersion:
    """A file as it is now.

    Attributes:
        identity: Changes with every write to the file, even one that sets its date back. It holds neither the mount
            point nor the device's number, so all nodes that see one file on shared storage give it the same.
        is_settled: Whether its last change is so long ago that another would give it a new identity.
    """

    path: str
    size: int
    identity: str
    is_settled: bool

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        status = path.stat()
        facts = (path.resolve().name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        identity = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
        is_settled = time.time() - status.st_ctime >= SETTLED_SECONDS
        return cls(str(path), status.st_size, identity, is_settled)

    @property
    def is_large(self) -> bool:
        return self.size >= REMEMBERED_BYTES


@dataclass(frozen=True)
class KnownHashes:
    """A folder with one small note for each identity. A note that is lost, damaged or unwritable only repeats work."""

    folder: Path

    def get(self, identity: str) -> str | None:
        """The hash that is noted for this identity, if any. The note counts as used from now."""
        note = self.folder / identity
        try:
            text = note.read_text()
        except (OSError, ValueError):
            return None
        value = text.partition("\n")[0]
        if text != _note_text(identity, value):
            return None
        with contextlib.suppress(OSError):
            os.utime(note)
        return value

    def put(self, identity: str, value: str) -> None:
        """Notes a hash, which is one line of text. A reader that meets the note half written takes it for none."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / identity).write_text(_note_text(identity, value))

    def of_file(self, file: FileVersion) -> str | None:
        """The file's hash, if it is known."""
        return self.get(file.identity) if file.is_large else None

    def remember(self, file: FileVersion, value: str) -> None:
        """Notes the hash of a file that was read after `file` was made, unless it is small or may still change."""
        if file.is_large and file.is_settled:
            self.put(file.identity, value)

    def hash(self, path: Path) -> str:
        """The hash of all of a file, which this process reads unless it is known."""
        file = FileVersion.of(path)
        value = self.of_file(file)
        if value is None:
            value = full_hash(path)
            self.remember(file, value)
        return value


def _note_text(identity: str, value: str) -> str:
    check = xxhash.xxh3_64_hexdigest(f"{identity} {value}".encode())
    return f"{value}\n{check}\n"
