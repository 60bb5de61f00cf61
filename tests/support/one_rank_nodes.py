"""Several nodes of one rank each on this machine, which share its GPUs as the ranks of `mnlaunch verify` do."""

import contextlib
import os
import signal
import sys
from dataclasses import dataclass, field

from mnlaunch.verify.devices import WITHOUT_TF32, free_port, one_rank_node_environment
from tests.support.hosts import MNLAUNCH, Process
from tests.support.pool import ROOT, Pool


@dataclass(frozen=True)
class OneRankNodes:
    gpus: tuple[str, ...]  # UUIDs. Without any, the same nodes run on CPUs over gloo
    device_environment: dict[str, str] = field(default_factory=dict)  # what a process needs to find simulated ones

    @property
    def device(self):
        return "cuda" if self.gpus else "cpu"

    def cluster(self, count):
        """The job's section."""
        return {"nodes": count, "procs_per_node": 1, "device": self.device, "master_addr": "127.0.0.1"}

    def environment(self, node):
        gpu = self.gpus[node % len(self.gpus)] if self.gpus else ""
        return self.device_environment | one_rank_node_environment(node, gpu) | WITHOUT_TF32

    def command(self, *arguments, env=None, gpus=None):
        """`mnlaunch ARGUMENTS` in one process that sees these GPUs, or all of them."""
        own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus or self.gpus), "HF_HUB_OFFLINE": "1"}
        return Process([*MNLAUNCH, *arguments], self.device_environment | own | (env or {})).wait(600)

    def run(self, count, *arguments, env=None, cwd=None):
        """`mnlaunch ARGUMENTS` on each of `count` nodes."""
        env = env or {}
        if "HF_ENDPOINT" not in env:  # a test's own hub is the only one that may be asked
            env = {"HF_HUB_OFFLINE": "1", **env}
        command = [*MNLAUNCH, *arguments, f"--main_process_port={free_port()}"]
        nodes = [Process([*command, f"--node-rank={node}"], self.environment(node) | env, cwd) for node in range(count)]
        try:
            return [node.wait(600) for node in nodes]
        finally:
            _end(nodes)


class OneRankPool(Pool):
    shape = (4, 1)

    def __init__(self, folder, machine):
        super().__init__(folder)
        self.machine = machine

    def _start(self, config):
        command = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={config}"]
        command += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
        worker = ["--module", "tests.support.pool_rank", self.folder, self.count]
        self.nodes = []
        for node in range(self.world):
            env = self.machine.environment(node) | {"HF_HUB_OFFLINE": "1"}
            self.nodes.append(Process([*command, f"--machine_rank={node}", *worker], env, ROOT))

    def stop(self):
        _end(self.nodes)
        self.nodes = []


def _end(nodes):
    """Both accelerate and mnlaunch end their ranks on SIGINT."""
    running = [node for node in nodes if node.popen.poll() is None]
    for node in running:
        with contextlib.suppress(ProcessLookupError):
            os.kill(node.popen.pid, signal.SIGINT)
    for node in running:
        node.wait(90)
