"""Starts a command on every host of `cluster.hosts` through OpenSSH, and labels what they print."""

import contextlib
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

from mnlaunch import __version__
from mnlaunch.cluster import slurm
from mnlaunch.cluster.hosts import Host, hosts_of, with_hosts_listed
from mnlaunch.cluster.placement import known
from mnlaunch.findings import Failure, Finding, UsageError, ok, show
from mnlaunch.job.schema import Job
from mnlaunch.launchers.base import FanOut, NodeCommand, job_for_nodes
from mnlaunch.launchers.remote import GRACE_SECONDS, READY
from mnlaunch.runtime.handshake import with_secret
from mnlaunch.runtime.processes import wait_until

_AT_ONCE = 8  # a jump host's sshd starts dropping logins at ten
_LOGIN_ATTEMPTS = 3
_HEARTBEAT_SECONDS = 5
# Exit statuses: ssh's own, and that of _BOOTSTRAP.
_SSH_FAILED = 255
_NO_FOLDER = 96

_CARRIED = re.compile(
    r"(NCCL|OFI_NCCL|GLOO|UCX|FI|RDMAV|TORCH|TORCHINDUCTOR|PYTORCH|CUDA|CUBLAS|TRITON|OMP|MKL|DS|ACCELERATE"
    r"|TRANSFORMERS|TOKENIZERS|TRL|HF|HUGGING_FACE|HUGGINGFACE|WANDB|MLFLOW|COMET|MNLAUNCH)_\w+"
    r"|PYTHON\w+|VIRTUAL_ENV|CONDA_PREFIX|(?i:(https?|no)_proxy)"
)
_OWN_TO_EACH_MACHINE = {"CUDA_VISIBLE_DEVICES"}
_NEEDED_TO_START = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
# The only text that a remote shell parses, and it reads alike in sh, zsh, csh and fish. The rest comes as input.
_BOOTSTRAP = (
    """exec sh -c 'while IFS= read -r pair && [ -n "$pair" ]; do export "$pair"; done; """
    f"""cd "$MNLAUNCH_FOLDER" || exit {_NO_FOLDER}; exec "$MNLAUNCH_PYTHON" -m mnlaunch.launchers.remote'"""
)
# BatchMode turns a prompt, which would hang, into an error. Keys, ports, proxies and host-key checks stay the user's.
_OPTIONS = ["-T", "-oBatchMode=yes", "-oServerAliveInterval=15", "-oServerAliveCountMax=8"]
# What a config may hold for interactive logins: a forwarded port can be bound only once, a LocalCommand may read our
# input, a master that we start would tie other sessions to ours, and a quiet ssh does not say why it failed.
_OPTIONS += ["-x", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no", "-oControlMaster=no", "-oLogLevel=INFO"]
# Likewise, but an older ssh refuses their names: RemoteCommand came with OpenSSH 7.6, and the others with 8.7.
_NEWER_OPTIONS = ["-oRemoteCommand=none", "-oStdinNull=no", "-oSessionType=default", "-oForkAfterAuthentication=no"]
_DROPPED = re.compile(r"_exchange_identification|Connection (closed|reset) by")  # as beyond sshd's MaxStartups
_FIXES = {
    "HOST IDENTIFICATION HAS CHANGED": "its host key has changed. If you know why, remove the line that ssh names.",
    "Too many authentication failures": "give it an IdentityFile and `IdentitiesOnly yes` in ~/.ssh/config.",
    "Host key verification failed": "run `ssh {destination} true` once, and check the host key that it shows.",
    "Permission denied": "install your key with `ssh-copy-id {destination}`, and load it with `ssh-add`.",
    "Could not resolve": "check its spelling, or give it a HostName in ~/.ssh/config.",
}


def wanted(job: Job, node_rank: int | None, environ: Mapping[str, str]) -> bool:
    """Whether this process is to start the nodes over ssh, rather than be one."""
    allocation = slurm.allocation(environ)
    under_srun = allocation is not None and allocation.node_rank is not None
    if not job.cluster.hosts or node_rank is not None or under_srun:
        return False
    return known(job, environ).node_rank is None


def carried(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that every node gets from this one. MNLAUNCH_EXPORT names more."""
    more = re.split(r"[,\s]+", environ.get("MNLAUNCH_EXPORT", ""))
    return {
        name: value
        for name, value in environ.items()
        if name in more or (_CARRIED.fullmatch(name) and name not in _OWN_TO_EACH_MACHINE)
    }


class _Login(NamedTuple):
    """How to log in to any host.

    Attributes:
        command: ssh and its options.
        variables: What the remote shell needs to start this Python, in this folder.
        environ: For ssh itself.
    """

    command: list[str]
    variables: dict[str, str]
    environ: dict[str, str]

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "_Login":
        variables = {name: environ[name] for name in _NEEDED_TO_START if name in environ}
        variables |= {"MNLAUNCH_FOLDER": os.getcwd(), "MNLAUNCH_PYTHON": sys.executable}
        for value in variables.values():
            if "\n" in value:
                message = f"The path {value!r:.200} holds a line break, which cannot be carried over ssh."
                raise UsageError(Finding("invalid-value", message, "rename it."))
        command = ["ssh", *_OPTIONS, *(option for option in _NEWER_OPTIONS if _knows(option, environ))]
        # A jump host's ssh is not given BatchMode. It has no terminal, and would ask in a window.
        return cls(command, variables, {"SSH_ASKPASS_REQUIRE": "never", **environ})


class RemoteCommand:
    """Runs `mnlaunch ARGUMENTS` on one host, in this folder. Leaving `with` ends it. Raises Failure if the login fails.

    Args:
        on_line: Gets each line that it prints, from another thread.
        timeout: Seconds that the login may take.
    """

    def __init__(
        self,
        host: Host,
        arguments: list[str],
        environ: Mapping[str, str],
        on_line: Callable[[str], None],
        timeout: float,
    ) -> None:
        self._session = _Session(host, lambda line, _is_stderr: on_line(line))
        self._process = self._session.open(_Login.of(environ))
        if failure := self._session.login_failure(timeout):
            self._process.kill()
            raise Failure(failure)
        self._session.send(json.dumps({"arguments": arguments, "job": "", "env": {}}))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def __enter__(self) -> "RemoteCommand":
        return self

    def __exit__(self, *_: object) -> None:
        self._session.hang_up()
        wait_until(self.has_ended, 2)
        self._process.kill()


class SshLauncher(FanOut):
    """Logs in to every host, and then starts the nodes. No node starts unless all that the job needs can.

    Args:
        timeout: Seconds that a login may take.
    """

    def __init__(self, job: Job, command: NodeCommand, environ: Mapping[str, str], timeout: float) -> None:
        super().__init__(with_hosts_listed(job), command, environ)
        hosts = hosts_of(self.job)
        self._timeout = timeout
        self._output = _Output([host.name for host in hosts], as_json="--json" in command.flags)
        self._sessions = [_Session(host, partial(self._output.line, node)) for node, host in enumerate(hosts)]

    def start(self) -> None:
        self._log_in()
        address = self.job.cluster.master_addr or self._sessions[0].hello["address"]
        port = known(self.job, self.environ).master_port
        env = with_secret({"PYTHONUNBUFFERED": "1", "COLUMNS": str(self._output.columns), **carried(self.environ)})
        job = job_for_nodes(self.job.with_cluster(master_addr=address, master_port=port))
        for node, session in enumerate(self._sessions):
            session.send(json.dumps({"arguments": self.command.arguments(node), "job": job, "env": env}))

    def _log_in(self) -> None:
        """Raises Failure unless the hosts that cannot be reached are ones that the job can do without."""
        failed = self._open_sessions()
        if failed and not self._can_spare(failed):
            raise Failure(*failed.values())
        show([replace(finding, severity="warning") for finding in failed.values()], err=True)
        for session in failed:
            session.process.kill()

    def _open_sessions(self) -> dict["_Session", Finding]:
        """Logs in to a few hosts at a time, and again where sshd dropped the connection. Returns the failures."""
        login = _Login.of(self.environ)
        failures: dict[_Session, Finding | None] = {}
        pending = self._sessions
        for _ in range(_LOGIN_ATTEMPTS):
            for index, session in enumerate(pending):
                if index >= _AT_ONCE:
                    pending[index - _AT_ONCE].await_login(2)  # a dead host must not hold up the rest
                self.processes.append(session.open(login))
            for session in pending:
                failures[session] = session.login_failure(self._timeout)
            self.processes = [session.process for session in self._sessions]
            pending = [session for session in pending if session.was_dropped]
        return {session: finding for session, finding in failures.items() if finding}

    def _can_spare(self, failed: Collection["_Session"]) -> bool:
        needed = self.job.supervise.min_nodes or self.job.cluster.nodes or 0
        left = len(self._sessions) - len(failed)
        return self.survives_a_node and self._sessions[0] not in failed and left >= needed

    def send_signal(self, signum: int) -> None:
        for session in self._sessions:
            session.send(signal.Signals(signum).name)

    def close(self) -> None:
        for session in self._sessions:
            session.hang_up()
        running = [session.process for session in self._sessions if session.hello]
        wait_until(lambda: all(process.poll() is not None for process in running), 2 * GRACE_SECONDS)
        super().close()

    def conclude(self, returncodes: Sequence[int | None], status: int) -> int:
        deadline = time.monotonic() + 0.5
        lost = []
        for session, returncode in zip(self._sessions, returncodes, strict=True):
            session.drain(deadline)
            was_killed = returncode is not None and returncode < 0
            went_on = self.survives_a_node and session is not self._sessions[0]  # node 0 has said what was lost
            if (returncode == _SSH_FAILED or was_killed) and not went_on:
                lost.append(session.lost())
        if lost:
            status = 1
        self._output.finish(lost, status)
        return status


class _Session:
    """One OpenSSH connection to one host, and what its failures mean.

    Args:
        on_line: Gets each line that the node prints once it is ready, and whether that was on stderr.

    Attributes:
        hello: The far end's version and address. It is empty until the login has worked.
    """

    process: subprocess.Popen[bytes]

    def __init__(self, host: Host, on_line: Callable[[str, bool], None]) -> None:
        self.host = host
        self._on_line = on_line
        self.hello: dict[str, str] = {}
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # safe to fill from a signal handler

    def open(self, login: _Login) -> subprocess.Popen[bytes]:
        """Start mnlaunch's far end. May be called again after a failed login."""
        self._said: deque[str] = deque(maxlen=15)
        self._settled = threading.Event()  # the login has worked, or ssh has ended
        self._outbox = queue.SimpleQueue()
        try:
            process = subprocess.Popen(
                [*login.command, "--", self.host.destination, _BOOTSTRAP],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=login.environ,
                start_new_session=True,  # so that Ctrl-C reaches us alone, and the node's last words still arrive
            )
        except OSError as problem:
            fix = "install the OpenSSH client, and check `ulimit -n`."
            raise Failure(self._finding("host-unreachable", f"Cannot run ssh: {problem.strerror}.", fix)) from None
        self.process = process
        self._opened = time.monotonic()
        self.send("".join(f"{name}={value}\n" for name, value in login.variables.items()))
        _thread(self._write, process.stdin, self._outbox)
        self._stdout_reader = _thread(self._read, process.stdout, False)
        self._stderr_reader = _thread(self._read, process.stderr, True)
        return process

    def await_login(self, seconds: float) -> bool:
        """Whether the far end is ready, or has failed, that long after `open`."""
        return self._settled.wait(max(self._opened + seconds - time.monotonic(), 0))

    def login_failure(self, timeout: float) -> Finding | None:
        """Waits for the login, and returns why it failed, or None if it worked."""
        name = self.host.name
        destination = self.host.destination
        if not self.await_login(timeout):
            message = f"ssh did not get {destination} to start mnlaunch in time.{self._last_words()}"
            return self._finding("host-unreachable", message, f"try `ssh {destination} true`, or raise --timeout.")
        if self.hello.get("version") == __version__:
            return None
        if self.hello:
            message = f"{name} has mnlaunch {self.hello.get('version')}, and this machine has {__version__}."
            return self._finding("version-mismatch", message, "install the same release everywhere.")
        self.hang_up()
        wait_until(lambda: self.process.poll() is not None, 5)
        self.drain(time.monotonic() + 0.5)
        return self._failure_before_hello()

    def _failure_before_hello(self) -> Finding:
        name = self.host.name
        destination = self.host.destination
        said = self._last_words()
        if self.process.returncode == _SSH_FAILED:
            fixes = (fix for sign, fix in _FIXES.items() if sign in said)
            fix = next(fixes, "check that it is up, and that `ssh {destination} true` works.")
            message = f"ssh cannot log in to {destination}.{said}"
            return self._finding("host-unreachable", message, fix.format(destination=destination))
        if self.process.returncode == _NO_FOLDER:
            message = f"The working folder {os.getcwd()} is missing on {name}."
            return self._finding("path-missing", message, "mount or copy it to the same path on every host.")
        message = f"{name} cannot start mnlaunch with {sys.executable}.{said}"
        fix = "install mnlaunch at the same path on every host, or keep the environment on shared storage."
        return self._finding("install-missing", message, fix)

    @property
    def was_dropped(self) -> bool:
        """Whether sshd closed the connection before the login, so that another try may work."""
        return not self.hello and self.process.poll() == _SSH_FAILED and bool(_DROPPED.search(self._last_words()))

    def lost(self) -> Finding:
        """The error for a connection that broke after the login."""
        message = f"The ssh connection to {self.host.destination} broke. Running nodes save and stop by themselves."
        return self._finding("host-unreachable", message, "check the machine and its network, and run the job again.")

    def _finding(self, code: str, message: str, fix: str) -> Finding:
        return Finding(code, message, fix, nodes=(self.host.name,))

    def _last_words(self) -> str:
        return "".join(f"\n{line[:300]}" for line in list(self._said))

    def send(self, line: str) -> None:
        """Queues a line for the far end. A signal handler may call this."""
        self._outbox.put(line)

    def hang_up(self) -> None:
        """Ends the far end's input, which it takes as the order to save and stop."""
        self._outbox.put(None)

    def drain(self, deadline: float) -> None:
        """Waits for the rest of the output: for stderr only until `deadline`, on the monotonic clock.

        A ControlPersist master may hold stderr open long after the end, but never stdout.
        """
        self._stdout_reader.join(10)
        self._stderr_reader.join(max(deadline - time.monotonic(), 0))

    def _write(self, pipe: IO[bytes], outbox: queue.SimpleQueue[str | None]) -> None:
        with contextlib.suppress(OSError), pipe:
            while True:
                try:
                    line = outbox.get(timeout=_HEARTBEAT_SECONDS)
                except queue.Empty:
                    line = ""  # a heartbeat
                if line is None:
                    return
                pipe.write(line.encode(errors="surrogateescape") + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes], is_stderr: bool) -> None:
        # A lone carriage return ends a line too, or a progress bar would show nothing until it is full.
        with open(pipe.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for text in iter(lambda: lines.readline(1 << 24), ""):
                line = text.rstrip("\n")
                if self.hello:
                    self._on_line(line, is_stderr)
                elif hello := re.fullmatch(re.escape(READY) + r"(\{.*\})", line):
                    self.hello = json.loads(hello[1])
                    self._settled.set()
                elif line.strip("@ "):  # ssh's complaints, or a login script's chatter
                    self._said.append(line)
        if not is_stderr:
            self._settled.set()


class _Output:
    """Prints the nodes' lines, each after its host's name. With --json, it joins their reports into one."""

    def __init__(self, names: list[str], as_json: bool) -> None:
        width = max(map(len, names)) + 2
        self._labels = [f"[{name}]".ljust(width) for name in names]
        self._as_json = as_json
        self._reports: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()

    @property
    def columns(self) -> int:
        """What is left of a row of the terminal after a label."""
        return max(shutil.get_terminal_size().columns - len(self._labels[0]) - 1, 40)

    def line(self, node: int, text: str, is_stderr: bool) -> None:
        """Takes one line of a node's output, from any thread."""
        if self._as_json and not is_stderr and text.startswith('{"ok"'):
            with contextlib.suppress(ValueError):
                self._reports[node] = json.loads(text)
                return
        if text.strip():
            stream = sys.stderr if is_stderr or self._as_json else sys.stdout
            with self._lock, contextlib.suppress(OSError):  # as under `| head`: the nodes must not block on it
                print(self._labels[node], text, file=stream, flush=True)

    def finish(self, lost: list[Finding], status: int) -> None:
        """Reports the lost connections.

        With --json, it prints one object: the first node's report, with every node's findings.
        """
        if not self._as_json:
            if lost:
                raise Failure(*lost)
            return
        reports = [self._reports[node] for node in sorted(self._reports)]
        findings = []
        for report in reports:
            findings += [Finding.from_dict(item) for item in report["findings"]]
        findings = list(dict.fromkeys(findings + lost))
        joined = dict(reports[0]) if reports else {}
        joined["ok"] = not status and ok(findings)
        joined["findings"] = [finding.to_dict() for finding in findings]
        print(json.dumps(joined))


def _knows(option: str, environ: Mapping[str, str]) -> bool:
    """Whether this ssh takes the option. It reads options in order, and -V ends it before any connection or config."""
    try:
        return subprocess.run(["ssh", option, "-V"], env=environ, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):  # the login will say why
        return False


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
