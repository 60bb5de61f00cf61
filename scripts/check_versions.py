"""`make test-versions`: runs a parity set from an installed wheel, beside the oldest and the newest libraries.

Beside the newest torch, which is a CUDA build, it also compiles the fused kernels for an H100: see compile_kernels.py.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from mnlaunch.compat.versions import TESTED

ROOT = Path(__file__).parents[1]

# One `mnlaunch run` on two hosts, which takes in preflight and supervision, the check of every patch's target,
# and LoRA, whose gradients are summed in hooks.
SHORT = [
    "tests/training/test_commands.py::test_tp2_dp2_zero3_matches_one_process",
    "tests/compat/test_startup.py",
    "tests/compat/test_autograd.py",
    "tests/training/test_families.py::test_lora[dora]",
]
FULL = [
    *SHORT,
    "tests/training/test_flags.py",
    "tests/training/test_option_ledger.py",
    "tests/training/test_layouts.py",
    "tests/training/test_families.py",
    "tests/training/test_resume.py",
    "tests/training/test_guard.py",
    "tests/training/engines/test_once_a_step.py",
    "tests/training/test_user_scripts.py",
    # These show that the helper libraries' lower bounds are true.
    "tests/compat/test_login_node.py",
    "tests/job",
    "tests/check",
    "tests/data",
    *("-m", "not sweep"),
    "--ignore=tests/check/test_check_upstream.py",  # it describes the pinned releases
]


@dataclass(frozen=True)
class Stack:
    """The versions in one test environment.

    Attributes:
        python: A minor release, such as "3.11".
        torch: A minor release, such as "2.8".
        lowest: Whether every other library is at its lower bound, and not as in constraints.txt.
    """

    python: str
    torch: str
    lowest: bool


STACKS = {
    "oldest": Stack("3.11", TESTED["torch"].oldest, lowest=True),
    "newest": Stack("3.13", TESTED["torch"].newest, lowest=False),
}


def uv(*arguments: object) -> str:
    """Runs uv and returns its output. It takes a Python from PATH or pyenv, and downloads one if neither has it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    path = os.pathsep.join([*map(str, pyenv.glob("versions/3.*/bin")), os.environ["PATH"]])
    command = [find_uv_bin(), "--system-certs", "--no-progress", *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"uv {' '.join(map(str, arguments))} failed:\n{done.stderr}")
    return done.stdout


def build_wheel(work: Path) -> Path:
    """Builds mnlaunch's wheel from a copy, since setuptools would also pack what an earlier build left in build/."""
    source = work / "source"
    shutil.copytree(ROOT / "mnlaunch", source / "mnlaunch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", work, source)
    return next(work.glob("*.whl"))


def install(stack: Stack, venv: Path, wheel: Path) -> str:
    """Installs the stack and the wheel into a venv, which may exist. Returns a line with the versions it has."""
    if not venv.exists():
        uv("venv", "--python", stack.python, venv)
    into = ("pip", "install", "--python", venv)
    uv(*into, f"torch=={stack.torch}.*")
    torch_before = _versions(venv)["torch"]
    if stack.lowest:
        uv(*into, "--resolution=lowest-direct", "-r", ROOT / "pyproject.toml", "--extra=test")
    else:
        pins = (ROOT / "constraints.txt").read_text().splitlines()
        constraints = venv / "constraints.txt"
        constraints.write_text("\n".join(pin for pin in pins if not pin.startswith("torch==")))
        uv(*into, "-c", constraints, "-r", ROOT / "pyproject.toml", "--extra=test")
    uv(*into, "--reinstall-package=mnlaunch", wheel)
    # Once, here, since otherwise every rank would compile these modules for itself.
    imports = "import accelerate.commands.launch, deepspeed, mnlaunch.training.sft"
    subprocess.run([venv / "bin/python", "-c", imports], cwd=venv, env=_environment(venv), check=True, timeout=900)
    versions = _versions(venv)
    if versions["torch"] != torch_before:
        sys.exit(f"Installing mnlaunch replaced torch {torch_before} with {versions['torch']}.")
    return ", ".join([f"Python {stack.python}", *(f"{library} {versions[library]}" for library in TESTED)])


def _versions(venv: Path) -> dict[str, str]:
    lines = uv("pip", "list", "--python", venv, "--format=freeze").splitlines()
    return dict(line.split("==") for line in lines)


def _environment(venv: Path) -> dict[str, str]:
    env = dict(os.environ)
    env.pop("PYTHONPATH", None)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env["PATH"] = os.pathsep.join([str(venv / "bin"), env["PATH"]])
    return env


def copy_checkout(folder: Path) -> None:
    """Copies what the tests need, but not the package, so that only the wheel can be imported there."""
    folder.mkdir()
    for name in ("tests", "sft", "accelerate_configs", "ds_configs", "slurm", "docs", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "requirements-login.txt"):
        shutil.copy(ROOT / name, folder)


def passes(venv: Path, folder: Path, module: str, *arguments: str) -> bool:
    """Whether `python -m MODULE` succeeds in this venv and folder."""
    command = [venv / "bin/python", "-m", module, *arguments]
    return subprocess.run(command, cwd=folder, env=_environment(venv), timeout=7200).returncode == 0


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one run on two hosts, LoRA, and the start-up check")
    parser.add_argument("--only", choices=STACKS, help="one of the two stacks")
    parser.add_argument("--install-only", action="store_true", help="make the environments, and test nothing")
    parser.add_argument("--venvs", type=Path, default=ROOT / "build/venvs", help="where the environments are kept")
    parser.add_argument("pytest", nargs="*", help="after --: pytest's arguments, in place of the parity set")
    return parser.parse_args()


def main() -> None:
    options = parse()
    names = [options.only] if options.only else list(STACKS)
    selection = options.pytest or (SHORT if options.short else FULL)
    venvs = options.venvs.absolute()
    began = time.monotonic()
    failed = []
    # One thread: the second stack is installed while the first is tested.
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(1) as installer:
        wheel = build_wheel(Path(work))
        installs = {name: installer.submit(install, STACKS[name], venvs / name, wheel) for name in names}
        for name, installed in installs.items():
            print(f"== {name}: {installed.result()} (after {time.monotonic() - began:.0f} s)", flush=True)
            if options.install_only:
                continue
            checkout = Path(work, name)
            copy_checkout(checkout)
            if name == "newest" and not passes(venvs / name, checkout, "scripts.compile_kernels"):
                failed.append("compiling the kernels for sm_90")
            if not passes(venvs / name, checkout, "pytest", "-q", *selection):
                failed.append(f"the tests on the {name} stack")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
