"""A run that is hit by faults at random moments still ends with the model of a run that was not.

`make test-soak` deals 36 faults into six parts, three on each engine. Each part is a run of its own.
SOAK_SEED deals others.
"""

import json
import os
import random
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import checkpoints_in, damage
from mnlaunch.runtime.processes import is_alive
from tests.support.disk import Disk
from tests.support.hosts import MNLAUNCH, Network, ip
from tests.support.runs import await_condition, processes_left, remove_node

pytestmark = pytest.mark.slow

SEED = os.environ.get("SOAK_SEED", "0")
FAULTS = 36
# Each part's layout, and how it saves.
PARTS = {
    "deepspeed-1": ({"engine": "deepspeed", "zero_stage": 1, "tp": 2}, "blocking"),
    "deepspeed-2": ({"engine": "deepspeed", "zero_stage": 2}, "background"),
    "deepspeed-3": ({"engine": "deepspeed", "zero_stage": 3}, "background"),
    "fsdp2-1": ({"engine": "fsdp2", "zero_stage": 3, "tp": 2}, "background"),
    "fsdp2-2": ({"engine": "fsdp2", "zero_stage": 2}, "blocking"),
    "fsdp2-3": ({"engine": "fsdp2", "zero_stage": 3}, "background"),
}
STEPS = 20
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

IN_TRAINING = ["killed rank", "killed node", "signal", "frozen rank", "cut link", "power cut"]
KINDS_BY_MOMENT = {
    "step": IN_TRAINING,
    "save": IN_TRAINING,
    "final save": IN_TRAINING,
    "finished": ["power cut"],
    "export": ["killed node", "signal", "power cut"],
}
# About how many events each moment has, on rank 0 and on rank 1. Only rank 0 writes a model.
EVENTS = {"step": [5, 5], "save": [80, 10], "final save": [35], "finished": [1], "export": [25]}


@dataclass(frozen=True)
class Fault:
    """`kind` strikes the node `victim` while `rank` is at the `count`th event of `moment`, from `step` on."""

    moment: str
    kind: str
    step: int = 0
    count: int = 1
    rank: int = 0
    victim: int = 0


