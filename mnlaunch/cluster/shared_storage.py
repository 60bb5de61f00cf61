"""Marker files, which show whether two nodes see the same storage at one path.

One node leaves a marker and the others look for it. Nothing else tells for sure: two mounts of one export differ in
their device numbers, and two local disks can have the same path and size.
"""

import contextlib
import os
import re
import time
from pathlib import Path

_LOOKS = 5
_SECONDS_BETWEEN_LOOKS = 0.2


class Marker:
    """A hidden file in `folder`. The caller makes sure that it is left before any other node looks for it.

    Args:
        folder: The folder that may be shared.
        name: Hexadecimal digits and dashes, which the nodes have agreed on. It must be new for each probe, because an
            NFS client remembers for a while that a name did not exist.
    """

    def __init__(self, folder: Path, name: str) -> None:
        safe_name = re.sub(r"[^0-9a-f-]", "", name)  # it may have come over the network
        self.path = folder / f".node-{safe_name}"

    def leave(self) -> None:
        """Write the marker, and its folder if need be. It has content, so that a full disk refuses it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("mnlaunch is finding out which nodes share this folder.\n")

    def is_visible(self) -> bool:
        return self.path.exists()

    def becomes_visible(self) -> bool:
        """Look for the marker for up to a second, for a network file system that shows new files late."""
        for _ in range(_LOOKS):
            with contextlib.suppress(OSError):
                if self.path.name in os.listdir(self.path.parent):  # listing the folder refreshes the client's cache
                    return True
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return False

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
