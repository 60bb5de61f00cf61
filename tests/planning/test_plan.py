"""`mnlaunch plan`, and the warning that `run` and `submit` take from it."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.findings import UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from, layout_of, load_job
from mnlaunch.planning.fit import fit_findings
from mnlaunch.planning.hardware import GIB, parse_bandwidth, parse_memory
from mnlaunch.planning.memory import model_states
from mnlaunch.planning.traffic import Flow

ROOT = Path(__file__).parents[2]
CONFIGS = Path(__file__).parent / "configs"
LAYOUT_KEYS = (
    "tp",
    "zero_stage",
    "micro",
    "offload",
    "activation_checkpointing",
    "sequence_parallel",
    "engine",
    "shard_nodes",
    "every_n_layers",
    "mlp_tiles",
)


def arguments(name, *flags, job=None):
    settings = [word for flag in flags for word in (("--set", flag) if not flag.startswith("--") else (flag,))]
    return ["plan", str(job or ROOT / "sft" / f"{name}.yaml"), f"--model-config={CONFIGS / name}.json", *settings]


def plan(name, *flags, job=None):
    result = CliRunner().invoke(app, [*arguments(name, *flags, job=job), "--json"], catch_exceptions=False)
    return {**json.loads(result.stdout), "status": result.exit_code}


@pytest.fixture(autouse=True)
def no_gpus_here(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_example(stage, gigabytes):
    states = model_states(7.5e9, 7.5e9, dp=64, stage=stage, element=2)
    assert round((states.weights + states.gradients + states.optimizer) / 1e9, 1) == gigabytes


@pytest.mark.parametrize(
    ("name", "caveats"), [("llama-8b", 0), ("llama-70b", 0), ("qwen3-30b-a3b", 1), ("glm-4.5-air", 1)]
)
def test_the_worked_jobs_hold_their_engines_best_layout(name, caveats):
    result = plan(name)
    assert result["current"] == next(row for row in result["layouts"] if row["engine"] == "deepspeed")
    assert (result["status"], [finding["code"] for finding in result["findings"]]) == (0, ["estimate-rough"] * caveats)
    assert (result["active_parameters"] < result["parameters"]) == bool(caveats)


def test_every_listed_layout_is_a_valid_job_with_the_same_global_batch():
    base = load_job(ROOT / "sft" / "llama-8b.yaml").model_dump()
    rows = plan("llama-8b", "batch.global=16", "batch.micro=1", "parallel.tp=1", "parallel.sequence_parallel=false")[
        "layouts"
    ]
    assert len({tuple(row[key] for key in LAYOUT_KEYS) for row in rows}) == len(rows) > 100
    for row in rows:
        parallel = {
            key: row[key] for key in ("tp", "zero_stage", "offload", "sequence_parallel", "engine", "shard_nodes")
        }
        job = job_from({**base, "parallel": parallel, "batch": {"global": 16, "micro": row["micro"]}})
        assert layout_of(job, 2, 8).accumulation == row["accumulation"]
        parts = row["device_bytes"]
        assert row["fits"] == (parts["total"] <= 0.9 * 80 * GIB)
        assert parts.pop("total") == pytest.approx(sum(parts.values()), abs=6)


def test_the_recommendation_comes_first_and_the_table_only_on_request():
    output = CliRunner().invoke(app, arguments("llama-8b")).output
    assert output.startswith("Recommended: tp 1, ZeRO-3")
    assert "GPU-hours for each 1,000 steps" in output.splitlines()[1]
    assert "GPU: H100 (assumed" in output
    assert "█" not in output
    table = CliRunner().invoke(app, arguments("llama-8b", "--table")).output
    for word in ("weight", "grad", "optim", "activ", "logit", "buffer", "host", "network", "disk", "█", "\n>*"):
        assert word in table


def test_the_hours_follow_from_the_steps_and_the_gpu():
    small = ("cluster.nodes=1", "batch.global=8", "train.max_steps=900")
    h100 = plan("llama-8b", *small)["duration"]
    assert (h100["steps"], h100["whole_run"]) == (900, True)
    assert h100["gpu_hours"] == pytest.approx(8 * h100["hours"]) == pytest.approx(2 * h100["step_seconds"])
    # By the rule of 6 operations for a weight and a token, at 989 TFLOP/s.
    assert 0.2 < 6 * 8.03e9 * 4096 / 989e12 / h100["step_seconds"] < 0.45
    a100 = plan("llama-8b", *small, "--gpu=NVIDIA A100-SXM4-40GB")
    assert (a100["gpu"], a100["device_bytes"]) == ("A100", 40 * GIB)
    assert a100["duration"]["hours"] > 2 * h100["hours"]
    assert plan("llama-8b", "--gpu=fast")["status"] == 2


def report(path, bytes_per_s, device_bytes):
    nodes = [{"device": "cuda", "device_bytes": device_bytes, "memory_bytes": 1 << 40}] * 2
    layout = {"nodes": 2, "procs_per_node": 8, "tp": 1, "dp": 16}
    path.write_text(
        json.dumps({"format": 1, "layout": layout, "nodes": nodes, "bus_bytes_per_s": {"world": bytes_per_s}})
    )
    return f"--report={path}"


def test_preflights_figures_change_the_choice(tmp_path):
    slow = plan("llama-8b", report(tmp_path / "r.json", 1e8, 80 * GIB))
    fast = plan("llama-8b", report(tmp_path / "r.json", 4e11, 80 * GIB))
    least = min(row["network_bytes"] for row in slow["layouts"] if row["fits"] and row["offload"] == "none")
    # Under hybrid sharding every tp sends the same bytes, but for the norms that TP replicates.
    assert slow["recommended"]["network_bytes"] == pytest.approx(least, rel=1e-3)
    assert slow["recommended"]["network_bytes"] < fast["recommended"]["network_bytes"]
    assert not fast["recommended"]["activation_checkpointing"]
    assert "0.8 Gbit/s" in " ".join(slow["reasons"])
    small = plan("llama-8b", report(tmp_path / "r.json", 1e8, 24 * GIB), "--bandwidth=8Gbit")
    assert (small["device_bytes"], small["network_bytes_per_s"]) == (24 * GIB, 1e9)
    assert small["recommended"]["device_bytes"]["total"] < 24 * GIB


@pytest.mark.parametrize("text", ["{}", "[]", "nonsense", '{"format": 2}', '{"format": 1, "layout": 1, "nodes": 1}'])
def test_another_file_as_the_report_is_refused(text, tmp_path):
    (tmp_path / "r.json").write_text(text)
    result = plan("llama-8b", f"--report={tmp_path / 'r.json'}")
    assert (result["status"], result["findings"][0]["code"]) == (2, "file-unreadable")


def test_when_nothing_fits_it_names_the_fewest_nodes_that_do():
    def on(nodes):
        return plan(
            "llama-70b", f"cluster.nodes={nodes}", "--device-memory=40GB", "--host-memory=256GB", "batch.global=24"
        )

    result = on(1)
    needed = result["nodes_needed"]
    assert (result["status"], result["recommended"]) == (1, None)
    assert f"use {needed} nodes" in result["findings"][-1]["fix"]
    assert on(needed)["recommended"]
    assert not on(needed - 1)["recommended"]


QLORA = ("train.use_peft=true", "train.load_in_4bit=true", "parallel.tp=1", "parallel.sequence_parallel=false")


def test_more_nodes_count_also_where_only_tp_between_them_helps():
    job = (*QLORA, "--device-memory=24GB", "cluster.procs_per_node=1", "batch.micro=1", "batch.global=4")
    result = plan("llama-70b", *job, "cluster.nodes=1")
    needed = result["nodes_needed"]
    assert f"use {needed} nodes (with TP between nodes)" in result["findings"][-1]["fix"]
    assert plan("llama-70b", *job, f"cluster.nodes={needed}")["recommended"]["offload"] == "none"
    assert not plan("llama-70b", *job, f"cluster.nodes={needed - 1}")["recommended"]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_all_advice_on_a_job_that_does_not_fit_holds_when_it_is_followed(seed):
    pick = random.Random(seed).choice
    name = pick(["llama-70b", "llama-70b", "qwen3-30b-a3b"])
    job = [
        *QLORA[pick([0, 2, 2]) :],
        f"--device-memory={pick([12, 16, 24, 40])}GB",
        f"--host-memory={pick([64, 256])}GB",
        f"cluster.procs_per_node={pick([1, 2, 4])}",
        f"batch.global={pick([4, 12, 32])}",
        f"train.max_length={pick([2048, 32768])}",
        f"parallel.engine={pick(['deepspeed', 'fsdp2'])}",
        "batch.micro=1",
        "cluster.nodes=1",
    ]
    if "train.use_peft=true" in job:
        job.append("train.lora_target_modules=[q_proj, v_proj]")
    result = plan(name, *job)
    if result["recommended"]:
        return
    fix = result["findings"][-1]["fix"]
    changes = [[f"train.max_length={length}"] for length in re.findall(r"max_length to (\d+)", fix)]
    for targets in re.findall(r"lora_target_modules: (.*?)\)", fix):
        changes.append(["train.use_peft=true", f"train.lora_target_modules={targets}"])
    clusters = re.findall(r"use (\d+) nodes?(?: with batch.global (\d+))?", fix)
    for nodes, batch in clusters:
        changes.append([f"cluster.nodes={nodes}", *([f"batch.global={batch}"] if batch else [])])
    for change in changes:
        assert plan(name, *job, *change)["recommended"], change
    fewest_with_same_batch = min((int(nodes) for nodes, batch in clusters if not batch), default=1024)
    for nodes in range(2, min(fewest_with_same_batch, 9)):
        assert not plan(name, *job, f"cluster.nodes={nodes}")["recommended"], nodes


def test_lora_trains_and_sends_only_its_adapter():
    full, lora = plan("llama-8b")["current"], plan("llama-8b", "train.use_peft=true", "train.lora_r=8")["current"]
    assert lora["device_bytes"]["weights"] == pytest.approx(full["device_bytes"]["weights"], rel=0.01)
    assert lora["device_bytes"]["optimizer"] < full["device_bytes"]["optimizer"] / 1000
    assert lora["checkpoint_bytes"] < full["checkpoint_bytes"] / 1000


@pytest.mark.parametrize(
    ("nodes", "procs", "tp"), [(2, 2, 1), (2, 2, 2), (2, 2, 4), (4, 8, 16), (4, 3, 2), (3, 4, 6), (1, 8, 2)]
)
def test_counts_the_links_of_the_rings_that_leave_a_node(nodes, procs, tp):
    layout = Layout(nodes, procs, tp)
    for name, groups in (("tp", layout.groups("tp")), ("dp", layout.groups("dp"))):
        links = [(ring[i - 1], ring[i]) for ring in groups for i in range(len(ring))]
        leaving = sum(a // layout.procs_per_node != b // layout.procs_per_node for a, b in links)
        assert len(groups[0]) == 1 or Flow(name, 1, 1).links_out(layout) == leaving / nodes


def test_sizes_and_rates_as_people_type_them():
    assert {parse_memory(text, "") for text in ("80", "80G", "80gb", "80 GiB", "81920MiB")} == {80 * GIB}
    assert {parse_bandwidth(text, "") for text in ("100Gbit", "100 Gb/s", "100gbps", "12.5GB/s")} == {12.5e9}
    for parse, text in (
        (parse_memory, "0"),
        (parse_memory, "85000000000"),
        (parse_bandwidth, "100"),
        (parse_bandwidth, "100G"),
    ):
        with pytest.raises(UsageError):
            parse(text, "--flag")


def test_it_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "mnlaunch", *arguments("llama-8b")]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "mnlaunch.planning.search" in imported
    assert not imported & {"torch", "transformers"}


def local_job(folder, **changes):
    shutil.copy(CONFIGS / "llama-8b.json", folder / "config.json")
    data = yaml.safe_load((ROOT / "sft" / "llama-8b.yaml").read_text())
    data["train"] |= {"model_name_or_path": str(folder), "learning_rate": 1e-5}
    job = job_from({**data, **changes})
    return job, layout_of(job, 2, 8)


def test_warns_only_of_a_layout_that_will_not_fit(tmp_path):
    assert fit_findings(*local_job(tmp_path), 80 * GIB) == []
    (warning,) = fit_findings(*local_job(tmp_path, parallel={"zero_stage": 0}), 80 * GIB)
    assert (warning.code, warning.severity) == ("does-not-fit", "warning")
    assert "will not fit" in warning.message
    assert "recommends tp 1, ZeRO-3" in warning.fix
    (guess,) = fit_findings(*local_job(tmp_path, parallel={"zero_stage": 0}), None)
    assert "if it is an 80 GB GPU" in guess.message


def test_the_warning_is_silent_without_a_readable_config(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **kwargs: pytest.fail("it used the network"))
    job, layout = local_job(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert fit_findings(job, layout, 1) == []
    for name in ("nobody/nothing", "/no/such/folder", "a--b/c..d", None):
        assert fit_findings(job.model_copy(update={"train": {"model_name_or_path": name}}), layout, 1) == []


def test_it_weighs_both_engines_and_changes_only_for_a_clear_gain():
    fast, slow = (plan("llama-8b", f"--bandwidth={rate}") for rate in ("3200Gbit", "5Gbit"))
    kinds = {(row["engine"], row["shard_nodes"]) for row in fast["layouts"]}
    assert kinds == {("deepspeed", None), ("fsdp2", None), ("fsdp2", 1)}
    assert fast["recommended"]["engine"] == "deepspeed"
    assert plan("llama-8b", "--bandwidth=3200Gbit", "parallel.engine=fsdp2")["recommended"]["engine"] == "fsdp2"
    assert (slow["recommended"]["engine"], slow["recommended"]["shard_nodes"]) == ("fsdp2", 1)
    tied_to_deepspeed = plan("llama-8b", "deepspeed.steps_per_print=5")
    assert {row["engine"] for row in tied_to_deepspeed["layouts"]} == {"deepspeed"}


# --write


def written(tmp_path, data, *flags):
    path = tmp_path / "job.yaml"
    path.write_bytes(data)
    return plan("llama-8b", "--write", *flags, job=path), path


CLUSTER = "cluster: {nodes: 2, procs_per_node: 8}\n"


@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "mnlaunch" / "job" / "template.yaml")
        .read_text()
        .replace("# nodes", "nodes")
        .replace("# procs", "procs")
        .replace("# max_length", "max_length"),
        CLUSTER.strip(),
        f"---\n{CLUSTER}parallel:   # empty\nbatch: null\ntrain: {{}}\n...\n",
        f"{CLUSTER}Parallel:\n    TP: '8'  # é\n    Zero-Stage:\n\n# about the batch\nbatch: {{micro: 2}}\n",
        f"{CLUSTER}train:\n  gradient_checkpointing: no\n  use_peft: true\n"
        "  lora_target_modules:\n  - q_proj\n  run_name: |\n    a\n\n# end\n",
        f"# above\n---\n{CLUSTER}env: {{A: True, B: 010}}\nslurm:\n    time: 12:00:00  # noon\n...\n# below\n",
        f"{CLUSTER}parallel: {{engine: fsdp2, shard_nodes: 2}}\n",
        f"{CLUSTER}parallel: {{zero_stage: &zero 0}}\ntrain: {{seed: *zero}}\n",
        "cluster: {nodes: &two 2, procs_per_node: 8}\nbatch:\n  micro: *two  # shared\n",
        json.dumps({"cluster": {"nodes": 2, "procs_per_node": 8}, "parallel": {"offload": "all"}}, indent=1),
    ],
)
def test_write_sets_the_layout_and_keeps_every_comment(text, tmp_path):
    before, path = written(tmp_path, text.encode())
    assert [finding["code"] for finding in before["findings"]] == ["layout-written"]
    after = path.read_text()
    assert [line.partition("#")[2] for line in after.split("\n") if "#" in line] == [
        line.partition("#")[2] for line in text.split("\n") if "#" in line
    ]
    assert plan("llama-8b", "--write", job=path)["current"] == before["recommended"]
    assert path.read_text() == after
    assert not text.startswith("{") or json.loads(after)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")])
def test_write_keeps_the_encoding_and_the_line_ends(encoding, ending, tmp_path):
    text = f"# café\n{CLUSTER}parallel:\n  tp: 1\n"
    plain = written(tmp_path, text.encode())[1].read_text()
    _, path = written(tmp_path, text.replace("\n", ending).encode(encoding))
    assert path.read_bytes() == plain.replace("\n", ending).encode(encoding)


def test_write_mends_a_layout_that_does_not_divide_the_cluster(tmp_path):
    result, path = written(tmp_path, f"{CLUSTER}parallel: {{tp: 3}}\nbatch: {{global: 32}}\n".encode())
    assert [finding["code"] for finding in result["findings"]] == ["tp-indivisible", "layout-written"]
    assert (result["status"], result["current"]) == (0, None)
    assert layout_of(load_job(path, trains=False), 2, 8).global_batch == 32


def test_write_records_the_cluster_size_that_it_planned_for(tmp_path):
    _, path = written(tmp_path, CLUSTER.encode(), "cluster.nodes=4")
    assert load_job(path, trains=False).cluster.nodes == 4


@pytest.mark.parametrize(
    "text",
    [
        f"{CLUSTER}parallel: {{zero_stage: 0}}\ndeepspeed: {{zero_optimization: {{stage: 0}}}}\n",
        f"{CLUSTER}parallel: &shared {{}}\nenv: *shared\n",
        f"{CLUSTER}batch: {{micro: 1,  # a comment that ruamel drops\n  global: 32}}\n",
    ],
)
def test_write_leaves_the_file_alone_where_the_result_would_be_wrong(text, tmp_path):
    result, path = written(tmp_path, text.encode(), "--device-memory=16GB")
    assert (result["status"], result["findings"][0]["code"]) == (1, "layout-not-written")
    assert path.read_text() == text
    assert list(tmp_path.iterdir()) == [path]
