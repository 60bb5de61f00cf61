"""Times preflight on namespace hosts. As root, from the repository's root: python -m benchmarks.preflight"""

import argparse
import compileall
import resource
import statistics
import sys
import tempfile
import time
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


def timed(run):
    """The results, the seconds from the first start to the last exit, and the CPU seconds of all processes."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    results = run()
    seconds, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return results, seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def spread(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def from_last_start(net):
    """The others are up and waiting, as on real nodes, which start Python side by side and not on two shared cores."""
    *early, last = range(len(net))
    waiting = [net[rank].start(command(net, rank, "--timeout=600")) for rank in early]
    await_text(waiting[0], f"Not arrived: {last}")
    results, seconds, _ = timed(lambda: [each.wait() for each in [*waiting, net[last].start(command(net, last))]])
    return results, seconds


def scale(sizes, repeats):
    """Partners are the hosts that one host probes."""
    print("| Hosts | Partners | From the last start | The same, one firewalled | From the first start | CPU a host |")
    print("|---|---|---|---|---|---|")
    for count in sizes:
        with Network(count) as net:
            healthy = [timed(lambda: run_all(net)) for _ in range(repeats)]
            late = [from_last_start(net) for _ in range(repeats)]
            reports = [passed(run[0]) for run in healthy + late]
            net[count // 2].filter(f"tcp flags & (syn|ack) == syn tcp dport != {PORT} drop")
            results, faulty = from_last_start(net)
            fault(results, "peer-blocked", [net[count // 2].name])
        cpu = statistics.median(run[2] for run in healthy) / count
        partners = reports[0]["coverage"]["pairs_probed"] // count
        last, first = (spread([run[1] for run in runs]) for runs in (late, healthy))
        print(f"| {count} | {partners} | {last} | {faulty:.1f} | {first} | {cpu:.2f} |", flush=True)
        for finding in (finding for report in reports for finding in report["findings"]):
            print(f"  {finding['severity']} on healthy hosts: {finding['code']} {finding['nodes']}", file=sys.stderr)


def against_torchrun(repeats):
    with Network(2) as net, tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "all_reduce.py")
        script.write_text(BARE_ALL_REDUCE)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        commands = {
            "`mnlaunch preflight`, tp 2 x dp 2": lambda rank: command(
                net, rank, "--set=parallel.tp=2", procs=2, collective=True
            ),
            "`torchrun`, one all-reduce of one number": lambda rank: [
                *(*torchrun, f"--node-rank={rank}", f"--master-addr={net[0].address}", script)
            ],
        }
        times = {name: [] for name in commands}
        for _ in range(repeats):  # in turns, so that a noisy spell hits both
            for name, each in commands.items():
                results, seconds, _ = timed(lambda: net.everywhere(each))  # noqa: B023
                assert all(result.returncode == 0 for result in results), results
                times[name].append(seconds)
    print("\n| 2 hosts x 2 ranks | Seconds |\n|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {spread(seconds)} |")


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
