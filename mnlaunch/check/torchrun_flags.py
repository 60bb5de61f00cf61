"""Misspellings of the flags that make torchrun's nodes meet."""

from difflib import get_close_matches

from mnlaunch.check.setups import LaunchSetup
from mnlaunch.findings import Finding

_FLAGS = (
    *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "local_addr", "max_restarts"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "standalone"),
)


def misspelt_flag(setup: LaunchSetup) -> Finding | None:
    """A flag that resembles none of these may be a newer torch's. argparse also takes the beginning of a flag."""
    if not setup.launch or setup.tool != "torchrun":
        return None
    for at in setup.launch.flags.values():
        name = at.name.lstrip("-").replace("-", "_")
        if not (at.name.startswith("--") and name.isascii()) or any(flag.startswith(name) for flag in _FLAGS):
            continue
        if close := get_close_matches(name, _FLAGS, n=1, cutoff=0.85):
            return at.finding("unknown-key", f"torchrun has no flag {at.name}.", f"did you mean --{close[0]}?")
    return None
