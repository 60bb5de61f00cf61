"""Faults of a node's files, software, GPUs and limits, injected on namespace hosts."""

import pytest

from tests.support.gpus import fake_gpus
from tests.support.preflights import fault, found, mounted, passed, run_all, verdict
from tests.support.slurm import until

slow = pytest.mark.slow


def job_in(folder, output, rate="2e-5"):
    """A folder with a job file, and the model, data and script that it names by relative paths."""
    (folder / "model").mkdir(parents=True)
    (folder / "model" / "model.safetensors").write_bytes(bytes(1 << 20))
    (folder / "train.jsonl").write_text("{}\n")
    (folder / "train.py").write_text("print(1)\n")
    train = f"model_name_or_path: model, dataset_name: train.jsonl, output_dir: {output}, learning_rate: {rate}"
    (folder / "job.yaml").write_text(f"script: train.py\ntrain: {{{train}}}\n")
    return {"cwd": folder}


def test_job_files_and_scripts_differ(two, tmp_path):
    each = {0: job_in(tmp_path / "a", tmp_path / "out"), 1: job_in(tmp_path / "b", tmp_path / "out", "3e-5")}
    (tmp_path / "b" / "train.py").write_text("print(2)\n")
    results = run_all(two, "job.yaml", each=each, env={"MNLAUNCH_SECRET": "sesame"})
    message = fault(results, "job-mismatch", ["node-1"])["message"]
    assert "train.learning_rate is 2e-05 on node-0; 3e-05 on node-1." in message and "script's contents" in message


def test_a_model_on_one_node_only_and_nothing_is_left_behind(two, tmp_path):
    each = {rank: job_in(tmp_path / str(rank), tmp_path / "runs" / "out") for rank in (0, 1)}
    (tmp_path / "1" / "model").rename(tmp_path / "elsewhere")
    results = run_all(two, "job.yaml", each=each)
    assert "It is there on node-0" in fault(results, "path-missing", ["node-1"])["message"]
    assert "output-not-shared" not in results[0].stdout and not (tmp_path / "runs").exists()


@slow
@pytest.mark.parametrize(
    ("options", "ranks", "code", "why"),
    [
        ("ro", [1], "path-unwritable", "Read-only"),
        ("size=512k", [0, 1], "disk-full", "0.496 MiB free"),
        ("nr_inodes=1", [1], "disk-full", "No space left"),
    ],
)
def test_output_dir_is_unwritable_or_too_small(two, tmp_path, options, ranks, code, why):
    (tmp_path / "out").mkdir()
    each = dict.fromkeys((0, 1), job_in(tmp_path / "a", tmp_path / "out"))
    each |= {rank: {**each[0], "wrap": mounted(f"mount -t tmpfs -o {options} none {tmp_path}/out")} for rank in ranks}
    finding = fault(run_all(two, "job.yaml", "--set=script=null", each=each), code, [f"node-{rank}" for rank in ranks])
    assert why in finding["message"]


def test_output_dir_is_each_nodes_own_disk(two, tmp_path):
    (tmp_path / "out").mkdir()
    job = job_in(tmp_path / "a", tmp_path / "out")
    each = {0: job, 1: {**job, "wrap": mounted(f"mount -t tmpfs none {tmp_path}/out")}}
    finding = found(verdict(run_all(two, "job.yaml", each=each)), "output-not-shared")
    assert (finding["severity"], finding["nodes"]) == ("warning", ["node-1"]) and "resumed" in finding["message"]


def test_versions_and_nccl_settings_differ(three, tmp_path):
    (tmp_path / "trl-0.9.6.dist-info").mkdir()
    each = {0: {"env": {"PYTHONPATH": str(tmp_path)}}, 2: {"env": {"NCCL_ALGO": "Tree", "NCCL_DEBUG": "INFO"}}}
    report = verdict(run_all(three, each=each))
    version, settings = found(report, "version-mismatch"), found(report, "env-mismatch")
    assert (
        version["nodes"] == ["node-0"]
        and "0.9.6 on node-0" in version["message"]
        and "pip install trl==" in version["fix"]
    )
    assert settings["nodes"] == ["node-2"] and "`unset NCCL_ALGO`" in settings["fix"]
    assert version["severity"] == settings["severity"] == "error"


def test_uneven_gpu_counts_are_the_cause_and_not_the_arithmetic(two):
    each = {0: {"env": fake_gpus(7)}, 1: {"env": fake_gpus(8, tag="b")}}
    finding = fault(run_all(two, "--set=parallel.tp=4", procs=None, each=each), "world-size-mismatch", ["node-0"])
    assert "7 on node-0; 8 on node-1" in finding["message"]


def test_uneven_gpu_counts_that_the_job_divides_are_used_with_a_warning(two):
    each = {0: {"env": fake_gpus(8)}, 1: {"env": fake_gpus(4, tag="b")}}
    report = passed(run_all(two, "--set=parallel.tp=4", "--set=batch.global=3", procs=None, each=each))
    assert (report["layout"]["procs_per_node"], report["layout"]["dp"]) == ([8, 4], 3)
    assert found(report, "nodes-unequal")["nodes"] == ["node-1"]


def test_equal_gpu_counts_that_the_job_does_not_divide_get_the_arithmetic(two):
    each = {0: {"env": fake_gpus(3)}, 1: {"env": fake_gpus(3, tag="b")}}
    fault(run_all(two, "--set=parallel.tp=4", procs=None, each=each), "tp-indivisible")


