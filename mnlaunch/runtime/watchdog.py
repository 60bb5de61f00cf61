"""Ends this process if it freezes, since a launcher would otherwise wait for it for ever."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator

_BEAT_SECONDS = 0.5

# It is a shell, which shares no lock or library with Python. It counts its own seconds, so a pause of the whole job,
# such as Ctrl-Z or `scontrol suspend`, counts as one. It ends when its input closes.
_SCRIPT = r"""
trap '' HUP INT TERM USR1
silent=0
while ((silent < $1)); do
  read -r -t 1
  status=$?
  if ((status == 0)); then silent=0; elif ((status > 128)); then silent=$((silent + 1)); else exit; fi
done
# In the background, since a terminal or a file system that blocks may be what froze it.
printf '%s\n' "$2" >&2 &
if [ -n "$3" ]; then echo 1 >"$3" & fi
read -r -t 1
kill -KILL "$PPID"
"""


@contextlib.contextmanager
def killed_if_frozen(seconds: int, last_words: str, status_file: str = "") -> Iterator[None]:
    """While the body runs, a child process kills this one once its main thread has not run for `seconds`.

    The beats come from a handler of SIGALRM, which Python runs in the main thread, also while that sleeps or waits for
    a lock. A thread of their own would go on beating while the main one is stuck in the kernel, as on a dead mount.
    Without bash, nothing is watched.

    Args:
        last_words: What the child then prints.
        status_file: Where it then leaves an exit status, for a process that not even SIGKILL ends.
    """
    bash = shutil.which("bash") or shutil.which("/bin/bash")
    if not bash:
        yield
        return
    command = [bash, "--norc", "-c", _SCRIPT, "mnlaunch-watchdog", str(seconds), last_words, status_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={}, bufsize=0) as watchdog:
        assert watchdog.stdin
        pipe = watchdog.stdin.fileno()
        os.set_blocking(pipe, False)

        def beat(*_: object) -> None:
            with contextlib.suppress(OSError):  # the watchdog itself was killed or stopped
                os.write(pipe, b"\n")

        signal.signal(signal.SIGALRM, beat)
        signal.setitimer(signal.ITIMER_REAL, _BEAT_SECONDS, _BEAT_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            watchdog.kill()
