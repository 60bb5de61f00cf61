"""What torch knows of this rank's collectives. Reads counters only, and never imports torch itself."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from mnlaunch.compat.targets import Target

Target("torch.distributed.distributed_c10d:_world.pg_names")
Target("torch.distributed:ProcessGroup._get_sequence_number_for_group")


def _c10d() -> Any:
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "_world") else None


def _recorder(suffix: str = "") -> list[Any]:
    """The flight recorders' dump functions: NCCL's in a CUDA build, and gloo's."""
    bindings = sys.modules.get("torch._C._distributed_c10d")
    names = (f"_dump_nccl_trace{suffix}", f"_dump_fr_trace{suffix}")
    return [getattr(bindings, name) for name in names if hasattr(bindings, name)] if _groups() else []


def _groups() -> list[tuple[Any, str]]:
    c10d = _c10d()
    return list(c10d._world.pg_names.items()) if c10d else []


def entered() -> dict[str, int]:
    """How many collectives this rank has entered in each process group. A group has one name on all its ranks."""
    counts = {}
    for group, name in _groups():
        try:
            counts[name] = group._get_sequence_number_for_group()
        except RuntimeError:  # a backend that does not count
            continue
    return counts


def pending() -> bool:
    """Whether a collective that this rank has entered is still open."""
    for dump in _recorder("_json"):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):  # the stack and the counts still tell
            for group in json.loads(dump(False, False))["pg_status"].values():
                if int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]):
                    return True
    return False


def save_flight_record(path: Path, cuda: bool) -> None:
    """The latest collectives, in the format that torch's `torchfrtrace` reads."""
    if dumps := _recorder():
        path.parent.mkdir(exist_ok=True)
        # Without stack traces, for which torch imports its compiler: seconds that a failing run does not have.
        path.write_bytes(dumps[0 if cuda else -1](True, False, False))
