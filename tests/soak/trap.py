"""Holds a process at the moment that trap.json names, so that a fault can strike at any point of a save.

As a program, it runs `mnlaunch ARGUMENTS` with such a trap.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

ORDER = Path("trap.json")
SPRUNG = Path("sprung")  # holds the pid, and the process waits until it is removed
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}
# What the paths of each moment's file operations contain.
_PATHS = {"save": "/.partial/", "final save": "/.partial-model", "export": "exported"}


class Trap:
    """Springs at the order's `count`th event of its moment, from its step on, or else when the process ends."""

    def __init__(self, rank):
        order = json.loads(ORDER.read_text()) if ORDER.exists() else None
        self._order = order if order and order["rank"] == rank else None
        self._seen = 0
        self.step = 0
        sys.addaudithook(self._audit)

    def _audit(self, event, arguments):
        if self._order and event in _FILE_EVENTS:
            moment = self._order["moment"]
            if moment in _PATHS and _PATHS[moment] in str(arguments[0]):
                self.count(moment)

    def count(self, moment):
        order = self._order
        if order and order["moment"] == moment and self.step >= order["step"]:
            self._seen += 1
            if self._seen >= order["count"]:
                self.spring()

    def spring(self):
        if self._order is None:
            return
        self._order = None
        Path("springing").write_text(str(os.getpid()))
        Path("springing").rename(SPRUNG)
        deadline = time.monotonic() + 300
        while SPRUNG.exists() and time.monotonic() < deadline:
            time.sleep(0.01)


if __name__ == "__main__":
    trap = Trap(rank=0)
    try:
        runpy.run_module("mnlaunch", run_name="__main__")
    finally:
        trap.spring()
