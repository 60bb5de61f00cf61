"""A LLaMA-Factory job keeps its meaning, its defaults included, or the import names what it could not keep."""

from pathlib import Path

import pytest

from tests.support.imports import imported, init, write_llama_factory

PAIRS = {"rows": {"file_name": "rows.jsonl", "ranking": True}}


def test_its_defaults_are_written_out():
    result = imported(write_llama_factory(lora_rank=32, warmup_ratio=0.05, max_samples=100))
    expected = {"lora_r": 32, "lora_alpha": 64, "lora_dropout": 0, "lora_target_modules": "all-linear"}
    expected |= {"learning_rate": 5e-5, "max_length": 2048, "assistant_only_loss": True, "warmup_steps": 0.05}
    job = result.job
    assert job.train.items() >= expected.items()
    assert (job.batch.micro, job.precision, job.parallel.zero_stage, result.left) == (8, "fp32", 0, [])
    assert (job.train["datasets"][0]["path"], job.train["datasets"][0]["split"]) == ("data/rows.jsonl", "train[:100]")


def test_its_command_gives_the_cluster_and_overrides():
    write_llama_factory(per_device_train_batch_size=1, gradient_accumulation_steps=2, bf16=True)
    command = "FORCE_TORCHRUN=1 NNODES=2 NPROC_PER_NODE=4 NODE_RANK=$1 MASTER_ADDR=$2 llamafactory-cli train"
    Path("old.sh").write_text(f"#!/bin/bash\n{command} old.yaml learning_rate=1e-5 finetuning_type=full\n")
    job = imported("old.sh").job
    assert (job.cluster.nodes, job.cluster.procs_per_node, job.batch.global_, job.env) == (2, 4, 16, {})
    assert (job.train["learning_rate"], "use_peft" in job.train) == (1e-5, False)


def test_freeze_trains_the_last_layers():
    Path("model").mkdir()
    sizes = '"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100'
    Path("model/config.json").write_text(f'{{"model_type": "llama", "num_hidden_layers": 12, {sizes}}}')
    file = write_llama_factory(model_name_or_path="model", finetuning_type="freeze", freeze_trainable_modules="mlp")
    assert imported(file).job.train["freeze"] == ["*", "!*.10.mlp*", "!*.11.mlp*"]


def test_dpo():
    job = imported(write_llama_factory(PAIRS, stage="dpo", pref_beta=0.3, pref_ftx=0.5)).job
    assert (job.method, job.train["beta"], job.train["learning_rate"]) == ("dpo", 0.3, 5e-5)
    assert (job.train["loss_type"], job.train["loss_weights"]) == (["sigmoid", "sft"], [1, 0.5])


def test_dataset_info_is_given_or_said_to_be_missing():
    file = write_llama_factory()
    Path("data").rename("elsewhere")
    assert imported(file).left == ["The data set rows"]
    job = imported("elsewhere/dataset_info.json", file).job
    assert job.train["datasets"][0]["path"] == "elsewhere/rows.jsonl"


def test_images_keep_their_folder_size_and_frozen_tower():
    columns = {"messages": "messages", "images": "pictures"}
    info = {"rows": {"file_name": "a/rows.json", "formatting": "sharegpt", "columns": columns}}
    train = imported(write_llama_factory(info)).job.train
    assert (train["dataset_image_folder"], train["freeze_vision_tower"], train["image_max_pixels"]) == (
        "data",
        True,
        768 * 768,
    )


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"stage": "ppo"}, "ppo"),
        ({"stage": "dpo"}, "ranking"),
        ({"finetuning_type": "oft"}, "oft"),
        ({"dataset": "other"}, "other"),
        ({"do_train": False}, "do_train"),
        ({"adapter_name_or_path": "a", "create_new_adapter": True}, "merge"),
    ],
)
def test_a_job_that_would_train_something_else_is_not_written(keys, named):
    result = init(write_llama_factory(**keys))
    assert (result.exit_code, Path("job.yaml").exists()) == (2, False)
    assert named in result.output


def test_no_secret_is_copied():
    result = imported(write_llama_factory(hf_hub_token="Zq81LmN0pR", swanlab_api_key="Zq81LmN0pR", hub_token="Zq81Lm"))
    assert "Zq81" not in result.text + result.output
    assert result.left == ["hf_hub_token", "swanlab_api_key", "hub_token"]
