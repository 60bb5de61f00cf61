"""An Axolotl job keeps its meaning, its defaults included, or the import names what it could not keep."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.check.importing.tools.freezing import glob_of_pattern
from tests.support.imports import imported, init, write_axolotl

TOKEN = "hf_" + "aB3dE6gH9" * 4


def test_its_defaults_are_written_out():
    result = imported(write_axolotl(adapter="lora", lora_r=8, lora_alpha=16, lora_target_linear=True))
    expected = {"max_length": 512, "dataset_overlong": "drop", "num_train_epochs": 1, "lr_scheduler_type": "cosine"}
    expected |= {"warmup_steps": 0.03, "activation_checkpointing": False, "save_strategy": "epoch"}
    expected |= {"lora_dropout": 0, "lora_target_modules": "all-linear", "use_peft": True, "learning_rate": 2e-4}
    assert result.job.train.items() >= expected.items()
    assert (result.job.parallel.zero_stage, result.left) == (0, [])


def test_the_global_batch_counts_the_old_gpus_or_says_that_it_cannot():
    alone = imported(write_axolotl())
    assert alone.job.batch.global_ == 8
    assert "the batch of one GPU" in alone.output
    assert imported(write_axolotl(gradient_accumulation_steps=1)).job.batch.global_ is None

    head = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:4\n"
    for command in (
        "srun axolotl train old.yml --learning-rate 1e-5 --launcher torchrun -- --nnodes 2 --nproc_per_node 4",
        "srun accelerate launch --num_machines 2 --num_processes 8 -m axolotl.cli.train old.yml --learning_rate=1e-5",
    ):
        write_axolotl(tensor_parallel_size=2)
        Path("old.sbatch").write_text(f"{head}{command}\n")
        job = imported("old.sbatch").job
        assert (job.batch.global_, job.parallel.tp, job.train["learning_rate"], job.script) == (32, 2, 1e-5, None)


def test_schedules_by_epoch_become_shares_of_the_run():
    keys = {"num_epochs": 2, "val_set_size": 0.1, "evals_per_epoch": 4, "saves_per_epoch": 2, "warmup_ratio": 0.1}
    train = imported(write_axolotl(**keys)).job.train
    assert [train[key] for key in ("eval_steps", "save_steps", "test_split_size", "warmup_steps")] == [
        1 / 8,
        1 / 4,
        0.1,
        0.1,
    ]
    assert "eval_strategy" not in imported(write_axolotl(**keys | {"val_set_size": 0})).job.train


@pytest.mark.parametrize(
    ("keys", "parallel"),
    [
        ({"deepspeed": "deepspeed_configs/zero2.json"}, ("deepspeed", 2, "optimizer")),
        ({"deepspeed": "ds.json"}, ("deepspeed", 1, "none")),
        ({"deepspeed": {"zero_optimization": {"stage": 3}}}, ("deepspeed", 3, "none")),
        ({"fsdp": ["full_shard", "auto_wrap"], "fsdp_config": {"fsdp_offload_params": True}}, ("fsdp2", 3, "all")),
        ({"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": False}}, ("fsdp2", 2, "none")),
        ({"fsdp": ["full_shard"], "adapter": "qlora", "load_in_4bit": True}, ("deepspeed", 3, "none")),
    ],
)
def test_sharding(keys, parallel):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 1}, "gradient_clipping": "auto"}))
    result = imported(write_axolotl(**keys))
    assert (result.job.parallel.engine, result.job.parallel.zero_stage, result.job.parallel.offload) == parallel
    assert result.left == []


def test_what_cannot_be_kept_is_named_and_nothing_is_guessed():
    dataset = {"path": "rows.jsonl", "type": "my_prompts.load", "shards": 4}
    keys = {"relora": True, "qat": None, "fp8": False, "learning_rat": 1, "optimizer": "muon", "datasets": [dataset]}
    result = imported(write_axolotl(**keys))
    assert sorted(result.left) == ["datasets.0.shards", "datasets.0.type", "learning_rat", "optimizer", "relora"]
    assert "did you mean" not in result.output


@pytest.mark.parametrize(
    "keys",
    [
        {"rl": "grpo"},
        {"reward_model": True},
        {"adapter": "llama-adapter"},
        {"micro_batch_size": "two"},
        {"datasets": [3]},
    ],
)
def test_a_job_that_would_train_something_else_is_not_written(keys):
    result = init(write_axolotl(**keys))
    assert (result.exit_code, Path("job.yaml").exists()) == (2, False)
    assert next(iter(keys)) in result.output


def test_tokens_frozen_layers_and_early_stopping():
    keys = {"special_tokens": {"eos_token": "<|im_end|>", "pad_token": "</s>"}, "tokens": ["<tool>"]}
    keys |= {"unfrozen_parameters": ["^lm_head.weight$", "model.layers.2[0-9]+.mlp"], "context_parallel_size": 2}
    keys |= {"val_set_size": 8, "eval_steps": 5, "save_steps": 10, "early_stopping_patience": 3}
    result = imported(write_axolotl(**keys))
    expected = {"special_tokens": ["<|im_end|>", "<tool>"], "eos_token": "<|im_end|>", "pad_token": "</s>"}
    expected |= {"freeze": ["*", "!lm_head.weight", "!model.layers.2[0-9].mlp*"]}
    expected |= {"early_stopping_patience": 3, "load_best_model_at_end": True}
    assert result.job.train.items() >= expected.items()
    assert (result.job.parallel.cp, result.left) == (2, [])


def test_no_secret_is_copied():
    datasets = [{"path": "rows.jsonl", "type": "alpaca"}, {"path": "https://me:pa55word@files.test/a.json"}]
    keys = {"hf_token": TOKEN, "comet_api_key": "Zq81LmN0pR", "wandb_project": "p", "wandb_name": TOKEN}
    keys |= {"use_mlflow": True, "mlflow_tracking_uri": "https://me:pa55word@files.test/", "datasets": datasets}
    result = imported(write_axolotl(**keys))
    assert not re.search(f"{TOKEN}|Zq81LmN0pR|pa55word", result.text + result.output)
    assert (result.job.env, len(result.job.train["datasets"])) == ({"WANDB_PROJECT": "p"}, 1)


def test_a_template_never_replaces_another_file():
    Path("job.jinja").write_text("mine")
    file = write_axolotl(chat_template="chatml", datasets=[{"path": "rows.jsonl", "type": "chat_template"}])
    for _ in range(2):
        assert imported(file).job.train["chat_template_path"] == "job-2.jinja"
    assert Path("job.jinja").read_text() == "mine"


@given(
    st.sampled_from(["^lm_head.weight$", "model.layers.2[0-5]+.mlp", "model.layers.[0-9]+.mlp.*", r"model.layers.\d."]),
    st.integers(0, 99),
    st.sampled_from(["lm_head.weight", "lm_head.weights", "model.layers.N.mlp.up", "model.layers.N.attention.q"]),
)
def test_globs_match_what_axolotls_patterns_match(pattern, layer, name):
    name = name.replace("N", str(layer))
    matches = re.match(re.sub(r"\.(?!\+)", r"\\.", pattern), name)
    assert fnmatchcase(name, glob_of_pattern(pattern)) == bool(matches)
