"""Keeps two runs out of one output_dir, by a heartbeat in a file.

File locks would not do: some Lustre mounts have none, and a dead NFS client keeps its own. Nor does this need the
machines' clocks to agree.
"""

import contextlib
import errno
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from mnlaunch.findings import Finding
from mnlaunch.runtime.processes import is_alive

BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0  # without a beat, after which another run may take over
_LEAST_BEATS_WATCHED = 3  # however old the last one looks, since its time is from another clock
_START_TIME_FIELD = 19  # in /proc/PID/stat, counted from the one after the name

IN_USE = Finding(
    "output-in-use",
    "Another run is writing to this output_dir now.",
    "wait for it or end it, or choose another train.output_dir.",
)
DISPLACED = Finding(
    "output-in-use",
    "This node's heartbeat in output_dir paused for so long that another run took over, or its file was removed.",
    "look for another run with `mnlaunch status`. If there is none, run the same command again.",
)


def unusable(what: str, error: OSError) -> Finding:
    """The finding for an output_dir that cannot be written. `what` begins its sentence."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Finding("disk-full", f"{what}: {error.strerror}.", "free some space, or choose another folder.")
    return Finding("path-unwritable", f"{what}: {error.strerror}.", "choose a writable folder.")


class Beat(BaseModel):
    """The content of a lease's file.

    Attributes:
        machine: Equal for processes that see each other under the same process ids.
        time: Unix time, by the holder's clock.
    """

    host: str
    machine: str
    pid: PositiveInt
    time: float

    @classmethod
    def now(cls) -> "Beat":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{socket.gethostname()} {boot} {_pid_namespace()} {os.getuid()}"
        return cls(host=socket.gethostname(), machine=machine, pid=os.getpid(), time=time.time())

    @classmethod
    def read(cls, path: Path) -> "Beat | None":
        """None if the file is gone, or is empty as after a power cut. Opening it anew is what makes NFS show news."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    @property
    def is_local(self) -> bool:
        return self.machine == Beat.now().machine

    @property
    def has_ended_here(self) -> bool:
        """Whether its process was on this machine, and is gone."""
        return self.is_local and not is_alive(self.pid)

    @property
    def age(self) -> float:
        return time.time() - self.time


class Lease:
    """The right to be one node of the run in an output_dir. Every method may block on the storage.

    Each run that wants it writes a file of its own, and holds the lease if no other file is there. A file whose
    heartbeat has ended is removed. Its holder, should it wake up again, learns from that that it was displaced.

    Args:
        folder: output_dir/mnlaunch.

    Attributes:
        on_loss: Is called, from a thread, if another run takes over.
    """

    def __init__(self, folder: Path, node: int) -> None:
        self.on_loss: Callable[[], None] = lambda: None
        self._folder = folder
        self._prefix = f".node-{node}-lease-"
        self._path = folder / f"{self._prefix}{uuid.uuid4().hex}"
        self._released: threading.Event | None = None  # None unless it is held

    def local_holder(self) -> Beat | None:
        """The last beat of a process on this machine that holds the lease. It does not wait."""
        for path in self._others():
            beat = Beat.read(path)
            if beat and beat.is_local and is_alive(beat.pid) and beat.age < EXPIRY_SECONDS:
                return beat
        return None

    def take(self) -> bool:
        """Returns False if another run holds it. After a run that died elsewhere, it waits for that lease to expire."""
        if self._released:
            return True
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._others():
            if _is_held(path):
                return False
            path.unlink(missing_ok=True)
        self._path.touch()
        if self._others():  # a run that started at the same moment
            self._path.unlink(missing_ok=True)
            return False
        self._beat()
        self._released = threading.Event()
        threading.Thread(target=self._keep_beating, args=(self._released,), daemon=True).start()
        return True

    def release(self) -> None:
        if self._released:
            self._released.set()
            self._released = None
            with contextlib.suppress(OSError):  # it then expires
                self._path.unlink()

    def _others(self) -> list[Path]:
        return [path for path in self._folder.glob(f"{self._prefix}*") if path != self._path]

    def _beat(self) -> None:
        """Writes in place and at one length: that needs no free space, and never makes a removed file anew."""
        with self._path.open("r+") as file:
            file.write(Beat.now().model_dump_json().ljust(512))

    def _keep_beating(self, released: threading.Event) -> None:
        while not released.wait(BEAT_SECONDS):
            try:
                self._beat()
            except FileNotFoundError:
                if not released.is_set():
                    self.on_loss()
                return
            except OSError:  # storage that fails is the run's to report
                pass


def _pid_namespace() -> str:
    """Names this process's namespace of process ids, by its number and by when its first process started.

    The kernel gives an ended container's number to the next, and a pod's replacement has the same host name and pid.
    """
    number = os.readlink("/proc/self/ns/pid")
    try:
        fields_after_name = Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:  # a host may hide other users' processes
        return number
    return f"{number} {int(fields_after_name[_START_TIME_FIELD])}"


def _is_held(path: Path) -> bool:
    """Watches another run's file until it changes, goes or expires."""
    first = Beat.read(path)
    if first and first.has_ended_here:
        return False
    least = _LEAST_BEATS_WATCHED * BEAT_SECONDS
    left = EXPIRY_SECONDS - max(first.age, 0) if first else 0
    deadline = time.monotonic() + max(left, least)
    while True:
        is_last_look = time.monotonic() > deadline  # asked first, since the storage may pause during the look
        beat = Beat.read(path)
        if beat and beat != first:
            return True
        if is_last_look or not path.exists():
            return False
        time.sleep(BEAT_SECONDS / 4)
