"""Two processes: `accelerate launch`, and a parent that kills all below it when the agent lets go or dies.

It is a fork of the node's server, and its argument is a socket to the agent. accelerate's arguments and environment
arrive on that socket.
"""

import contextlib
import os
import select
import socket
import sys
import threading
from functools import partial

from mnlaunch.compat.torch.torchrun import PopenLike
from mnlaunch.runtime.forks import SKIPPED_VARIABLE
from mnlaunch.runtime.messages import read_messages, write_message
from mnlaunch.runtime.processes import adopt_orphans, end_with_parent, fork, kill_descendants, name_process, reap
from mnlaunch.supervision.launch import ForkedRank, accelerate_launch
from mnlaunch.supervision.logs import write_output_to
from mnlaunch.supervision.messages import Exited, LogRecord, RankStarted, RunAccelerate
from mnlaunch.supervision.preload import COLD_VARIABLE, obstacle_to_forks


def main() -> None:
    """Forks. The child becomes `accelerate launch`, and the parent stays as the reaper."""
    agent = socket.socket(fileno=int(sys.argv[1]))
    agent.set_inheritable(False)
    name_process("reaper")
    adopt_orphans()
    reaper = os.getpid()
    if accelerate_pid := fork():
        _reap_until_hang_up(agent, accelerate_pid)
    else:
        end_with_parent(reaper)
        _launch(agent)


def _reap_until_hang_up(agent: socket.socket, accelerate_pid: int) -> None:
    hang_up = select.poll()
    hang_up.register(agent, select.POLLRDHUP)
    with contextlib.suppress(OSError):
        while not hang_up.poll(100):
            statuses = reap()
            if accelerate_pid in statuses:
                write_message(agent, Exited(None, statuses[accelerate_pid]))
    kill_descendants()
    os._exit(0)  # unloading the libraries would take a second


def _launch(agent: socket.socket) -> None:
    name_process("accelerate")
    order = next(read_messages(agent), None)
    if not isinstance(order, RunAccelerate):
        return
    os.environ.update(order.env)
    output_of_imports = os.pread(sys.stdout.fileno(), 1 << 16, 0)
    write_output_to(order.log)
    sys.stdout.buffer.write(output_of_imports)
    fork_count = order.ranks if _may_fork(agent, order.script) else 0
    os.register_at_fork(after_in_child=agent.close)  # the agent learns of this process's death by the socket's closing
    forks = [ForkedRank() for _ in range(fork_count)]
    accelerate_launch(order.arguments, forks, partial(_report_rank, agent))


def _may_fork(agent: socket.socket, script: str | None) -> bool:
    """Whether the ranks may be forks of this process. If they must repeat any imports, the user is told why."""
    skipped = os.environ.pop(SKIPPED_VARIABLE, None)
    if os.environ.get(COLD_VARIABLE) == "1":
        return False
    obstacle = obstacle_to_forks(script)
    if reason := obstacle or skipped:
        write_message(agent, LogRecord(f"The ranks cannot share all imports, so starts are slower. {reason}."))
    return not obstacle


def _report_rank(agent: socket.socket, rank: int, process: PopenLike) -> None:
    write_message(agent, RankStarted(rank, process.pid))
    threading.Thread(target=lambda: write_message(agent, Exited(rank, process.wait()))).start()


if __name__ == "__main__":
    main()
