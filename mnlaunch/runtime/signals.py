"""Handlers for the signals that end a run."""

import signal
from collections.abc import Callable
from types import FrameType

# These ask for a checkpoint first. Slurm sends the first two to every process, and a closed terminal the third.
SAVING_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP)


class Signalled(KeyboardInterrupt):
    """A signal has ended the run. It is a KeyboardInterrupt, since asyncio lets no other exception leave a callback."""


class Signals:
    """Handles SIGINT, SIGTERM, SIGUSR1 and SIGHUP. Each raises Signalled, unless `divert` or `hold` is in force.

    Attributes:
        last: The latest signal's number, or 0.
    """

    def __init__(self) -> None:
        self.last = 0
        self._taker: Callable[[int], object] | None = None
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signum, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            signal.signal(signal.SIGHUP, self._handle)

    def _handle(self, signum: int, _: FrameType | None) -> None:
        self.last = signum
        if self._taker:
            self._taker(signum)
        else:
            self.hold()  # a second one must not cut the clean-up short
            raise Signalled

    def divert(self, taker: Callable[[int], object]) -> None:
        """From now on, calls `taker` with each signal's number, inside the signal handler."""
        self._taker = taker

    def hold(self) -> None:
        """From now on, only notes a signal in `last`."""
        self._taker = lambda _: None

    def release(self) -> None:
        """Makes signals raise again, and raises at once if one has come meanwhile."""
        if self.last:
            raise Signalled
        self._taker = None
