"""A simulated CUDA device, so that a machine without a GPU can take every CUDA branch. It is not a GPU.

It adds a "cuda" device and an "nccl" backend to torch's CPU build. The memory is the host's and the kernels are the
CPU's, but the rules are CUDA's. simulated/csrc/ has memory, streams and dispatch, and simulated/simulated_cuda/ has
`torch.cuda`, NCCL and the CUDA-only kernels. docs/tested.md says what a test on it proves.
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tests.support.gpus import fake_driver

NAME = "Simulated CUDA device"
MEMORY_BYTES = 80 << 30

_SITE = Path(__file__).with_name("simulated")
_SOURCES = _SITE / "csrc"
_BUILDS = Path(__file__).parents[2] / "build/simulated-cuda"
_COMPILER_FLAGS = ("-std=c++20", "-O1", "-Wall", "-fPIC", "-shared")
_FAULT_KINDS = ("race", "early-free", "host-tensor", "init-before-fork")
_FORK_SERVER = "-m mnlaunch.runtime.fork_server"
_RANK = "-m mnlaunch.training.rank"


class CannotSimulate(Exception):
    """The device cannot be built here. The message says what to install."""


@dataclass(frozen=True)
class Fault:
    """Something that a GPU would punish, perhaps only now and then."""

    kind: str
    text: str
    rank: str | None
    stack: str

    def __str__(self):
        where = f" on rank {self.rank}" if self.rank else ""
        return f"{self.kind}{where}: {self.text}\n{self.stack}"


class SimulatedDevices:
    """A machine's simulated devices, for the processes that are started with `environment()`.

    Args:
        log: An empty folder, for what the processes' devices report.
        count: How many devices the machine has.
    """

    def __init__(self, log, count=2):
        self.uuids = tuple(f"GPU-51000000-{index:04}" for index in range(count))
        self._library = build()
        self._log = Path(log)
        self._reported = {}  # for each log file, how many faults `new_faults` has returned

    def environment(self):
        devices = [{"uuid": uuid, "name": NAME, "total": MEMORY_BYTES} for uuid in self.uuids]
        driver = fake_driver(gpus=devices)
        paths = [str(_SITE), driver["PYTHONPATH"], os.environ.get("PYTHONPATH")]
        return driver | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "SIMULATED_CUDA_LIBRARY": str(self._library),
            "SIMULATED_CUDA_LOG": str(self._log),
        }

    def new_faults(self):
        """The faults of all processes since the last call."""
        new = []
        for file in sorted(self._log.glob("*.jsonl")):
            faults = _faults_of_process([json.loads(line) for line in file.read_text().splitlines()])
            new += faults[self._reported.get(file, 0) :]
            self._reported[file] = len(faults)
        return new


def summary(faults, most=3):
    """The first faults in full. One mistake usually repeats on every rank and in every step."""
    distinct = list({(fault.kind, fault.stack): fault for fault in faults}.values())
    shown = "\n".join(map(str, distinct[:most]))
    return f"The simulated device saw {len(faults)} faults, in {len(distinct)} places:\n{shown}"


def _faults_of_process(events):
    """The device's own faults, and those of a warm start, from which a real run recovers without an error."""
    faults = []
    is_fork_server = False  # its forks have no "start" event
    for event in events:
        kind = event["kind"]
        if kind in _FAULT_KINDS:
            faults.append(Fault(**event))
        elif kind == "init" and is_fork_server:
            faults.append(Fault(**event | {"kind": "init-before-fork", "text": "the fork server initialised CUDA"}))
        elif kind == "start" and is_fork_server:
            faults.append(Fault(**event | {"kind": "cold-start", "text": "the fork server gave up on an import"}))
        elif kind == "start" and _RANK in event["text"]:
            faults.append(Fault(**event | {"kind": "cold-start", "text": "a rank is a new interpreter, not a fork"}))
        elif kind == "start":
            is_fork_server = _FORK_SERVER in event["text"]
    return faults


def build():
    """Returns the device's library for this interpreter's torch. It is compiled once for each source and torch."""
    installed = metadata.distribution("torch")
    version = installed.version
    torch = Path(installed.locate_file("torch"))
    if any((torch / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        raise CannotSimulate(
            f"The simulated device needs a CPU build of torch, and torch {version} has GPU support of its own. "
            "Install torch's CPU build in a separate environment."
        )

    sources = [file.read_bytes() for file in sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(repr((sources, _COMPILER_FLAGS, torch)).encode()).hexdigest()[:12]
    library = _BUILDS / f"torch-{version}-{digest}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with open(_BUILDS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(torch, version, library)
    return library


def _compile(torch, version, library):
    if not shutil.which("g++"):
        raise CannotSimulate(
            "The simulated device is compiled with g++, which is not on PATH. Install g++ 10 or later."
        )
    draft = library.with_suffix(".draft")
    command = ["g++", *_COMPILER_FLAGS, _SOURCES / "device.cpp", "-o", draft]
    command += ["-isystem", torch / "include", "-isystem", torch / "include/torch/csrc/api/include"]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if result.returncode:
        raise CannotSimulate(
            f"The simulated device does not compile against torch {version}. It uses torch's internals, "
            f"and is written for the release in constraints.txt.\n{result.stderr[:4000]}"
        )
    draft.rename(library)
