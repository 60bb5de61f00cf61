"""New tokens, frozen layers, sample generations and early stopping, against one stock process."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mnlaunch.findings import Failure, UsageError
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import validate
from tests.support.everyday import EVAL, TOKENS, assert_same, train_stock, with_new_tokens
from tests.support.families import LORA
from tests.support.interruptions import stop_after
from tests.support.preferences import Preferences
from tests.support.workload import Workload

SAVES = {"save_strategy": "steps", "save_steps": 2}
TP, FSDP2, ZERO3 = {"tp": 2}, {"engine": "fsdp2"}, {}


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


# New tokens


@pytest.mark.parametrize(
    ("kind", "tied", "train", "parallel"),
    [
        (Workload, True, LORA, TP),
        (Workload, False, {}, ZERO3),
        swept(Workload, True, LORA, ZERO3),
        swept(Workload, True, LORA, FSDP2),
        swept(Workload, False, LORA, FSDP2 | TP),
        swept(Workload, True, {}, TP | {"cp": 2}),
        swept(Preferences, False, {}, TP),
        swept(Preferences, True, LORA, FSDP2),
    ],
)
def test_special_tokens_are_trained_saved_and_exported(pool, tmp_path, kind, tied, train, parallel):
    import torch
    import transformers
    from typer.testing import CliRunner

    from mnlaunch.cli.app import app
    from mnlaunch.verify import tiny

    work = kind(tmp_path, tiny.llama(tie_word_embeddings=tied), rows=21, max_steps=4, **train)
    stock = train_stock(work, tmp_path / "stock", **with_new_tokens(work))
    job = work.data_of_job(tmp_path, parallel=parallel, train={"special_tokens": TOKENS, **SAVES})
    pool.run(job, stop_after, step=2)
    pool.run(job)
    assert_same(tmp_path / "out", tmp_path / "stock")

    result = CliRunner().invoke(app, ["export", str(tmp_path / "out"), "--out", str(tmp_path / "exported")])
    assert result.exit_code == 0, result.output
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")("<tool> w7 </tool>", return_tensors="pt")
    assert ids.input_ids.tolist() == [[101, 7, 102]]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", dtype=torch.float32)
    torch.testing.assert_close(exported(ids.input_ids).logits, stock.model(ids.input_ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("train", [LORA, swept({})], ids=["lora", "full"])
def test_a_templates_new_tokens_are_learnt_alike_on_every_layout(pool, tmp_path, train):
    import transformers

    from mnlaunch.verify import tiny

    work = Workload(tmp_path, tiny.llama(tie_word_embeddings=True), "chat", rows=21, max_steps=3, **train)
    instruct = transformers.AutoTokenizer.from_pretrained(work.model)
    instruct.add_special_tokens({"eos_token": "<|end|>"})
    instruct.chat_template = instruct.chat_template.replace("</s>", "<|end|>")
    instruct.save_pretrained(tmp_path / "instruct")
    template = {"chat_template_path": str(tmp_path / "instruct")}

    def resize(model):
        model.resize_token_embeddings(102, mean_resizing=False)
        weight = model.get_input_embeddings().weight.data
        weight[101] = weight[:101].mean(0).bfloat16().float()

    def save_embeddings(config):
        config.modules_to_save = ["embed_tokens", "lm_head"]
        config.ensure_weight_tying = True

    if train:
        train_stock(work, tmp_path / "stock", resize, save_embeddings, instruct)
    pool.run(work.data_of_job(tmp_path, parallel=TP | FSDP2, train=template))

    assert_same(tmp_path / "out", tmp_path / "stock" if train else work.reference(**template))
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (saved.eos_token_id, saved.chat_template) == (101, instruct.chat_template)


def test_spare_rows_of_an_embedding_are_used_and_kept():
    import torch
    import transformers

    from mnlaunch.training.model.new_tokens import add_embeddings
    from mnlaunch.verify import tiny

    model = transformers.LlamaForCausalLM(tiny.llama(vocab_size=12))
    before = model.lm_head.weight.detach().clone()
    add_embeddings(model, [9, 10])
    changed = (model.lm_head.weight != before).any(1).nonzero().flatten().tolist()
    assert changed == [9, 10]
    torch.testing.assert_close(model.lm_head.weight[9], before[:9].mean(0), atol=1e-3, rtol=0)


def test_data_counts_a_special_token_as_one(data):
    rows = [{"text": "<tool>ab"}]
    plain, special = data.preview(rows), data.preview(rows, special_tokens="<tool>")
    assert plain.splits["train"].sequence_length - special.splits["train"].sequence_length == len("<tool>") - 1


def test_a_pad_token_must_be_a_token_and_may_be_a_new_one(data):
    rows = [{"text": "ab"}]
    with pytest.raises(Failure, match="pad_token is '<fill>', which is no token"):
        data.preview(rows, pad_token="<fill>")
    assert not data.preview(rows, pad_token="<fill>", special_tokens=["<fill>"]).findings


# Frozen layers

FREEZE = ["model.layers.0.*", "!*.0.mlp.down_proj", "model.embed_tokens"]


def is_frozen(name):
    return "embed_tokens" in name or ("layers.0." in name and "down_proj" not in name)


@pytest.mark.parametrize(
    ("kind", "train", "before", "after"),
    [
        (Workload, {}, TP, ZERO3),
        swept(Workload, {}, FSDP2, FSDP2 | TP),
        swept(Workload, {}, {"zero_stage": 1}, {"zero_stage": 2, "cp": 2}),
        swept(Workload, LORA, ZERO3, TP),
        swept(Preferences, LORA, FSDP2, FSDP2),
        swept(Preferences, {}, TP, TP),
    ],
)
def test_frozen_layers_stay_as_they_are_across_a_resume(pool, tmp_path, kind, train, before, after):
    work = kind(tmp_path, rows=21, max_steps=4, **train)

    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = bool(train) or not is_frozen(name)

    train_stock(work, tmp_path / "stock", freeze, lambda config: vars(config).update(layers_to_transform=[1]))
    options = {"freeze": FREEZE, **SAVES}
    pool.run(work.data_of_job(tmp_path, parallel=before, train=options), stop_after, step=2)
    with pytest.raises(Failure, match=r"freeze was|set the model, freeze and"):
        pool.run(work.data_of_job(tmp_path, parallel=after, train=options | {"freeze": FREEZE[:1]}))
    pool.run(work.data_of_job(tmp_path, parallel=after, train=options))
    assert_same(tmp_path / "out", tmp_path / "stock")


@pytest.mark.parametrize(
    ("patterns", "adapter", "says"),
    [
        (["model.layers.7.*"], None, "matches no parameter.*model.embed_tokens.weight"),
        (["*"], None, "no layer to train"),
        (["*", "!lm_head"], {}, "no layer to train"),
        (["lm_head"], {"modules_to_save": ["lm_head"]}, "freeze covers lm_head, whose part"),
        (["*.self_attn"], {}, "covers every layer that the adapter"),
    ],
)
def test_a_freeze_that_cannot_be_meant_is_refused(patterns, adapter, says):
    import peft
    import transformers

    from mnlaunch.training.model import freezing
    from mnlaunch.verify import tiny

    model = transformers.LlamaForCausalLM(tiny.llama())
    config = None if adapter is None else peft.LoraConfig(**adapter)
    with pytest.raises(Failure) as refusal, freezing.explaining_no_targets():
        freezing.freeze(model, patterns, config)
        freezing.freeze_adapter(peft.get_peft_model(model, config), patterns, is_switched_off=True)
    assert re.search(says, str(refusal.value.findings[0]).replace("\n", " "))


@pytest.mark.parametrize(
    ("train", "says"),
    [
        ({"freeze": "model.layer.0"}, "matches no parameter"),
        ({"freeze": ["*embed*"], "special_tokens": ["<tool>"]}, "would never be learnt"),
        ({"freeze": ["model.layers.0"], "special_tokens": ["<tool>"], "use_peft": True}, None),
    ],
)
def test_data_tries_the_changes_on_the_model(data, train, says):
    from typer.testing import CliRunner

    from mnlaunch.cli.app import app

    result = CliRunner().invoke(app, ["data", data.job_file([{"text": "ab"}] * 4, **train)])
    assert result.exit_code == (1 if says else 0), result.output
    assert (says or "can be trained on") in result.output


@pytest.mark.sweep
def test_frozen_experts_keep_an_adapter_that_does_nothing(pool, tmp_path):
    from safetensors.torch import load_file

    from tests.support import experts, families

    work = experts.workload_of("mixtral", tmp_path, **families.ALL_LINEAR)
    pool.run(work.data_of_job(tmp_path, parallel=TP, train={"freeze": ["model.layers.0"]}))
    saved = load_file(tmp_path / "out/adapter_model.safetensors")
    trained = {name for name, weight in saved.items() if "lora_B" in name and weight.any()}
    assert any("layers.1.mlp.experts" in name for name in trained)
    assert not any("layers.0." in name for name in trained)


# Sample generations

PROMPTS = ["w5 w6 w7 w8", "w9"]


@pytest.mark.parametrize(
    ("form", "train", "parallel"),
    [
        ("chat", LORA, TP),
        swept("text", {}, ZERO3),
        swept("text", {}, TP | FSDP2 | {"sequence_parallel": True}),
        swept("chat", LORA, FSDP2 | {"cp": 2}),
        swept("text", {}, {"tp": 4, "sequence_parallel": True, "zero_stage": 1, "mlp_tiles": 2}),
    ],
)
def test_samples_are_one_process_answers_and_leave_the_training_alone(pool, tmp_path, form, train, parallel):
    work = Workload(tmp_path, form=form, rows=21, max_steps=4, **EVAL, **train)
    stock = train_stock(work, tmp_path / "stock")
    options = {"sample_prompts": PROMPTS, "sample_max_new_tokens": 6, **SAVES}
    job = work.data_of_job(tmp_path, parallel=parallel, train=options)
    pool.run(job)
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    pool.run(job)

    assert_same(tmp_path / "out", tmp_path / "stock")
    lines = [json.loads(line) for line in (tmp_path / "out/mnlaunch/samples.jsonl").read_text().splitlines()]
    assert [(line["step"], line["prompt"]) for line in lines] == [(step, text) for step in (2, 4) for text in PROMPTS]
    tokenizer = stock.processing_class
    for line in lines[2:]:
        text = f"user {line['prompt']} assistant" if form == "chat" else line["prompt"]
        ids = tokenizer(text, return_tensors="pt").input_ids
        tokens = stock.model.eval().generate(input_ids=ids, max_new_tokens=6, do_sample=False)
        assert line["answer"] == tokenizer.decode(tokens[0, ids.shape[1] :])
    assert "Sample at step 4: 'w9' -> " in pool.log


@pytest.mark.sweep
def test_an_answer_ends_with_the_context_and_a_bad_prompt_is_refused_before_training(pool, tmp_path):
    from tests.support import families

    work = families.workload_of("gpt2-small-vocabulary", tmp_path, **EVAL)
    pool.run(work.data_of_job(tmp_path, train={"sample_prompts": ["w5 " * 60]}))
    last = json.loads((tmp_path / "out/mnlaunch/samples.jsonl").read_text().splitlines()[-1])
    assert 1 <= len(last["answer"].split()) <= 4
    for prompt, says in ((" ", "makes no token"), ("w5 " * 64, "context is 64")):
        with pytest.raises(Failure, match=says):
            pool.run(work.data_of_job(tmp_path / "bad", train={"sample_prompts": [prompt]}))


# Early stopping


@pytest.mark.sweep
def test_early_stopping_ends_with_the_best_model_although_no_save_was_due(pool, workload, tmp_path):
    import torch
    from safetensors.torch import load_file

    # With `greater_is_better`, the loss is best at the first evaluation.
    options = {"early_stopping_patience": 1, "load_best_model_at_end": True, "save_steps": 500, **EVAL}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 12}
    pool.run(workload.data_of_job(tmp_path, parallel=TP, train=options))
    best = re.search(r"It was best at step (\d+)", pool.log)[1]
    final, saved = (load_file(tmp_path / "out" / folder / "model.safetensors") for folder in ("", f"checkpoint-{best}"))
    torch.testing.assert_close(final, saved, atol=0, rtol=0)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), st.sampled_from([0, 1.5]))
def test_patience_is_counted_as_transformers_counts_it(values, threshold):
    from types import SimpleNamespace

    from transformers import EarlyStoppingCallback

    from mnlaunch.training.monitoring.early_stopping import evaluations_without_gain

    stock = EarlyStoppingCallback(99, threshold)
    for seen, value in enumerate(values):
        state = SimpleNamespace(best_metric=min(values[:seen], default=None))
        stock.check_metric_value(SimpleNamespace(greater_is_better=False), state, None, value)
    assert evaluations_without_gain(values, threshold) == stock.early_stopping_patience_counter


@pytest.mark.parametrize("parallel", [TP, swept(FSDP2)])
def test_early_stopping_keeps_its_count_across_a_resume_and_stays_stopped(pool, workload, tmp_path, parallel):
    from mnlaunch.verify.parity import read_metrics

    # No evaluation after the first gains 100, so the third ends the run.
    options = {"early_stopping_patience": 2, "early_stopping_threshold": 100, "max_steps": 12, **EVAL, **SAVES}
    job = workload.data_of_job(tmp_path, parallel=parallel, train=options)
    pool.run(job, stop_after, step=4)
    for _ in range(2):
        pool.run(job)
        assert "Stopping early at step 6: eval_loss has not improved by more than 100 in 2 evaluations" in pool.log
        assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2, 3, 4, 5, 6]
        assert (tmp_path / "out/model.safetensors").exists()

    wrong = options | {"metric_for_best_model": "f1"}
    with pytest.raises(Failure, match="watches eval_f1, and the evaluation gives"):
        pool.run(workload.data_of_job(tmp_path / "wrong", parallel=parallel, train=wrong))


@pytest.mark.parametrize(
    ("train", "says"),
    [
        ({"early_stopping_patience": 2}, "does nothing without evaluations"),
        ({"sample_prompts": "Hello"}, "does nothing without evaluations"),
        ({"early_stopping_patience": 0, **EVAL}, "is 0"),
        ({"early_stopping_threshold": 0.1, **EVAL}, "without early_stopping_patience"),
        ({"sample_prompts": ["Hello"] * 65, **EVAL}, "too long"),
        ({"freeze": "!lm_head"}, "nothing is frozen yet"),
        ({"special_tokens": ["<a>", ""]}, "empty entry"),
    ],
)
def test_what_is_refused_before_the_queue(train, says):
    with pytest.raises(UsageError, match=says):
        validate(job_from({"train": {"model_name_or_path": "a/b", "dataset_name": "c/d", **train}}), files=False)
