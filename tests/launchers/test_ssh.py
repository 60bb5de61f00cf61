"""Launching from one machine, through real sshd on namespace hosts."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from mnlaunch.supervision.output_dir import newest_checkpoint
from tests.support.hosts import MNLAUNCH
from tests.support.slurm import until
from tests.support.sshd import SshHosts

HOSTILE = "a b'c\"d $(touch pwned) `touch pwned` ;#*%h\\ é"
SECRETS = {"HF_TOKEN": "hf_" + "notreal" * 5, "MNLAUNCH_SECRET": "not-a-real-shared-secret"}
TUNING = {"NCCL_DEBUG": "WARN", "OFI_NCCL_PROTOCOL": "RDMA", "RDMAV_FORK_SAFE": "1"}
PREFLIGHT = [*MNLAUNCH, "preflight", "job.yaml", "--no-collective"]
SCRIPT = """
import json, os, subprocess, sys, time
subprocess.Popen(["sleep", "1000"], start_new_session=True)
print("hello from rank", os.environ["RANK"])
record = {"words": sys.argv[1:], "value": os.environ["V"], "token": len(os.environ["HF_TOKEN"]), "folder": os.getcwd()}
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump(record, file)
time.sleep(1000)
"""


@pytest.fixture(scope="module")
def hosts():
    with SshHosts(2) as hosts:
        yield hosts


@pytest.fixture
def ssh(hosts):
    yield hosts
    (hosts.dot_ssh / "config").unlink(missing_ok=True)
    hosts.trust(*hosts.nodes)
    until(lambda: not hosts.leftovers(), lambda: f"these to end: {commands(hosts)}", 60)


def commands(ssh):
    """The command line of each process on the hosts."""
    found = {}
    for pid in ssh.leftovers():
        with contextlib.suppress(psutil.Error):
            found[pid] = " ".join(psutil.Process(pid).cmdline())
    return found


def write_job(folder, hosts=("node-0", "node-1"), **sections):
    (folder / "train.py").write_text(SCRIPT)
    cluster = {"hosts": hosts if isinstance(hosts, str) else list(hosts), "device": "cpu"}
    (folder / "job.yaml").write_text(yaml.safe_dump({"cluster": cluster, "script": "train.py", **sections}))


def errors(result):
    assert result.returncode == 1, result.output
    return [finding for finding in json.loads(result.stdout)["findings"] if finding["severity"] == "error"]


def test_one_command_checks_every_host_and_labels_its_output(ssh, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    write_job(folder)
    result = ssh.run(PREFLIGHT, cwd=folder)
    assert result.returncode == 0, result.output
    assert {line.split()[0] for line in result.output.splitlines()} == {"[node-0]", "[node-1]"}
    assert not list(tmp_path.rglob("pwned")) + list(ssh.home.rglob("pwned"))


def test_a_hostfile_of_aliases_follows_the_user_s_config_and_json_is_one_object(ssh, tmp_path):
    shared = f"Host *\nControlMaster auto\nControlPersist 3\nControlPath {ssh.folder}/%h\nRequestTTY force\n"
    (ssh.dot_ssh / "config").write_text(
        f"Host one\nHostName node-1\nHost two\nHostName node-0\nProxyJump one\n{shared}"
    )
    (tmp_path / "hostfile").write_text("one slots=2\nroot@two slots=2\n")
    write_job(tmp_path, "hostfile", parallel={"tp": 4})
    result = ssh.run([*PREFLIGHT, "--json"], cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert json.loads(result.stdout)["ok"]
    assert ssh.nodes[1].address in result.stdout


def test_a_config_for_interactive_use_and_a_dropped_login_do_no_harm(ssh, tmp_path):
    interactive = [
        "LocalForward 8888 localhost:8888",
        "ExitOnForwardFailure yes",
        "RemoteCommand tmux",
        "StdinNull yes",
    ]
    interactive += ["SessionType none", "ForkAfterAuthentication yes", "PermitLocalCommand yes", "LocalCommand cat"]
    # The first connection is closed before sshd's greeting, as beyond its MaxStartups.
    drop_once = f"ProxyCommand sh -c 'mkdir {tmp_path}/dropped || exec ssh -F none -W %h:%p node-0'"
    (ssh.dot_ssh / "config").write_text("\n".join(["Host node-1", drop_once, "Host *", *interactive]))
    write_job(tmp_path)
    result = ssh.run([*PREFLIGHT, "--timeout=120"], cwd=tmp_path)
    assert result.returncode == 0 and (tmp_path / "dropped").exists(), result.output


def test_an_unknown_host_key_is_not_accepted(ssh, tmp_path):
    write_job(tmp_path)
    ssh.trust(ssh.nodes[0])
    (ssh.dot_ssh / "config").write_text("LogLevel QUIET\n")
    (finding,) = errors(ssh.run([*PREFLIGHT, "--json"], cwd=tmp_path))
    assert (finding["code"], finding["nodes"]) == ("host-unreachable", ["node-1"])
    assert "host key" in finding["fix"]
    assert "node-1" not in (ssh.dot_ssh / "known_hosts").read_text()


def test_every_unreachable_host_is_named_and_no_node_starts(ssh, tmp_path):
    write_job(tmp_path, ["node-0", "node-1", "misspelt", f"nobody@{ssh.nodes[0].address}"])
    with ssh.stopped(1):
        findings = errors(ssh.run([*PREFLIGHT, "--json"], cwd=tmp_path))
    assert {finding["code"] for finding in findings} == {"host-unreachable"}
    reasons = ["Connection refused", "Could not resolve", "Permission denied"]
    assert all(reason in finding["message"] for reason, finding in zip(reasons, findings, strict=True))
    assert {path.name for path in tmp_path.iterdir()} == {"job.yaml", "train.py"}


def test_a_host_that_never_answers_is_given_up_on(ssh, tmp_path):
    (ssh.dot_ssh / "config").write_text("Host node-1\nProxyCommand cat 3>&1 >/dev/null\n")
    write_job(tmp_path, ["node-1"])
    (finding,) = errors(ssh.run([*PREFLIGHT, "--json", "--timeout=1"], cwd=tmp_path))
    assert "in time" in finding["message"]


@pytest.mark.parametrize("code", ["install-missing", "path-missing"])
def test_a_host_without_the_install_or_the_folder_is_a_finding(ssh, tmp_path, code):
    folder = tmp_path / "work"
    folder.mkdir()
    write_job(folder)
    packages = Path(psutil.__file__).parents[1]
    with ssh.without(1, packages if code == "install-missing" else tmp_path):
        (finding,) = errors(ssh.run([*PREFLIGHT, "--json"], cwd=folder))
    assert (finding["code"], finding["nodes"]) == (code, ["node-1"])
    assert (sys.executable if code == "install-missing" else str(folder)) in finding["message"]


@contextlib.contextmanager
def stuck_in_rendezvous(ssh, folder):
    """A launch whose nodes keep waiting for each other. Yields the launcher, and the nodes' process ids."""

    def nodes():
        return [pid for pid, command in commands(ssh).items() if "--node-rank" in command]

    write_job(folder)
    rule = "chain input { type filter hook input priority 0; tcp dport 29500 drop; }"
    ssh.nodes[0].run("nft", "-f", "-", input=f"table inet wall {{\n{rule}\n}}")
    try:
        launcher = ssh.start([*PREFLIGHT, "--timeout=600"], {**SECRETS, **TUNING, "PRIVATE": "1"}, folder)
        until(lambda: len(nodes()) == 2, lambda: launcher.so_far().output)
        yield launcher, nodes()
    finally:
        ssh.nodes[0].run("nft", "delete table inet wall")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_tokens_stay_off_command_lines_and_nothing_outlives_the_launcher(ssh, tmp_path, signum):
    with stuck_in_rendezvous(ssh, tmp_path) as (launcher, nodes):
        for pid in nodes:
            environ = psutil.Process(pid).environ()
            assert {**SECRETS, **TUNING}.items() <= environ.items()
            assert "PRIVATE" not in environ
        assert not any(secret in command for secret in SECRETS.values() for command in commands(ssh).values())
        if signum == signal.SIGINT:
            os.killpg(launcher.popen.pid, signum)  # as a terminal does
            assert launcher.wait(60).returncode == 130
            assert not any(map(psutil.pid_exists, nodes))
        else:
            launcher.popen.kill()
            launcher.wait(60)
        until(lambda: not ssh.leftovers(), lambda: commands(ssh), 60)


