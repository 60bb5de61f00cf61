"""Context parallelism before the queue: its arithmetic, its refusals, and `plan`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.families.config import ModelConfig
from mnlaunch.findings import UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from, layout_of, load_job
from mnlaunch.validation.validate import job_findings

LLAMA_8B = Path(__file__).parents[1] / "planning/configs/llama-8b.json"
TRAIN = {"model_name_or_path": "a/b", "dataset_name": "c/d"}


def test_the_groups_and_the_batch():
    job = job_from({"parallel": {"tp": 2, "cp": 2}, "batch": {"global": 6}, "train": TRAIN})
    layout = layout_of(job, 2, 4)
    assert (layout.dp, layout.dp_shard, layout.accumulation, layout.global_batch) == (2, 4, 3, 6)
    assert layout.groups("cp") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert layout.groups("dp") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert layout.gradient_groups() == Layout(2, 4, tp=2).groups("dp")
    assert "tp 2 x cp 2 x dp 2" in str(layout)


def test_a_cp_that_does_not_divide_the_ranks():
    with pytest.raises(UsageError) as refusal:
        layout_of(job_from({"parallel": {"tp": 2, "cp": 3}, "train": TRAIN}), 1, 8)
    (finding,) = refusal.value.findings
    assert (finding.code, finding.fix) == ("cp-indivisible", "use 2 or 4.")


@pytest.mark.parametrize(
    ("config", "sections", "says"),
    [
        ({"model_type": "llama"}, {}, None),
        ({"model_type": "phi3", "auto_map": {"AutoConfig": "a.B"}}, {}, None),
        ({"model_type": "phi3", "auto_map": {"AutoConfig": "a.B"}}, {"train": {"trust_remote_code": True}}, "own code"),
        ({"model_type": "t5"}, {}, "encoder-decoder"),
        ({"model_type": "qwen3_5_text"}, {}, "carry a state"),
        ({"model_type": "gpt_oss"}, {}, "sinks"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, {}, "not causal"),
        ({"model_type": "bloom"}, {}, "llama, "),
        ({"model_type": "llama"}, {"script": "own.py"}, "script"),
        ({"model_type": "llama"}, {"train": {"label_smoothing_factor": 0.1}}, "logits"),
        ({"model_type": "llama"}, {"train": {"neftune_noise_alpha": 5}}, "noise"),
    ],
)
def test_what_it_cannot_serve(config, sections, says):
    job = job_from({"parallel": {"cp": 2}, **sections, "train": TRAIN | sections.get("train", {})})
    found = [each.message for each in job_findings(job, config=ModelConfig(config)) if each.code == "cp-unsupported"]
    assert [says in message for message in found] == ([True] if says else [])


def test_plan_shares_a_row_that_no_device_holds_and_writes_that(tmp_path):
    path = tmp_path / "job.yaml"
    train = TRAIN | {"max_length": 2_000_000, "activation_checkpointing_kwargs": {"use_reentrant": False}}
    cluster = {"nodes": 1, "procs_per_node": 8, "device": "cuda"}
    path.write_text(json.dumps({"cluster": cluster, "parallel": {"tp": 8}, "batch": {"global": 1}, "train": train}))

    result = CliRunner().invoke(app, ["plan", str(path), f"--model-config={LLAMA_8B}", "--write", "--json"])

    assert result.exit_code == 0, result.output
    job = load_job(path)
    assert job.parallel.cp > 1 and job.parallel.tp * job.parallel.cp == 8
    assert job.train["activation_checkpointing_kwargs"] == {"use_reentrant": False, "offload": True}
