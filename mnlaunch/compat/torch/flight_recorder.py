"""What torch knows of this rank's collectives. Reads counters only, and never imports torch itself."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from mnlaunch.compat.targets import Target

Target("torch.distributed.distributed_c10d:_world.pg_names")
Target("torch.distributed:ProcessGroup._get_sequence_number_for_group")


def _dump_functions(suffix: str = "") -> list[Any]:
    """The flight recorders' dump functions: first NCCL's in a CUDA build, then gloo's. Empty before any group."""
    if not _group_names():
        return []
    bindings = sys.modules.get("torch._C._distributed_c10d")
    names = (f"_dump_nccl_trace{suffix}", f"_dump_fr_trace{suffix}")
    return [getattr(bindings, name) for name in names if hasattr(bindings, name)]


def _group_names() -> list[tuple[Any, str]]:
    """Each process group with its name. It is a copy, since the training thread may be making a group."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(c10d, "_world"):  # not imported yet, or only in part
        return []
    return list(c10d._world.pg_names.items())


def entered() -> dict[str, int]:
    """How many collectives this rank has entered in each process group. A group has one name on all its ranks."""
    counts = {}
    for group, name in _group_names():
        try:
            counts[name] = group._get_sequence_number_for_group()
        except RuntimeError:  # a backend that does not count
            continue
    return counts


def pending() -> bool:
    """Whether a collective that this rank has entered is still open. NCCL notes an end up to 100 ms late."""
    for dump in _dump_functions("_json"):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):  # the stack and the counts still tell
            record = json.loads(dump(False, False))  # includeCollectives, onlyActive
            for group in record["pg_status"].values():
                if int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]):
                    return True
    return False


def save_flight_record(path: Path, cuda: bool) -> None:
    """Writes the latest collectives, NCCL's or else gloo's, in the format that torch's `torchfrtrace` reads."""
    dumps = _dump_functions()
    if not dumps:
        return
    dump = dumps[0] if cuda else dumps[-1]
    path.parent.mkdir(exist_ok=True)
    # Without stack traces, for which torch imports its compiler: seconds that a failing run does not have.
    path.write_bytes(dump(True, False, False))  # includeCollectives, includeStackTraces, onlyActive
