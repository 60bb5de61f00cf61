"""Packing is refused for a model that would not keep its rows apart, by a record that a test of each type writes."""

import json

import pytest

from mnlaunch.families.packing import recorded_packing
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import job_findings

PACKING = {"packing": True}
ACCEPTED = {**PACKING, "dataset_accept": ["packing-unchecked"]}
FLASH = {"attn_implementation": "flash_attention_2"}
REFUSED = [("packing-unsupported", "error")]


@pytest.mark.parametrize(
    ("config", "device", "train", "expected"),
    [
        ({"model_type": "llama"}, "cpu", PACKING, []),
        ({"model_type": "bloom"}, "cpu", {}, []),
        ({"model_type": "bloom"}, "cpu", {**PACKING, "packing_strategy": "wrapped"}, []),
        ({"model_type": "bloom"}, "cuda", ACCEPTED, REFUSED),
        ({"model_type": "mpt"}, "cpu", {"padding_free": True}, REFUSED),
        ({"model_type": "mamba"}, "cpu", {"eval_packing": True, "eval_strategy": "epoch"}, REFUSED),
        ({"model_type": "llava", "text_config": {"model_type": "mpt"}}, "cpu", PACKING, REFUSED),
        ({"model_type": "lfm2"}, "cpu", PACKING, REFUSED),
        ({"model_type": "lfm2"}, "cuda", PACKING, [("packing-unchecked", "error")]),
        ({"model_type": "lfm2"}, "cuda", ACCEPTED, [("packing-unchecked", "warning")]),
        ({"model_type": "qwen2_vl"}, "cuda", {**ACCEPTED, **FLASH}, [("packing-unchecked", "warning")]),
        ({"model_type": "made-up"}, "cpu", PACKING, [("packing-unchecked", "error")]),
        ({"model_type": "qwen2", "layer_types": ["conv"]}, "cpu", PACKING, [("packing-unchecked", "error")]),
    ],
)
def test_check_refuses_packing(tmp_path, config, device, train, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    train = {"model_name_or_path": str(tmp_path), "dataset_name": "rows.jsonl", **train}
    findings = job_findings(job_from({"cluster": {"device": device}, "train": train}))
    assert [(finding.code, finding.severity) for finding in findings] == expected


def test_the_ranks_refuse_it_before_the_weights_load(tmp_path):
    from transformers import BloomConfig

    from mnlaunch.findings import Failure
    from mnlaunch.training.sft import make_trainer, parse_options

    BloomConfig().save_pretrained(tmp_path)
    flags = [f"--model_name_or_path={tmp_path}", f"--output_dir={tmp_path}", "--packing", "--use_cpu", "--bf16=false"]
    _, args, model_args = parse_options(flags)
    with pytest.raises(Failure, match="packing-unsupported"):
        make_trainer(args, model_args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [{"llama", "gpt2", "gemma3", "qwen3_moe", "bloom", "lfm2", "mamba"}, pytest.param(None, marks=pytest.mark.sweep)],
    ids=["some", "all"],
)
def test_the_record_is_what_the_models_do(chosen):
    from scripts.record_families import default_configs
    from scripts.record_packing import entry_of

    found = {name: entry_of(config) for name, config in default_configs() if chosen is None or name in chosen}
    assert found == {name: recorded_packing().get(name) for name in chosen or found}, "run `make generated`"
