"""What can be checked of the Dockerfile without a container engine."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[3]
DOCKERFILE = ROOT / "Dockerfile"


def instructions():
    return DOCKERFILE.read_text().replace("\\\n", "").splitlines()


def test_it_copies_files_that_exist():
    sources = [source for line in instructions() if line.startswith("COPY") for source in line.split()[1:-1]]
    assert "pyproject.toml" in sources and all((ROOT / source).exists() for source in sources)


def test_pip_is_held_to_the_torch_that_is_there(tmp_path):
    (install,) = [line for line in instructions() if "pip install" in line]
    steps = re.search(r"&& (grep .*)&& PIP_.* -c (\S+)", install)
    pins = (ROOT / "constraints.txt").read_text()
    (tmp_path / "constraints.txt").write_text(re.sub(r"(?m)^torch==.*", "torch==1.0", pins))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", steps[1]], cwd=tmp_path, env={"PATH": path}, check=True, timeout=60)
    written = (tmp_path / steps[2]).read_text().splitlines()
    assert [pin for pin in written if pin.startswith("torch==")] == [f"torch=={version('torch')}"]
    assert any(pin.startswith("deepspeed==") for pin in written)
    assert not any(pin.startswith("pyyaml") for pin in written), "pip cannot replace Debian's"
    assert "bitsandbytes" in install.split() and any(pin.startswith("bitsandbytes==") for pin in written)
