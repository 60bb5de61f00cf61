"""A real Slurm cluster on namespace hosts: munged and slurmctld on `login`, and a slurmd on each node."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.hosts import MNLAUNCH, Network

CONFIG = """\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
MessageTimeout=30
GresTypes=gpu
NodeName=node-[0-{last}] CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF MaxTime=60
"""
UNFINISHED = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED"}


def until(condition, what, timeout=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(0.2)
    return value


class Slurm:
    """`with Slurm(2) as slurm:` gives node-0 and node-1, each with 4 CPUs and 2 GPUs that exist only in name."""

    def __init__(self, count):
        self.network = Network(count + 1, [*(f"node-{index}" for index in range(count)), "login"])
        *self.nodes, self.login = self.network.hosts

    def __enter__(self):
        if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
            pytest.skip("needs Slurm: apt-get install slurm-wlm")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            stack.enter_context(self.network)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        folder = self.folder
        folder.chmod(0o755)  # so that a test can submit as an ordinary user
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, last=len(self.nodes) - 1))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        for name in ["state", *(f"spool-{node.name}" for node in self.nodes)]:
            (folder / name).mkdir()
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemons = [self.start(["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files])]
        until((folder / "munge.socket").exists, self._logs)
        self._daemons.append(self.start(["slurmctld", "-D", "-i"]))
        until(lambda: "Running as primary" in self._logs(), self._logs)
        self._daemons += [node.start(["slurmd", "-D", "-N", node.name], self.env) for node in self.nodes]
        self.wait_until_idle()

    def _logs(self):
        return "Slurm:\n" + "\n".join(daemon.so_far().output[-3000:] for daemon in self._daemons)

    def wait_until_idle(self):
        until(lambda: self.run(["sinfo", "-h", "-pmain", "-o%T"]).stdout.split() == ["idle"], self._logs)

    def start(self, command, env=None, cwd=None):
        """Start a command on the login host."""
        return self.login.start(command, {**self.env, **(env or {})}, cwd)

    def run(self, command, env=None, cwd=None, timeout=300):
        return self.start(command, env, cwd).wait(timeout)

    def sbatch(self, *arguments, env=None, cwd=None):
        result = self.run(["sbatch", "--parsable", *arguments], env, cwd)
        assert result.returncode == 0, result.output
        return result.stdout.strip()

    def submit(self, job_file, cwd, *flags, env=None):
        """`mnlaunch submit`; returns the job's id and its log's path."""
        result = self.run([*MNLAUNCH, "submit", job_file, *flags], env, cwd)
        assert result.returncode == 0, result.output
        return re.search(r"job (\d+)", result.stdout)[1], Path(re.search(r"Log: (.*)", result.stdout)[1])

    def show(self, job_id):
        """The fields of `scontrol show job`, such as JobState, ExitCode and Restarts."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run(["scontrol", "show", "job", job_id]).stdout))

    def wait(self, job_id, timeout=300):
        """The state that the job ends in, after any requeues."""
        until(lambda: self.show(job_id)["JobState"] not in UNFINISHED, f"job {job_id} to end", timeout)
        return self.show(job_id)["JobState"]

    def release(self, job_id):
        """Wait for the job to be requeued, and spare it Slurm's pause before it starts again."""
        until(lambda: (job := self.show(job_id))["Restarts"] != "0" and job["JobState"] != "COMPLETING", "a requeue")
        # A node refuses a job that comes back within the second in which it was ended.
        self.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now+2"])

    def preempt(self):
        """Submit a short job that takes every node. Running jobs get TERM, and two minutes of grace."""
        everything = ["--partition=urgent", f"--nodes={len(self.nodes)}", "--exclusive"]
        return self.sbatch(*everything, "--output=/dev/null", "--wrap=true")
