"""Sets the memory that `plan --measure` reports beside that of rank 0 in a real run on four CPU ranks."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.contenders import MNLAUNCH
from benchmarks.inputs import local_model, write_rows
from mnlaunch.measure.meter import resident_peak
from mnlaunch.runtime.processes import wait_until

LAYOUTS = {"tp2-zero3": {"tp": 2, "zero_stage": 3}, "zero2": {"tp": 1, "zero_stage": 2}}
STEPS = 4  # as many as `--measure` takes
LIMIT = 900


@dataclass(frozen=True)
class Peaks:
    """Rank 0's peak bytes: in a real run, by `plan --measure`, and by `plan`'s arithmetic."""

    real: int
    measured: int
    estimated: int


def rank_0(run):
    processes = psutil.Process(run.pid).children(recursive=True)
    return next(process for process in processes if process.name() == "rank-0")


def real_peak(job, metrics):
    """Rank 0's resident peak from the second step on, watched from outside. `--measure` leaves out the loading too."""

    def await_steps(count):
        def is_done():
            return metrics.exists() and len(metrics.read_text().splitlines()) >= count

        wait_until(lambda: is_done() or run.poll() is not None, LIMIT)
        assert is_done(), "the run ended early"

    run = subprocess.Popen([*MNLAUNCH, "run", job, "--local"])
    try:
        await_steps(1)
        pid = rank_0(run).pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
        await_steps(STEPS)
        return resident_peak(pid)
    finally:
        run.kill()  # its reaper ends the ranks
        run.wait(LIMIT)


def compare(model, parallel, tokens, folder):
    """Measures one layout, and then trains it. Returns its `Peaks`."""
    write_rows(folder / "data", model, [tokens] * 8 * STEPS)
    train = {
        "model_name_or_path": model,
        "dataset_name": str(folder / "data"),
        "output_dir": str(folder / "out"),
        "max_length": tokens,
        "max_steps": 2 * STEPS,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    cluster = {"nodes": 1, "procs_per_node": 4, "device": "cpu"}
    job = folder / "job.json"
    sections = {"cluster": cluster, "parallel": parallel, "precision": "fp32", "batch": {"micro": 1}, "train": train}
    job.write_text(json.dumps(sections))
    plan = subprocess.run([*MNLAUNCH, "plan", job, "--measure", "--json"], stdout=subprocess.PIPE, timeout=LIMIT)
    report = json.loads(plan.stdout)
    assert report["measured"], report["findings"]
    real = real_peak(job, folder / "out/metrics.jsonl")
    return Peaks(real, report["measured"]["peak_bytes"], report["measured"]["estimated_bytes"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    model = local_model(options.model)
    lines = ["| Layout | Real run, MB | `--measure` | Estimate |", "|---|---|---|---|"]
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            peaks = compare(model, LAYOUTS[name], options.tokens, Path(scratch))
        cells = [f"{size / 1e6:.0f} ({size / peaks.real - 1:+.1%})" for size in (peaks.measured, peaks.estimated)]
        lines.append(f"| {name} | {peaks.real / 1e6:.0f} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
