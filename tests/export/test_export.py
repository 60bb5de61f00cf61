"""An exported model gives the logits of the checkpoint, or of the base model with its adapter."""

import json
import os
import shutil
import sys

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.verify import tiny
from tests.support.exports import EVERY, codes, export, load, logits, write_adapter, write_base, write_checkpoint
from tests.support.hosts import Process


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", EVERY),
        ("llama", {**EVERY, "use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {**EVERY, "use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("llama", {"lora_bias": True}),
        ("tied", EVERY),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"trainable_token_indices": [7, 8]}),
        ("gpt2", EVERY),
        ("gpt2", {**EVERY, "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("t5", EVERY),
        ("t5", {"modules_to_save": ["lm_head"]}),
        ("flan-t5", EVERY),
        ("flan-t5", {"modules_to_save": ["lm_head"]}),
        ("mixtral", EVERY),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
        ("qwen3_moe", EVERY),
        ("deepseek_v3", EVERY),
        ("glm4_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
        ("qwen2_moe", EVERY),
        ("qwen3_5_moe_text", {**EVERY, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {**EVERY, "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_merged_logits_are_the_unmerged_ones(tmp_path, family, options):
    base = write_base(family, tmp_path / "base")
    expected = write_adapter(load(base), tmp_path / "adapter", **options)
    assert (expected - logits(load(base))).abs().max() > 0.05

    report = export(tmp_path / "adapter", "--out", tmp_path / "out", "--max-shard-size=30kB")

    merged = load(tmp_path / "out")
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)
    assert report["merged"] and {"model.safetensors.index.json", "tokenizer.json"} <= set(report["files"])
    if family == "tied":
        is_tied = merged.lm_head.weight.equal(merged.model.embed_tokens.weight)
        assert merged.config.tie_word_embeddings == is_tied


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("embeddings_saved", [True, False])
def test_tokens_that_a_chat_template_added(tmp_path, base, embeddings_saved):
    model, tokenizer = load(base), hf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model.resize_token_embeddings(102)
    model = peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=[101], modules_to_save=["lm_head"]))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=embeddings_saved)
    tokenizer.save_pretrained(tmp_path / "adapter")

    export(tmp_path / "adapter", "--out", tmp_path / "out")

    merged, tokens = load(tmp_path / "out"), torch.tensor([[5, 101, 6]])
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits)
    assert merged.generation_config.eos_token_id == [101, 1]


def test_a_job_gives_its_newest_intact_checkpoint_in_the_dtype_asked_for(tmp_path, base):
    for step in (2, 10, 12):
        write_checkpoint(tmp_path / f"run/checkpoint-{step}", base)
    os.truncate(tmp_path / "run/checkpoint-12/model.safetensors", 5000)
    (tmp_path / "run/checkpoint-10/global_step/optim_states.pt").unlink()  # which export does not need
    train = {"model_name_or_path": str(base), "dataset_name": "d", "output_dir": str(tmp_path / "run")}
    (tmp_path / "job.yaml").write_text(json.dumps({"train": train}))
    before = os.umask(0o027)
    try:
        report = export(tmp_path / "job.yaml", "--out", tmp_path / "out", "--dtype=BF16")
    finally:
        os.umask(before)

    assert report["source"].endswith("checkpoint-10") and codes(report) == ["checkpoint-damaged"]
    assert report["files"] == sorted([*os.listdir(base), "README.md"])
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}
    assert load(tmp_path / "out").dtype == torch.bfloat16
    exported = load_file(tmp_path / "out/model.safetensors")
    assert all(exported[name].equal(value.bfloat16()) for name, value in load_file(base / "model.safetensors").items())
    assert codes(export(tmp_path / "run/checkpoint-12", "--out", tmp_path / "x", status=1)) == ["checkpoint-damaged"]


def test_a_job_that_has_not_run(tmp_path):
    train = {"model_name_or_path": "lab/tiny", "dataset_name": "lab/rows", "output_dir": str(tmp_path / "run")}
    (tmp_path / "job.yaml").write_text(json.dumps({"train": train}))
    (finding,) = export(tmp_path / "job.yaml", "--out", tmp_path / "model", status=1)["findings"]
    assert finding["fix"].startswith("train first")


