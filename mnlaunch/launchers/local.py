"""--local: all of a job's nodes as processes on this machine."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from mnlaunch.cluster.gpus import visible_gpus
from mnlaunch.cluster.placement import known, unplaced
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.procs import Procs, shape_text, total
from mnlaunch.launchers.base import FanOut, job_for_nodes
from mnlaunch.runtime.handshake import with_secret
from mnlaunch.runtime.processes import end_with_parent

_VARIABLE = "MNLAUNCH_LOCAL"
_MOST_NODES = 64


def is_local(environ: Mapping[str, str]) -> bool:
    """Whether this process is one of the nodes that LocalLauncher started."""
    return environ.get(_VARIABLE) == "1"


class _LocalCluster(NamedTuple):
    nodes: int  # spare ones included
    procs_per_node: Procs
    gpus: list[str]  # the UUIDs to divide among the nodes


class LocalLauncher(FanOut):
    """Runs each node as a child process with its own GPUs, and shows node 0's output."""

    def start(self) -> None:
        nodes, procs, gpus = self._local_cluster()
        job = self.job.with_cluster(
            nodes=nodes - self.job.supervise.spare_nodes,
            procs_per_node=procs,
            interface="auto",
            hosts=[],
            master_addr="127.0.0.1",
            master_port=self.job.cluster.master_port or _free_port(),
        )
        environ = with_secret({**unplaced(self.environ), _VARIABLE: "1"})
        if nodes > 1:
            environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does when it knows that ranks share a machine

        self._outputs: dict[int, IO[bytes]] = {node: tempfile.TemporaryFile() for node in range(1, nodes)}  # noqa: SIM115
        all_nodes = Layout(nodes, procs)
        for node in range(nodes):
            if gpus:
                environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[rank] for rank in all_nodes.ranks_of(node))
            self._start_node(node, job_for_nodes(job), environ)

    def _start_node(self, node: int, job_text: str, environ: Mapping[str, str]) -> None:
        process = subprocess.Popen(
            [sys.executable, "-m", "mnlaunch", *self.command.arguments(node)],
            stdin=subprocess.PIPE,
            stdout=self._outputs.get(node),
            stderr=self._outputs.get(node),
            env=environ,
            preexec_fn=functools.partial(end_with_parent, os.getpid()),
        )
        self.processes.append(process)
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(job_text.encode())

    def _local_cluster(self) -> _LocalCluster:
        """Raises Failure if this machine cannot hold the job."""
        facts = known(self.job, self.environ)
        nodes = facts.nodes + self.job.supervise.spare_nodes
        if nodes > _MOST_NODES:
            message = f"--local would start {nodes} nodes on this machine; the limit is {_MOST_NODES}."
            raise UsageError(Finding("invalid-value", message, "add --set cluster.nodes=2.", file="command line"))
        devices = [] if self.job.cluster.device == "cpu" else visible_gpus(self.environ)
        if devices and devices[0].fault:
            fix = "see `nvidia-smi`. To train on the CPU, add --set cluster.device=cpu."
            raise Failure(Finding("gpu-unavailable", devices[0].fault, fix))
        gpus = [gpu.uuid for gpu in devices]
        procs = facts.procs_per_node or len(gpus) // nodes or 1
        layout_of(self.job, facts.nodes, procs)  # so that bad arithmetic is reported once
        if 0 < len(gpus) < total(nodes, procs):
            message = f"--local needs {shape_text(nodes, procs)} GPUs on this machine, which has {len(gpus)}."
            fix = "lower cluster.nodes or cluster.procs_per_node, or add --set cluster.device=cpu."
            raise UsageError(Finding("gpu-unavailable", message, fix))
        return _LocalCluster(nodes, procs, gpus)

    def send_signal(self, signum: int) -> None:
        for process in self.processes:
            process.send_signal(signum)

    def conclude(self, returncodes: Sequence[int | None], status: int) -> int:
        # The nodes print one verdict. Another's output is news only if node 0 could not give it.
        failed = [output for node, output in self._outputs.items() if returncodes[node]]
        node_0_reported_failure = returncodes[0] is not None and returncodes[0] > 0
        if status and failed and not node_0_reported_failure:
            failed[0].seek(0)
            sys.stderr.buffer.write(failed[0].read())
        return status


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
