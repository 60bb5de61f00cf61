"""A job whose nodes have different numbers of ranks: its arithmetic, its refusals, and what the commands make of it."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.cli.options import cluster_overrides
from mnlaunch.cluster.hosts import with_hosts_listed
from mnlaunch.configs.files import frozen_job
from mnlaunch.findings import Failure
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from, layout_of, load_job
from mnlaunch.job.procs import least_host_memory, simplest

LLAMA_8B = Path(__file__).parents[1] / "planning/configs/llama-8b.json"


def job(procs, cluster=(), **sections):
    return job_from({"cluster": {"procs_per_node": procs, **dict(cluster)}, **sections}, trains=False)


def job_file(folder, procs, **sections):
    train = {"model_name_or_path": "some/model", "dataset_name": "some/data"}
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump({"cluster": {"procs_per_node": procs}, "train": train, **sections}))
    return path


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 3))
def test_each_rank_is_on_one_node_and_each_tp_group_inside_one(groups_by_node, tp):
    counts = [groups * tp for groups in groups_by_node]
    layout = Layout(len(counts), simplest(counts), tp)
    owners = [node for node, count in enumerate(counts) for _ in range(count)]
    assert [layout.node_of(rank) for rank in range(layout.world_size)] == owners
    assert [rank for node in range(layout.nodes) for rank in layout.ranks_of(node)] == list(range(sum(counts)))
    assert all(len({owners[rank] for rank in group}) == 1 for group in layout.groups("tp"))
    assert layout.ranks_to_split % tp == 0


def test_a_list_states_the_nodes_and_travels_with_the_job(tmp_path):
    listed = job([8, 8, "8", 4], parallel={"tp": 4}, batch={"global": 14})
    layout = layout_of(listed, listed.cluster.nodes, listed.cluster.procs_per_node)
    assert (layout.shape, layout.dp, layout.accumulation) == ("3 x 8 + 4", 7, 2)
    (tmp_path / "job.yaml").write_text(frozen_job(listed))
    assert load_job(tmp_path / "job.yaml", trains=False).cluster == listed.cluster
    assert job([2, 2, 2]).cluster == job(2, {"nodes": 3}).cluster


def test_slots_are_each_hosts_ranks():
    listed = with_hosts_listed(job(None, {"hosts": ["a slots=4", "b[1-2] slots=2"]}))
    assert (listed.cluster.nodes, listed.cluster.procs_per_node) == (3, (4, 2, 2))


def test_replicas_of_one_size_can_be_made_of_unequal_nodes():
    hybrid = job([4, 2, 2, 4], parallel={"engine": "fsdp2", "shard_nodes": 2, "tp": 2})
    layout = layout_of(hybrid, 4, hybrid.cluster.procs_per_node)
    assert (layout.replicas, layout.dp_shard) == (2, 3)


def zero(**settings):
    return {"deepspeed": {"zero_optimization": settings}}


@pytest.mark.parametrize(
    ("procs", "sections", "code", "words"),
    [
        ([6, 2], {"parallel": {"tp": 4}}, "tp-indivisible", "each node (6 + 2)"),
        ([5, 2], {"parallel": {"tp": 2}}, "tp-indivisible", "procs_per_node to [4, 2]"),
        ([4, 2], {"batch": {"global": 8}}, "batch-indivisible", "use 6 or 12"),
        ([4, 2], {"cluster": {"nodes": 3}}, "contradiction", "lists 2"),
        ([4, 2], {"parallel": {"engine": "fsdp2", "shard_nodes": 1}}, "shard-indivisible", "replicas of 4 and 2 ranks"),
        ([4, 2], {"supervise": {"min_nodes": 1}}, "contradiction", "needs equal nodes"),
        ([4, 2], zero(zero_quantized_gradients=True), "contradiction", "needs equal nodes"),
        ([4, 2], zero(zero_hpz_partition_size=3), "contradiction", "set it to 2"),
        *((bad, {}, "invalid-value", "such as [4, 2]") for bad in ([], [4, 0], [4, True], [[4]], "4,2", [1.5, 2])),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(procs, sections, code, words):
    with pytest.raises(Failure) as caught:
        job(procs, **sections)
    (finding,) = caught.value.findings
    assert finding.code == code
    assert words in f"{finding.message} {finding.fix}"


def test_num_processes_may_be_their_total_or_ask_for_equal_nodes(tmp_path):
    path = job_file(tmp_path, [4, 2])
    assert cluster_overrides(path, None, num_processes=6) == []
    assert cluster_overrides(path, None, num_processes=4) == ["cluster.nodes=2", "cluster.procs_per_node=2"]


@pytest.mark.parametrize("sections", [{}, {"slurm": {"time": "10"}}, {"kubernetes": {"image": "trainer"}}])
def test_a_scheduler_is_refused_before_the_queue(tmp_path, sections):
    result = command("submit", job_file(tmp_path, [4, 2], **sections), "--dry-run", "--no-data-check")
    assert result.exit_code == 2
    assert "nodes-unequal" in result.output


def test_the_generated_files_agree_with_the_job(tmp_path):
    path = job_file(tmp_path, [4, 2], parallel={"tp": 2})
    assert command("generate", path, "--out", tmp_path / "out").exit_code == 0
    assert not (tmp_path / "out/job.sbatch").exists()
    result = command("check", path, tmp_path / "out/accelerate.yaml", tmp_path / "out/ds_config.json")
    assert result.exit_code == 0, result.output


def test_plan_lists_only_what_divides_each_node_and_writes_a_list(tmp_path):
    path = job_file(tmp_path, [8, 4, 4], parallel={"tp": 8}, batch={"global": 48})
    flags = ["--model-config", LLAMA_8B, "--device-memory=80GB", "--json", "--write"]
    result = command("plan", path, *flags, "--set=cluster.procs_per_node=[8, 4]")
    assert result.exit_code == 0, result.output
    layouts = json.loads(result.stdout)["layouts"]
    assert {(layout["tp"], layout["dp"]) for layout in layouts} == {(1, 12), (2, 6), (4, 3)}
    assert not any(layout["shard_nodes"] for layout in layouts)
    assert load_job(path).cluster.procs_per_node == (8, 4)


def test_a_small_nodes_memory_is_shared_by_fewer_ranks():
    assert least_host_memory([400, 250], (4, 2)) == 400
    assert least_host_memory([400, 150], (4, 2)) == 300
