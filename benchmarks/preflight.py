"""Times preflight on namespace hosts. As root, from the repository's root: python -m benchmarks.preflight"""

import argparse
import compileall
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mnlaunch
from tests.support.hosts import Network
from tests.support.preflights import PORT, command, fault, passed, run_all
from tests.support.runs import await_text

BARE_ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.ones(1)
dist.all_reduce(value)
assert value.item() == 4
dist.destroy_process_group()
"""


@dataclass(frozen=True)
class Timing:
    """Each host's result, the seconds from the first start to the last exit, and the CPU seconds of all processes."""

    results: list
    seconds: float
    cpu_seconds: float


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(run):
    """Calls `run`, which returns each host's result."""
    cpu_before = children_cpu_seconds()
    began = time.monotonic()
    results = run()
    return Timing(results, time.monotonic() - began, children_cpu_seconds() - cpu_before)


def spread(timings):
    """The median and the range of their seconds."""
    seconds = [timing.seconds for timing in timings]
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"


def from_last_start(net):
    """Times preflight from when the last host starts, with the others up and waiting.

    That is as on real nodes, which start Python side by side and not on two shared cores.
    """
    *early, last = range(len(net))
    nodes = [net[rank].start(command(net, rank, "--timeout=600")) for rank in early]
    await_text(nodes[0], f"Not arrived: {last}")

    def finish():
        nodes.append(net[last].start(command(net, last)))
        return [node.wait() for node in nodes]

    return timed(finish)


def scale(sizes, repeats):
    """Prints a row for each number of hosts. Partners are the hosts that one host probes."""
    print("| Hosts | Partners | From the last start | The same, one firewalled | From the first start | CPU a host |")
    print("|---|---|---|---|---|---|")
    for count in sizes:
        with Network(count) as net:
            together = [timed(partial(run_all, net)) for _ in range(repeats)]
            late = [from_last_start(net) for _ in range(repeats)]
            reports = [passed(timing.results) for timing in together + late]
            firewalled = net[count // 2]
            firewalled.filter(f"tcp flags & (syn|ack) == syn tcp dport != {PORT} drop")
            faulty = from_last_start(net)
            fault(faulty.results, "peer-blocked", [firewalled.name])
        cpu = statistics.median(timing.cpu_seconds for timing in together) / count
        partners = reports[0]["coverage"]["pairs_probed"] // count
        cells = f"{count} | {partners} | {spread(late)} | {faulty.seconds:.1f} | {spread(together)} | {cpu:.2f}"
        print(f"| {cells} |", flush=True)
        for report in reports:
            for finding in report["findings"]:
                print(
                    f"  {finding['severity']} on healthy hosts: {finding['code']} {finding['nodes']}", file=sys.stderr
                )


def against_torchrun(repeats):
    """Prints the time of preflight with its collective, and of the least that torchrun can do on the same hosts."""
    with Network(2) as net, tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "all_reduce.py")
        script.write_text(BARE_ALL_REDUCE)

        def preflight(rank):
            return command(net, rank, "--set=parallel.tp=2", procs=2, collective=True)

        def torchrun(rank):
            flags = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={rank}", f"--master-addr={net[0].address}"]
            return [sys.executable, "-m", "torch.distributed.run", *flags, script]

        commands = {
            "`mnlaunch preflight`, tp 2 x dp 2": preflight,
            "`torchrun`, one all-reduce of one number": torchrun,
        }
        timings = {name: [] for name in commands}
        for _ in range(repeats):  # in turns, so that a noisy spell hits both
            for name, command_of in commands.items():
                timing = timed(partial(net.everywhere, command_of))
                assert all(result.returncode == 0 for result in timing.results), timing.results
                timings[name].append(timing)
    print("\n| 2 hosts x 2 ranks | Seconds |\n|---|---|")
    for name in commands:
        print(f"| {name} | {spread(timings[name])} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="*", default=[8, 32, 128])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-torchrun", action="store_true", help="skip the comparison with torchrun")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(mnlaunch.__file__).parent, quiet=1)  # as pip does on installing
    scale(arguments.hosts, arguments.repeats)
    if not arguments.no_torchrun:
        against_torchrun(arguments.repeats)


if __name__ == "__main__":
    main()
