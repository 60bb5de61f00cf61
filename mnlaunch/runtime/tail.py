"""Follows a file that may not exist yet, as `tail -F` does."""

import codecs
import os
from pathlib import Path

_CHUNK_BYTES = 1 << 16


class Tail:
    """Reads a growing text file piece by piece."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        """The next piece of text. Empty if nothing has been added, or the file cannot be opened."""
        try:
            file = self._path.open("rb")  # anew each time, which is what makes NFS show new lines
        except OSError:
            return ""
        with file:
            was_truncated = file.seek(0, os.SEEK_END) < self._offset
            file.seek(0 if was_truncated else self._offset)
            data = file.read(_CHUNK_BYTES)
            self._offset = file.tell()
        return self._decoder.decode(data)
