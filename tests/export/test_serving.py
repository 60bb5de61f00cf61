"""An exported folder is ready to serve: it keeps the update, stops, and has the files that servers read."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import metadata_load
from safetensors.torch import load_file

from mnlaunch.artifacts.manifest import MODEL_RECORD, Manifest
from mnlaunch.verify import tiny
from tests.support.data import write_chat_model
from tests.support.exports import (
    EVERY,
    codes,
    edit_json,
    edit_weights,
    export,
    inputs_of,
    load,
    logits,
    refusal,
    write_adapter,
    write_checkpoint,
)
from tests.support.families import CONFIGS


def bf16_adapter(base, folder, size, **options):
    """An adapter on the base in bf16, whose B matrices have this size. Returns the update of each weight."""
    load(base).bfloat16().save_pretrained(base.with_name("bf16"))
    shutil.copytree(base.with_name("bf16"), base, dirs_exist_ok=True)
    model = peft.get_peft_model(load(base).float(), peft.LoraConfig(**EVERY, **options))
    updates = {}
    with torch.no_grad():
        for name, module in model.base_model.model.named_modules():
            if hasattr(module, "lora_B"):
                module.lora_B["default"].weight.normal_(std=size)
                updates[f"{name}.weight"] = module.get_delta_weight("default")
            if hasattr(module, "modules_to_save"):
                module.modules_to_save["default"].weight.mul_(2)
    model.save_pretrained(folder)
    return updates


def share_in_the_files(base, out, updates):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    shares = []
    for name, update in updates.items():
        written = after[name].double() - before[name].double()
        shares.append(1 - (written - update).square().sum() / update.square().sum())
    return float(sum(shares) / len(shares))


@pytest.mark.parametrize(
    ("size", "options", "dtype"),
    [(2e-4, {}, "float32"), (2e-4, {"modules_to_save": ["lm_head"]}, "float32"), (0.2, {}, "bfloat16")],
    ids=["small", "small beside a large change", "large"],
)
def test_the_default_dtype_keeps_the_update(tmp_path, base, size, options, dtype):
    updates = bf16_adapter(base, tmp_path / "adapter", size, **options)

    report = export(tmp_path / "adapter", "--out", tmp_path / "out")

    assert report["dtype"] == dtype and load(tmp_path / "out").dtype == getattr(torch, dtype)
    assert share_in_the_files(base, tmp_path / "out", updates) > 0.99
    assert codes(report) == (["export-rounding"] if dtype == "float32" else [])


def test_a_dtype_that_is_asked_for_says_what_it_keeps(tmp_path, base):
    updates = bf16_adapter(base, tmp_path / "adapter", 1e-3)

    report = export(tmp_path / "adapter", "--out", tmp_path / "out", "--dtype=bf16")

    assert report["update_kept"] == pytest.approx(share_in_the_files(base, tmp_path / "out", updates), abs=1e-3)
    assert report["update_kept"] < 0.9 and report["findings"][0]["severity"] == "warning"


TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|start|>{{ '\\n' }}{% endfor %}"
TEMPLATES = {
    "an end token": TURNS,
    "then the end of the text, as Phi-3's": TURNS + "<|end|>",
    "then always a prompt": TURNS + "assistant:",
    "only the next turn's start, as GLM's": "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}{% endfor %}",
}


@pytest.mark.parametrize(
    ("template", "has_generation_config"),
    [(TURNS, False), *((template, True) for template in TEMPLATES.values())],
    ids=["no generation config", *TEMPLATES],
)
def test_a_base_model_that_was_taught_to_chat_stops_at_the_end_of_its_turn(tmp_path, template, has_generation_config):
    base = tmp_path / "base"
    write_chat_model(base, None)
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    write_adapter(load(base), tmp_path / "adapter")
    hf.AutoTokenizer.from_pretrained(base, chat_template=template).save_pretrained(tmp_path / "adapter")

    export(tmp_path / "adapter", "--out", tmp_path / "out")

    assert load(tmp_path / "out").generation_config.eos_token_id == [1, 2]


def test_a_run_in_its_bases_folder_never_exports_that_base(tmp_path, base):
    trained = tmp_path / "trained"
    shutil.copytree(base, trained)
    edit_weights(trained / "model.safetensors", lambda weights: weights["lm_head.weight"].mul_(2))
    write_checkpoint(base / "checkpoint-3", trained, inputs=inputs_of(base))
    assert export(base, "--out", tmp_path / "unfinished")["source"] == str(base / "checkpoint-3")

    wanted = write_adapter(load(base), base)
    export(base, "--out", tmp_path / "merged")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), wanted, atol=1e-4, rtol=1e-4)


def write_job(run, **train):
    (run / "mnlaunch").mkdir()
    (run / "mnlaunch/job.yaml").write_text(json.dumps({"train": {"dataset_name": "lab/rows", **train}}))


def test_a_multimodal_model_gets_its_bases_processor_and_no_stray_code(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    tiny.write_model(CONFIGS["gemma3"](), base)
    shutil.copytree(base, run)
    for name in ("preprocessor_config.json", "processor_config.json", "LICENSE"):
        (base / name).write_text("{}")
    (base / "chat_template.json").write_text('{"chat_template": "not the one that was trained"}')
    for name in ("zero_to_fp32.py", "train.py"):
        (run / name).touch()
    assert "--base" in refusal(run)["fix"]

    write_job(run, model_name_or_path=str(base))
    report = export(run, "--out", tmp_path / "out")

    assert set(report["files"]) - {path.name for path in base.iterdir()} == {"README.md"}
    assert {path.name for path in base.iterdir()} - set(report["files"]) == {"chat_template.json"}


def test_a_models_own_code_goes_with_it(tmp_path, base):
    edit_json(base / "config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    (base / "modeling_own.py").write_text("from .layers import Layer\n")
    (base / "layers.py").touch()
    (base / "zero_to_fp32.py").touch()
    report = export(base, "--out", tmp_path / "out")
    assert [name for name in report["files"] if name.endswith(".py")] == ["layers.py", "modeling_own.py"]


def test_the_card_tells_of_this_model_and_of_no_local_path(tmp_path, base):
    run = tmp_path / "run"
    write_adapter(load(base), run)
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base's own card.\n")
    write_job(run, model_name_or_path=str(base))
    inputs = {"rows/input_ids": {"size": 1, "sample": ""}}
    Manifest(step=7, max_steps=9, options={"method": "sft"}, inputs=inputs).write(run, MODEL_RECORD)

    export(run, "--out", tmp_path / "out")

    metadata = {"library_name": "transformers", "license": "apache-2.0", "datasets": ["lab/rows"]}
    assert metadata_load(tmp_path / "out/README.md") == metadata
    card = (tmp_path / "out/README.md").read_text()
    assert "merged" in card and "Steps: 7 of 9" in card and "Method: SFT" in card
    assert str(tmp_path) not in card and "own card" not in card
