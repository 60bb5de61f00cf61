"""The far end of an ssh launch: runs one node's command. When the launcher goes, the run saves and stops.

Standard input carries lines: one of JSON with the work, then signals' names, or empty lines as heartbeats.
"""

import contextlib
import functools
import ipaddress
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

from mnlaunch import __version__
from mnlaunch.runtime.processes import adopt_orphans, end_with_parent, exit_status, kill_descendants

READY = "mnlaunch-ready "
SILENCE_SECONDS = 120  # a cut link closes nothing, so a launcher that says nothing for this long has gone
GRACE_SECONDS = 10
SAVE_SECONDS = 1800  # for the step that is under way, and one save
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class _LauncherLines:
    """The lines that the launcher sends on standard input."""

    def __init__(self) -> None:
        self._buffer = b""
        self._heard = time.monotonic()

    def line(self) -> bytes:
        """The next line, or an empty one after a moment without any. EOFError once the launcher has gone."""
        if b"\n" not in self._buffer:
            self._read_more()
        if b"\n" in self._buffer:
            line, self._buffer = self._buffer.split(b"\n", 1)
            return line
        if time.monotonic() - self._heard > SILENCE_SECONDS:
            raise EOFError
        return b""

    def _read_more(self) -> None:
        readable, _, _ = select.select([0], [], [], 0.1)
        if not readable:
            return
        data = os.read(0, 1 << 16)
        if not data:
            raise EOFError
        self._buffer += data
        self._heard = time.monotonic()


def own_address() -> str:
    """The address that ssh reached this machine at. Unlike an alias or a NAT's address, it is this machine's own."""
    with contextlib.suppress(ValueError, IndexError):
        # It holds the client's address and port, and then the server's.
        address = ipaddress.ip_address(os.environ.get("SSH_CONNECTION", "").split()[2])
        if not address.is_loopback and not address.is_link_local:
            return str(address)
    return socket.gethostname()


def _stop(child: subprocess.Popen[bytes], signum: int, seconds: float) -> None:
    """Signals the node, and waits that long for it to end."""
    child.send_signal(signum)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)


def main() -> int:
    """Greets the launcher, runs the node that it sends, and returns that node's exit status."""
    for signum in _ENDING_SIGNALS:
        signal.signal(signum, signal.default_int_handler)
    adopt_orphans()
    hello = json.dumps({"version": __version__, "address": own_address()})
    print(f"\n{READY}{hello}", flush=True)
    launcher = _LauncherLines()
    child = None
    was_interrupted = False
    try:
        line = b""
        while not line:
            line = launcher.line()
        work = json.loads(line)
        command = [sys.executable, "-m", "mnlaunch", *work["arguments"]]
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            env={**os.environ, **work["env"]},
            preexec_fn=functools.partial(end_with_parent, os.getpid(), signal.SIGTERM),
        )
        threading.Thread(target=child.communicate, args=(work["job"].encode(),), daemon=True).start()
        while child.poll() is None:
            if line := launcher.line():
                was_interrupted |= line == b"SIGINT"
                child.send_signal(signal.Signals[line.decode()])
        return exit_status(child.returncode)
    except (EOFError, OSError, KeyboardInterrupt):
        if child:
            for signum in _ENDING_SIGNALS:  # sshd may send one as the connection goes, which must not cut the save
                signal.signal(signum, signal.SIG_IGN)
            if not was_interrupted:
                _stop(child, signal.SIGTERM, SAVE_SECONDS)
            _stop(child, signal.SIGINT, GRACE_SECONDS)
        return 128 + signal.SIGINT
    finally:
        kill_descendants()


if __name__ == "__main__":
    sys.exit(main())
