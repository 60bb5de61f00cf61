"""For every causal LM of the installed transformers, `plan` and `check` agree with the ranks' own check."""

import json
from pathlib import Path

import peft
import pytest
import transformers
from transformers.models.auto import modeling_auto
from typer.testing import CliRunner

from mnlaunch.check.report import check_files
from mnlaunch.cli.app import app
from mnlaunch.findings import Failure, ok
from mnlaunch.job.layout import Layout
from mnlaunch.training.model.loading import check_architecture
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from scripts.generate import SLOW_GENERATORS
from scripts.record_families import default_configs, weightless

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WALKED = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
RANKS = 16  # more than many models have KV heads, and some have heads
CHECKED = [(1, False), (2, False), (2, True), (RANKS, False)]


def ranks_accept(config, model, tp, sequence_parallel):
    try:
        check_architecture(config)
        if tp > 1:
            plan_split(model, Layout(1, RANKS, tp), sequence_parallel)
    except Failure:
        return False
    return True


def job_file(folder, tp=1, sequence_parallel=False, **train):
    job = {
        "cluster": {"nodes": 1, "procs_per_node": RANKS, "device": "cpu"},
        "parallel": {"tp": tp, "sequence_parallel": sequence_parallel},
        "train": {"model_name_or_path": str(folder), "dataset_name": "data.jsonl", **train},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def test_plan_and_check_agree_with_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("mnlaunch.planning.search.MAX_MICRO", 1)  # fewer rows for the same tps
    wrong, unchecked, split = [], [], set()
    for model_type, config in default_configs():
        if model_type not in WALKED:
            continue
        config.to_json_file(tmp_path / "config.json")
        report = CliRunner().invoke(app, ["plan", job_file(tmp_path), "--json"], catch_exceptions=False)
        planned = {(row["tp"], row["sequence_parallel"]) for row in json.loads(report.stdout).get("layouts", ())}
        verdicts = {layout: check_files([job_file(tmp_path, *layout)]).findings for layout in CHECKED}
        if "tp-unchecked" in [finding.code for finding in verdicts[2, False]]:  # as `check` told the user
            unchecked.append(model_type)
            wrong += [(model_type, "plan", layout) for layout in planned if layout[0] > 1]
            continue
        if (model := weightless(config)) is None:  # its defaults are incomplete, or it needs another library
            assert not ok(verdicts[2, False]) and all(tp == 1 for tp, _ in planned), model_type
            continue
        accepted = {layout for layout in {*planned, *CHECKED} if ranks_accept(config, model, *layout)}
        wrong += [(model_type, "plan", layout) for layout in planned - accepted]
        wrong += [(model_type, "check", one) for one in CHECKED if ok(verdicts[one]) != (one in accepted)]
        split |= {model_type for tp, _ in planned if tp > 1}
    assert not wrong
    assert len(unchecked) < len(WALKED) / 20, unchecked
    assert len(split) > 60 and {"llama", "gemma3", "mistral3", "phi3", "olmo2", "qwen3_5"} <= split


@pytest.mark.parametrize(
    ("model_type", "changes", "dora_targets", "accepted"),
    [
        ("cohere", {"use_qk_norm": True}, None, False),
        ("phi", {"qk_layernorm": True}, None, False),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, None, False),
        ("llama", {"num_key_value_heads": 1}, None, True),
        ("gpt_neox", {"num_attention_heads": 1}, None, False),
        ("phi3", {"num_attention_heads": 1, "num_key_value_heads": 1}, None, False),
        ("phi3", {"num_key_value_heads": 1}, None, True),
        ("glm4", {"num_key_value_heads": 1}, None, True),
        ("qwen3_5_text", {"linear_num_key_heads": 1}, None, False),
        ("llama", {"attention_bias": True}, ["o_proj"], False),
        ("llama", {"attention_bias": True}, ["q_proj", "down_proj"], True),
        ("starcoder2", {}, "all-linear", False),
        ("starcoder2", {"use_bias": False}, "all-linear", True),
        ("phi", {}, [], False),  # PEFT's default has fc2
    ],
)
def test_they_agree_away_from_the_defaults(tmp_path, model_type, changes, dora_targets, accepted):
    config = transformers.AutoConfig.for_model(model_type, **changes)
    config.architectures = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config.to_json_file(tmp_path / "config.json")
    model, train = weightless(config), {}
    if dora_targets is not None:
        train = {"use_peft": True, "use_dora": True, "lora_target_modules": dora_targets or None}
        adapter = peft.LoraConfig(use_dora=True, target_modules=train["lora_target_modules"])
        model = peft.get_peft_model(model, adapter, low_cpu_mem_usage=True)
    assert ranks_accept(config, model, 2, False) == accepted
    assert ok(check_files([job_file(tmp_path, tp=2, **train)]).findings) == accepted


@pytest.mark.parametrize("generator", SLOW_GENERATORS, ids=lambda generator: generator.__name__)
def test_the_record_is_current(generator):
    stale = [path for path, text in generator() if (ROOT / path).read_text() != text]
    assert not stale, "run `make generated`"
