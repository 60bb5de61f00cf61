"""Real sshd on namespace hosts, and a `desk` host whose user has a key and a ~/.ssh of its own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.hosts import Network
from tests.support.slurm import until

SSHD = "/usr/sbin/sshd"


class SshHosts:
    """`with SshHosts(2) as ssh:` gives node-0 and node-1, which `ssh.desk` can log in to and knows the keys of."""

    def __init__(self, count):
        self.network = Network(count + 1, [*(f"node-{index}" for index in range(count)), "desk"])
        *self.nodes, self.desk = self.network.hosts

    def __enter__(self):
        if not os.path.exists(SSHD) or not shutil.which("ssh"):
            pytest.skip("needs OpenSSH: apt-get install openssh-server")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sshd-")))
            stack.enter_context(self.network)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        self.home = self.folder / "home"
        self.dot_ssh = self.home / ".ssh"
        self.dot_ssh.mkdir(parents=True)
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in (self.folder / "host_key", self.dot_ssh / "id_ed25519"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True, timeout=60)
        shutil.copy(self.dot_ssh / "id_ed25519.pub", self.dot_ssh / "authorized_keys")
        self.trust(*self.nodes)
        # ssh finds ~ in /etc/passwd, so this keeps it away from the real one.
        users = f"root:*:0:0::{self.home}:/bin/sh\nsshd:*:999:65534::/run/sshd:/bin/false\n"
        for host in self.network.hosts:
            (host.etc / "passwd").write_text(users)
        self._daemons = [self.serve(node) for node in self.nodes]

    def serve(self, node, before="true"):
        """Start sshd on a node. `before` is a shell line run in sshd's own mount namespace."""
        settings = [f"HostKey={self.folder}/host_key", "StrictModes=no", "PidFile=none", "UsePAM=no"]
        command = [SSHD, "-De", "-f/dev/null", *(f"-o{setting}" for setting in settings)]
        daemon = node.start(["sh", "-c", f'{before} && exec "$@"', "sh", *command])
        until(lambda: "listening" in daemon.so_far().output, lambda: daemon.so_far().output, 60)
        return daemon

    @contextlib.contextmanager
    def stopped(self, index):
        """Take a node's sshd away for a while."""
        self._daemons[index].popen.terminate()
        self._daemons[index].wait(60)
        try:
            yield
        finally:
            self._daemons[index] = self.serve(self.nodes[index])

    @contextlib.contextmanager
    def without(self, index, folder):
        """For a while, a folder is empty for whoever logs in to this node."""
        with self.stopped(index):
            daemon = self.serve(self.nodes[index], f"mount -t tmpfs none '{folder}'")
            try:
                yield
            finally:
                daemon.popen.terminate()
                daemon.wait(60)

    def trust(self, *nodes):
        key = (self.folder / "host_key.pub").read_text()
        (self.dot_ssh / "known_hosts").write_text("".join(f"{node.name},{node.address} {key}" for node in nodes))

    def start(self, command, env=None, cwd=None):
        """Start a command on the desk, which never asks the machine's own ssh agent."""
        return self.desk.start(command, {"SSH_AUTH_SOCK": "", **(env or {})}, cwd)

    def run(self, command, env=None, cwd=None, timeout=300):
        return self.start(command, env, cwd).wait(timeout)

    def leftovers(self):
        """Every process on any host, but for the listening daemons."""
        daemons = {daemon.popen.pid for daemon in self._daemons}
        return [pid for host in self.network.hosts for pid in host.pids() if pid not in daemons]
