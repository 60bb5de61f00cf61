"""Which releases of the training libraries are tested, and the findings for others."""

import re
import socket
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec

from mnlaunch.findings import Failure, Finding


@dataclass(frozen=True)
class Tested:
    """A library's tested releases.

    `make test-versions` runs on the `oldest` and `newest` minor releases, and the whole suite on `pinned`.
    """

    oldest: str
    newest: str
    pinned: str


TESTED = {
    "torch": Tested("2.8", "2.16", "2.13.0"),
    "transformers": Tested("5.26", "5.27", "5.27.1"),
    "trl": Tested("1.17", "1.20", "1.20.0"),
    "accelerate": Tested("1.15", "1.16", "1.16.0"),
    "deepspeed": Tested("0.19", "0.20", "0.20.3"),
    "peft": Tested("0.21", "0.22", "0.22.0"),
}
# What a login node's install leaves out.
TRAINING_LIBRARIES = (*TESTED, "datasets", "safetensors", "tokenizers", "numpy", "pyarrow", "pandas", "jinja2")


def installed(library: str) -> str | None:
    """The library's version, without importing it."""
    from importlib import metadata  # slow to import, and --help needs none of it

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def unsupported(library: str, problem: str) -> Finding:
    """The finding for a release that has changed something that mnlaunch relies on."""
    message = f"mnlaunch cannot train safely on {library} {installed(library) or '(not installed)'}: {problem}"
    fix = f"install a release that works, on every node: pip install {library}=={TESTED[library].pinned}"
    return Finding("library-unsupported", message, fix)


def lacks_option(name: str) -> Finding:
    """The finding for an option that the pinned releases have, and the installed ones lack."""
    here = f"trl {installed('trl')} with transformers {installed('transformers')}"
    pins = f"trl=={TESTED['trl'].pinned} transformers=={TESTED['transformers'].pinned}"
    return Finding("library-unsupported", f"{here} has no option {name}.", f"remove it, or pip install {pins}")


def missing(libraries: Iterable[str]) -> Finding:
    message = f"This needs {', '.join(libraries)}, which {sys.executable} does not have."
    fix = "activate the environment that trains, or run `pip install .` in mnlaunch's checkout."
    return Finding("library-missing", message, fix)


def missing_for_a_run(built_in: bool) -> tuple[Finding, ...]:
    """The finding for any libraries that a run needs and this node lacks. A script may need only the launcher's."""
    needed = (*TESTED, "datasets") if built_in else ("torch", "accelerate", "deepspeed")
    absent = [library for library in needed if find_spec(library) is None]
    if not absent:
        return ()
    return (replace(missing(absent), nodes=(socket.gethostname(),)),)


@contextmanager
def explaining_imports() -> Iterator[None]:
    """A training library that is missing, or lacks a name that mnlaunch imports, becomes a finding."""
    try:
        yield
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name in TRAINING_LIBRARIES:
            raise Failure(missing([error.name])) from error
        library = (error.name or "").partition(".")[0]
        *_, (importer, _) = traceback.walk_tb(error.__traceback__)
        if library in TESTED and importer.f_globals.get("__name__", "").startswith("mnlaunch."):
            raise Failure(unsupported(library, f"{error.msg.partition(' (')[0]}.")) from error
        raise


def untested() -> Finding | None:
    """One warning for all the libraries that are outside their tested range."""
    names = []
    for library, tested in TESTED.items():
        version = installed(library)
        if version and not _minor(tested.oldest) <= _minor(version) <= _minor(tested.newest):
            names.append(f"{library} {version} (tested: {tested.oldest} to {tested.newest})")
    if not names:
        return None
    message = f"mnlaunch is not tested on {', '.join(names)}."
    return Finding("library-untested", message, "prove this job on it first: mnlaunch verify JOB", "warning")


def _minor(version: str) -> tuple[int, ...]:
    """The major and minor number. Containers' builds have versions such as 2.9.0a0+145a3a7.nv25.10."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
