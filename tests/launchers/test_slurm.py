"""`submit`, the templates and plain `srun`, on a real Slurm cluster of four namespace hosts."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cluster.slurm import expand_hostlist
from tests.support.hosts import MNLAUNCH
from tests.support.runs import loop_job, processes_of, rank_process
from tests.support.slurm import Slurm, until

TEMPLATES = Path(__file__).parents[2] / "slurm"
HOSTILE = "a b'c\"d $(touch pwned) `touch pwned` ;#*%j é"
NO_GPUS = ["--set", "cluster.device=cpu"]  # the nodes' GPUs exist only in name

# Put in slurm.srun, where a container's command would go, each of these stands in for mnlaunch and needs no torch.
RECORD = """
import json, os, sys
record = {"words": sys.argv[1:], "job": sys.stdin.read(), "env": dict(os.environ), "folder": os.getcwd()}
json.dump(record, open(f"record-{os.environ['SLURM_NODEID']}.json", "w"))
"""
FAIL_ON_NODE_1 = """
import os, sys, time
if os.environ["SLURM_NODEID"] == "0":
    time.sleep(1000)
print("node 1 gives up", flush=True)
sys.exit(7)
"""
NEVER_DONE_SAVING = """
import os, signal, time
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
print("attempt", os.environ.get("SLURM_RESTART_COUNT", "0"), flush=True)
if "SLURM_RESTART_COUNT" not in os.environ:
    time.sleep(1000)
