"""What Triton needs to build its launchers, which it does in C when a kernel first runs."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Mapping


def missing_for_triton(environ: Mapping[str, str]) -> tuple[str, ...]:
    """What Triton would not find here. Nothing if it is not installed, since the libraries then do without it."""
    if importlib.util.find_spec("triton") is None:
        return ()
    missing = []
    path = environ.get("PATH")
    if "CC" in environ:
        if not shutil.which(environ["CC"], path=path):
            missing.append(f"a C compiler (CC is {environ['CC']!r})")
    elif not shutil.which("gcc", path=path) and not shutil.which("clang", path=path):  # it does not try `cc`
        missing.append("gcc or clang")
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, environ.get(variable, "").split(":"))
    if not any(os.path.exists(f"{folder}/Python.h") for folder in folders):
        missing.append("Python.h")
    return tuple(missing)