def test_an_adapter_alone(tmp_path, base):
    expected = write_adapter(load(base), tmp_path / "adapter")
    assert not export(tmp_path / "adapter", "--out", tmp_path / "out", "--no-merge")["merged"]
    assert logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "out")).equal(expected)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("narrower", 1, "does not fit"),
        ("shallower", 1, "layers.1"),
        ("deeper", 1, "layers.2"),
        ("gone", 1, "--base"),
        ("cut", 1, "model.safetensors"),
        ("config", 1, "adapter_config.json"),
        ("quantized", 1, "quantized"),
        ("pissa", 1, "init_lora_weights"),
        ("overflow", 1, "too large for float16"),
        ("taken", 2, "exists already"),
        ("--dtype=int4", 2, "give auto"),
        ("--max-shard-size=lots", 2, "5GB"),
    ],
)
def test_a_refusal_says_why_and_leaves_nothing(tmp_path, base, fault, status, words):
    adapter, out = tmp_path / "adapter", tmp_path / "exports/out"
    write_adapter(load(base), adapter, init_lora_weights="pissa" if fault == "pissa" else True)
    sizes = {"narrower": {"hidden_size": 24}, "shallower": {"num_hidden_layers": 1}, "deeper": {"num_hidden_layers": 3}}
    config = hf.AutoConfig.from_pretrained(base)
    if fault in sizes:
        config.update(sizes[fault])
        tiny.write_model(config, base)
    elif fault == "gone":
        shutil.rmtree(base)
    elif fault == "cut":
        os.truncate(base / "model.safetensors", 9000)
    elif fault == "config":
        (adapter / "adapter_config.json").write_text('{"r": 4,')
    elif fault == "quantized":
        config.quantization_config = {"quant_method": "gptq"}
        config.save_pretrained(base)
    elif fault == "overflow":
        weights = {name: 1e6 * value for name, value in load_file(adapter / "adapter_model.safetensors").items()}
        save_file(weights, adapter / "adapter_model.safetensors")
    elif fault == "taken":
        out = base

    flag = fault if fault.startswith("--") else "--dtype=float16"
    assert words in json.dumps(export(adapter, "--out", out, flag, status=status)["findings"])
    assert not list(tmp_path.glob("exports/*"))


_PEAK = """
import sys
from pathlib import Path
import deepspeed, psutil  # PEFT would import the first later
from mnlaunch.export import merge, model, request
from transformers import LlamaForCausalLM
before = psutil.Process().memory_info().rss
model.write_model(request.Request.of(Path(sys.argv[1]), Path(sys.argv[2]), shard_size="40MB"), print)
print(1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - before)
"""


@pytest.mark.slow
def test_memory_follows_the_shard_and_not_the_model(tmp_path):
    tiny.write_model(tiny.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=32), tmp_path / "base")
    size = (tmp_path / "base/model.safetensors").stat().st_size  # 500 MB
    peft.get_peft_model(load(tmp_path / "base"), peft.LoraConfig(**EVERY)).save_pretrained(tmp_path / "adapter")

    result = Process([sys.executable, "-c", _PEAK, tmp_path / "adapter", tmp_path / "out"]).wait()

    assert result.returncode == 0, result.output
    assert int(result.stdout.split()[-1]) < size / 2
    shutil.rmtree(tmp_path)


def test_a_reward_models_adapter_brings_its_head(tmp_path, base):
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    expected = write_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS")

    export(tmp_path / "adapter", "--out", tmp_path / "out")

    merged, info = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_in_a_newer_format_is_refused(tmp_path, base):
    write_checkpoint(tmp_path / "checkpoint-2", base, format=2)
    result = CliRunner().invoke(app, ["export", str(tmp_path / "checkpoint-2"), f"--out={tmp_path / 'out'}"])
    assert result.exit_code == 1 and "written by a newer mnlaunch" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [0, 8])
def test_a_model_with_one_ranks_shard_is_refused(tmp_path, base, rows):
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"][:rows].clone()
    save_file(weights, base / "new", {"format": "pt"})
    (base / "new").rename(base / "model.safetensors")

    (finding,) = export(base, "--out", tmp_path / "out", status=1)["findings"]

    assert finding["code"] == "export-failed" and f"lm_head.weight has the shape ({rows}, " in finding["message"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [[], ["--no-merge"]])
def test_an_adapter_with_empty_tensors_is_refused(tmp_path, base, flags):
    write_adapter(load(base), tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(file)}, file, {"format": "pt"})

    (finding,) = export(tmp_path / "adapter", "--out", tmp_path / "out", *flags, status=1)["findings"]

    assert "has the shape (0,)" in finding["message"]
