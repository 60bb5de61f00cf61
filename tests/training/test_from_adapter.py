"""An adapter's folder as the model trains on from that adapter, as stock TRL does with a loaded PEFT model."""

import json
from pathlib import Path

import pytest

from mnlaunch.findings import Failure, UsageError
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import validate
from tests.support.data import MARKED_TEMPLATE, chat, write_chat_model, write_rows
from tests.support.workload import GLOBAL_BATCH


def write_adapter(model, folder, **settings):
    """An adapter that is far from a new one, which would add nothing to the model."""
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **{"target_modules": ["q_proj", "down_proj"]} | settings)
    adapted = peft.get_peft_model(base, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return str(folder)


def train_stock_from(adapter, work, output, monkeypatch):
    import peft
    import transformers

    from mnlaunch.verify.parity import train_stock

    def load(name, **_):
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)

    monkeypatch.setattr(f"trl.trainer.{work.method}_trainer.create_model_from_path", load)
    train_stock(work.train, GLOBAL_BATCH, output, method=work.method)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("method", "parallel", "settings"),
    [
        ("dpo", {"zero_stage": 3}, {}),
        ("sft", {"tp": 2, "zero_stage": 3}, {"modules_to_save": ["lm_head"]}),
        ("sft", {"zero_stage": 3}, {"modules_to_save": ["lm_head"]}),
        ("dpo", {"tp": 2, "zero_stage": 1}, {}),
        ("dpo", {"engine": "fsdp2", "tp": 2, "zero_stage": 3}, {}),
    ],
    ids=["dpo-zero3", "sft-tp-head", "sft-zero3-head", "dpo-tp", "dpo-fsdp2"],
)
def test_it_trains_what_stock_trl_does(pool, request, tmp_path, monkeypatch, method, parallel, settings):
    from mnlaunch.verify.parity import Differences

    work = request.getfixturevalue("preferences" if method == "dpo" else "workload")
    adapter = write_adapter(work.model, tmp_path / "adapter", **settings)
    pool.run(work.data_of_job(tmp_path, parallel=parallel, train={"model_name_or_path": adapter}))
    train_stock_from(adapter, work, tmp_path / "stock", monkeypatch)
    differences = Differences.between(tmp_path / "out", tmp_path / "stock")
    assert not differences.beyond_limits(), differences
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == str(work.model)


def test_the_job_may_repeat_the_adapters_options_but_not_change_them(workload, tmp_path):
    adapter = write_adapter(workload.model, tmp_path / "adapter")

    def findings(**train):
        return validate(job_from(workload.data_of_job(tmp_path, train={"model_name_or_path": adapter, **train})))

    assert findings(use_peft=True, lora_r=4, lora_target_modules=["down_proj", "q_proj"]) == []
    for other in ({"use_peft": True, "lora_r": 8}, {"use_peft": False}):
        with pytest.raises(UsageError, match="and the adapter in"):
            findings(**other)
    Path(adapter, "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "/gone/base"}')
    with pytest.raises(UsageError, match="base model, /gone/base"):
        findings()


def test_the_rows_get_the_template_that_was_saved_with_the_adapter(data, tmp_path):
    from transformers import AutoTokenizer

    adapter = write_adapter(data.models["base"], tmp_path / "adapter")
    AutoTokenizer.from_pretrained(data.models["marked"]).save_pretrained(adapter)
    assert data.trained([chat(0)], adapter, assistant_only_loss=True) == [["It is 3.<|end|>\n"]]


def test_an_adapter_that_lacks_weights_is_refused(workload, tmp_path):
    from transformers import AutoModelForCausalLM

    from mnlaunch.families.adapter import SavedAdapter
    from mnlaunch.training.model.adapter import with_saved_adapter

    config = Path(write_adapter(workload.model, tmp_path), "adapter_config.json")
    config.write_text(config.read_text().replace('"q_proj"', '"q_proj", "k_proj"'))
    adapter = SavedAdapter.named_by({"model_name_or_path": str(tmp_path)})
    with pytest.raises(Failure, match=r"only one of the two has .*k_proj"):
        with_saved_adapter(AutoModelForCausalLM.from_pretrained(workload.model), adapter, keeps_dtype=False)


def test_all_linear_is_taken_only_for_an_adapter_that_has_all(workload, tmp_path):
    from transformers import AutoModelForCausalLM

    from mnlaunch.families.adapter import SavedAdapter
    from mnlaunch.training.model.adapter import with_saved_adapter

    def load(folder):
        adapter = SavedAdapter.named_by({"model_name_or_path": folder, "lora_target_modules": "all-linear"})
        return with_saved_adapter(AutoModelForCausalLM.from_pretrained(workload.model), adapter, keeps_dtype=False)

    full = write_adapter(workload.model, tmp_path / "all", target_modules="all-linear", modules_to_save=["lm_head"])
    assert any(name.endswith("k_proj") for name in load(full).targeted_module_names)
    with pytest.raises(Failure, match=r"leaves out .*k_proj"):
        load(write_adapter(workload.model, tmp_path / "some"))


def test_verify_shrinks_the_base_and_gives_it_such_an_adapter(workload, tmp_path):
    from mnlaunch.verify.trial import Trial

    adapter = write_adapter(workload.model, tmp_path / "adapter")
    job = job_from(workload.data_of_job(tmp_path, train={"model_name_or_path": adapter}))
    train = Trial.of(job, tmp_path / "trial").job["train"]
    assert (train["use_peft"], train["lora_r"]) == (True, 4)


@pytest.mark.slow
def test_a_new_adapter_learns_a_templates_new_tokens_under_zero3_as_under_zero2(pool, workload, tmp_path):
    from transformers import AutoTokenizer

    from mnlaunch.verify.parity import Differences

    model = write_chat_model(tmp_path / "base", None)
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=MARKED_TEMPLATE.replace("<|start|>", "<|turn|>"))
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "instruct")
    train = {"model_name_or_path": model, "chat_template_path": str(tmp_path / "instruct"), "max_steps": 2}
    train |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", map(chat, range(16))), "eval_strategy": "no"}
    train |= {"use_peft": True, "lora_dropout": 0}
    for stage in (2, 3):
        pool.run(workload.data_of_job(tmp_path / str(stage), parallel={"zero_stage": stage}, train=train))
    differences = Differences.between(tmp_path / "3/out", tmp_path / "2/out")
    assert not differences.beyond_limits(), differences
