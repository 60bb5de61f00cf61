"""`preflight`, `run`, `verify` and `plan --measure` on the device, as people type them."""

import json
from pathlib import Path

import pytest

from tests.support.families import ALL_LINEAR
from tests.support.hub import NAME, Hub
from tests.support.preflights import fault, passed
from tests.support.runs import verdicts

pytestmark = pytest.mark.gpu


def preflight(machine, nodes, *flags, env=None):
    cluster = [f"--set=cluster.{key}={value}" for key, value in machine.cluster(nodes).items()]
    return machine.run(nodes, "preflight", "--json", *cluster, *flags, env=env)


def test_preflight_runs_every_group(machine):
    report = passed(preflight(machine, 4, "--set=parallel.tp=2"))
    assert report["coverage"]["collective"] == ("nccl" if machine.gpus else "gloo")
    assert report["bus_bytes_per_s"].keys() == {"world", "tp", "dp"}
    if machine.gpus:
        assert all(node["device_bytes"] > 1 << 30 and node["transport"] for node in report["nodes"])


@pytest.fixture
def hub(workload, tmp_path, monkeypatch):
    """It serves the workload's model, and the ranks are free to ask it for more."""
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with Hub(workload.model, tmp_path / "home") as server:
        yield server


@pytest.mark.gpu_sample
def test_a_job_with_default_settings_trains(machine, workload, hub, tmp_path):
    """That is bf16, ZeRO-3, activation checkpointing and fused kernels, with a model from the hub."""
    job = workload.data_of_job(tmp_path, cluster=machine.cluster(2), train={"model_name_or_path": NAME})
    del job["precision"]
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    results = machine.run(2, "run", tmp_path / "job.yaml", env=hub.env)

    assert [result.returncode for result in results] == [0, 0], results[0].output
    assert ("Fused kernels match eager code" in results[0].stdout) == bool(machine.gpus)
    assert hub.kernel_requests() == []
    differences = workload.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8


@pytest.mark.parametrize("script", ["tests/training/scripts/trl_sft.py", "sft/sft.py"])
def test_a_script_that_stays_online_gets_no_hub_kernels(machine, workload, hub, tmp_path, script):
    path = str(Path(__file__).parents[2] / script)
    job = workload.job(tmp_path, cluster=machine.cluster(2), parallel={"tp": 2}, batch={"micro": 8}, script=path)
    results = machine.run(2, "run", job, env=hub.env)

    assert [result.returncode for result in results] == [0, 0], results[0].output
    assert hub.kernel_requests() == []
    workload.assert_matches(tmp_path / "out")


def test_a_killed_a_stalled_and_an_out_of_memory_rank_are_named_and_the_run_resumes(machine, workload, tmp_path):
    job = workload.job(
        tmp_path,
        cluster=machine.cluster(2),
        parallel={"tp": 2},
        batch={"micro": 8},
        script=str(Path(__file__).with_name("faulty_sft.py")),
        train={"save_steps": 1},
        supervise={"max_restarts": 3, "stall_timeout": 20},
    )
    first, second = machine.run(2, "run", job, cwd=tmp_path)
    assert (first.returncode, second.returncode) == (1, 1), first.output
    assert verdicts(first.stdout) == verdicts(second.stdout)
    killed, stalled, exhausted = verdicts(first.stdout)
    assert "rank-killed" in killed and "Rank 1 on" in killed and "after step 1" in killed
    assert "rank-stalled" in stalled and "Rank 1 on" in stalled and "in on_step_begin" in stalled
    assert "while saving" not in stalled
    assert f"{'gpu' if machine.gpus else 'host'}-out-of-memory" in exhausted and "Rank 1 on" in exhausted
    assert "Not restarting" in first.stdout

    results = machine.run(2, "run", job, "--set=parallel.tp=1", "--set=batch.micro=4", cwd=tmp_path)
    assert [result.returncode for result in results] == [0, 0], results
    assert "from tp 2 x dp 1" in results[0].stdout
    workload.assert_matches(tmp_path / "out")


def test_two_ranks_on_one_gpu_stay_an_error_in_real_runs(machine):
    if not machine.gpus:
        pytest.skip("needs a GPU")
    ordinary = {"MNLAUNCH_TEST_SHARE_GPU": "", "CUDA_VISIBLE_DEVICES": machine.gpus[0]}
    assert machine.gpus[0][:12] in json.dumps(fault(preflight(machine, 2, env=ordinary), "gpu-unavailable"))


def test_two_gpus_in_one_node(machine, workload, tmp_path):
    if len(machine.gpus) < 2:
        pytest.skip("needs two GPUs")
    job = workload.job(tmp_path, cluster={"device": "cuda", "nodes": 1, "procs_per_node": 2}, parallel={"tp": 2})
    result = machine.command("run", job, "--local", gpus=machine.gpus[:2])
    assert result.returncode == 0, result.output
    workload.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("parallel", "train", "layout"),
    [
        ({"tp": 2}, {"packing": True}, "tp 2 x dp 2, ZeRO-3"),
        ({"engine": "fsdp2", "shard_nodes": 1}, ALL_LINEAR, "tp 1 x dp 4, ZeRO-3, FSDP2, hybrid sharding, LoRA"),
    ],
    ids=["tp", "hybrid-lora"],
)
def test_verify_uses_the_gpu_and_the_jobs_kernels(machine, workload, tmp_path, parallel, train, layout):
    job = workload.job(
        tmp_path, cluster={"device": "auto", "nodes": 2, "procs_per_node": 2}, parallel=parallel, train=train
    )
    result = machine.command("verify", job, "--json", "--keep", tmp_path / "kept")

    assert result.returncode == 0, result.output
    report = json.loads(result.stdout)
    assert (report["layout"], report["device"]) == (layout, machine.device)
    if machine.gpus:
        assert f"on one {report['device_name']} (" in result.stderr
        assert "Fused kernels match eager code" in (tmp_path / "kept/layout.log").read_text()


def test_plan_measures_on_the_gpu_without_hub_kernels(machine, workload, hub, tmp_path):
    cluster = {"device": machine.device, "nodes": 1, "procs_per_node": 2}
    job = workload.job(tmp_path, cluster=cluster, parallel={"tp": 2}, precision="bf16", train={"max_length": 32})
    result = machine.command("plan", job, "--measure", env=hub.env | {"HF_HUB_OFFLINE": "0"})

    assert result.returncode == 0, result.output
    assert hub.kernel_requests() == []
