"""A job's `script` is the path of a file, or the name of a module as `python -m` takes it."""

import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from mnlaunch.findings import Failure, Finding

TRL_SCRIPTS = "trl.scripts."


def is_module(script: str) -> bool:
    """Whether `script` names a module. A file of the same name comes first."""
    is_dotted_name = all(part.isidentifier() for part in script.split("."))
    return is_dotted_name and not script.endswith(".py") and not os.path.isfile(script)


def file_of(script: str, python_path: str = "") -> str:
    """The file that runs. Nothing is imported to find it.

    Args:
        script: A path, which is returned as it is, or a module's name.
        python_path: The PYTHONPATH that the ranks will have, where that is not this process's.

    Returns:
        For a module that this machine does not have, its name, which is the path of no file.
    """
    if not is_module(script):
        return script
    package, *inner_names = script.split(".")
    first_folders = [os.path.abspath(folder) for folder in (".", *python_path.split(os.pathsep))]
    spec = _top_level_spec(package, first_folders)
    for name in inner_names:
        spec = _spec_inside(spec, name)
    if spec and spec.submodule_search_locations:
        spec = _spec_inside(spec, "__main__")
    if spec and spec.origin and spec.has_location:
        return spec.origin
    return script


def existing_file_of(script: str, python_path: str = "") -> str:
    """As `file_of`, but raises a Failure if there is no such file."""
    path = file_of(script, python_path)
    if os.path.isfile(path):
        return path
    if is_module(script):
        message = "There is no such file, and no such module in the working directory or among those installed."
        raise Failure(Finding("path-missing", message, "correct `script`, or install its package.", file=script))
    raise Failure(Finding("path-missing", "The script does not exist.", "correct `script`.", file=script))


def _top_level_spec(name: str, first_folders: list[str]) -> ModuleSpec | None:
    local = PathFinder.find_spec(name, first_folders)
    if local and local.origin:
        return local
    # A folder without __init__.py counts only if no installed package has its name.
    try:
        installed = importlib.util.find_spec(name)
    except ValueError:  # __main__
        return None
    if installed and installed.origin:
        return installed
    return PathFinder.find_spec(name, [*first_folders, *sys.path])


def _spec_inside(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    if package is None or not package.submodule_search_locations:
        return None
    return PathFinder.find_spec(name, list(package.submodule_search_locations))


def run_as_main(script: str, argv: list[str]) -> None:
    """Runs the script in this process, as `python PATH *argv` or `python -m NAME *argv` would."""
    sys.argv = [script, *argv]
    if is_module(script):
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(script, run_name="__main__")
