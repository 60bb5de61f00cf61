"""The sbatch script as text, and `generate`."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, reject
from hypothesis import strategies as st

from mnlaunch.configs.files import frozen_job
from mnlaunch.configs.sbatch import sbatch_script
from mnlaunch.configs.sbatch_options import request_findings, requested_memory, sbatch_options
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from, layout_of, load_job
from tests.support.hosts import MNLAUNCH

ROOT = Path(__file__).parents[2]
TRAIN = {"model_name_or_path": "model", "dataset_name": "data.jsonl", "learning_rate": 2e-5}


def job(slurm=None, **cluster):
    return job_from({"name": "demo", "cluster": cluster, "train": TRAIN, "slurm": slurm or {}})


def options(slurm=None, **cluster):
    return sbatch_options(job(slurm, **cluster), 2, Path("/runs"))


def script(slurm=None, **cluster):
    return sbatch_script(job(slurm, **cluster), options(slurm, **cluster), Path("/runs"))


def test_the_script_is_the_recorded_one(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/venv/bin/python")
    slurm = {"partition": "gpu", "time": "12:00:00", "setup": ["module load cuda"]}
    assert script(slurm, nodes=2, procs_per_node=8) == Path(__file__).with_name("job.sbatch").read_text()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_templates_and_generated_scripts_pass_shellcheck(tmp_path):
    (tmp_path / "plain").write_text(script(master_port=1234))
    (tmp_path / "container").write_text(script({"srun": {"container_image": "a b.sqsh"}}))
    templates = sorted(ROOT.glob("slurm/*.sbatch"))
    assert len(templates) == 4
    checked = subprocess.run(["shellcheck", *templates, *tmp_path.iterdir()], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        (
            {"Mail_Type": ["END", "FAIL"], "-p": "gpu", "--qos": "no"},
            {"mail-type": "END,FAIL", "partition": "gpu", "qos": "no"},
        ),
        ({"cpus-per-task": 32}, {"cpus-per-task": "32", "exclusive": None, "mem": None}),
        ({}, {"exclusive": True, "mem": "0"}),
        ({"exclusive": True, "cpus-per-task": 32}, {"mem": "0"}),
        ({"exclusive": "user"}, {"exclusive": "user", "mem": None}),
        ({"mem": "500G"}, {"exclusive": True, "mem": "500G"}),
        ({"mem-per-gpu": "64G"}, {"exclusive": True, "mem": None}),
        ({"mem": False}, {"mem": None}),
        ({"exclusive": "No", "hold": "yes"}, {"exclusive": None, "hold": True}),
        ({"gres": "gpu:a100:8"}, {"gres": "gpu:a100:8", "gpus-per-node": None}),
        ({"requeue": False}, {"requeue": None, "no-requeue": True}),
        ({"time": 10}, {"signal": "USR1@150"}),
        ({"time": "4:00"}, {"signal": "USR1@60"}),
        ({"time": "1-0"}, {"signal": "USR1@300"}),
        ({"time": 10, "signal": "USR1@500"}, {"signal": "USR1@500"}),
        ({"output": "logs/%x.out", "chdir": "50%"}, {"output": "/runs/50%%/logs/%x.out"}),
    ],
)
def test_the_job_s_options_are_laid_over_ours(slurm, expected):
    found = options(slurm, procs_per_node=8)
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("slurm", "gigabytes", "expected", "questioned"),
    [
        ({"time": "12:00:00"}, 2, "USR1@300", False),
        ({"time": "12:00:00"}, 988, "USR1@1260", False),
        ({}, 988, "USR1@1260", False),
        ({"time": 30}, 988, "USR1@900", True),
        ({"time": 30, "signal": "USR1@200"}, 988, "USR1@200", False),
        ({}, 100_000, "USR1@65535", True),
    ],
)
def test_the_warning_leaves_time_for_the_checkpoint(slurm, gigabytes, expected, questioned):
    given = job(slurm, device="cpu")
    assert sbatch_options(given, 2, Path("/runs"), gigabytes * 1e9)["signal"] == expected
    assert bool(request_findings(given, gigabytes * 1e9)) == questioned


@pytest.mark.parametrize(("signal", "seconds"), [("USR1@900", 900), ("R:USR1", 60)])
def test_the_ranks_are_told_how_long_the_warning_is(signal, seconds):
    assert f'MNLAUNCH_WARNING_SECONDS="${{MNLAUNCH_WARNING_SECONDS:-{seconds}}}"' in script({"signal": signal})


def test_the_memory_that_is_asked_for():
    asked = [requested_memory(job({"mem": mem})) for mem in ("500G", "1t", 4000, "64GB", 0, None)]
    assert asked == [500 << 30, 1 << 40, 4000 << 20, 64 << 30, None, None]


@pytest.mark.parametrize(
    ("srun", "added"),
    [
        ("--container-image=a.sqsh", "--container-mounts=/runs:/runs --container-workdir=/runs "),
        ("--container-name a --container-mounts /data:/data:ro,/runs", "--container-workdir=/runs "),
        (
            "--container-image=a --container-mounts=/runs:/b",
            "--container-mounts=/runs:/runs --container-workdir=/runs ",
        ),
        ("--container-image=a.sqsh --container-workdir=/b --container-mounts=/runs:/b", ""),
        ("apptainer exec a.sif", ""),
    ],
)
def test_pyxis_gets_the_working_folder(srun, added):
    assert f"\n  {added}{srun} \\\n" in script({"srun": srun})


@pytest.mark.parametrize(
    ("flags", "output_dir", "is_kept"),
    [
        ("", "/scratch/out", False),
        ("", "../out", False),
        ("", "/runs/out", True),
        ("--container-workdir=/app", "out", False),
        ("--container-mounts=/data,/lustre/me:/scratch", "/scratch/out", True),
        ("--container-mounts=/scratch:/scratch:ro+rbind", "/scratch/out", False),
        ("--container-mounts=/scratch,tmpfs:/scratch/out", "/scratch/out/a", False),
        ("", "~/out", False),
        ("--container-mount-home", "~/out", True),
    ],
)
def test_output_that_would_vanish_with_a_pyxis_container_is_refused(flags, output_dir, is_kept):
    given = job_from({"train": TRAIN | {"output_dir": output_dir}, "slurm": {"srun": f"--container-image=a {flags}"}})
    with contextlib.nullcontext() if is_kept else pytest.raises(UsageError, match="output-not-kept"):
        assert "--container-image" in sbatch_script(given, options(), Path("/runs"))


def test_the_tasks_get_a_new_secret_that_no_file_log_or_command_line_holds(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@" >&2\nprintf %s "$MNLAUNCH_SECRET"\n')
    (tmp_path / "srun").chmod(0o755)
    traced = job({"setup": "set -x", "requeue": False})
    (tmp_path / "job.sbatch").write_text(sbatch_script(traced, options({"requeue": False}), tmp_path))

    def secret(**more):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", **more}
        done = subprocess.run(["bash", tmp_path / "job.sbatch"], env=env, capture_output=True, text=True, timeout=60)
        assert "+ srun" in done.stderr and done.stdout not in done.stderr
        return done.stdout

    assert len(secret()) >= 32 and secret() != secret()
    assert secret(MNLAUNCH_SECRET="the user's own") == "the user's own"


def test_overruns_are_requeued_twice_in_a_row_at_most(tmp_path):
    """A minute on real Slurm for each, so here its three commands are stand-ins."""
    fakes = {"srun": "echo started; exec sleep 60", "squeue": "echo $REASON", "scontrol": 'echo "$@" >>requests'}
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "job.sbatch").write_text(sbatch_script(job(), options(), tmp_path))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1"}

    def is_requeued(reason):
        (tmp_path / "requests").write_text("")
        command = ["bash", tmp_path / "job.sbatch"]
        with subprocess.Popen(command, env={**env, "REASON": reason}, stdout=-1, start_new_session=True) as batch:
            assert batch.stdout.readline() == b"started\n"
            batch.terminate()
            batch.wait(30)  # while srun still runs
            os.killpg(batch.pid, signal.SIGKILL)
        return (tmp_path / "requests").read_text() == "requeue 7\n"

    reasons = ["TimeLimit", "None", "TimeLimit", "TimeLimit", "TimeLimit"]
    assert list(map(is_requeued, reasons)) == [True, False, True, True, False]
    assert not list(tmp_path.glob(".overruns-*"))
    assert "squeue" not in script({"requeue": False})


@pytest.mark.parametrize("nodes", [2, 3, 16])
def test_the_templates_default_job_fits_any_number_of_nodes(nodes):
    words = shlex.split(re.search(r"set -- (.*)", (ROOT / "slurm/zero3_tp.sbatch").read_text())[1])
    example = load_job(ROOT / words[0], ["parallel.tp=2", *words[2::2]])
    assert example.cluster.nodes is None
    assert layout_of(example, nodes, 8).dp == nodes * 4


def test_a_cpu_job_asks_for_no_gpus_and_a_given_port_is_kept():
    text = script(procs_per_node=2, device="cpu", master_port=1234)
    assert "gpu" not in text
    assert "MASTER_PORT" not in text
    assert "master_port: 1234" in text


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({"comment": "a\n#SBATCH --uid=0"}, "line break"),
        ({"a b": "c"}, "long name"),
        ({"ntasks-per-node": 8}, "one task on each node"),
        ({"gpus_per_task": 1}, "gpus-per-node"),
        ({"array": "0-3"}, "one output_dir"),
        ({"nodes": 4}, "cluster.nodes is 2"),
        ({"gres": "gpu:4"}, "procs_per_node is 8"),
        ({"job-name": "a", "job_name": "b"}, "set twice"),
        ({"setup": [{"echo a": "b"}]}, "quote any value"),
        ({"srun": "--x='a"}, "not closed"),
        ({"output": "a\\b"}, "backslash"),
    ],
)
def test_options_that_cannot_work_are_refused(slurm, expected):
    with pytest.raises(UsageError, match=expected):
        script(slurm, nodes=2, procs_per_node=8)


def test_doubtful_requests_are_questioned_before_the_queue():
    assert [finding.severity for finding in request_findings(job(master_addr="a"))] == ["warning", "warning"]
    assert request_findings(job({"gres": "gpu:8"})) == request_findings(job(device="cpu")) == []


TEXT = st.text(max_size=20) | st.sampled_from(["2e-5", "1.10", "no", "NULL", "1_0", "a\nJOB\nb", "<<", "\x85\u2028"])
VALUE = TEXT | st.integers(-(10**9), 10**9) | st.floats(1e-30, 1e30) | st.booleans() | st.none()


@given(TEXT, TEXT, VALUE | st.lists(VALUE, max_size=3) | st.dictionaries(st.sampled_from("ab1"), VALUE))
def test_a_frozen_job_loads_as_the_same_job(tmp_path_factory, name, text, value):
    try:
        original = job_from({"name": name, "script": "s.py", "env": {"A": text}, "train": {"x": value}})
    except UsageError:
        reject()
    path = tmp_path_factory.getbasetemp() / "frozen.yaml"
    path.write_text(frozen_job(original))
    assert load_job(path).model_dump() == original.model_dump()
    assert "JOB" not in frozen_job(original).split("\n")


def generate(tmp_path, cluster, *python_flags):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"cluster": cluster, "train": TRAIN}))
    command = [MNLAUNCH[0], *python_flags, *MNLAUNCH[1:], "generate", "job.yaml", "--out", "out"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result, [shlex.split(line) for line in result.stdout.splitlines() if "accelerate launch" in line]


def test_generate_writes_four_files_and_each_node_s_command_without_torch(tmp_path):
    result, commands = generate(tmp_path, {"hosts": ["me@a slots=4", "b slots=4"]}, "-Ximporttime")
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {
        "accelerate.yaml",
        "ds_config.json",
        "rank.json",
        "job.sbatch",
    }
    assert len(commands) == 2
    for rank, command in enumerate(commands):
        assert {f"--machine_rank={rank}", "--main_process_ip=a"} <= set(command)
        assert {"--config_file=out/accelerate.yaml", "--rank_config=out/rank.json"} <= set(command)
    assert "value-assumed" not in result.stderr
    assert "torch" not in result.stderr.split()


def test_generate_on_a_laptop_says_what_it_had_to_assume(tmp_path):
    result, commands = generate(tmp_path, {"nodes": 2})
    assert "--main_process_ip=<address-of-node-0>" in commands[1]
    assert "assume 8 on each node" in result.stderr
    assert "procs_per_node" not in (tmp_path / "out/job.sbatch").read_text()


@pytest.mark.parametrize("command", [["generate"], ["submit", "--dry-run"]])
def test_a_misspelt_deepspeed_key_is_caught_before_the_queue(tmp_path, command):
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump({"train": TRAIN, "deepspeed": {"zero_optimization": {"overlap_com": True}}})
    )
    result = subprocess.run(
        [*MNLAUNCH, *command, "job.yaml"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 2
    assert "overlap_comm" in result.stderr
