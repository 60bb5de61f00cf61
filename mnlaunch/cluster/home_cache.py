"""The libraries' caches for a user who cannot write in ~/.cache, as in a container that runs as a uid with no home."""

import os
from collections.abc import Mapping
from pathlib import Path

from mnlaunch.cluster.compile_caches import local_cache_folder
from mnlaunch.findings import Finding

_KEPT = {"HF_HUB_CACHE": "hub", "HF_TOKEN_PATH": "token"}  # what is read from a home that cannot be written


def home_cache_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that move ~/.cache to this node's own storage, if it cannot be written where it is."""
    usual = _cache_home(environ)
    if environ.get("XDG_CACHE_HOME") or _can_write(usual) or _can_write(usual / "huggingface"):
        return {}
    folder = local_cache_folder(environ)
    if folder is None:
        return {}
    variables = {"XDG_CACHE_HOME": str(folder / "home")}
    if not environ.get("HF_HOME"):
        for variable, name in _KEPT.items():
            path = usual / "huggingface" / name
            if not environ.get(variable) and os.access(path, os.R_OK):
                variables[variable] = str(path)
    return variables


def data_cache_problem(environ: Mapping[str, str]) -> Finding | None:
    """The error for ranks that would have no folder for their prepared data."""
    environ = {**environ, **home_cache_environment(environ)}
    hf_home = environ.get("HF_HOME") or _cache_home(environ) / "huggingface"
    folder = Path(os.path.expandvars(os.path.expanduser(environ.get("HF_DATASETS_CACHE") or Path(hf_home, "datasets"))))
    if _can_write(folder) or os.path.isdir(folder):  # one that is read-only may have been filled beforehand
        return None
    message = f"The data's cache, {folder}, cannot be made by user {os.geteuid()}."
    fix = "set HF_HOME or HF_DATASETS_CACHE to a writable folder. In a pod, fsGroup makes a volume writable."
    return Finding("path-unwritable", message, fix)


def _cache_home(environ: Mapping[str, str]) -> Path:
    home = environ.get("HOME") or os.path.expanduser("~")
    return Path(environ.get("XDG_CACHE_HOME") or Path(home, ".cache"))


def _can_write(folder: Path) -> bool:
    """Whether the folder can be written in, or else made."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
