"""Four one-rank nodes train over NCCL what one stock process trains on the CPU.

To add a path, add a line to CASES. `sample(...)` in place of `case(...)` also puts it in CI's sample.
"""

import pytest

from tests.support import any_trainer, experts, families, quantized
from tests.support.families import ALL_LINEAR
from tests.support.interruptions import stop_after
from tests.support.preferences import Preferences
from tests.support.scripts import (
    assert_ordinary_script_matches,
    assert_saved_as_one_process,
    run_saving_script,
    short_epochs_in,
)
from tests.support.workload import Workload

pytestmark = pytest.mark.gpu


def case(name, make_workload, parallel, marks=(), **sections):
    """`make_workload` takes a folder. `sections` are further sections of the job."""
    return pytest.param(make_workload, parallel, sections, id=name, marks=marks)


def sample(*args, **sections):
    return case(*args, marks=pytest.mark.gpu_sample, **sections)


def dense(family, **train):
    return lambda folder: families.workload_of(family, folder, **train)


def mixture(family, config=None, **train):
    return lambda folder: experts.workload_of(family, folder, config, **train)


def pairs(**train):
    return lambda folder: Preferences(folder, rows=21, max_steps=4, **train)


def gptq(folder):
    """The reference trains on the dequantized weights, and the job on the checkpoint beside them."""
    work = Workload(folder, quantized.config(), rows=21, max_steps=3, **ALL_LINEAR)
    quantized.write_gptq(work.model, folder / "gptq")
    work.reference()
    work.train["model_name_or_path"] = str(folder / "gptq")
    return work


def nf4(folder):
    pytest.importorskip("bitsandbytes")
    return Workload(folder, quantized.config(), rows=21, max_steps=3, load_in_4bit=True, **ALL_LINEAR)


def fsdp2(**parallel):
    return {"engine": "fsdp2", **parallel}


# Three attention sinks a rank, at tp 2, leave the experts after them in ZeRO's flat buffer off a 16-byte boundary.
ODD_EXPERTS = mixture("gpt_oss")
ROUTERS_MICRO = {"micro": 2}  # a router's loss depends on it
HOST_ACTIVATIONS = {"activation_checkpointing_kwargs": {"offload": True}}

CASES = [
    sample("tp2-zero3", dense("qwen3"), {"tp": 2}),
    case("tp2-zero2", dense("qwen3"), {"tp": 2, "zero_stage": 2}),
    case("tp2-zero1", dense("qwen3"), {"tp": 2, "zero_stage": 1}),
    case("tp2-zero0", dense("qwen3"), {"tp": 2, "zero_stage": 0}),
    case("dp4", dense("llama"), {}),
    case("tp4", dense("llama"), {"tp": 4}),
    case("offload", dense("llama"), {"tp": 2, "offload": "all"}),
    case("sequence-lora", dense("mistral", **ALL_LINEAR), {"tp": 2, "sequence_parallel": True}),
    # On an H100, TRL would pad each batch to 128 tokens, and this model has 64 positions.
    case("gpt2", dense("gpt2-small-vocabulary", pad_to_multiple_of=8), {"tp": 2, "zero_stage": 1}),
    case("t5", dense("t5"), {"tp": 2}),
    case("fsdp2-tp2", dense("llama"), fsdp2(tp=2)),
    case("fsdp2-hybrid-lora", dense("llama", **ALL_LINEAR), fsdp2(shard_nodes=2)),
    sample("fsdp2-offload", dense("llama"), fsdp2(tp=2, offload="all")),
    sample("dpo", pairs(), {"tp": 2, "zero_stage": 2}),
    case("dpo-zero3-lora", pairs(**ALL_LINEAR), {"tp": 2}),
    case("dpo-fsdp2", pairs(), fsdp2(tp=2)),
    sample("experts-zero1", ODD_EXPERTS, {"tp": 2, "zero_stage": 1}, batch=ROUTERS_MICRO),
    case("experts-zero3", ODD_EXPERTS, {"tp": 2}, batch=ROUTERS_MICRO),
    case("experts-dp4-zero2", ODD_EXPERTS, {"zero_stage": 2}, batch=ROUTERS_MICRO),
    case("experts-fsdp2", mixture("qwen3_moe"), fsdp2(tp=2), batch=ROUTERS_MICRO),
    case("latent-attention", mixture("deepseek_v3"), {"tp": 2, "sequence_parallel": True}),
    case("shared-expert-lora", mixture("qwen2_moe", **ALL_LINEAR), fsdp2(tp=2), batch=ROUTERS_MICRO),
    case("cp4-packed-window", dense("gemma3_text", packing=True, max_length=37), {"cp": 4}, batch={"micro": 8}),
    case("cp2-host-activations", dense("qwen3"), {"cp": 2, "tp": 2}, batch={"micro": 8}, train=HOST_ACTIVATIONS),
    case("cp2-fsdp2-dpo", pairs(), fsdp2(cp=2), batch={"micro": 4}),
    case("gptq", gptq, {"tp": 2}),
    case("nf4", nf4, {"tp": 2}),
]


def job_of(work, ranks, folder, parallel, **sections):
    """By default each step is one micro-batch: a collective takes milliseconds on a GPU that is shared."""
    sections.setdefault("batch", {"micro": 2 * parallel.get("tp", 1)})
    return work.data_of_job(folder, cluster=ranks.machine.cluster(4), parallel=parallel, **sections)


