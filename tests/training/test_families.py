"""Each model family, LoRA and sequence parallelism under TP, against one stock process."""

import pytest
import transformers as hf

from mnlaunch.findings import Failure
from mnlaunch.verify import tiny
from tests.support import quantized
from tests.support.families import ALL_LINEAR, CONFIGS, LORA, UNEVEN, workload_of
from tests.support.interruptions import stop_after
from tests.support.workload import Workload


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2", "t5", "t5-gated", "gemma2", "glm4"])
@pytest.mark.slow
def test_family(pool, tmp_path, family):
    work = workload_of(family, tmp_path)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}))
    work.assert_matches(tmp_path / "out")
    assert ("mnlaunch verify" in pool.log) == (family in ("gemma2", "glm4"))


@pytest.mark.parametrize(
    ("family", "tp", "stage", "options"),
    [
        ("gemma3", 2, 3, {}),
        ("olmo2", 2, 3, {}),
        ("qwen3_5", 2, 3, {}),
        ("mistral3", 2, 1, ALL_LINEAR),
        ("phi3", 4, 1, ALL_LINEAR),  # at tp 4, ranks share a KV head
        ("olmo3", 4, 2, {}),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in (
                ("phi3", 2, 3, {}),
                ("gemma3_text", 4, 1, ALL_LINEAR),
                ("gemma3", 2, 3, {**ALL_LINEAR, "packing": True, "max_length": 31}),
                ("ministral3", 2, 3, {**ALL_LINEAR, "packing": True, "max_length": 31}),
                ("mistral3-ministral3", 2, 3, {}),
                ("phi3", 2, 3, {**ALL_LINEAR, "use_dora": True}),
                ("phi4_multimodal", 4, 2, {}),
                ("olmo3", 2, 3, ALL_LINEAR),
                ("qwen3_5_text", 4, 1, ALL_LINEAR),
            )
        ),
    ],
)
@pytest.mark.slow
def test_recent_family_with_sequence_parallelism(pool, tmp_path, family, tp, stage, options):
    """The towers of the multimodal ones must come out as they went in, in spite of the weight decay."""
    work = workload_of(family, tmp_path, **options)
    parallel = {"tp": tp, "zero_stage": stage, "sequence_parallel": True}
    pool.run(work.data_of_job(tmp_path, parallel=parallel, batch={"micro": tp}))
    work.assert_matches(tmp_path / "out")
    assert "mnlaunch verify" not in pool.log


@pytest.mark.slow
def test_fused_projections_resume_on_another_layout(pool, tmp_path):
    work = workload_of("qwen3_5", tmp_path, save_steps=2)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2, "zero_stage": 3}), stop_after, step=2)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 4, "zero_stage": 1}))
    assert "Resharding" in pool.log
    work.assert_matches(tmp_path / "out")


def as_the_first_release(argv):
    from unittest import mock

    from mnlaunch.families.catalog import TESTED_FAMILIES

    with mock.patch.dict(TESTED_FAMILIES), mock.patch("mnlaunch.training.checkpoint.manager.SHARDS_VERSION", 1):
        del TESTED_FAMILIES["phi3"]
        stop_after(argv, step=2)


@pytest.mark.slow
def test_a_checkpoint_that_was_split_by_the_tp_plan_resumes(pool, tmp_path):
    work = workload_of("phi3", tmp_path, save_steps=2)
    job = work.data_of_job(tmp_path, parallel={"tp": 2, "zero_stage": 1})
    pool.run(job, as_the_first_release)
    pool.run(job)
    assert "Resharding" in pool.log
    work.assert_matches(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.sweep
def test_fused_projections_of_a_quantized_base(pool, tmp_path):
    config = hf.Phi3Config(**UNEVEN | quantized.SIZES | {"initializer_range": 0.07})
    work = Workload(tmp_path, config, rows=21, max_steps=3, load_in_4bit=True, **ALL_LINEAR)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2, "zero_stage": 1}, batch={"micro": 4}))
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(("family", "tp"), [("qwen3", 4), ("t5", 4), ("t5", 1)])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_family_at_another_tp(pool, tmp_path, family, tp):
    work = workload_of(family, tmp_path)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": tp}, batch={"micro": tp}))
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "tp", "stage", "options"),
    [
        ("llama", 2, 3, ALL_LINEAR),
        ("llama", 2, 1, {**LORA, "use_rslora": True, "lora_modules_to_save": ["lm_head", "embed_tokens"]}),
        ("qwen3", 4, 3, ALL_LINEAR),
        ("mistral", 2, 3, {**ALL_LINEAR, "use_dora": True}),
        ("qwen2", 2, 2, ALL_LINEAR),
        ("gpt2-small-vocabulary", 2, 3, ALL_LINEAR),
        ("t5", 2, 3, ALL_LINEAR),
    ],
    ids=["llama", "modules-to-save", "shared-kv-heads", "dora", "qwen2", "gpt2", "t5"],
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_lora(pool, tmp_path, family, tp, stage, options):
    import peft

    work = workload_of(family, tmp_path, **options)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": tp, "zero_stage": stage}, batch={"micro": tp}))

    work.assert_matches(tmp_path / "out")
    auto = peft.AutoPeftModelForSeq2SeqLM if family == "t5" else peft.AutoPeftModelForCausalLM
    adapter = dict(auto.from_pretrained(tmp_path / "out").named_parameters())
    trained = {name: bool(value.any()) for name, value in adapter.items() if "lora_B" in name}
    assert trained, "the adapter has no lora_B"
    assert all(trained.values()), trained


