"""Runs `accelerate launch` in this process. Its ranks can be forks, which need not import what this process has."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

from mnlaunch.compat.forking import reseed
from mnlaunch.compat.torch.torchrun import Command, Environment, PopenLike, start_ranks_with
from mnlaunch.runtime.processes import end_with_parent, fork, run_module

_MODULE_COMMAND = (sys.executable, "-u", "-m")  # how torchrun starts a `--module`


class ForkedRank:
    """A rank that is a fork of `accelerate launch`, and looks to torchrun like a `Popen`.

    It is forked before torchrun has threads, sockets and signal handlers, and then waits for its command.
    """

    def __init__(self) -> None:
        receiver, self._sender = Pipe(duplex=False)
        launcher = os.getpid()
        self.returncode: int | None = None
        self._ended = threading.Event()
        self.pid = fork()
        if not self.pid:
            end_with_parent(launcher)
            _become_rank(receiver)
        receiver.close()

    def start(self, command: Command, env: Environment) -> "ForkedRank":
        """Sends the fork the command and the environment that torchrun would have started it with."""
        with self._sender:
            self._sender.send((command, env))
        threading.Thread(target=self._reap, daemon=True).start()
        return self

    def _reap(self) -> None:
        _, wait_status = os.waitpid(self.pid, 0)
        self.returncode = os.waitstatus_to_exitcode(wait_status)
        self._ended.set()

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        self._ended.wait(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return self.returncode


def _become_rank(receiver: Connection) -> None:
    os.setsid()
    with receiver:
        command, env = receiver.recv()
    threads_changed = env.get("OMP_NUM_THREADS") != os.environ.get("OMP_NUM_THREADS")
    torch = sys.modules.get("torch")
    if torch and threads_changed:  # it read the variable when it was imported
        torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, os.getcwd())
    reseed()
    module, *arguments = command[len(_MODULE_COMMAND) :]
    run_module(module, arguments)


def accelerate_launch(
    arguments: list[str], forks: list[ForkedRank], on_start: Callable[[int, PopenLike], None]
) -> None:
    """Runs `accelerate launch` with these arguments, until its ranks have ended.

    Args:
        forks: Processes to use as ranks. A rank for which there is none starts as a new interpreter.
        on_start: Gets each rank's number and process.
    """
    from accelerate.commands import launch

    def start(command: Command, env: Environment, start_cold: Callable[[], PopenLike]) -> PopenLike:
        is_plain = tuple(command[: len(_MODULE_COMMAND)]) == _MODULE_COMMAND  # not under numactl, or PYTHON_EXEC
        process = forks.pop(0).start(command, env) if forks and is_plain else start_cold()
        on_start(int(env["RANK"]), process)
        return process

    start_ranks_with(start)
    sys.argv = ["accelerate launch", *arguments]
    launch.main()
