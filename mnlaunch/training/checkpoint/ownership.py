"""Keeps a plain launch out of an output_dir that another run is writing to, and other runs out of its own."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from transformers import TrainingArguments

from mnlaunch.findings import Failure, Finding
from mnlaunch.supervision.lease import DISPLACED, IN_USE, Lease, unusable
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.process import this_rank


@contextlib.contextmanager
def leasing_output_dir(args: TrainingArguments, mesh: Mesh) -> Iterator[None]:
    """A collective. Inside, each node's first rank holds the lease that its agent would hold under `mnlaunch run`."""
    if this_rank.heartbeat:
        yield
        return
    folder = Path(args.output_dir, "mnlaunch").absolute()
    lease = Lease(folder, mesh.node)
    lease.on_loss = _give_way
    try:
        refusal = _take(lease) if args.local_process_index == 0 else None
        for found in mesh.gather(refusal and refusal.to_dict()):
            if found:
                raise Failure(Finding.from_dict(found | {"file": args.output_dir}))
        yield
    finally:
        lease.release()
        with contextlib.suppress(OSError):  # it holds more than the lease
            folder.rmdir()


def _take(lease: Lease) -> Finding | None:
    try:
        return None if lease.take() else IN_USE
    except OSError as error:
        return unusable("Cannot use output_dir", error)


def _give_way() -> None:
    logging.getLogger("mnlaunch").error(DISPLACED)
    os.kill(os.getpid(), signal.SIGTERM)
