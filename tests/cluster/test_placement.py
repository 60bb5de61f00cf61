"""Where a node learns its place from: flags, the job, Slurm, torchrun's variables, a host list."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.cli.options import cluster_overrides
from mnlaunch.cluster import placement
from mnlaunch.cluster.hosts import Host, hosts_of
from mnlaunch.cluster.placement import place, unplaced
from mnlaunch.cluster.slurm import expand_hostlist, with_advice
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.load import job_from, load_job
from mnlaunch.job.schema import Supervise
from mnlaunch.launchers import ssh

STEP = {
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_ID": "0",
    "SLURM_JOB_NODELIST": "gpu-[07-10]",
    "SLURM_STEP_NODELIST": "gpu-[09-10]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
}
BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_NODEID": "0", "ENVIRONMENT": "BATCH"}
POD = {"MASTER_ADDR": "master-0", "MASTER_PORT": "23456"}


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    monkeypatch.setattr(placement, "visible_gpu_count", lambda environ: int(environ.get("GPUS", 0)))


def job(**cluster):
    return job_from({"cluster": cluster}, trains=False)


def where(job, environ, node_rank=None):
    here = place(job, node_rank, environ)
    return here.layout.nodes, here.layout.procs_per_node, here.node_rank, here.master_addr, here.master_port


def refusal(function, *arguments):
    with pytest.raises(Failure) as caught:
        function(*arguments)
    return caught.value


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, (1, 1, 0, "127.0.0.1", 29500)),
        ({"GPUS": "4"}, (1, 4, 0, "127.0.0.1", 29500)),
        (STEP, (2, 1, 1, "gpu-09", 24567)),
        ({**STEP, **POD, "NODE_RANK": "0", "WORLD_SIZE": "16"}, (2, 1, 1, "master-0", 23456)),
        ({**POD, "NNODES": "3", "NODE_RANK": "2", "NPROC_PER_NODE": "4"}, (3, 4, 2, "master-0", 23456)),
        ({**POD, "WORLD_SIZE": "4", "RANK": "3", "GPUS": "8"}, (4, 8, 3, "master-0", 23456)),
        (
            {**POD, "PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_NPROC_PER_NODE": "auto", "WORLD_SIZE": "16"},
            (2, 1, 0, "master-0", 23456),
        ),
        ({"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": "[fd00::1]:400", "RANK": "1"}, (2, 1, 1, "fd00::1", 400)),
        ({"WORLD_SIZE": "16", "RANK": "9", "LOCAL_RANK": "1"}, (1, 1, 0, "127.0.0.1", 29500)),
    ],
)
def test_the_environment_alone_places_a_node(environ, expected):
    assert where(job(), environ) == expected


@pytest.mark.parametrize(
    ("components", "order"),
    [([], ("a1", "a2", "b1")), (["b1", "a[1-2]"], ("b1", "a1", "a2")), (["z9", "b1", "a[1-2]"], ("b1", "a1", "a2"))],
)
def test_node_0_of_a_heterogeneous_step_is_the_master(components, order):
    step = {**STEP, "SLURM_STEP_NODELIST": "a[1-2],b1"}
    step |= {f"SLURM_JOB_NODELIST_HET_GROUP_{index}": names for index, names in enumerate(components)}
    for node_id, name in enumerate(["b1", "a1", "a2"]):
        here = place(job(), None, {**step, "SLURM_NODEID": str(node_id), "SLURMD_NODENAME": name})
        assert (here.hosts, here.master_addr, here.hosts[here.node_rank]) == (order, order[0], name)


def test_a_flag_beats_the_job_which_beats_the_environment(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("cluster: {nodes: 3, procs_per_node: 2, master_addr: from-file, master_port: 1000}")
    environ = {**POD, "PET_NNODES": "5", "NODE_RANK": "1", "NPROC_PER_NODE": "7"}
    assert where(load_job(path, trains=False), environ) == (3, 2, 1, "from-file", 1000)
    flags = cluster_overrides(path, None, 4, 32, "from-flag", 2000)
    assert where(load_job(path, flags, trains=False), environ, 2) == (4, 8, 2, "from-flag", 2000)


def test_num_processes_is_the_total_over_the_nodes_that_the_environment_names(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "4")
    assert cluster_overrides(None, None, num_processes=8) == ["cluster.procs_per_node=2"]
    assert "pass 24" in str(refusal(cluster_overrides, None, None, None, 6))


def test_several_nodes_need_a_rank_and_a_master():
    error = refusal(place, job(nodes=2), None, {})
    assert error.exit_status == 2
    assert [finding.code for finding in error.findings] == ["node-rank-missing", "master-address-missing"]


@pytest.mark.parametrize("environ", [BATCH, {**BATCH, "ENVIRONMENT": "", "SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_or_salloc_shell_that_forgets_srun_is_told(environ):
    assert "srun" in refusal(place, job(), None, environ).findings[0].fix


@pytest.mark.parametrize("name", ["NODE_RANK", "MASTER_PORT", "PET_NNODES"])
@pytest.mark.parametrize("value", ["$SLURM_NODEID", "1:4", "-1", "9" * 5000])
def test_a_variable_that_is_no_number_is_named(name, value):
    assert name in refusal(place, job(), None, {name: value}).findings[0].message


def test_what_preflight_must_report_everywhere_passes():
    here = place(job(nodes=2, procs_per_node=8, master_addr="http://localhost", device="cuda"), 5, {})
    assert (here.node_rank, here.master_addr, here.device) == (5, "http://localhost", "cuda")
    paired = job_from({"cluster": {"nodes": 3, "master_addr": "a"}, "parallel": {"tp": 2}}, trains=False)
    assert place(paired, 1, {"GPUS": "7"}).is_provisional
    spared = paired.model_copy(update={"supervise": Supervise(spare_nodes=1)})
    assert [problem.code for problem in place(spared, 1, {"GPUS": "7"}).problems] == ["tp-indivisible"]


def test_a_node_that_slurm_gave_gpus_does_not_fall_back_to_its_cpu():
    assert place(job(), None, {**STEP, "SLURM_GPUS_ON_NODE": "8"}).device == "cuda"
    assert place(job(device="cpu"), None, {**STEP, "SLURM_GPUS_ON_NODE": "8"}).device == "cpu"


@pytest.mark.parametrize(
    ("cluster", "extra", "code", "line"),
    [
        ({"nodes": 4}, {}, "allocation-mismatch", "--nodes=4"),
        ({"procs_per_node": 8}, {"SLURM_GPUS_PER_NODE": "a100:4"}, "allocation-mismatch", "--gpus-per-node=8"),
        ({}, {"SLURM_STEP_TASKS_PER_NODE": "1(x3),2"}, "slurm-tasks-per-node", "--ntasks-per-node=1"),
        ({"procs_per_node": 8}, {"SLURM_GPUS_PER_TASK": "1"}, "slurm-gpu-binding", "--gpus-per-node=8"),
        (
            {},
            {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1", "SLURM_GPUS_ON_NODE": "4"},
            "slurm-gpu-binding",
            "--gpus-per-node=4",
        ),
    ],
)
def test_an_allocation_that_the_job_cannot_use_names_the_sbatch_line(cluster, extra, code, line):
    (finding,) = refusal(place, job(**cluster), None, {**STEP, **extra}).findings
    assert finding.code == code
    assert f"#SBATCH {line}" in finding.fix


def test_one_task_may_be_bound_to_all_of_its_gpus():
    assert where(job(), {**STEP, "SLURM_GPUS_PER_TASK": "8", "SLURM_GPUS_ON_NODE": "8", "GPUS": "8"})[1] == 8


def test_only_a_fault_of_some_nodes_gets_an_exclude():
    def fix(code, *nodes, environ=STEP):
        return with_advice([Finding(code, "", "repair it.", nodes=nodes)], 8, environ)[0].fix

    assert " --exclude=gpu-10 " in fix("peer-blocked", "GPU-10.cluster.example")
    assert fix("path-missing", "gpu-09", "gpu-10") == fix("job-mismatch", "gpu-10") == "repair it."
    assert fix("peer-blocked", "gpu-10", environ={}) == "repair it."
    warning = Finding("host-limit", "", "repair it.", "warning", ("gpu-10",))
    assert with_advice([warning], 8, STEP) == [warning]
    assert "#SBATCH --gpus-per-node=8" in fix("gpu-unavailable", "gpu-09", "gpu-10")


def test_one_exclude_lists_every_faulty_node():
    faults = [Finding("peer-blocked", "", nodes=("n3",)), Finding("mtu-blackhole", "", nodes=("n1",))]
    advised = with_advice(faults, 8, {**STEP, "SLURM_STEP_NODELIST": "n[1-4]"})
    assert all(" --exclude=n1,n3 " in finding.fix for finding in advised)


def test_unplaced_forgets_the_node_but_not_the_cluster():
    assert unplaced({**STEP, **POD, "SLURM_CONF": "c", "HOME": "h"}) == {"SLURM_CONF": "c", "HOME": "h"}


def test_a_suffix_after_the_range_expands_as_in_newer_slurm():
    assert expand_hostlist("n[08-10]-ib,x") == ["n08-ib", "n09-ib", "n10-ib", "x"]


@pytest.mark.parametrize(
    "text", ["n[1-", "n]", "n[[1]]", "n[]", "n[3-1]", "n[a-c]", "n[0-99999999999]", "n[0-999]" * 9]
)
def test_a_bad_or_huge_host_list_is_refused(text):
    assert "is not a host list" in str(refusal(expand_hostlist, text))


@given(st.text("ab1-,[] @:=\n", max_size=12))
def test_any_host_entry_is_read_or_refused_and_never_looks_like_an_option(text):
    try:
        hosts = hosts_of(job(hosts=[text]))
    except UsageError:
        return
    assert hosts
    assert not any(host.destination.startswith("-") or " " in host.destination for host in hosts)


@pytest.mark.parametrize("host", ["-oProxyCommand=id", "a;id", "$(id)", "a b", "a`id`", "a%h", "a\nb", "a:22", ""])
def test_a_host_that_is_not_one_is_refused(host):
    assert "is not a host" in str(refusal(hosts_of, job(hosts=[host])))


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=4\nme@b slots=4",
        codecs.BOM_UTF8 + b"# rack 1\r\na\tslots=4  # new\r\n\r\n me@b SLOTS = 4 \r\n",
        "a slots=4 max_slots=8\nme@b\xa0slots=4\n".encode(),
    ],
)
def test_a_hostfile_reads_alike_however_it_was_saved(tmp_path, data):
    (tmp_path / "hostfile").write_bytes(data)
    listed = job(hosts=str(tmp_path / "hostfile"))
    assert hosts_of(listed) == [Host("a", 4), Host("me@b", 4)]
    assert where(listed, {}, 1) == (2, 4, 1, "a", 29500)


def test_a_hostfile_that_is_not_utf_8_is_refused_for_that(tmp_path):
    (tmp_path / "hostfile").write_text("a slots=4\n", "utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        hosts_of(job(hosts=str(tmp_path / "hostfile")))


@pytest.mark.parametrize(
    ("text", "cluster", "expected"),
    [
        ("a slots=4\nb slots=four", {}, "hostfile:2"),
        ("a\nme@A", {}, "listed twice"),
        ("# none", {}, "lists no host"),
        ("a slots=4\nb slots=8\nc", {}, "c has none"),
        ("a slots=4\nb slots=2", {"procs_per_node": [2, 4]}, "gives b 4 ranks"),
        ("a\nb\nc", {"procs_per_node": [2, 4]}, "lists 2 nodes"),
        ("a slots=4", {"procs_per_node": 8}, "slots=4"),
        ("a\nb", {"nodes": 3}, "lists 2"),
    ],
)
def test_a_hostfile_that_cannot_be_used_says_why(tmp_path, text, cluster, expected):
    (tmp_path / "hostfile").write_text(text)
    assert expected in str(refusal(hosts_of, job(hosts=str(tmp_path / "hostfile"), **cluster)))


def test_ssh_is_wanted_only_by_a_process_that_is_not_a_node():
    listed = job(hosts=["n[1-2]"])
    assert ssh.wanted(listed, None, {})
    assert ssh.wanted(listed, None, BATCH)
    assert not ssh.wanted(job(), None, {})
    assert not ssh.wanted(listed, 0, {})
    assert not ssh.wanted(listed, None, STEP)
    assert not ssh.wanted(listed, None, {"NODE_RANK": "0"})


def test_only_allowed_variables_are_carried():
    allowed = {"NCCL_DEBUG": "1", "HF_TOKEN": "t", "MINE": "m", "MNLAUNCH_EXPORT": "MINE,ABSENT"}
    assert ssh.carried({**allowed, "HOME": "h", "CUDA_VISIBLE_DEVICES": "0", "GITHUB_TOKEN": "g"}) == allowed