@pytest.mark.parametrize(("make_workload", "parallel", "sections"), CASES)
def test_matches_one_cpu_process(ranks, tmp_path, make_workload, parallel, sections):
    work = make_workload(tmp_path)
    ranks.run(job_of(work, ranks, tmp_path, parallel, **sections))
    assert "kernels-fallback" not in ranks.log
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("train", "parallel"),
    [
        pytest.param({"kind": "language"}, {"tp": 2}, id="language", marks=pytest.mark.gpu_sample),
        pytest.param({"kind": "sft", "streams": True, "own_optimizer": "AdamW"}, {"zero_stage": 2}, id="stream"),
    ],
)
def test_a_script_evaluates_and_predicts_as_one_cpu_process(ranks, tmp_path, train, parallel):
    work = short_epochs_in(tmp_path)
    train = train | {"evaluates_first": True}
    assert_ordinary_script_matches(ranks, work, tmp_path, train, cluster=ranks.machine.cluster(4), parallel=parallel)


@pytest.mark.gpu_sample
def test_a_script_saves_and_merges_as_one_cpu_process(ranks, tmp_path):
    work = short_epochs_in(tmp_path)
    run_saving_script(ranks, work, tmp_path, "resized", cluster=ranks.machine.cluster(4), parallel={"tp": 2})
    assert_saved_as_one_process(work, tmp_path, "resized")


@pytest.mark.parametrize(
    ("kind", "parallel", "train"),
    [
        pytest.param("grpo", {"tp": 2}, {"beta": 0.1}, id="grpo", marks=pytest.mark.gpu_sample),
        pytest.param("rloo", fsdp2(tp=2), {"beta": 0.1, "reward_model": True, "lora": True}, id="rloo"),
        pytest.param("distillation", fsdp2(tp=2), {}, id="distillation"),
        pytest.param("kto", {"tp": 2, "zero_stage": 2}, {}, id="kto"),
        pytest.param("reward", {"tp": 2}, {}, id="reward"),
        pytest.param("scored", fsdp2(tp=2), {}, id="own-loss"),
    ],
)
def test_any_trainer_matches_one_cpu_process(ranks, tmp_path, kind, parallel, train):
    work = any_trainer.workload_with_second_models(tmp_path)
    train = any_trainer.options_of(kind, **train)
    if kind != "scored":
        train["pad_to_multiple_of"] = 1  # and not 128, as TRL would on an H100
    cluster = ranks.machine.cluster(4)
    any_trainer.assert_matches_one_process(ranks, work, tmp_path, train, cluster=cluster, parallel=parallel)


def test_activation_offloading(ranks, workload, tmp_path):
    ranks.run(job_of(workload, ranks, tmp_path, {"tp": 2}, train={"activation_offloading": True}))
    workload.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("precision", "parallel", "sections"),
    [
        pytest.param("bf16", {"tp": 2}, {}, id="bf16"),
        pytest.param("bf16", fsdp2(tp=2), {}, id="bf16-fsdp2"),
        pytest.param("fp16", {"tp": 2}, {"deepspeed": {"fp16": {"initial_scale_power": 8}}}, id="fp16"),
        pytest.param("fp16", fsdp2(tp=2), {"batch": {"micro": 2}}, id="fp16-fsdp2", marks=pytest.mark.gpu_sample),
    ],
)
def test_16_bits_track_fp32(ranks, workload, tmp_path, precision, parallel, sections):
    ranks.run(job_of(workload, ranks, tmp_path, parallel, precision=precision, **sections))
    rounding = {"bf16": 2**-8, "fp16": 2**-11}[precision]
    differences = workload.differences(tmp_path / "out")
    assert differences.loss < 10 * rounding
    assert differences.grad_norm < 8 * rounding


def test_latent_attention_in_bf16_takes_the_variable_length_kernel(ranks, tmp_path):
    """Its values are narrower than its keys. Each token uses all experts, so rounding changes no routing."""
    sizes = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "num_experts_per_tok": 9, "topk_group": 3}
    work = experts.workload_of("deepseek_v3", tmp_path, sizes, max_steps=2)
    ranks.run(job_of(work, ranks, tmp_path, {"tp": 2}, precision="bf16"))
    assert "variable-length attention of" in ranks.log
    assert "kernels-fallback" not in ranks.log
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8


@pytest.mark.gpu_sample
def test_context_parallelism_in_bf16_takes_the_variable_length_kernel(ranks, tmp_path):
    """With 6 heads on 4 ranks, some queries follow keys that are not among them. One layer has a sliding window."""
    work = families.workload_of("gemma3_text", tmp_path)
    work.train["max_steps"] = 2
    ranks.run(job_of(work, ranks, tmp_path, {"cp": 4}, precision="bf16", batch={"micro": 8}, train=HOST_ACTIVATIONS))
    assert "variable-length attention of" in ranks.log
    assert "kernels-fallback" not in ranks.log
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8


def test_resumes_on_another_layout(ranks, workload, tmp_path):
    saving = {"save_steps": 3}
    ranks.run(job_of(workload, ranks, tmp_path, {"tp": 2}, train=saving), stop_after, step=3)
    ranks.run(job_of(workload, ranks, tmp_path, {"zero_stage": 2}, train=saving))
    assert "from tp 2 x dp 2" in ranks.log
    workload.assert_matches(tmp_path / "out")
