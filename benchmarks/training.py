"""Trains each case with each of its contenders in turn, round after round, and watches every run from outside.

Here, as root, it makes two namespace hosts. On a cluster, start it once a node, from a shared folder:
    srun python -m benchmarks.training --cluster --model FOLDER --precision bf16 --batch 128 --cases sft
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from benchmarks import inputs
from benchmarks.contenders import CONTENDERS
from mnlaunch.cluster.placement import place
from mnlaunch.job.load import job_from
from tests.support.hosts import Network, Process

LIMIT = 1800  # seconds for one run
SAME_LOSS = {"fp32": 1e-3, "bf16": 5e-2}
COLUMNS = {
    "tokens_per_s": "Tokens/s",
    "mb_sent": "MB sent per host per step",
    "peak_gb": "Peak GB per rank",
    "first_step_s": "Seconds to the end of step 1",
}
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    """One job, and who trains it.

    Attributes:
        contenders: Keys of `CONTENDERS`.
        procs_per_node: On namespace hosts. A cluster's nodes use all their devices.
        train: Options that it adds to the job's `train`.
    """

    contenders: list[str]
    procs_per_node: int = 1
    method: str = "sft"
    has_equal_rows: bool = False
    train: dict = field(default_factory=dict)


STOCK_OPTIONS = ["stock-zero3-rebalance", "stock-fsdp2-rebalance", "stock-fsdp2-padding-free"]
STOCK_TP = ["stock-tp2", "stock-tp2-padding-free"]  # `batch_rebalance` would give TP peers different rows
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.0}
CASES = {
    "sft": Case(["mnlaunch", "mnlaunch-fsdp2", "stock-zero3", *STOCK_OPTIONS]),
    "sft-4-ranks": Case(["mnlaunch-tp2", "mnlaunch", "stock-zero3", "stock-fsdp2-rebalance", *STOCK_TP], 2),
    # Under transformers' FSDP2, each replica would train an adapter of its own.
    "lora": Case(["mnlaunch", "stock-zero3", "stock-zero3-rebalance"], train=LORA),
    # TRL's DPO has neither `padding_free` nor the lengths that `batch_rebalance` needs. Small batches pad the least.
    "dpo": Case(["mnlaunch", "stock-zero3", "stock-zero3-micro2", "stock-fsdp2-micro1"], method="dpo"),
    "equal-rows": Case(["mnlaunch", "stock-zero3", "stock-fsdp2"], has_equal_rows=True),
}


def bytes_sent(pid, device):
    """What the host of this process has sent so far, over its interfaces and, with GPUs, over RDMA."""
    total = 0
    for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]:
        interface, counters = line.split(":")
        if interface.strip() != "lo":
            total += int(counters.split()[8])
    if device == "cuda":
        for counter in Path("/sys/class/infiniband").glob("*/ports/*/counters/port_xmit_data"):
            total += 4 * int(counter.read_text())  # it counts 4-byte words
    return total


def peak_memory(nodes, device):
    """The largest rank's bytes: its resident high-water mark, or on GPUs what torch's allocator has taken by now."""
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        mebibytes = subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split()
        return max(map(int, mebibytes)) << 20
    peak = 0
    for node in nodes:
        with contextlib.suppress(psutil.Error, OSError, IndexError):  # a process may end meanwhile
            root = psutil.Process(node.popen.pid)
            for process in (root, *root.children(recursive=True)):
                status = Path(f"/proc/{process.pid}/status").read_text()
                kibibytes = int(status.split("VmHWM:")[1].split()[0])
                peak = max(peak, kibibytes << 10)
    return peak


@dataclass(frozen=True)
class StepEnd:
    """The clock and node 0's traffic counter when a step's line appeared."""

    time: float
    bytes_sent: int


def watch(nodes, metrics, options, device):
    """Follows a run to its last step, and returns its figures. The first step is warm-up."""
    began = time.monotonic()
    ends = []
    memory = 0
    while len(ends) < options.steps:
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        if len(lines) > len(ends):
            now = StepEnd(time.monotonic(), bytes_sent(nodes[0].popen.pid, device))
            ends.extend(now for _ in lines[len(ends) :])
            memory = max(memory, peak_memory(nodes, device))
        elif nodes[0].popen.poll() is not None or time.monotonic() > began + LIMIT:
            sys.exit(f"The run ended early:\n{nodes[0].so_far().output[-4000:]}")
        time.sleep(POLL_SECONDS)
    steps = [json.loads(line) for line in lines]
    return {
        "tokens": steps[-1]["num_tokens"] - steps[0]["num_tokens"],
        "seconds": ends[-1].time - ends[0].time,
        "mb_sent": (ends[-1].bytes_sent - ends[0].bytes_sent) / (options.steps - 1) / 1e6,
        "peak_gb": memory / 1e9,
        "first_step_s": ends[0].time - began,
        "losses": [step["loss"] for step in steps],
    }


@contextlib.contextmanager
def hosts(options, procs_per_node):
    """Yields the job's cluster section, and for each node to start here, by its rank, a function that starts it."""
    if options.cluster:
        here = place(job_from({}, trains=False), options.node_rank, os.environ)
        size = {"nodes": here.layout.nodes, "procs_per_node": here.layout.procs_per_node, "device": here.device}
        yield {**size, "master_addr": here.master_addr}, {here.node_rank: Process}
        return
    with Network(2) as network:
        if options.link:
            for host in network.hosts:
                host.run(*f"tc qdisc add dev eth0 root tbf rate {options.link} burst 2mb latency 50ms".split())
        env = {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        cluster = {"nodes": 2, "procs_per_node": procs_per_node, "device": "cpu", "master_addr": network[0].address}
        yield cluster, {rank: partial(host.start, env=env) for rank, host in enumerate(network)}


def run_once(options, case_name, contender, number):
    """Trains with one contender. Returns what `watch` saw, or None on a cluster's other nodes."""
    case = CASES[case_name]
    folder = options.out / f"{number}-{case_name}-{contender}"
    folder.mkdir(parents=True, exist_ok=options.cluster)
    train = {
        "model_name_or_path": options.model,
        "dataset_name": str(options.out / case_name),
        "output_dir": str(folder),
        "max_steps": options.steps,
        "max_length": 8 * options.tokens,  # which cuts no row
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "activation_checkpointing": not options.no_checkpointing,
        "logging_steps": 1,
        "save_strategy": "no",
        **case.train,
    }
    with hosts(options, case.procs_per_node) as (cluster, starters):
        job = {
            "method": case.method,
            "cluster": {**cluster, "master_port": 29600 + number},
            "precision": options.precision,
            "batch": {"global": options.batch},
            "train": train,
        }
        command_of = CONTENDERS[contender](job, options.link)
        nodes = [start(command_of(rank)) for rank, start in starters.items()]
        result = None
        if 0 in starters:
            result = watch(nodes, folder / "metrics.jsonl", options, cluster["device"])
        if options.cluster:  # namespace hosts are simply taken down
            for node in nodes:
                node.wait(LIMIT)
    return result


def write_rows(options, case_name):
    case = CASES[case_name]
    count = options.steps * options.batch
    lengths = inputs.real_lengths(count, options.seed, options.tokens)
    if case.has_equal_rows:
        lengths = [options.tokens] * count
    inputs.write_rows(options.out / case_name, options.model, lengths, case.method)


def cell(values, digits):
    """The median, with the range if there is one."""
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    if low == high:
        return middle
    return f"{middle} ({low}-{high})"


def table(results):
    """Yields the lines of a Markdown table. `results` has a list of runs for each case and contender."""
    yield f"| Case | Contender | {' | '.join(COLUMNS.values())} |"
    yield "|---|---|---|---|---|---|"
    for case_name, contenders in results.items():
        # All have the same rows, but under transformers' TP each rank of a group counts them.
        tokens = min(run["tokens"] for runs in contenders.values() for run in runs)
        for name, runs in contenders.items():
            runs = [run | {"tokens_per_s": tokens / run["seconds"]} for run in runs]
            cells = [cell([run[column] for run in runs], 2 if column == "peak_gb" else 0) for column in COLUMNS]
            yield f"| {case_name} | {name} | {' | '.join(cells)} |"


def largest_gap_in_losses(results):
    gaps = []
    for contenders in results.values():
        losses = [run["losses"] for runs in contenders.values() for run in runs]
        gaps += [max(step) - min(step) for step in zip(*losses, strict=True)]
    return max(gaps)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="contenders, in place of each case's own")
    parser.add_argument("--model", help="a folder, or a name on the hub; by default a Llama of 14M random parameters")
    parser.add_argument("--precision", choices=SAME_LOSS, default="fp32")
    parser.add_argument("--tokens", type=int, default=inputs.MEAN_LENGTH, help="in a row, on average")
    parser.add_argument("--seed", type=int, default=0, help="of the rows' lengths")
    parser.add_argument("--batch", type=int, default=16, help="rows in a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-checkpointing", action="store_true", help="of activations, for all")
    parser.add_argument("--link", help="limits the rate between the hosts, as tc spells it: 1gbit")
    parser.add_argument("--cluster", action="store_true", help="this is one node of a real cluster")
    parser.add_argument("--node-rank", type=int, help="with --cluster, where the launcher does not tell it")
    parser.add_argument("--out", type=Path, default=f"runs/bench-{os.environ.get('SLURM_JOB_ID') or int(time.time())}")
    options = parser.parse_args()
    if options.cluster and not options.model:
        parser.error("--cluster needs --model.")
    options.out = options.out.absolute()
    return options


def main():
    options = parse()
    if options.model:
        options.model = inputs.with_even_heads(inputs.local_model(options.model), options.out / "model")
    else:
        options.model = inputs.write_small_llama(options.out / "model")
    runs = []
    for case_name in options.cases:
        write_rows(options, case_name)
        runs += [(case_name, contender) for contender in options.only or CASES[case_name].contenders]

    results = {}
    for number, (case_name, contender) in enumerate(runs * options.rounds):
        result = run_once(options, case_name, contender, number)
        if result:
            print(case_name, contender, result, file=sys.stderr)
            results.setdefault(case_name, {}).setdefault(contender, []).append(result)
            (options.out / "results.json").write_text(json.dumps(results))
    if not results:
        return
    print("\n".join(table(results)))
    gap = largest_gap_in_losses(results)
    print(f"\nThe losses of any step differ by at most {gap:.1e}.")
    if gap > SAME_LOSS[options.precision]:
        sys.exit("The contenders did not train the same model.")


if __name__ == "__main__":
    main()