@pytest.mark.parametrize(
    ("family", "tp", "options"),
    [
        ("mistral", 2, {}),
        ("mistral", 4, {"packing": True, "max_length": 31, "activation_checkpointing": False}),
        ("mistral", 2, ALL_LINEAR),
        ("gpt2", 2, {"activation_checkpointing": False}),
        ("gpt2-small-vocabulary", 2, {**ALL_LINEAR, "packing": True, "max_length": 31}),
        ("llama", 2, {}),
        ("qwen2", 2, {}),
        ("qwen3", 2, {}),
    ],
    ids=["mistral", "packing", "lora", "gpt2", "gpt2-lora-packing", "llama", "qwen2", "qwen3"],
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_sequence_parallel(pool, tmp_path, family, tp, options):
    work = workload_of(family, tmp_path, **options)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": tp, "sequence_parallel": True}, batch={"micro": tp}))
    work.assert_matches(tmp_path / "out")


def saved_activation_bytes(argv):
    import torch

    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    model, storages = trainer.model.train(), {}
    if trainer.args.activation_checkpointing:
        model.activation_checkpointing_enable()

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.base_model(torch.full((2, 256), 7), use_cache=False)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize(("checkpointing", "most"), [(False, 0.85), (True, 0.65)])
@pytest.mark.slow
def test_sequence_parallel_saves_fewer_activations(pool, tmp_path, checkpointing, most):
    config = hf.MistralConfig(**{**UNEVEN, "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 16})
    config.update({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8})
    work = Workload(tmp_path, config, activation_checkpointing=checkpointing)
    layout = {"tp": 4, "zero_stage": 1}
    whole, split = (
        max(pool.run(work.data_of_job(tmp_path, parallel=layout | {"sequence_parallel": on}), saved_activation_bytes))
        for on in (False, True)
    )
    print(f"saved per rank at tp 4, checkpointing {checkpointing}: {whole:,} -> {split:,} bytes")
    assert split < most * whole


@pytest.mark.parametrize(
    ("config", "parallel", "reason", "fix"),
    [
        (lambda: hf.PhimoeConfig(**UNEVEN), {"tp": 2}, "mixture of experts", "tp to 1"),
        (lambda: tiny.llama(quantization_config={"quant_method": "awq", "bits": 4}), {"tp": 2}, "quantized", "to 1"),
        (CONFIGS["gpt2"], {"tp": 4}, "only 3 attention heads", "tp to 2"),
        (lambda: hf.BloomConfig(n_layer=1, vocab_size=101), {"tp": 2}, "no TP plan", "tp to 1"),
        (CONFIGS["t5"], {"tp": 2, "sequence_parallel": True}, "Sequence parallelism", "sequence_parallel to false"),
    ],
    ids=["moe", "quantized", "too-few-heads", "no-plan", "sequence-parallel-t5"],
)
def test_refused_before_the_weights_load(pool, workload, tmp_path, config, parallel, reason, fix):
    config().save_pretrained(tmp_path / "no-weights")
    train = {"model_name_or_path": str(tmp_path / "no-weights")}
    with pytest.raises(Failure) as refusal:
        pool.run(workload.data_of_job(tmp_path, parallel=parallel, train=train))
    (finding,) = refusal.value.findings
    assert finding.code == "tp-unsupported"
    assert reason in finding.message
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("train", "code"),
    [
        ({"attn_implementation": "fastest"}, "attention-unavailable"),
        ({"attn_implementation": "flash_attention_2"}, "hub-unavailable"),  # without flash-attn, it is a hub kernel
        ({"optim": "adafactor"}, "optimizer-"),
    ],
)
def test_options_that_cannot_work_are_named_first(pool, workload, tmp_path, train, code):
    tiny.llama().save_pretrained(tmp_path / "no-weights")
    with pytest.raises(Failure, match=code):
        pool.run(workload.data_of_job(tmp_path, train={"model_name_or_path": str(tmp_path / "no-weights"), **train}))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_text"])
@pytest.mark.sample(1)
def test_an_adapter_starts_as_in_one_process_under_zero3_without_tp(pool, tmp_path, family):
    work = workload_of(family, tmp_path, **ALL_LINEAR)
    pool.run(work.data_of_job(tmp_path))
    work.assert_matches(tmp_path / "out")
