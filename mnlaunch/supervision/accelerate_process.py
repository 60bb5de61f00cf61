"""The agent's handle on this node's `accelerate launch` and everything below it."""

import os
import socket

from mnlaunch.runtime.forks import Fork, ForkServer
from mnlaunch.runtime.processes import KILL_SECONDS, is_alive, wait_until


class AccelerateProcess:
    """One attempt's `accelerate launch`. Once started, it launches the ranks when it is told to on `socket`.

    Leaving `with` kills whatever is left of it.

    Attributes:
        pid: The fork server's. Until there are ranks, it does their work, and is measured in their place.
    """

    def __init__(self, server: ForkServer) -> None:
        self.server = server
        self.pid = server.pid
        self.socket, self._theirs = socket.socketpair()
        self._reaper: Fork | None = None

    def start(self) -> None:
        """Asks the fork server for the reaper, which forks `accelerate launch`."""
        with self._theirs:
            self._reaper = self.server.fork("mnlaunch.supervision.reaper", [self._theirs.fileno()], {}, {})

    def early_output(self) -> str:
        """The server's last words, if it has died. Otherwise the launcher has written them to its log."""
        if is_alive(self.server.pid):
            return ""
        return os.pread(self.server.output.fileno(), 1 << 16, 0).decode(errors="replace")

    def __enter__(self) -> "AccelerateProcess":
        return self

    def __exit__(self, *_: object) -> None:
        """Either the server or the reaper may have been killed. The other then has the orphans."""
        reaper = self._reaper.cancel() if self._reaper else None
        with self.socket, self._theirs:
            self.socket.shutdown(socket.SHUT_RDWR)
        if reaper:
            self.server.kill_forks()
            wait_until(lambda: not is_alive(reaper), KILL_SECONDS + 5)
