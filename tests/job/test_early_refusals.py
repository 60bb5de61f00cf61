"""What a job's own text rules out is said before the queue, by every command."""

import json

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from
from mnlaunch.job.secrets import redact

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 32}
LLAMA |= {"intermediate_size": 11008, "vocab_size": 32000}


def command(folder, name, *flags, train=(), **sections):
    (folder / "config.json").write_text(json.dumps(LLAMA))
    train = {"model_name_or_path": str(folder), "dataset_name": "someone/data", **dict(train)}
    job = {"slurm": {"nodes": 4, "gpus-per-node": 8}, "train": train, **sections}
    (folder / "job.yaml").write_text(json.dumps(job))
    return CliRunner().invoke(app, [name, str(folder / "job.yaml"), *flags])


@pytest.mark.parametrize(
    ("train", "code", "stages"),
    [
        ({"optim": "adafactor"}, "optimizer-unsupported", {0}),
        ({"use_peft": True, "load_in_4bit": True}, "tp-unsupported", {0, 1, 2, 3}),
        ({"use_peft": True, "lora_target_modules": ["lm_head"]}, "tp-unsupported", {0, 1, 2, 3}),
    ],
)
def test_what_cannot_be_split_is_refused_and_never_planned(tmp_path, train, code, stages):
    for name, *flags in (["check"], ["submit", "--dry-run"], ["run"]):
        result = command(tmp_path, name, *flags, train=train, parallel={"tp": 2})
        assert result.exit_code and f"✗ {code}" in result.output, name
    layouts = json.loads(command(tmp_path, "plan", "--json", train=train).stdout)["layouts"]
    assert {(layout["tp"], layout["zero_stage"]) for layout in layouts} == {(1, stage) for stage in stages}


def test_the_slurm_section_sizes_the_job_for_check_and_plan(tmp_path):
    assert "batch-indivisible" in command(tmp_path, "check", batch={"global": 8}).output
    best = json.loads(command(tmp_path, "plan", "--json").stdout)["recommended"]
    assert best["tp"] * best["dp"] == 32


def test_submit_refuses_both_overwrite_and_resume(tmp_path):
    result = command(tmp_path, "submit", "--dry-run", "--overwrite", "--resume")
    assert (result.exit_code, "exclude each other" in result.output) == (2, True)


@pytest.mark.parametrize(
    "section",
    [
        {"slurm": {"setup": ["export WANDB_API_KEY='0a1b2c'"]}},
        {"slurm": {"export": "ALL,AWS_SECRET_ACCESS_KEY=0a1b2c"}},
        {"env": {"WANDB_KEY": "0a1b2c"}},
        {"env": {"HF_TOKEN_2": "0a1b2c"}},
    ],
)
def test_a_secret_is_known_by_its_name(section):
    with pytest.raises(UsageError, match="secret-in-job") as refusal:
        job_from(section, trains=False)
    assert "0a1b2c" not in str(refusal.value)


def test_a_secret_that_is_only_referred_to_may_stay():
    line = 'export HF_TOKEN="$(cat ~/.token)" WANDB_API_KEY=$KEY NCCL_IB_PKEY=3 TOKENIZERS_PARALLELISM=false'
    assert job_from({"slurm": {"setup": [line]}}, trains=False).slurm["setup"] == [redact(line)] == [line]
