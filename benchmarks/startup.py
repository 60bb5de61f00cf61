"""Times the commands that should take under half a second. From the repository's root: python -m benchmarks.startup"""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mnlaunch

COMMANDS = ("--help", "init --force", "generate job.yaml")


def seconds(arguments, folder):
    """The wall time of one `mnlaunch` command."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mnlaunch", *arguments.split()], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    compileall.compile_dir(Path(mnlaunch.__file__).parent, quiet=1)  # as pip does on installing
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for arguments in COMMANDS:
            times = [seconds(arguments, folder) for _ in range(repeats)]
            print(f"| `mnlaunch {arguments}` | {statistics.median(times):.2f} ({min(times):.2f}-{max(times):.2f}) |")


if __name__ == "__main__":
    main()