def test_term_reaches_every_node_and_the_launcher_waits_for_them(ssh, tmp_path):
    with stuck_in_rendezvous(ssh, tmp_path) as (launcher, nodes):
        launcher.popen.terminate()
        assert launcher.wait(120).returncode == 128 + signal.SIGTERM  # killed itself, it would have a negative status
        assert not any(map(psutil.pid_exists, nodes))


def test_a_node_stops_when_its_launcher_falls_silent(hosts):
    impatient = "from mnlaunch.launchers import remote; remote.SILENCE_SECONDS = 2; raise SystemExit(remote.main())"
    job = {"cluster": {"nodes": 2, "master_addr": "node-0", "device": "cpu"}}
    work = {"arguments": ["preflight", "/dev/stdin", "--node-rank=1"], "job": json.dumps(job), "env": {}}
    with subprocess.Popen(hosts.nodes[1].wrap([sys.executable, "-c", impatient]), stdin=subprocess.PIPE) as far_end:
        far_end.stdin.write(json.dumps(work).encode() + b"\n")
        far_end.stdin.flush()
        assert far_end.wait(60) == 130
    assert not any("--node-rank" in command for command in commands(hosts).values())


def test_a_connection_that_breaks_is_named(ssh, tmp_path):
    with stuck_in_rendezvous(ssh, tmp_path) as (launcher, _):
        for pid, command in commands(ssh).items():
            if command.startswith("sshd: root"):
                os.kill(pid, signal.SIGKILL)
        result = launcher.wait(120)
    assert result.returncode == 1
    assert re.findall(r"host-unreachable +(\S+)", result.stdout) == ["node-0", "node-1"]


