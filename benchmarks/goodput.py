"""Goodput under faults, beside torchrun. As root, from the repository's root: python -m benchmarks.goodput"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from safetensors.torch import load_file

from tests.support.hosts import MNLAUNCH, Network
from tests.support.runs import remove_node
from tests.support.workload import GLOBAL_BATCH, Workload

SCRIPT = Path(__file__).with_name("paced_sft.py")
STEP_SECONDS = 1
SAVE_STEPS = 5
TIMEOUT = 10
FAULTS = ("kill", "stop", "remove")
TRAIN = {"save_strategy": "steps", "save_steps": SAVE_STEPS, "save_total_limit": 3, "logging_steps": 10}


def with_mnlaunch(net, folder, workload, env):
    """Returns a function that starts `mnlaunch run` on a node."""
    cluster = {"nodes": 2, "procs_per_node": 1, "master_addr": "node-0"}
    supervise = {"max_restarts": 100, "stall_timeout": TIMEOUT, "spare_nodes": 1, "min_nodes": 2}
    job = workload.job(folder, cluster=cluster, script=str(SCRIPT), batch={"micro": 4}, supervise=supervise)
    return lambda node: net[node].start([*MNLAUNCH, "run", job, f"--node-rank={node}"], env, folder)


def with_torchrun(net, folder, workload, env):
    """Returns a function that starts torchrun on a node.

    Its elastic rendezvous takes in a replacement node, and gloo's time-out finds a stopped rank.
    """
    train = workload.train | {"output_dir": folder / "out", "per_device_train_batch_size": GLOBAL_BATCH // 2}
    train |= {"use_cpu": True, "bf16": False, "ddp_backend": "gloo"}
    flags = [f"--{name}={value}" for name, value in train.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=100", "--rdzv-id=job"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=node-0:29400"]
    env = env | {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1", "TIMEOUT": str(TIMEOUT)}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or restarted ranks read the dead ranks' addresses from the store
    return lambda node: net[node].start(
        [*torchrun, f"--rdzv-conf=is_host={int(node == 0)}", SCRIPT, *flags], env, folder
    )


def is_rank(process):
    """Whether a process is a rank: of mnlaunch, which names them, or of torchrun."""
    return process.name().startswith("rank-") or (str(SCRIPT) in process.cmdline() and "RANK" in process.environ())


def victim_in(net):
    """The node besides node 0 that trains now, and its rank's process. Both are None during a restart."""
    for node in (1, 2):
        for pid in net[node].pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if is_rank(process):
                    return node, process
    return None, None


def inject(fault, host, rank):
    if fault == "kill":
        rank.kill()
    elif fault == "stop":
        rank.suspend()
    else:
        remove_node(host)


@dataclass(frozen=True)
class Outcome:
    """A run's wall time, which is None if it did not finish, and the faults that it met."""

    seconds: float | None
    faults: list[str]


def run(contender, folder, workload, every=None, delay=0, spares=0):
    """Trains on two of three hosts, and injects faults.

    mnlaunch has a spare, and a removed node comes back as one at the next fault. torchrun has no spares: a waiting
    agent may take a live node's place at any restart. It gets a new node the moment that one is removed.

    Args:
        every: Seconds between faults. With None there are none, and the steps are not paced.
        delay: Seconds to wait before the start.
        spares: How many more nodes to start than train.
    """
    folder.mkdir()
    time.sleep(delay)
    limit = 4 * workload.train["max_steps"] + 300
    kinds = itertools.cycle(FAULTS)
    faults = []
    removed = None  # the node that the last fault removed
    with Network(3) as net:
        # The hosts share their cores, on which each one's idle threads would spin.
        env = {"STEP_SECONDS": str(STEP_SECONDS if every else 0), "OMP_NUM_THREADS": "1"}
        start = contender(net, folder, workload, env)
        began = time.monotonic()
        first, *_ = map(start, range(2 + spares))
        seconds = 0
        while first.popen.poll() is None and seconds < limit:
            time.sleep(0.1)
            seconds = time.monotonic() - began
            if not every or seconds < every * (len(faults) + 0.75):
                continue
            node, rank = victim_in(net)
            if not rank:
                continue
            fault = next(kinds)
            faults.append(fault)
            inject(fault, net[node], rank)
            if spares and removed:
                start(removed)
            removed = node if fault == "remove" else None
            if removed and not spares:
                start(2 if removed == 1 else 1)
        (folder / "node-0.log").write_text(first.so_far().output)
        return Outcome(seconds if first.popen.poll() == 0 else None, faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=540, help=f"of {STEP_SECONDS} s each")
    parser.add_argument("--every", type=float, default=120, help="seconds between faults")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as pool:
        folder = args.out or Path(temporary)
        folder.mkdir(exist_ok=True)
        workload = Workload(folder, max_steps=args.steps, **TRAIN)
        run(with_mnlaunch, folder / "uninterrupted", workload, spares=1)
        # Side by side, half a period apart, since both are idle but for their restarts.
        runs = {
            "mnlaunch": pool.submit(run, with_mnlaunch, folder / "mnlaunch", workload, args.every, spares=1),
            "torchrun": pool.submit(run, with_torchrun, folder / "torchrun", workload, args.every, args.every / 2),
        }
        for name, running in runs.items():
            outcome = running.result()
            summary = "did not finish"
            if outcome.seconds:
                summary = f"{outcome.seconds:.0f} s, goodput {args.steps * STEP_SECONDS / outcome.seconds:.1%}"
            print(f"{name}: {summary}; faults: {', '.join(outcome.faults)}", flush=True)
        expected, got = (load_file(folder / name / "out/model.safetensors") for name in ("uninterrupted", "mnlaunch"))
        difference = max((got[name] - weight).abs().max().item() for name, weight in expected.items())
        print(f"mnlaunch's weights differ from its uninterrupted run's by at most {difference:.1g}")


if __name__ == "__main__":
    main()