def dealt():
    """The faults of each part, in order. Together they have every kind at every moment."""
    chance = random.Random(SEED)
    pairs = [(moment, kind) for moment, kinds in KINDS_BY_MOMENT.items() for kind in kinds]
    pairs += chance.choices(pairs, k=FAULTS - len(pairs))
    chance.shuffle(pairs)
    faults = []
    for moment, kind in pairs:
        rank = chance.randrange(len(EVENTS[moment]))
        step = chance.randrange(STEPS * 2 // 3) if moment in ("step", "save") else 0
        victim = 0 if moment == "export" else chance.randrange(2)
        faults.append(Fault(moment, kind, step, chance.randint(1, EVENTS[moment][rank]), rank, victim))

    def in_order(fault):
        is_in_loop = fault.moment in ("step", "save")
        return (0, fault.step) if is_in_loop else (list(KINDS_BY_MOMENT).index(fault.moment), 0)

    return {part: sorted(faults[index :: len(PARTS)], key=in_order) for index, part in enumerate(PARTS)}


class Soak:
    """One job on two hosts of one rank. It does what a user would after a fault: run the same command again."""

    def __init__(self, network, disk, job, chance):
        self.network, self.disk, self.job, self.chance = network, disk, job, chance
        self.folder, self.out, self.exported = job.parent, disk.path / "out", disk.path / "exported"
        self.sprung = self.folder / "sprung"
        self.nodes = []

    def train(self, faults):
        self.set_trap(faults[:1])
        self.start()
        for index, fault in enumerate(faults):
            self.await_trap(self.nodes)
            self.set_trap(faults[index + 1 :])  # for the next attempt's ranks
            self.strike(fault)
            if self.has_finished() and faults[index + 1 :]:  # a signal after the last step lets it finish
                self.start("--resume")
            elif not self.has_finished() and all(node.popen.poll() is not None for node in self.nodes):
                self.start()
        self.expect_exit(0)
        assert self.has_finished() and not processes_left(self.network.hosts)

    def export(self, faults):
        command = [sys.executable, Path(__file__).with_name("trap.py"), "export", self.out, f"--out={self.exported}"]
        for fault in faults:
            self.set_trap([fault])
            self.nodes = [self.network[0].start(command, OFFLINE, self.folder)]
            self.await_trap(self.nodes)
            if fault.kind == "signal":
                self.nodes[0].popen.terminate()
            elif fault.kind == "killed node":
                self.nodes[0].popen.kill()
            else:
                self.cut_power()
            self.sprung.unlink()
            self.nodes[0].wait()
            if self.exported.exists() and results.final_model(self.exported):
                assert_whole(self.exported)
                self.exported.rename(self.disk.path / f"earlier-{len(os.listdir(self.disk.path))}")
        self.set_trap([])
        self.nodes = [self.network[0].start(command, OFFLINE, self.folder)]
        self.expect_exit(0)

    def set_trap(self, faults):
        (self.folder / "trap.json").write_text(json.dumps(asdict(faults[0]) if faults else None))

    def await_trap(self, processes):
        await_condition(self.sprung.exists, processes)

    def start(self, *flags):
        self.nodes = [self.start_node(node, *flags) for node in range(2)]

    def start_node(self, node, *flags):
        command = [*MNLAUNCH, "run", self.job, f"--node-rank={node}", *flags]
        return self.network[node].start(command, OFFLINE, self.folder)

    def expect_exit(self, *statuses):
        ended = [node.wait() for node in self.nodes]
        assert all(result.returncode in statuses for result in ended), "\n".join(result.output for result in ended)

    def has_finished(self):
        return json.loads((self.out / "mnlaunch/run.json").read_text())["finished"]

    def strike(self, fault):
        """Inflicts the fault, and returns once the attempt that it hit is over."""
        print(fault, flush=True)
        host, node = self.network[fault.victim], self.nodes[fault.victim]
        trapped = int(self.sprung.read_text())
        restarts = [each.so_far().stdout.count("Restart ") for each in self.nodes]

        def await_restart(*numbers):
            def has_restarted():
                return all(self.nodes[n].so_far().stdout.count("Restart ") > restarts[n] for n in numbers)

            await_condition(has_restarted, self.nodes)

        match fault.kind:
            case "killed rank" | "frozen rank":
                os.kill(trapped, signal.SIGKILL if fault.kind == "killed rank" else signal.SIGSTOP)
                self.sprung.unlink()
                await_restart(0, 1)
            case "killed node":
                remove_node(host)
                self.sprung.unlink()
                await_restart(1 - fault.victim)
                self.nodes[fault.victim] = self.start_node(fault.victim)
            case "cut link":
                ip(self.network.switch, f"link set {host.port} down")
                self.sprung.unlink()
                await_restart(0, 1)
                ip(self.network.switch, f"link set {host.port} up")
            case "signal":
                signum = self.chance.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
                told = self.nodes[0].so_far().stdout.count("then stopping")
                node.popen.send_signal(signum)
                await_condition(lambda: self.nodes[0].so_far().stdout.count("then stopping") > told, self.nodes)
                self.sprung.unlink()
                self.expect_exit(0, 128 + signum)
                assert self.has_finished() or "All ranks saved a checkpoint" in self.nodes[0].so_far().stdout
            case "power cut":
                self.cut_power()
                self.sprung.unlink()

    def cut_power(self):
        pids = [pid for host in self.network.hosts for pid in host.pids()]
        for host in self.network.hosts:
            remove_node(host)
        for node in self.nodes:
            node.wait()
        await_condition(lambda: not any(map(is_alive, pids)), [])
        self.disk.cut_power(names_survive=self.chance.random() < 0.7)

        assert not any(damage(checkpoint) for checkpoint in checkpoints_in(self.out).values())
        if self.has_finished() or results.final_model(self.out):
            assert_whole(self.out)


def assert_whole(model):
    from mnlaunch.verify.parity import read_weights

    assert read_weights(model) and (model / "chat_template.jinja").stat().st_size
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert json.loads((model / name).read_bytes())


def soak(workload, folder, faults, parallel, saves, chance):
    from mnlaunch.verify.parity import read_weights

    with Network(2) as network, Disk(folder) as disk:
        job = workload.job(
            folder,
            cluster={"nodes": 2, "procs_per_node": 1, "master_addr": "node-0"},
            parallel=parallel,
            script=str(Path(__file__).with_name("trapped_sft.py")),
            train={"max_steps": STEPS, "save_steps": 2, "save_total_limit": 1, "output_dir": str(disk.path / "out")},
            supervise={"max_restarts": 2 * len(faults), "stall_timeout": 12},
            env={"MNLAUNCH_SAVES": saves},
        )
        run = Soak(network, disk, job, chance)
        run.train([fault for fault in faults if fault.moment not in ("finished", "export")])
        for _ in (fault for fault in faults if fault.moment == "finished"):
            run.cut_power()
            assert run.has_finished()
        run.export([fault for fault in faults if fault.moment == "export"])

        workload.assert_matches(run.out, max_steps=STEPS)
        assert_whole(run.out)
        assert_whole(run.exported)
        trained, exported = read_weights(run.out), read_weights(run.exported)
        assert trained.keys() == exported.keys() and all(trained[name].equal(exported[name]) for name in trained)


def test_short_soak(workload, tmp_path):
    faults = [Fault("save", "killed rank", step=5, count=40), Fault("final save", "killed rank", count=25)]
    faults.append(Fault("finished", "power cut"))
    soak(workload, tmp_path, faults, {"engine": "fsdp2"}, "background", random.Random(1))


@pytest.mark.soak
@pytest.mark.sweep
@pytest.mark.parametrize("part", PARTS)
def test_soak(workload, tmp_path, part):
    soak(workload, tmp_path, dealt()[part], *PARTS[part], random.Random(f"{SEED} {part}"))
