"""Times the commands for a job, in the order in which a user meets them, on a small job and on a large one.

python -m benchmarks.commands    # downloads SmolLM2-135M-Instruct
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import mnlaunch
from benchmarks import inputs

LIMIT = 1800  # seconds for one command
REPEATS = 5


@dataclass(frozen=True)
class Size:
    """A job's inputs. With no model named, it has the training benchmark's small Llama."""

    model: str | None
    rows: int


SIZES = {"small": Size(None, 100), "large": Size("HuggingFaceTB/SmolLM2-135M-Instruct", 50_000)}


@dataclass(frozen=True)
class Command:
    """One line of the table.

    Attributes:
        arguments: What follows `mnlaunch`.
        repeats: Whether it is quick, and the same each time, so that the median of several is taken.
        remark: What tells it from another line with the same arguments.
    """

    arguments: str
    repeats: bool = False
    remark: str = ""


ADAPTER = "--set train.use_peft=true --set train.output_dir=lora"
COMMANDS = [
    Command("--help", repeats=True),
    Command("init new.yaml --force", repeats=True),
    Command("check job.json", repeats=True),
    Command("generate job.json", repeats=True),
    Command("data job.json"),
    Command("data job.json", remark="again"),
    Command("plan job.json", repeats=True),
    Command("submit job.json --dry-run"),
    Command("preflight job.json"),
    Command("verify job.json"),
    Command("run job.json"),
    Command("run job.json --resume --set train.max_steps=3"),
    Command(f"run job.json {ADAPTER}"),
    Command("status out", repeats=True),
    Command("export out --out full"),
    Command("export lora --out merged"),
]


def write_job(size, folder):
    """Writes a job of two steps on two ranks, which saves a checkpoint at its end."""
    model = inputs.local_model(size.model) if size.model else inputs.write_small_llama(folder / "model")
    inputs.write_rows(folder / "rows", model, inputs.real_lengths(size.rows, seed=1))
    job = {
        "cluster": {"nodes": 1, "procs_per_node": 2, "device": "cpu", "master_addr": "127.0.0.1"},
        "precision": "fp32",
        "batch": {"global": 4},
        "train": {"model_name_or_path": model, "dataset_name": "rows", "output_dir": "out", "max_steps": 2},
    }
    (folder / "job.json").write_text(json.dumps(job))


def seconds(arguments, folder):
    """The wall time of one `mnlaunch` command."""
    command = [sys.executable, "-m", "mnlaunch", *arguments.split()]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "caches")}
    began = time.perf_counter()
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=LIMIT, check=False)
    if ended.returncode:
        sys.exit(f"mnlaunch {arguments} failed:\n{ended.stdout}{ended.stderr}")
    return time.perf_counter() - began


def time_commands(size):
    """The seconds of each of `COMMANDS`."""
    column = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(size, folder)
        for command in COMMANDS:
            times = [seconds(command.arguments, folder) for _ in range(REPEATS if command.repeats else 1)]
            column.append(statistics.median(times))
            print(f"{column[-1]:6.1f} {command.arguments}", file=sys.stderr)
    return column


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    sizes = parser.parse_args().sizes
    compileall.compile_dir(Path(mnlaunch.__file__).parent, quiet=1)  # as pip does on installing
    columns = [time_commands(SIZES[name]) for name in sizes]
    print(f"| Seconds | {' | '.join(sizes)} |")
    print("|---" * (len(sizes) + 1) + "|")
    for command, *times in zip(COMMANDS, *columns, strict=True):
        label = f"`{command.arguments}` {command.remark}".strip()
        cells = [f"{taken:.1f}" for taken in times]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
