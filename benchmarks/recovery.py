"""Times supervision on namespace hosts. As root, from the repository's root: python -m benchmarks.recovery [PART...]"""

import argparse
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.hosts import MNLAUNCH, Network
from tests.support.runs import await_condition, await_text, rank_process, start, survive
from tests.support.workload import Workload

STALL_TIMEOUT = 10


def job_in(folder, workload, save_steps=2, **sections):
    """Writes a job for tp 2 x dp 2 that goes on until it is stopped, in a new folder inside `folder`."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    cluster = {"nodes": 2, "procs_per_node": 2, "master_addr": "node-0"}
    return workload.job(
        folder, cluster=cluster, parallel={"tp": 2}, train={"max_steps": 10_000, "save_steps": save_steps}, **sections
    )


def end(nodes):
    """Stops a run as Ctrl-C does."""
    for node in nodes:
        os.killpg(node.popen.pid, signal.SIGINT)
    for node in nodes:
        node.wait()


def steps_in(output):
    """The number of each step that node 0 has printed."""
    return [int(step) for step in re.findall(r"^step (\d+)/", output, re.M)]


@dataclass(frozen=True)
class Recovery:
    """A fault's verdict, and the seconds to it and to the first step that the run had not reached before."""

    verdict: str
    to_verdict: float
    to_new_step: float


def time_fault(net, nodes, fault):
    """Injects one fault into a live run, and returns its `Recovery`."""

    def await_step_after(step):
        return await_condition(lambda: steps_in(nodes[0].so_far().stdout)[-1] > step, nodes)

    began = time.monotonic()
    verdicts, to_verdict, _ = survive(net, nodes, fault)
    before_restart = nodes[0].so_far().stdout.rpartition("Restart ")[0]
    reached = max(steps_in(before_restart))
    to_new_step = await_step_after(reached) - began
    await_step_after(reached + 1)  # so that faults meet odd and even steps
    return Recovery(verdicts[0], to_verdict, to_new_step)


def faults(net, folder, workload, repeats, kinds=("kill", "stop", "cut")):
    """Prints the median times to recover from each kind of fault."""
    job = job_in(folder, workload, supervise={"max_restarts": 3 * repeats, "stall_timeout": STALL_TIMEOUT})
    nodes = start(net, job)
    began = time.monotonic()
    print(f"cold start: {await_text(nodes[0], 'step 1/') - began:.1f} s to the first step")
    await_text(nodes[0], "step 3/")
    for fault in kinds:
        recoveries = [time_fault(net, nodes, fault) for _ in range(repeats)]
        to_verdict = statistics.median(recovery.to_verdict for recovery in recoveries)
        to_new_step = statistics.median(recovery.to_new_step for recovery in recoveries)
        print(recoveries[0].verdict, end="")
        print(f"{fault}: {to_verdict:.1f} s to the verdict, {to_new_step:.1f} s to a new step")
    end(nodes)


def cpu_seconds(pid, threads=None):
    """The CPU time that these threads of a process have used, or all of them."""
    tasks = threads or os.listdir(f"/proc/{pid}/task")
    return sum(int(Path(f"/proc/{pid}/task/{task}/schedstat").read_text().split()[0]) for task in tasks) / 1e9


def cost(net, folder, workload, repeats):
    """Prints what supervision costs, by CPU accounting: a difference of 1% between two runs is lost in their noise."""
    job = job_in(folder, workload, save_steps=10_000)
    nodes = start(net, job)
    await_text(nodes[0], "step 3/")
    rank = rank_process(net[0], 0)
    heartbeat = sorted(thread.id for thread in rank.threads())[1:3]  # the first that a rank starts
    agent = psutil.Process(nodes[0].popen.pid)

    def sample():
        steps = len(re.findall(r"^step \d+/\d+  loss", nodes[0].so_far().stdout, re.M))
        return {
            "seconds": time.monotonic(),
            "steps": steps,
            "heartbeat": cpu_seconds(rank.pid, heartbeat),
            "agent": cpu_seconds(agent.pid),
        }

    before = sample()
    time.sleep(10 * repeats)
    spent = {name: value - before[name] for name, value in sample().items()}
    end(nodes)
    step = spent["seconds"] / spent["steps"]
    callback = callback_seconds()
    print(f"a step takes {step * 1e3:.0f} ms")
    print(f"in the training thread: {callback * 1e6:.0f} us a step, {callback / step:.3%}")
    print(f"a rank's heartbeat threads: {spent['heartbeat'] / spent['seconds']:.2%} of a core")
    print(f"node 0's agent and coordinator: {spent['agent'] / spent['seconds']:.2%} of a core")


def drain(connection):
    while connection.recv(1 << 16):
        pass


def callback_seconds(steps=2000):
    """The time of the callback's calls for one logged step on rank 0, against a socket that is read and thrown away."""
    from mnlaunch.supervision.rank.heartbeat import Heartbeat
    from mnlaunch.supervision.rank.progress import SupervisedCallback

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0benchmark-{os.getpid()}")
    listener.listen()
    callback = SupervisedCallback(Heartbeat(f"benchmark-{os.getpid()}", 0, None))
    connection, _ = listener.accept()
    threading.Thread(target=drain, args=[connection], daemon=True).start()
    state = SimpleNamespace(global_step=1, max_steps=steps)
    control = SimpleNamespace(should_training_stop=False, should_save=False, should_evaluate=False)
    with tempfile.TemporaryFile("w") as sys.__stdout__:
        began = time.perf_counter()
        for _ in range(steps):
            for event in (callback.on_step_begin, callback.on_substep_end, callback.on_step_end):
                event(None, state, control)
            callback.on_log(None, state, control, dict.fromkeys("abcdefg", 0.123456789))
        seconds = time.perf_counter() - began
    sys.__stdout__ = sys.stdout
    return seconds / steps


def start_plainly(net, job):
    """Starts the `accelerate launch` commands that `mnlaunch generate` prints."""
    printed = subprocess.run([*MNLAUNCH, "generate", job], cwd=job.parent, capture_output=True, text=True, check=True)
    commands = [line for line in printed.stdout.splitlines() if "accelerate launch" in line and line[0] != "#"]
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return [host.start(["sh", "-c", line], env, job.parent) for host, line in zip(net.hosts, commands, strict=True)]


def startup(net, folder, workload, repeats):
    """Prints the median time to the first step, with `mnlaunch run` and without."""

    def to_first_step(launch):
        job = job_in(folder, workload)
        metrics = job.parent / "out/metrics.jsonl"
        nodes = launch(net, job)
        began = time.monotonic()
        seconds = await_condition(lambda: metrics.exists() and metrics.stat().st_size, nodes) - began
        end(nodes)
        return seconds

    pairs = [(to_first_step(start_plainly), to_first_step(start)) for _ in range(repeats)]
    plain, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"to the first step: accelerate launch {plain:.1f} s, mnlaunch run {ours:.1f} s, {ours / plain:.2f}x")


def main():
    parts = {part.__name__: part for part in (faults, startup, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder))
        for name in args.parts or parts:
            with Network(2) as net:
                parts[name](net, folder, workload, args.repeats)


if __name__ == "__main__":
    main()