@pytest.mark.slow
def test_a_run_gets_its_values_as_text_and_dies_with_its_launcher(ssh, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    value = f"{HOSTILE}\nsecond line"
    write_job(folder, env={"V": value}, train={"note": value})
    launcher = ssh.start([*MNLAUNCH, "run", "job.yaml"], SECRETS, folder)
    ranks = [folder / f"rank-{rank}.json" for rank in range(2)]

    def started():
        assert launcher.popen.poll() is None, launcher.so_far().output
        return all(path.exists() and path.stat().st_size for path in ranks)

    until(started, lambda: launcher.so_far().output, 300)
    until(lambda: re.search(r"^\[node-0\] .*hello from rank 0", launcher.so_far().output, re.M), "rank 0's output")
    launcher.popen.kill()
    output = launcher.wait(60).output
    until(lambda: not ssh.leftovers(), lambda: commands(ssh), 60)

    for record in (json.loads(path.read_text()) for path in ranks):
        assert f"--note={value}" in record["words"]
        assert (record["value"], record["folder"], record["token"]) == (value, str(folder), len(SECRETS["HF_TOKEN"]))
    files = [path for root in (tmp_path, ssh.home) for path in root.rglob("*") if path.is_file()]
    assert "pwned" not in {path.name for path in files}
    written = output.encode() + b"".join(path.read_bytes() for path in files)
    assert not any(secret.encode() in written for secret in SECRETS.values())


@pytest.mark.slow
def test_a_run_saves_when_its_connections_break(ssh, tmp_path, workload):
    train = {"max_steps": 100_000, "save_steps": 100_000, "save_only_model": True}
    path = workload.job(tmp_path, cluster={"hosts": ["node-0", "node-1"], "procs_per_node": 1}, train=train)
    launcher = ssh.start([*MNLAUNCH, "run", path], cwd=tmp_path)
    until(lambda: "step 2/" in launcher.so_far().output, lambda: launcher.so_far().output, 300)
    for client in psutil.Process(launcher.popen.pid).children():
        client.kill()
    assert launcher.wait(120).returncode == 1
    until(lambda: not ssh.leftovers(), lambda: commands(ssh), 120)
    verdict = json.loads((tmp_path / "out/mnlaunch/verdict.json").read_text())
    assert verdict["outcome"] == "stopped"
    assert newest_checkpoint(tmp_path / "out").name == f"checkpoint-{verdict['step']}"


@pytest.mark.slow
def test_tp_with_zero3_over_ssh_matches_one_process(ssh, tmp_path, workload):
    cluster = {"hosts": ["node-0", "node-1"], "procs_per_node": 2}
    path = workload.job(tmp_path, cluster=cluster, parallel={"tp": 2, "zero_stage": 3})
    result = ssh.run([*MNLAUNCH, "run", path], cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.output
    assert "tp 2 x dp 2" in result.output
    workload.assert_matches(tmp_path / "out")
