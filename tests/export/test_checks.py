"""Export refuses a model that is incomplete, and a base that the adapter was not trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mnlaunch.artifacts.fingerprints import Fingerprint
from mnlaunch.artifacts.inputs import RunInput
from mnlaunch.artifacts.manifest import MODEL_RECORD, Manifest
from tests.support.exports import (
    codes,
    edit_json,
    edit_weights,
    export,
    inputs_of,
    load,
    refusal,
    write_adapter,
    write_base,
    write_checkpoint,
)

RELEASED = Path(__file__).parents[1] / "released/3696d8e"
UP = "model.layers.1.mlp.up_proj.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.3.w1.weight"
LORA = "base_model.model.model.layers.1.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("llama", lambda weights: weights.pop(UP), "missing: " + UP),
        ("llama", lambda weights: weights.pop("lm_head.weight"), "missing: lm_head.weight"),
        ("llama", lambda weights: weights.update({UP: weights[UP].T.contiguous()}), "has the shape (48, 70)"),
        ("llama", lambda weights: weights.update({UP: weights[UP].repeat(2, 1)}), "has the shape (140, 48)"),
        ("gpt2", lambda weights: weights.pop("h.1.ln_2.bias"), "missing: transformer.h.1.ln_2.bias"),
        ("mixtral", lambda weights: weights.pop(EXPERT), "experts"),
        ("mixtral", lambda weights: weights.update({EXPERT: weights[EXPERT][:12].clone()}), "experts"),
    ],
    ids=["missing", "head", "transposed", "larger", "renamed", "an expert", "half an expert"],
)
def test_a_missing_or_misshapen_tensor(tmp_path, family, change, words):
    model = write_base(family, tmp_path / "model")
    edit_weights(model / "model.safetensors", change)
    assert words in refusal(model)["message"]


@pytest.mark.parametrize(
    ("missing", "flags", "has_base"),
    [("AB", [], True), ("AB", ["--no-merge"], True), ("B", ["--no-merge"], False)],
)
def test_an_adapter_that_lacks_tensors(tmp_path, base, missing, flags, has_base):
    write_adapter(load(base), tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    edit_weights(file, lambda weights: [weights.pop(f"{LORA}{matrix}.weight") for matrix in missing])
    if not has_base:
        shutil.rmtree(base)
    assert "layers.1.self_attn.q_proj" in refusal(tmp_path / "adapter", *flags)["message"]


def test_an_adapters_tensor_that_the_merged_model_has_no_place_for(tmp_path, base):
    write_adapter(load(base), tmp_path / "adapter")
    head = {"base_model.model.v_head.weight": torch.ones(1, 48)}
    edit_weights(tmp_path / "adapter/adapter_model.safetensors", lambda weights: weights.update(head))
    assert "v_head" in refusal(tmp_path / "adapter")["message"]


@pytest.mark.parametrize(
    ("gone", "emptied"),
    [
        (["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"], []),
        (["tokenizer.json"], []),
        (["tokenizer_config.json"], []),
        (["chat_template.jinja"], []),
        ([], ["tokenizer.json"]),
        ([], ["chat_template.jinja"]),
    ],
    ids=lambda names: "+".join(names) or "none",
)
def test_a_model_without_its_whole_tokenizer(base, gone, emptied):
    template = RunInput.of_value("", (base / "chat_template.jinja").read_text())
    Manifest(inputs={"chat template": vars(template.fingerprint)}).write(base, MODEL_RECORD)
    edit_json(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")  # which loads without a vocabulary
    for name in gone:
        (base / name).unlink()
    for name in emptied:
        (base / name).write_text("")
    assert "tokenizer" in json.dumps(refusal(base))


def test_a_bases_tokenizer_stands_in_only_if_it_was_trained_with(tmp_path, base):
    write_adapter(load(base), tmp_path / "adapter")
    template = RunInput.of_value("", "the job's own template")
    inputs = inputs_of(base) | {"chat template": vars(template.fingerprint)}
    Manifest(inputs=inputs).write(tmp_path / "adapter", MODEL_RECORD)
    assert "chat template" in refusal(tmp_path / "adapter")["message"]


def other_shards(base):
    model = load(base)
    model.model.norm.weight.data = 2 * model.model.norm.weight.data
    model.save_pretrained(base / "new", max_shard_size="50kB")
    (base / "model.safetensors").unlink()
    for file in (base / "new").glob("model*"):
        file.rename(base / file.name)


def other_theta(base):
    edit_json(base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})


def zeroed_block(base):
    """Inside a large embedding, where no sample is taken."""
    file = base / "model.safetensors"
    before = Fingerprint.of_file(file, whole=False)
    edit_weights(file, lambda weights: weights["lm_head.weight"][500:510].zero_())
    assert Fingerprint.of_file(file, whole=False) == before


@pytest.mark.parametrize("change", [other_shards, other_theta, zeroed_block])
def test_a_base_that_has_changed_since_training(tmp_path, data_cache, change):
    from mnlaunch.verify import tiny

    base = tmp_path / "base"
    tiny.write_model(tiny.llama(vocab_size=2000), base)
    write_adapter(load(base), tmp_path / "final")
    write_checkpoint(tmp_path / "checkpoint-2", tmp_path / "final", inputs=inputs_of(base))
    Manifest(inputs=inputs_of(base)).write(tmp_path / "final", MODEL_RECORD)
    moved = shutil.copytree(base, tmp_path / "moved")
    change(base)

    assert refusal(tmp_path / "checkpoint-2")["code"] == "input-mismatch"
    assert refusal(tmp_path / "final", "--base", base)["code"] == "input-mismatch"
    assert not codes(export(tmp_path / "final", "--out", tmp_path / "first", "--base", moved))
    assert codes(export(tmp_path / "final", "--out", tmp_path / "second", "--allow-other-base")) == ["input-mismatch"]
    assert "trained on another model" in (tmp_path / "second/README.md").read_text()


@pytest.mark.parametrize("run", ["deepspeed", "fsdp2", "dpo-lora"])
def test_a_checkpoint_of_the_last_release(tmp_path, monkeypatch, data_cache, run):
    monkeypatch.chdir(RELEASED)
    assert not codes(export(run, "--out", tmp_path / "out"))
    load(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "- Steps: 3 of 6" in card and "- Base model: the local folder model" in card
    assert ("- Method: DPO" in card) == (run == "dpo-lora")


def test_a_base_of_which_the_last_release_kept_only_samples(tmp_path, base):
    write_adapter(load(base), tmp_path / "adapter")
    inputs = {name: fields | {"whole": None} for name, fields in inputs_of(base).items()}
    write_checkpoint(tmp_path / "checkpoint-2", tmp_path / "adapter", inputs=inputs)
    assert not codes(export(tmp_path / "checkpoint-2", "--out", tmp_path / "out"))
    edit_weights(base / "model.safetensors", lambda weights: weights[UP].mul_(2))
    assert refusal(tmp_path / "checkpoint-2")["code"] == "input-mismatch"
