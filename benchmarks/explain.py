"""Pipes large logs into `mnlaunch explain`, each with its one real cause on the last line."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

TRACEBACK = (Path(__file__).parents[1] / "tests/explain/logs/recorded/rank-killed.node-0.log").read_text()
CAUSE = b"\n[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n"
BLOCK = 12_000_000  # more than the scan remembers, so repeating it is no help


def training(rng):
    """A healthy run: a progress bar, metrics and one of NCCL's info lines."""
    return (
        f"\r {rng.randrange(100)}%|███▌      | {rng.randrange(9999)}/9999 [01:10<02:20,  1.41it/s]"
        f"{{'loss': '{rng.random():.4}', 'grad_norm': '{rng.random():.4}', 'epoch': '{rng.random():.3}'}}\n"
        f"gpu-{rng.randrange(64)}:41:97 [{rng.randrange(8)}] NCCL INFO AllReduce: opCount {rng.getrandbits(32):x}\n"
    )


def tracebacks(rng):
    """A recorded failure, as any of a thousand ranks would print it."""
    text = TRACEBACK.replace("rank0", f"rank{rng.randrange(4, 1024)}")
    return text.replace("10.77.0.2", f"10.0.0.{rng.randrange(255)}")


def errors(rng):
    """A time-out of NCCL's watchdog."""
    rank = rng.randrange(4, 1024)
    return (
        f"[rank{rank}]:[E321 02:07:08.{rng.randrange(10**9)} ProcessGroupNCCL.cpp:607] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={rng.randrange(9999)}, OpType=ALLREDUCE) ran for 600060 ms\n"
    )


def samples(rng):
    """Printed training text: no two lines are alike, and one in ten holds a word that the scan looks for."""
    words = ["".join(rng.choices("ghijklmnopqrstuvwxyz", k=6)) for _ in range(40)]
    if rng.random() < 0.1:
        words.append("error")
    return f"sample: {' '.join(words)}\n"


def one_line(rng):
    """A piece of a line that never ends."""
    piece = f"{rng.getrandbits(256):x}"
    if rng.random() < 0.001:
        piece += " error "
    return piece


def measure(make, megabytes):
    """Pipes in this much of what `make` returns. Returns the finding's code, and the process's time and memory."""
    rng = random.Random(0)
    block = bytearray()
    while len(block) < BLOCK:
        block += make(rng).encode()
    command = [sys.executable, "-m", "mnlaunch", "explain", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(math.ceil(megabytes * 1e6 / len(block))):
            process.stdin.write(block)
        process.stdin.write(CAUSE)
        process.stdin.close()
        code = json.load(process.stdout)["findings"][0]["code"]
        _, _, usage = os.wait4(process.pid, 0)
    return {
        "log": make.__name__,
        "code": code,
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_megabytes": round(usage.ru_maxrss * 1024 / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = [measure(make, options.megabytes) for make in (training, tracebacks, errors, samples, one_line)]
    if options.json:
        print(json.dumps(rows))
        return
    for row in rows:
        print(f"{row['log']:<12}{row['cpu_seconds']:>6} s{row['peak_megabytes']:>6} MB  {row['code']}")


if __name__ == "__main__":
    main()
