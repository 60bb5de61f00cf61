"""Takes over how torchrun starts a rank.

torchrun starts each as a new interpreter, and tells how one ended only after it has ended the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from mnlaunch.compat.targets import Target

_HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler"
_POPEN = Target(f"{_HANDLER}._popen", "args env")
Target(f"{_HANDLER}.__init__", uses="_popen")


class PopenLike(Protocol):
    """What torchrun uses of a `Popen`. The process leads its own session."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


Command = tuple[str, ...]
Environment = dict[str, str]


def start_ranks_with(start: Callable[[Command, Environment, Callable[[], PopenLike]], PopenLike]) -> None:
    """Makes torchrun start its ranks through `start`.

    Args:
        start: Gets a rank's command, its environment, and a function that starts it as torchrun would.
    """
    stock = _POPEN.get()
    _POPEN.replace(lambda handler, args, env: start(args, env, partial(stock, handler, args, env)))
