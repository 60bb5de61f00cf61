"""Keeps DataLoader workers alive through the SIGTERM that Slurm sends to every process before a checkpoint."""

import os
import signal
import threading

from mnlaunch.compat.targets import Target

_SET_HANDLERS = Target("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
Target("torch.utils.data._utils.worker:_worker_loop", uses="_set_worker_signal_handlers")


def survive_stop_signal() -> None:
    """Makes every DataLoader worker ignore SIGTERM, unless its own rank sent it.

    torch's handler lets any process's SIGTERM kill the worker, and the rank then raises before it has saved. A
    `worker_init_fn` would not reach the loaders that a script makes itself.
    """
    set_handlers = _SET_HANDLERS.get()

    def set_handlers_and_obey_parent_only() -> None:
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_await_parent, daemon=True).start()

    _SET_HANDLERS.replace(set_handlers_and_obey_parent_only)


def _await_parent() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
