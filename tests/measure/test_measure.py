"""`plan --measure`: the command, its stand-ins, and its memory against that of rank 0 in a real run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import read_config
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.measure import launch, placeholders
from mnlaunch.measure.measurement import Comparison, Measurement, Peak
from mnlaunch.planning.hardware import CPU
from mnlaunch.planning.search import estimate
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.verify import tiny
from tests.support import tensor_memory
from tests.support.families import ALL_LINEAR
from tests.support.real_runs import MODELS, VOCABULARY
from tests.support.workload import merged


def job_of(folder, config=None, **sections):
    """The model is its config.json alone, and the data does not exist."""
    (config or tiny.llama(num_attention_heads=8)).save_pretrained(folder / "config")
    job = {
        "cluster": {"nodes": 2, "procs_per_node": 2, "device": "cpu"},
        "precision": "fp32",
        "batch": {"global": 8},
        "train": {"model_name_or_path": str(folder / "config"), "dataset_name": "absent.jsonl", "max_length": 128},
    }
    return merged(job, sections)


def setup_of(data):
    job = job_from(data)
    layout = layout_of(job, job.cluster.nodes, job.cluster.procs_per_node)
    return TrainingSetup(job, layout, shape_of(read_config(Path(job.train["model_name_or_path"]))), cuda=False)


def plan(folder, data, *flags):
    (folder / "job.yaml").write_text(json.dumps(data))
    command = [sys.executable, "-m", "mnlaunch", "plan", "job.yaml", "--measure", "--json", *flags]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, check=False)
    return ended.returncode, json.loads(ended.stdout)


@pytest.mark.slow
def test_one_process_measures_rank_0_of_64_and_leaves_nothing_behind(tmp_path):
    train = {"eval_strategy": "steps", "save_steps": 1, "assistant_only_loss": True, "packing": True, "max_length": 32}
    parallel = {"tp": 4, "sequence_parallel": True}
    cluster = {"nodes": 8, "procs_per_node": 8}
    data = job_of(tmp_path, cluster=cluster, parallel=parallel, batch={"global": 64}, train=train)
    status, report = plan(tmp_path, data, "--device-memory=16GB", "--host-memory=1TB")

    assert status == 0, report["findings"]
    measured = report["measured"]
    assert (measured["tp"], measured["sequence_parallel"], measured["fits"]) == (4, True, True)
    assert measured["estimated_bytes"] == report["current"]["device_bytes"]["total"]
    assert 100e6 < measured["peak_bytes"] < 4e9
    assert measured["compute_seconds"] > 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config", "job.yaml"]


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"script": "train.py"}, "its own model"),
        ({"parallel": {"tp": 3}}, "no layout to measure"),
        ({"train": {"max_length": 1 << 30}}, "of this host's"),
    ],
)
def test_what_cannot_be_measured_is_said_beside_the_plan(tmp_path, sections, cause):
    status, report = plan(tmp_path, job_of(tmp_path, **sections))

    assert (status, report["measured"]) == (1, None)
    assert report["layouts"]
    assert report["findings"][-1]["code"] == "measure-failed"
    assert cause in report["findings"][-1]["message"]


def test_a_peak_above_the_usable_memory_is_an_error(tmp_path):
    setup = setup_of(job_of(tmp_path))
    within, beyond = (
        Comparison(Measurement("GPU", Peak(int(share * CPU.device_bytes)), 1.5), estimate(setup, CPU), CPU)
        for share in (0.89, 0.91)
    )
    assert not within.findings(setup.job)
    assert [finding.code for finding in beyond.findings(setup.job)] == ["does-not-fit"]
    assert "3.64 GiB" in str(beyond)
    assert "91% of 4.0 GiB" in str(beyond)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "t5", "deepseek_v3"])
def test_the_stand_in_loads_as_the_whole_model_and_takes_no_room(tmp_path, monkeypatch, family):
    monkeypatch.setattr(placeholders, "FILE_BYTES", 1 << 21)
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **MODELS[family])
    config.save_pretrained(tmp_path)
    placeholders.write_model(tmp_path / "config.json", tmp_path / "model")

    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(problems.values()), problems
    assert not any(torch.any(parameter) for parameter in model.parameters())
    files = [file.stat() for file in (tmp_path / "model").glob("*.safetensors")]
    assert len(files) > 1
    assert sum(file.st_blocks * 512 for file in files) < sum(file.st_size for file in files) / 10
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("abcde").input_ids) == 5


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"parallel": {"zero_stage": 2}, "precision": "bf16"}),
        ("llama", {"parallel": {"engine": "fsdp2", "tp": 2}}),
        ("llama", {"parallel": {"zero_stage": 3}, "train": {"activation_checkpointing": False}}),
        ("qwen3", {"parallel": {"tp": 4, "zero_stage": 1}, "train": ALL_LINEAR, "batch": {"micro": 4}}),
        ("llama", {"parallel": {"tp": 2, "sequence_parallel": True, "mlp_tiles": 2}, "batch": {"micro": 2}}),
    ],
    ids=["zero-2", "fsdp2", "zero-3", "tp-4-lora", "tp-2-zero-3"],
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_rank_alone_holds_the_tensors_of_rank_0_in_a_real_run(pool, tmp_path, family, sections):
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **MODELS[family])
    setup = setup_of(job_of(tmp_path, config, **sections))
    data = merged(launch.shortened(setup, tmp_path)[0].model_dump(), {"train": {"max_steps": 3}})
    alone = tensor_memory.in_new_process(tensor_memory.peak_alone, data, tmp_path, setup.model.config.file)

    tiny.write_model(config, tmp_path / "real")
    placeholders.write_tokenizer(tmp_path / "real")
    real_job = merged(data, {"train": {"model_name_or_path": str(tmp_path / "real")}})
    real = pool.run(real_job, tensor_memory.peak_in_pool)[0]
    print(f"alone {alone:,} bytes, in a real run {real:,}: {alone / real - 1:+.1%}")
    assert alone == pytest.approx(real, rel=0.05)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("cp", "heads"), [(8, 32), (32, 32), (4, 9)])
def test_under_context_parallelism_a_token_takes_no_more_than_is_estimated(tmp_path, cp, heads):
    """The first two have the proportions of Llama 3.1 8B, and the last the heads of SmolLM2-135M."""
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 28 * heads, "num_attention_heads": heads}
    config = tiny.llama(**sizes, num_key_value_heads=8 if heads == 32 else 3)
    estimated, measured = [], []
    for length in (256 * cp, 512 * cp):
        folder = tmp_path / str(length)
        sections = {"cluster": {"nodes": 1, "procs_per_node": cp}, "parallel": {"cp": cp, "mlp_tiles": 8}}
        setup = setup_of(job_of(folder, config, **sections, batch={"global": 1}, train={"max_length": length}))
        job, _ = launch.shortened(setup, folder)
        data = merged(job.model_dump(), {"train": {"max_steps": 2}})
        measured.append(tensor_memory.in_new_process(tensor_memory.peak_alone, data, folder, setup.model.config.file))
        estimated.append(estimate(setup, CPU).memory.total)
    assert 0.6 < (measured[1] - measured[0]) / (estimated[1] - estimated[0]) <= 1.05, (measured, estimated)
