"""Imports libraries once, and forks for each request: `python -m mnlaunch.runtime.fork_server FD IMPORTS`.

FD is a socket to `forks.ForkServer`. The server computes nothing, so it has no device, process group or thread to copy.
"""

import gc
import json
import os
import signal
import socket
import sys
import threading

from mnlaunch.compat.forking import cuda_is_initialised, warm_up
from mnlaunch.runtime.forks import FIRST_FORK, SKIPPED_VARIABLE
from mnlaunch.runtime.processes import adopt_orphans, end_with_parent, fork, reap, run_module
from mnlaunch.runtime.signals import SAVING_SIGNALS

_REQUEST_BYTES = 1 << 16
_MOST_DESCRIPTORS = 16


def main() -> None:
    """Imports the modules, and then serves requests until the caller closes its socket."""
    caller = socket.socket(fileno=int(sys.argv[1]))
    imports = sys.argv[2:]
    signal.pthread_sigmask(signal.SIG_BLOCK, SAVING_SIGNALS)  # only the caller acts on them; a rank inherits this
    end_with_parent(os.getppid())
    adopt_orphans()
    gc.disable()  # imports make a million objects and no garbage
    for index, name in enumerate(imports):
        if name == FIRST_FORK:
            _serve(caller)
        elif problem := _import(name):
            harmless = [done for done in imports[:index] if done != FIRST_FORK]
            _start_again(harmless, f"Importing {name} {problem}")
    warm_up()
    reap()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps from here on
    while True:
        _serve(caller)


def _import(name: str) -> str | None:
    """Imports `module` or `module:name`. Returns why this process can no longer be forked, or None if it can."""
    module, _, attribute = name.partition(":")
    threads = threading.active_count()
    try:
        __import__(module, fromlist=[attribute] if attribute else [])
    except (Exception, SystemExit):  # the process that needs the module will fail too, and say why
        return "fails"
    if cuda_is_initialised():
        return "initialises CUDA, which a forked process cannot use"
    if threading.active_count() > threads:
        return "starts a thread, which a forked process would lack"
    return None


def _start_again(imports: list[str], reason: str) -> None:
    """Replaces this process by a server with fewer imports, since none can be undone. Requests wait meanwhile."""
    old_imports = sys.argv[2:]
    command = [*sys.orig_argv[: -len(old_imports)], *imports]
    os.execve(sys.executable, command, {**os.environ, SKIPPED_VARIABLE: reason})


def _serve(caller: socket.socket) -> None:
    """Waits for one request, and forks for it. Only the server returns."""
    data, descriptors, _, _ = socket.recv_fds(caller, _REQUEST_BYTES, _MOST_DESCRIPTORS)
    if not data:
        os._exit(0)
    gc.freeze()  # or each fork's collections would walk over the imports, and copy their pages
    if fork():
        for descriptor in descriptors:
            os.close(descriptor)
        return
    caller.close()
    _become(descriptors, **json.loads(data))


def _become(descriptors: list[int], module: str, streams: list[int], env: dict[str, str]) -> None:
    """Turns a new fork into the process that was asked for.

    Args:
        descriptors: A socket for its pid, then one descriptor for each of `streams`, then the module's arguments.
        streams: The standard streams to replace, by number.
    """
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.enable()
    with socket.socket(fileno=descriptors.pop(0)) as pid_socket:
        try:
            pid_socket.send(str(os.getpid()).encode())
        except ConnectionError:  # cancelled
            os._exit(0)
    for stream in streams:
        descriptor = descriptors.pop(0)
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.environ.update(env)
    run_module(module, list(map(str, descriptors)))


if __name__ == "__main__":
    main()
