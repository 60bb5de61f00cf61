"""Packs the libraries that `make test-gpu` and `make bench-gpu` need on a machine with no network.

`pack` runs where there is a network, and fills wheels/. `unpack` runs on that machine: it installs the wheels into
wheels/site-packages, and checks the packages that the machine must bring itself (assumed-packages.txt).
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "wheels"
UNPACKED = WHEELS / "site-packages"  # dill, which datasets hashes with, knows an installed library by this name
PYTHON_FILE = WHEELS / "python-version"
ASSUMED_FILE = Path(__file__).with_name("assumed-packages.txt")
MIB = 1 << 20
LIMIT_MIB = 55


def pack(python: str, limit_mib: float) -> None:
    """Replaces wheels/ with the tested releases for this version of Python. Exits if they are over the limit."""
    from scripts.check_versions import uv  # the machine that unpacks has no uv

    with tempfile.TemporaryDirectory() as scratch:
        venv = Path(scratch, "venv")
        packed = Path(scratch, "wheels")
        requirements = Path(scratch, "requirements.txt")
        uv("venv", "--seed", "--python", python, venv)
        wanted = [ROOT / "pyproject.toml", "--extra=test", "--extra=bench-gpu", "-c", ROOT / "constraints.txt"]
        requirements.write_text(uv("pip", "compile", *wanted, "--excludes", ASSUMED_FILE, "--python", venv))
        # DeepSpeed publishes only its source, so `pip download` would not do.
        pip_wheel = [venv / "bin/python", "-m", "pip", "wheel", "-q", "--no-deps", "-r", requirements, "-w", packed]
        subprocess.run(pip_wheel, check=True, timeout=1800)
        check_size(packed, limit_mib)
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.move(packed, WHEELS)
    PYTHON_FILE.write_text(python)
    print(f"Copy the checkout with wheels/. The machine needs Python {python}, pip, and {', '.join(assumed_names())}.")


def check_size(folder: Path, limit_mib: float) -> None:
    """Prints the size of the wheels in a folder. Over the limit, it exits and names the largest."""
    sizes = {wheel.name: wheel.stat().st_size / MIB for wheel in folder.glob("*.whl")}
    summary = f"{len(sizes)} wheels take {sum(sizes.values()):.1f} MiB, of at most {limit_mib:g}."
    if sum(sizes.values()) <= limit_mib:
        print(summary)
        return
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    lines = [f"  {sizes[name]:5.1f} MiB  {name}" for name in largest]
    advice = f"If GPU images have one of them, add it to scripts/{ASSUMED_FILE.name}."
    sys.exit("\n".join([f"{summary} The largest:", *lines, advice]))


def assumed_names() -> list[str]:
    """The packages that are not packed."""
    return [line for line in ASSUMED_FILE.read_text().splitlines() if line and not line.startswith("#")]


def unpack() -> None:
    """Installs the wheels unless that is done, and exits if this Python cannot run them."""
    packed_for = PYTHON_FILE.read_text()
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if packed_for != running:
        sys.exit(
            f"wheels/ is for Python {packed_for}, and {sys.executable} is {running}. "
            f"Pass PYTHON=python{packed_for}, or pack again with `make wheels ARGS=--python={running}`."
        )
    if not UNPACKED.exists():
        partial = WHEELS / "partial"  # so that an interrupted install is not taken for a complete one
        shutil.rmtree(partial, ignore_errors=True)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", partial, *WHEELS.glob("*.whl")], check=True, timeout=900)
        partial.rename(UNPACKED)
    sys.path.insert(0, str(UNPACKED))
    problems = unmet_requirements(packed_requirements(), assumed_names())
    if problems:
        heading = f"wheels/ leaves out the packages in scripts/{ASSUMED_FILE.name}. For {sys.executable}:"
        sys.exit("\n  ".join([heading, *problems]) + "\nInstall or upgrade them, or pass another PYTHON.")


def packed_requirements() -> dict[str, list[str]]:
    """The requirements of mnlaunch and of each unpacked library, by that library's name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = {"mnlaunch": project["dependencies"]}
    for library in metadata.distributions(path=[str(UNPACKED)]):
        requirements[library.name] = library.requires or []
    return requirements


def unmet_requirements(requirements: dict[str, list[str]], names: list[str]) -> list[str]:
    """One sentence for each package in `names` that is missing here, or whose version a library refuses."""
    from packaging.requirements import Requirement  # from the unpacked wheels

    problems: dict[str, str] = {}
    for library, lines in requirements.items():
        for needed in map(Requirement, lines):
            applies = needed.marker is None or needed.marker.evaluate({"extra": ""})
            if needed.name not in names or not applies:
                continue
            need = f"{library} needs {needed.name}{needed.specifier}"
            try:
                version = metadata.version(needed.name)
            except metadata.PackageNotFoundError:
                problems.setdefault(needed.name, f"{needed.name} is missing, and {need}.")
                continue
            if not needed.specifier.contains(version, prereleases=True):
                problems.setdefault(needed.name, f"{needed.name} is {version}, and {need}.")
    return list(problems.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["pack", "unpack"])
    parser.add_argument("--python", default="3.12", metavar="3.N", help="that machine's version of Python")
    parser.add_argument("--limit", type=float, default=LIMIT_MIB, metavar="MIB", help="the most that may be packed")
    options = parser.parse_args()
    if options.action == "pack":
        pack(options.python, options.limit)
    else:
        unpack()


if __name__ == "__main__":
    main()
