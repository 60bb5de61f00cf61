"""Starts `mnlaunch run` on test hosts, finds its ranks, and reads its verdicts."""

import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import psutil

from tests.support.hosts import MNLAUNCH, ip

LOOP = Path(__file__).with_name("loop.py")
HELD_SFT = Path(__file__).with_name("held_sft.py")
# Runs a command as another user, who may read this Python wherever it lies, and write nothing of ours.
_READING = "+dac_read_search"
AS_NOBODY = [shutil.which("setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
AS_NOBODY += [f"--inh-caps={_READING}", f"--ambient-caps={_READING}"]


def loop_job(folder, *, cluster=(), supervise=(), **flags):
    """A job for loop.py on 2 nodes x 1 rank, which writes into folder/out."""
    job = {
        "cluster": {"nodes": 2, "procs_per_node": 1, "device": "cpu", "master_addr": "node-0", **dict(cluster)},
        "precision": "fp32",
        "script": str(LOOP),
        "train": {"output_dir": str(folder / "out"), **flags},
        "supervise": dict(supervise),
    }
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def start(network, job, *flags):
    command = [*MNLAUNCH, "run", job, *flags]
    return [host.start([*command, f"--node-rank={rank}"], cwd=job.parent) for rank, host in enumerate(network.hosts)]


def await_condition(condition, nodes, timeout=300):
    """Poll until `condition()` holds, and return the time. Fails at once if there are `nodes` and all have exited."""
    deadline = time.monotonic() + timeout
    while not condition():
        ended = nodes and all(node.popen.poll() is not None for node in nodes)
        assert condition() or not (ended or time.monotonic() > deadline), "\n".join(n.so_far().output for n in nodes)
        time.sleep(0.01)
    return time.monotonic()


def await_text(node, text, count=1, timeout=300):
    return await_condition(lambda: node.so_far().output.count(text) >= count, [node], timeout)


def rank_process(host, rank):
    for pid in sorted(host.pids()):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() == f"rank-{rank}":
                return process
    raise AssertionError(f"rank {rank} is not running on {host.name}")


def processes_of(host):
    """Its Python processes, without its daemons."""
    found = []
    for pid in host.pids():
        with contextlib.suppress(psutil.Error):
            if "python" in Path((process := psutil.Process(pid)).exe()).name:
                found.append(process)
    return found


def remove_node(host):
    """Kills every Python process on a host at once."""
    victims = processes_of(host)
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.suspend()  # so that none lives to report the death of another
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()


def without_slurm():
    """For `stop`, `save` and `logs` outside a test's own Slurm cluster: with this PATH they find no squeue to ask."""
    return {"PATH": str(Path(sys.executable).parent)}


def verdicts(output):
    """Each error that a node printed, with its indented lines."""
    return re.findall(r"^✗ .*\n(?:  .*\n)+", output, re.M)


def survive(network, nodes, fault):
    """Inflict `fault` on rank 3 or node 1 of a 2 x 2 run that may restart, and wait for its next step.

    Returns each node's verdict, and the seconds from the fault to the last of them and to that step.
    """
    seen = [len(node.so_far().stdout) for node in nodes]

    def news(index):
        return nodes[index].so_far().stdout[seen[index] :]

    rank, link = rank_process(network[1], 3), f"link set {network[1].port}"
    {"kill": rank.kill, "stop": rank.suspend, "cut": lambda: ip(network.switch, f"{link} down")}[fault]()
    began = time.monotonic()
    judged = await_condition(lambda: all("Restart " in news(index) for index in range(len(nodes))), nodes)
    ip(network.switch, f"{link} up")
    stepped = await_condition(lambda: re.search(r"Restart .*^step \d", news(0), re.S | re.M), nodes)
    return [verdicts(news(index))[0] for index in range(len(nodes))], judged - began, stepped - began


def processes_left(hosts):
    return [psutil.Process(pid).cmdline() for host in hosts for pid in host.pids()]