def test_nodes_that_list_other_counts_are_refused(two):
    each = {rank: {"flags": [f"--set=cluster.procs_per_node={procs}"]} for rank, procs in enumerate([[1, 2], [2, 1]])}
    finding = fault(run_all(two, procs=None, each=each), "world-size-mismatch")
    assert "[1, 2] on node-0; [2, 1] on node-1" in finding["message"]


@pytest.mark.parametrize(
    ("count", "used", "visible", "why"),
    [
        (1, 0, None, "It sees 1 GPU"),
        pytest.param(0, 0, None, "sees no GPU", marks=slow),
        pytest.param(2, 0, "1,1", "share one GPU", marks=slow),
        pytest.param(2, 80000, None, "78.1 GiB of 79.6 GiB in use", marks=slow),
    ],
)
def test_gpus_are_unavailable(two, count, used, visible, why):
    odd = fake_gpus(count, used, "b") | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    each = {0: {"env": fake_gpus(2)}, 1: {"env": odd}}
    assert why in fault(run_all(two, procs=2, each=each), "gpu-unavailable", ["node-1"])["message"]


def test_host_limits_and_a_dead_rdma_port_are_warnings(two, tmp_path):
    for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        port = tmp_path / "infiniband" / device / "ports" / "1"
        port.mkdir(parents=True)
        for name, text in (("state", state), ("link_layer", "InfiniBand"), ("rate", "400 Gb/sec (4X NDR)")):
            (port / name).write_text(f"{text}\n")
    limits = ["ulimit -n 256", "ulimit -l 64", "mount -t tmpfs -o size=64m none /dev/shm"]
    wrap = [*mounted(*limits, f"mount --bind {tmp_path} /sys/class"), "taskset", "-c", "0"]
    wrap += ["setpriv", "--bounding-set=-ipc_lock"]  # with which root may lock any amount
    report = passed(run_all(two, procs=2, each={1: {"wrap": wrap, "env": {"NCCL_IB_HCA": "mlx5"}}}))
    said = [one["message"] for one in report["findings"] if one["code"] == "host-limit" and "node-1" in one["nodes"]]
    for evidence in ("/dev/shm has 64 MiB", "256 files", "only 1 CPU", "lock 0.0625 MiB", "mlx5_1:1 (DOWN)"):
        assert sum(evidence in message for message in said) == 1, (evidence, said)
    assert report["nodes"][1]["rdma"][0] == {
        **{"device": "mlx5_0", "port": 1, "state": "ACTIVE"},
        **{"link_layer": "InfiniBand", "rate": "400 Gb/sec", "driver": ""},
    }


def test_without_the_collective_no_process_imports_torch(two, tmp_path):
    (tmp_path / "torch.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError('libcudnn.so.9')")
    broken = {1: {"env": {"PYTHONPATH": str(tmp_path)}}}
    results = run_all(two, each=broken, text=True)
    assert results[1].returncode == 0 and not (tmp_path / "imported").exists()
    assert "node-1  eth0       10.77.0.2" in results[1].stdout and len(results[1].stdout.splitlines()) < 24
    assert (
        "libcudnn.so.9" in fault(run_all(two, each=broken, collective=True), "collective-failed", ["node-1"])["message"]
    )


def in_each_rank(folder, code):
    """An environment in which a node's ranks run `code` once they are forked, with torch loaded."""
    hook = f"import os, signal, sys\ndef hook():\n    dist = sys.modules['torch.distributed']\n    {code}\n"
    (folder / "sitecustomize.py").write_text(f"{hook}os.register_at_fork(after_in_child=hook)\n")
    return {"env": {"PYTHONPATH": str(folder)}}


_SUBGROUP_DIES = (
    "dist.new_subgroups_by_enumeration = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL) "
    "if dist.get_rank() == 3 else signal.pause()"
)
_FLIPS_A_VALUE = "real = dist.all_reduce; dist.all_reduce = lambda data, **more: (real(data, **more), data[3].add_(1))"


@pytest.mark.parametrize(
    ("code", "evidence"),
    [
        (_FLIPS_A_VALUE, "Rank 2-3 on node-1, in the collectives over all ranks: all-reduce gave 23 where 22 is right"),
        pytest.param(
            _SUBGROUP_DIES, "Rank 3 on node-1, in the collectives over the TP groups: killed by SIGKILL", marks=slow
        ),
        pytest.param("dist.TCPStore = lambda *_, **__: signal.pause()", "node 0's store: no progress", marks=slow),
    ],
    ids=["wrong-sum", "killed", "hung"],
)
def test_the_collective_fails_on_one_node(two, tmp_path, code, evidence):
    results = run_all(two, "--set=parallel.tp=2", procs=2, collective=True, each={1: in_each_rank(tmp_path, code)})
    assert evidence in fault(results, "collective-failed", ["node-1"])["message"]
    assert not any(host.pids() for host in two.hosts)


@slow
def test_a_node_that_is_killed_midway_is_named_and_leaves_no_process(two, tmp_path):
    kill_the_node = "import psutil; psutil.Process(os.getppid()).parent().kill(); signal.pause()"
    first, _ = run_all(two, collective=True, each={1: in_each_rank(tmp_path, kill_the_node)})
    assert "left or fell silent" in fault([first], "node-missing", ["node-1"])["message"]
    until(lambda: not two[1].pids(), "the node's processes to end")