"""
REQUEUE_ON_SIGNAL = """
import os, signal, sys
from mnlaunch.launchers.slurm import requeue
wanted = {signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("attempt", os.environ.get("SLURM_RESTART_COUNT", "0"), flush=True)
if "SLURM_RESTART_COUNT" not in os.environ:
    name = signal.sigwait(wanted).name
    answer = requeue({**os.environ, "PATH": os.environ.get("TASK_PATH", os.environ["PATH"])})
    with open("answers", "a") as answers:
        print(name, answer, file=answers)
    sys.exit(143)
"""


@pytest.fixture(scope="module")
def cluster():
    with Slurm(4) as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run(["scancel", "--me"])
    cluster.wait_until_idle()


def write_job(folder, task=None, *words, **sections):
    job = {"cluster": {"nodes": 2, "device": "cpu"}, "script": "train.py", **sections}
    if task:
        job["slurm"] = {**job.get("slurm", {}), "srun": [sys.executable, "-c", task, *words]}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("record-*.json"))]


def text_of(path):
    return path.read_text() if path.exists() else ""


@st.composite
def ranges(draw):
    low, width = draw(st.sampled_from([0, 1, 8, 9, 42, 98, 999])), draw(st.integers(0, 4))
    first, last = (str(number).zfill(width) for number in (low, low + draw(st.integers(0, 3))))
    return draw(st.sampled_from([first, f"{first}-{last}", f"{first}-{int(last)}"]))


NAMES = st.sampled_from(["n", "gpu-", "rack1_blade", "a.b", "x0", "N07"])
BRACKETS = st.lists(ranges(), min_size=1, max_size=3).map(lambda items: f"[{','.join(items)}]")
ENTRIES = NAMES | st.lists(st.tuples(NAMES, BRACKETS).map("".join), min_size=1, max_size=3).map("".join)


@given(st.lists(ENTRIES, min_size=1, max_size=4), st.sampled_from([",", " ", ", "]))
def test_host_lists_expand_as_scontrol_does(cluster, entries, separator):
    text = separator.join(entries)
    conf = f"SLURM_CONF={cluster.env['SLURM_CONF']}"
    assert expand_hostlist(text) == cluster.login.run("env", conf, "scontrol", "show", "hostnames", text).split()


def test_every_value_arrives_as_the_same_text_and_later_edits_do_not(slurm, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    value = f"{HOSTILE}\\\nJOB\n#SBATCH --nodes=1"
    options = {"hold": True, "comment": f"{HOSTILE}\\", "cpus_per_task": 3, "setup": ["export FROM_SETUP=$((6 * 7))"]}
    path = write_job(folder, RECORD, value, name=HOSTILE, env={"V": value}, train={"note": value}, slurm=options)
    job_id, log = slurm.submit(path, folder, "--set", "batch.micro=5", env={"SBATCH_JOB_NAME": "from the shell"})
    path.write_text("name: edited")
    slurm.run(["scontrol", "release", job_id])
    assert slurm.wait(job_id) == "COMPLETED", text_of(log)

    assert log.exists()
    assert slurm.run(["squeue", "-htall", "-j", job_id, "-o%k"]).stdout == f"{HOSTILE}\\\n"
    assert not list(tmp_path.rglob("pwned"))
    assert [record["env"]["SLURMD_NODENAME"] for record in records(folder)] == ["node-0", "node-1"]
    for record in records(folder):
        job, env = yaml.safe_load(record["job"]), record["env"]
        assert (job["name"], job["env"]["V"], job["train"]["note"]) == (HOSTILE, value, value)
        assert job["batch"] == {"micro": 5}
        assert (record["folder"], record["words"]) == (str(folder), [value, "mnlaunch", "run", "/dev/stdin"])
        assert (env["SLURM_JOB_NAME"], env["SLURM_CPUS_PER_TASK"], env["FROM_SETUP"]) == (HOSTILE, "3", "42")
        assert env["MASTER_PORT"] == str(20000 + int(job_id))
    (secret,) = {record["env"]["MNLAUNCH_SECRET"] for record in records(folder)}
    assert len(secret) >= 32


@pytest.mark.parametrize(("options", "cpus"), [({}, "4"), ({"cpus-per-gpu": 1, "output": "new/%x-%4j.txt"}, "2")])
def test_each_task_gets_its_node_s_gpus_and_cpus(slurm, tmp_path, options, cpus):
    path = write_job(tmp_path, RECORD, cluster={"nodes": 2, "procs_per_node": 2}, slurm=options)
    job_id, log = slurm.submit(path, tmp_path)
    assert slurm.wait(job_id) == "COMPLETED", text_of(log)
    assert log.exists()
    given = [
        (record["env"]["CUDA_VISIBLE_DEVICES"], record["env"]["SLURM_CPUS_ON_NODE"]) for record in records(tmp_path)
    ]
    assert given == [("0,1", cpus)] * 2


def test_the_shell_s_sbatch_variables_do_not_override_the_job(slurm, tmp_path):
    env = {"SBATCH_MEM_PER_NODE": "7", "SBATCH_NO_REQUEUE": "1", "SBATCH_ARRAY_INX": "0-1", "SBATCH_TIMELIMIT": "9"}
    job_id, _ = slurm.submit(write_job(tmp_path, slurm={"hold": True, "mem": 20}), tmp_path, env=env)
    job = slurm.show(job_id)
    assert (job["MinMemoryNode"], job["Requeue"], job.get("ArrayTaskId")) == ("20M", "1", None)
    assert job["TimeLimit"] == "00:09:00", "the job sets no time, so the shell's counts"


def test_follow_ends_when_slurm_will_never_start_the_job(slurm, tmp_path):
    first, _ = slurm.submit(write_job(tmp_path, slurm={"hold": True}), tmp_path)
    path = write_job(tmp_path, slurm={"dependency": f"afterok:{first}"})
    following = slurm.start([*MNLAUNCH, "submit", path, "--follow"], cwd=tmp_path)
    until(lambda: "Submitted" in following.so_far().stdout, lambda: following.so_far().output)
    slurm.run(["scancel", first])
    result = following.wait(90)
    assert result.returncode == 1 and "DependencyNeverSatisfied" in result.stdout, result.output


def test_follow_ends_when_the_job_is_too_long_for_its_partition(slurm, tmp_path):
    path = write_job(tmp_path, slurm={"partition": "urgent", "time": 600})
    result = slurm.run([*MNLAUNCH, "submit", path, "--follow"], cwd=tmp_path, timeout=60)
    assert result.returncode == 1 and "by itself: PartitionTimeLimit" in result.stdout, result.output


def test_an_ordinary_user_s_tasks_can_read_the_job(slurm):
    folder = slurm.folder / "nobody"
    folder.mkdir()
    shutil.chown(folder, "nobody")
    write_job(folder, slurm={"srun": ["sh", "-c", 'echo "$(id -un) reads $(grep -m1 ^name "$3")"', "sh"]})
    assert slurm.run([*MNLAUNCH, "generate", "job.yaml", "--out=."], cwd=folder).returncode == 0
    as_nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    job_id = slurm.run([*as_nobody, "sbatch", "--parsable", "job.sbatch"], cwd=folder).stdout.strip()
    assert slurm.wait(job_id) == "COMPLETED"
    assert (folder / f"job-{job_id}.log").read_text().count("nobody reads name: job") == 2


def test_one_failing_node_ends_the_job_and_follow_reports_it(slurm, tmp_path):
    result = slurm.run([*MNLAUNCH, "submit", write_job(tmp_path, FAIL_ON_NODE_1), "--follow"], cwd=tmp_path)
    job = slurm.show(re.search(r"job (\d+)", result.stdout)[1])
    assert (job["JobState"], job["ExitCode"], result.returncode) == ("FAILED", "1:0", 1)
    assert "node 1 gives up" in result.stdout
    assert "ended as FAILED" in result.stderr


def test_a_failed_preflight_stands_once_in_the_shared_log(slurm, tmp_path):
    job_id, log = slurm.submit(loop_job(tmp_path, cluster={"nodes": 3, "interface": "eth9"}), tmp_path)
    assert slurm.wait(job_id) == "FAILED"
    assert log.read_text().count("✗ interface-missing") == 1, log.read_text()


@pytest.mark.slow
def test_only_node_0_prints_a_verdict_unless_it_is_the_one_lost(slurm, tmp_path):
    job_id, log = slurm.submit(loop_job(tmp_path, supervise={"max_restarts": 1}), tmp_path)
    until(lambda: "did step 3." in text_of(log), lambda: text_of(log))
    rank_process(slurm.nodes[1], 1).kill()
    until(lambda: "did step" in text_of(log).partition("Restart 1")[2], lambda: text_of(log))
    assert [text_of(log).count(words) for words in ("✗ rank-killed", "Restart 1", "Preflight passed")] == [1, 1, 2]

    for process in processes_of(slurm.nodes[0]):
        process.suspend()
    until(lambda: "Node 0 (node-0, rank 0) was lost" in text_of(log), lambda: text_of(log))
    assert slurm.wait(job_id) == "FAILED"


def test_a_failing_set_up_line_ends_the_job_with_its_status(slurm, tmp_path):
    path = write_job(tmp_path, RECORD, slurm={"setup": "sh -c 'exit 7'\ntrue"})
    assert slurm.run([*MNLAUNCH, "submit", path, "--follow"], cwd=tmp_path).returncode == 7
    assert not records(tmp_path)


def test_ctrl_c_stops_following_and_leaves_the_job(slurm, tmp_path):
    following = slurm.start([*MNLAUNCH, "submit", write_job(tmp_path, slurm={"hold": True}), "--follow"], cwd=tmp_path)
    until(lambda: "is waiting: JobHeld" in following.so_far().stderr, lambda: following.so_far().output)
    following.popen.send_signal(signal.SIGINT)
    result = following.wait(60)
    assert result.returncode == 130
    assert slurm.show(re.search(r"scancel (\d+)", result.stderr)[1])["JobState"] == "PENDING"


def test_dry_run_submits_nothing_and_slurm_s_refusal_is_a_finding(slurm, tmp_path):
    command = [*MNLAUNCH, "submit", write_job(tmp_path, slurm={"partition": "absent"})]
    dry = slurm.run([*command, "--dry-run"], cwd=tmp_path)
    assert (dry.returncode, dry.stdout.split("\n")[0]) == (0, "#!/bin/bash")
    refused = slurm.run(command, cwd=tmp_path)
    assert refused.returncode == 1
    assert "submit-failed" in refused.stdout and "invalid partition" in refused.stdout.lower()
    assert list(tmp_path.iterdir()) == [tmp_path / "job.yaml"]


def start_waiting_job(slurm, folder, env=None, **options):
    job_id, log = slurm.submit(write_job(folder, REQUEUE_ON_SIGNAL, slurm=options), folder, env=env)
    until(lambda: text_of(log).count("attempt 0") == 2, lambda: text_of(log))
    return job_id, log


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["time limit", "preemption", "warning in a container"])
def test_a_stopped_job_requeues_and_appends_to_its_log(slurm, tmp_path, cause):
    env = {"TASK_PATH": "/nowhere"} if "container" in cause else None
    job_id, log = start_waiting_job(slurm, tmp_path, env, time=1 if cause == "time limit" else 60)
    if cause == "preemption":
        slurm.preempt()
    elif cause != "time limit":
        slurm.run(["scancel", "--signal=USR1", job_id])
    slurm.release(job_id)
    assert slurm.wait(job_id) == "COMPLETED"
    assert re.findall(r"attempt (\d)", log.read_text()) == ["0", "0", "1", "1"]
    assert not list(tmp_path.glob(".requeue-*"))


@pytest.mark.slow
def test_a_job_that_is_killed_at_its_time_limit_while_it_saves_requeues(slurm, tmp_path):
    job_id, log = slurm.submit(write_job(tmp_path, NEVER_DONE_SAVING, slurm={"time": 60}), tmp_path)
    until(lambda: text_of(log).count("attempt 0") == 2, lambda: text_of(log))
    slurm.run(["scontrol", "update", f"JobId={job_id}", "EndTime=now+2"])
    slurm.release(job_id)
    assert slurm.wait(job_id) == "COMPLETED"
    assert re.findall(r"attempt (\d)", log.read_text()) == ["0", "0", "1", "1"]
    assert "DUE TO TIME LIMIT" in log.read_text()
    assert not list(tmp_path.glob(".overruns-*"))


def test_a_heterogeneous_step_whose_first_component_sorts_last(slurm, tmp_path):
    preflight = [*MNLAUNCH, "preflight", "--no-collective", "--timeout=60", *NO_GPUS]
    first, second = (["-N1", "-n1", f"--nodelist={name}", *preflight] for name in ("node-1", "node-0"))
    result = slurm.run(["salloc", "--nodelist=node-[0-1]", "srun", *first, ":", *second], cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert "Preflight passed: 2 x 1 ranks" in result.output


@pytest.mark.parametrize("has_scontrol", [True, False])
def test_scancel_does_not_requeue(slurm, tmp_path, has_scontrol):
    job_id, _ = start_waiting_job(slurm, tmp_path, None if has_scontrol else {"TASK_PATH": "/nowhere"})
    slurm.run(["scancel", job_id])
    assert slurm.wait(job_id) == "CANCELLED"
    assert set(text_of(tmp_path / "answers").splitlines()) == {f"SIGTERM {not has_scontrol}"}
    assert slurm.show(job_id)["Restarts"] == "0"


def test_srun_needs_no_flags_and_no_scontrol(slurm, tmp_path):
    srun = ["srun", "--nodelist=node-[1-3]", "--output=%N.json", "--error=%N.log", "env", "PATH=/nowhere"]
    result = slurm.run([*srun, *MNLAUNCH, "preflight", "--no-collective", "--json"], cwd=tmp_path)
    assert result.returncode == 0, result.output
    verdicts = {path.stem: json.loads(path.read_text())["ok"] for path in tmp_path.glob("*.json")}
    assert verdicts == {"node-1": True, "node-2": True, "node-3": True}


@pytest.mark.parametrize(
    ("options", "flags", "lines"),
    [
        (["--ntasks-per-node=2"], [], ["--ntasks-per-node=1"]),
        (["--ntasks-per-node=2", "--gpus-per-task=1"], [], ["--ntasks-per-node=1", "--gpus-per-node=2"]),
        (["--ntasks=1", "--gpus-per-task=1"], ["--num_processes=2"], ["--gpus-per-node=2"]),
        ([], ["--num_machines=3"], ["--nodes=3"]),
    ],
)
def test_a_wrong_allocation_names_the_sbatch_line(slurm, tmp_path, options, flags, lines):
    result = slurm.run(["srun", "-N1", *options, *MNLAUNCH, "preflight", *flags], cwd=tmp_path)
    assert result.returncode == 1
    assert set(re.findall(r"#SBATCH ([\w=-]+)", result.output)) == set(lines), result.output


def run_template(slurm, folder, name, nodes, *arguments, env=None):
    job_id = slurm.sbatch(f"--nodes={nodes}", TEMPLATES / f"{name}.sbatch", *arguments, cwd=folder, env=env)
    return slurm.wait(job_id, 600), (folder / f"{name}-{job_id}.log").read_text()


@pytest.mark.slow
def test_the_preflight_template_passes_on_four_nodes(slurm, tmp_path):
    state, log = run_template(slurm, tmp_path, "preflight", 4, *NO_GPUS)
    assert state == "COMPLETED", log
    assert all(node.name in log for node in slurm.nodes)


@pytest.mark.slow
def test_the_preflight_template_names_a_firewalled_node(slurm, tmp_path):
    rule = 'iifname "eth0" tcp dport != 6818 tcp flags & (syn | ack) == syn drop'  # only slurmd's port is open
    chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
    slurm.nodes[2].run("nft", "-f", "-", input=f"table inet wall {{\n{chain}\n}}")
    try:
        state, log = run_template(slurm, tmp_path, "preflight", 4, *NO_GPUS)
    finally:
        slurm.nodes[2].run("nft", "delete table inet wall")
    assert state == "FAILED", log
    assert "peer-blocked" in log
    assert set(re.findall(r"--exclude=(\S+)", log)) == {"node-2"}, log


@pytest.mark.slow
def test_the_container_template_runs_a_script_through_its_runtime(slurm, tmp_path):
    """The runtime is a stand-in that, like a container, hides Slurm's commands."""
    runtime = tmp_path / "bin/apptainer"
    runtime.parent.mkdir()
    hide = "mount --bind /dev/null $(command -v scontrol)"
    runtime.write_text(f'#!/bin/sh\nexport INSIDE="$5"\nshift 5\nexec unshare -m sh -c \'{hide}; exec "$@"\' sh "$@"\n')
    runtime.chmod(0o755)
    (tmp_path / "train.py").write_text("import os\nopen('rank-' + os.environ['RANK'], 'w').write(os.environ['INSIDE'])")
    env = {"IMAGE": "my image.sif", "PATH": f"{runtime.parent}{os.pathsep}{slurm.env['PATH']}"}
    state, log = run_template(slurm, tmp_path, "container", 2, write_job(tmp_path), env=env)
    assert state == "COMPLETED", log
    assert [path.read_text() for path in tmp_path.glob("rank-*")] == ["my image.sif"] * 2


@pytest.mark.slow
@pytest.mark.sweep
def test_tp_with_zero3_through_submit_matches_one_process(slurm, tmp_path, workload):
    path = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 2}, parallel={"tp": 2, "zero_stage": 3})
    result = slurm.run([*MNLAUNCH, "submit", path, "--follow"], cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.output
    assert "tp 2 x dp 2" in result.stdout
    workload.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_tp_with_zero3_through_the_template_matches_one_process(slurm, tmp_path, workload):
    state, log = run_template(slurm, tmp_path, "zero3_tp", 2, workload.job(tmp_path, cluster={"procs_per_node": 2}))
    assert state == "COMPLETED", log
    assert "tp 2 x dp 2" in log
    workload.assert_matches(tmp_path / "out")
