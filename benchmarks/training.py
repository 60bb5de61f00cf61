"""Trains one job with each contender in turn, round after round, and watches every run from outside.

Here, as root, it makes two namespace hosts. On a cluster, start it once a node, from a shared folder:
    srun python -m benchmarks.training --cluster --precision bf16 --tokens 2048 --batch 32
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks.contenders import CONTENDERS, NOT_OURS
from mnlaunch.cluster.placement import place
from mnlaunch.job.load import job_from
from tests.support.hosts import Network, Process

ROOT = Path(__file__).parents[1]
LIMIT = 1800  # seconds for one run
SAME_LOSS = {"fp32": 1e-3, "bf16": 5e-2}
COLUMNS = {
    "tokens_per_s": "tokens/s",
    "mb_sent": "MB sent per host per step",
    "peak_gb": "peak GB per rank",
    "first_step_s": "seconds to the end of step 1",
}
POLL_SECONDS = 0.02
ON_ONE_LINK = ("one-process", "tp2-zero3-plain")  # a second link would show nothing new for these


def write_rows(folder, rows, tokens):
    """Writes chunks of the licence, each longer than `tokens`, so that every row is cut to exactly that length."""
    words = (ROOT / "LICENSE").read_text().split()
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for row in range(rows):
        start = row * 97
        chunk = itertools.islice(itertools.cycle(words), start, start + tokens)
        lines.append(json.dumps({"text": " ".join(chunk)}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))


def local_model(name):
    """The folder of a model, which is downloaded if `name` is one on the hub."""
    if Path(name).is_dir():
        return name
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def with_even_heads(model, folder):
    """The model's folder, or `folder` with a version of it that transformers' own TP can split in two.

    That TP needs an even number of KV heads, and SmolLM2-135M has three. Read as twice as many heads of half the size,
    the same weights are a worse model, with the same matrix products and the same traffic.
    """
    config = json.loads(Path(model, "config.json").read_text())
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    if kv_heads % 2 == 0:
        return model
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    config.update(num_attention_heads=2 * heads, num_key_value_heads=2 * kv_heads, head_dim=head_dim // 2)
    print(f"For transformers' TP, every contender reads the {heads} heads as {2 * heads}.", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for file in Path(model).iterdir():
        with contextlib.suppress(FileExistsError):  # the config, or another node has made the link
            (folder / file.name).symlink_to(file.resolve())
    return str(folder)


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
    """Follows a run to its last step, and returns its values for each column. The first step is warm-up."""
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
    step_seconds = [max(end.time - previous.time, POLL_SECONDS) for previous, end in itertools.pairwise(ends)]
    return {
        "tokens_per_s": [options.batch * options.tokens / seconds for seconds in step_seconds],
        "mb_sent": [(ends[-1].bytes_sent - ends[0].bytes_sent) / (options.steps - 1) / 1e6],
        "peak_gb": [memory / 1e9],
        "first_step_s": [ends[0].time - began],
        "losses": [json.loads(line)["loss"] for line in lines],
    }


@contextlib.contextmanager
def hosts(options, link):
    """Yields the job's cluster section, and for each node to start here, by its rank, a function that starts it."""
    if options.cluster:
        here = place(job_from({}, trains=False), options.node_rank, os.environ)
        size = {"nodes": here.layout.nodes, "procs_per_node": here.layout.procs_per_node, "device": here.device}
        yield {**size, "master_addr": here.master_addr}, {here.node_rank: Process}
        return
    with Network(2) as network:
        if link:
            for host in network.hosts:
                host.run(*f"tc qdisc add dev eth0 root tbf rate {link} burst 2mb latency 50ms".split())
        env = {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        cluster = {"nodes": 2, "procs_per_node": 2, "device": "cpu", "master_addr": network[0].address}
        yield cluster, {rank: partial(host.start, env=env) for rank, host in enumerate(network)}


def run_once(options, name, link, number):
    """Trains with one contender. Returns what `watch` saw, or None on a cluster's other nodes."""
    folder = options.out.absolute() / f"{number}-{name}"
    folder.mkdir(parents=True, exist_ok=options.cluster)
    train = {
        "model_name_or_path": options.model,
        "dataset_name": str(options.out.absolute() / "data"),
        "output_dir": str(folder),
        "max_steps": options.steps,
        "max_length": options.tokens,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": options.checkpointing,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    with hosts(options, link) as (cluster, starters):
        job = {
            "cluster": {**cluster, "master_port": 29600 + number},
            "precision": options.precision,
            "batch": {"global": options.batch, "micro": options.micro},
            "train": train,
        }
        command_of = CONTENDERS[name](job, link)
        nodes = [start(command_of(rank)) for rank, start in starters.items()]
        result = None
        if 0 in starters:
            result = watch(nodes, folder / "metrics.jsonl", options, cluster["device"])
        if options.cluster:  # namespace hosts are simply taken down
            for node in nodes:
                node.wait(LIMIT)
    return result


def values_of(runs, column):
    return list(itertools.chain.from_iterable(run[column] for run in runs))


def cell(values, digits):
    """The median, with the range if there is one."""
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    if low == high:
        return middle
    return f"{middle} ({low}-{high})"


def table(results):
    """Yields the lines of a Markdown table. `results` has a list of runs for each link and contender."""
    yield f"| link | contender | {' | '.join(COLUMNS.values())} | last loss |"
    yield "|---|---|---|---|---|---|---|"
    for link, contenders in results.items():
        for name, runs in contenders.items():
            cells = [cell(values_of(runs, column), digits=2 if column == "peak_gb" else 0) for column in COLUMNS]
            yield f"| {link} | {name} | {' | '.join(cells)} | {runs[0]['losses'][-1]:.5f} |"


def plot(results, path):
    """Draws each contender's speed, with a panel for each link."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, squeeze=False)[0]
    for axes, (link, contenders) in zip(panels, results.items(), strict=True):
        for name, runs in contenders.items():
            speeds = values_of(runs, "tokens_per_s")
            middle = statistics.median(speeds)
            colour = "tab:gray" if name in NOT_OURS else "tab:blue"
            axes.barh(name, middle, xerr=[[middle - min(speeds)], [max(speeds) - middle]], color=colour)
        axes.set(title=f"{link} link", xlabel="tokens/s (median, range)")
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=SAME_LOSS, default="fp32")
    parser.add_argument("--tokens", type=int, default=128, help="in each row")
    parser.add_argument("--batch", type=int, default=4, help="rows in a step")
    parser.add_argument("--micro", type=int, help="rows in a micro-batch; by default a step has only one")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--node-rank", type=int, help="with --cluster, where the launcher does not tell it")
    parser.add_argument("--checkpointing", action="store_true", help="activation checkpointing, for all")
    parser.add_argument("--links", nargs="+", default=["unlimited", "1gbit"], help="rates as tc spells them")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--cluster", action="store_true", help="this is one node of a real cluster")
    parser.add_argument("--out", type=Path, default=f"runs/bench-{os.environ.get('SLURM_JOB_ID') or int(time.time())}")
    return parser.parse_args()


def main():
    options = parse()
    options.model = local_model(options.model)
    if "stock-tp2-fsdp2" in options.only:
        options.model = with_even_heads(options.model, options.out.absolute() / "model")
    write_rows(options.out / "data", options.steps * options.batch, options.tokens)
    links = ["unlimited"] if options.cluster else options.links
    results = {}
    losses = []  # of each run
    for number, (_, link, name) in enumerate(itertools.product(range(options.rounds), links, options.only)):
        if link != links[0] and name in ON_ONE_LINK:
            continue
        result = run_once(options, name, None if link == "unlimited" else link, number)
        if result:
            print(link, name, result, file=sys.stderr)
            losses.append(result["losses"])
            results.setdefault(link, {}).setdefault(name, []).append(result)
            (options.out / "results.json").write_text(json.dumps(results))
    if not results:
        return
    print("\n".join(table(results)))
    plot(results, options.out / "speed.png")
    spread = max(max(step) - min(step) for step in zip(*losses, strict=True))
    print(f"\nThe losses of any step differ by at most {spread:.1e}.")
    if spread > SAME_LOSS[options.precision]:
        sys.exit("The contenders did not train the same model.")


if __name__ == "__main__":
    main()
