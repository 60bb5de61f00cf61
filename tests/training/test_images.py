"""Rows with and without images train on every layout what one stock process of TRL trains, through its processor."""

import functools

import pytest

from mnlaunch.verify.parity import read_metrics, read_weights
from tests.support.families import ALL_LINEAR, LORA
from tests.support.images import Pictures
from tests.support.interruptions import stop_after
from tests.support.pool import ROOT
from tests.support.scripts import as_script

FROZEN = {"freeze_vision_tower": True}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
sweep = pytest.mark.sweep


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return functools.cache(lambda family: Pictures(tmp_path_factory.mktemp(family), family))


def case(name, family, parallel, train=None, marks=sweep, **sections):
    return pytest.param(family, parallel, train or {}, sections, id=f"{family}-{name}", marks=marks)


def fsdp2(**parallel):
    return {"engine": "fsdp2", **parallel}


# Without room to spare, both engines gather each layer as it runs.
TIGHT = {"env": {"MNLAUNCH_ONCE_A_STEP": "off"}}
CASES = [
    case("zero3", "gemma3", {"tp": 2}, EVALUATING, marks=()),
    case("fsdp2", "qwen3_5", fsdp2(tp=2), EVALUATING, marks=()),
    case("frozen-zero3", "qwen3_5", {"tp": 2}, FROZEN, **TIGHT),
    case("zero3", "qwen3_5", {"tp": 2}, EVALUATING),
    case("fsdp2", "gemma3", fsdp2(tp=2), EVALUATING),
    case("frozen-fsdp2", "gemma3", fsdp2(tp=2), FROZEN | EVALUATING, **TIGHT),
    case("frozen-kept", "gemma3", {"tp": 2}, FROZEN),
    case("frozen-zero2", "gemma3", {"zero_stage": 2}, FROZEN),
    case("dp4", "gemma3", {}, marks=()),
    case("dp4-fsdp2", "qwen3_5", fsdp2(zero_stage=2)),
    case("zero2", "qwen3_5", {"tp": 2, "zero_stage": 2}),
    case("zero1", "gemma3", {"tp": 2, "zero_stage": 1}),
    case("zero0", "gemma3", {"tp": 2, "zero_stage": 0}),
    case("sequence", "gemma3", {"tp": 2, "sequence_parallel": True}),
    case("lora", "gemma3", {"tp": 2}, LORA | {"lora_target_modules": ["q_proj", "v_proj"]}),
    case("lora-fsdp2", "qwen3_5", fsdp2(tp=2), ALL_LINEAR),
    case("lora-frozen", "gemma3", fsdp2(tp=2), ALL_LINEAR | FROZEN),
    case("lora-tight", "qwen3_5", {"tp": 2}, ALL_LINEAR, **TIGHT),
    case("dp4-tight", "qwen3_5", {}, **TIGHT),
    case("offload", "gemma3", fsdp2(tp=2, offload="all")),
    case("zero3", "qwen3_5_moe", {"tp": 2}, {"router_aux_loss_coef": 0.0}),
    case("fsdp2", "qwen3_5_moe", fsdp2(tp=2), {"router_aux_loss_coef": 0.0}, **TIGHT),
    case("nf4", "gemma3-wide", {"tp": 2}, ALL_LINEAR | {"load_in_4bit": True, "max_steps": 3}),
    case("workers", "gemma3", {"tp": 2}, {"dataloader_num_workers": 1}),
]


@pytest.mark.parametrize(("family", "parallel", "train", "sections"), CASES)
def test_matches_one_stock_process(pool, pictures, tmp_path, family, parallel, train, sections):
    work = pictures(family)
    pool.run(work.data_of_job(tmp_path, parallel=parallel, train=train, **sections))
    work.assert_matches(tmp_path / "out", **train)

    stock_metrics = read_metrics(work.reference(**train))
    for ours, stock in zip(read_metrics(tmp_path / "out"), stock_metrics, strict=True):
        assert ours["num_tokens"] == stock["num_tokens"]
        assert ours.get("eval_loss") == pytest.approx(stock.get("eval_loss"), abs=1e-4)

    if not train.get("use_peft"):
        before, after = read_weights(work.model), read_weights(tmp_path / "out")
        changed = [name for name in before if "language_model" not in name and not before[name].equal(after[name])]
        assert any("vis" in name for name in changed) != ("freeze_vision_tower" in train)


@sweep
def test_the_script_of_the_python_api_matches_too(pool, pictures, tmp_path):
    work = pictures("gemma3")
    script = str(ROOT / "sft/sft.py")
    pool.run(work.data_of_job(tmp_path, script=script, parallel={"tp": 2}), as_script, path=script)
    work.assert_matches(tmp_path / "out")


@sweep
@pytest.mark.parametrize(("family", "parallel"), [("gemma3", fsdp2(tp=2)), ("qwen3_5", {"tp": 2})])
def test_bf16_tracks_fp32(pool, pictures, tmp_path, family, parallel):
    work = pictures(family)
    pool.run(work.data_of_job(tmp_path, parallel=parallel, precision="bf16", train={"max_steps": 2}))
    assert work.differences(tmp_path / "out", max_steps=2).loss < 10 * 2**-8


@sweep
def test_the_projector_is_trained_behind_a_frozen_encoder_while_prompts_are_sampled(pool, pictures, tmp_path):
    work = pictures("gemma3")
    train = {"freeze": ["*vision_tower*"], "sample_prompts": ["After 3?"], "special_tokens": ["<box>"], "max_steps": 3}
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}, train=train | EVALUATING, **TIGHT))
    before, after = read_weights(work.model), read_weights(tmp_path / "out")
    changed = {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"language_model", "multi_modal_projector"}


@sweep
def test_an_optimizer_of_deepspeeds_own_says_how_it_differs(pool, pictures, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    pool.run(pictures("gemma3").data_of_job(tmp_path, deepspeed={"optimizer": optimizer}))
    assert pool.log.count("This step has no image") == 1


@pytest.mark.parametrize(
    ("family", "step", "before", "after"),
    [
        pytest.param("gemma3", 3, {"tp": 2}, {"zero_stage": 2}),
        pytest.param("gemma3", 3, {"tp": 2, "zero_stage": 0}, {}, marks=sweep),
        pytest.param("qwen3_5", 3, fsdp2(tp=2), fsdp2(), marks=sweep),
        # The tower has had no step yet.
        pytest.param("gemma3", 1, {"zero_stage": 1}, {"tp": 2}, marks=sweep),
        pytest.param("gemma3", 1, {"tp": 2}, {"tp": 2}, marks=sweep),
        pytest.param("gemma3", 1, {"zero_stage": 2}, {"zero_stage": 2}, marks=sweep),
        pytest.param("gemma3", 1, fsdp2(), fsdp2(tp=2), marks=sweep),
    ],
)
def test_resumes_with_the_towers_own_count_of_steps(pool, pictures, tmp_path, family, step, before, after):
    work = pictures(family)
    saving = {"save_steps": step}
    pool.run(work.data_of_job(tmp_path, parallel=before, train=saving), stop_after, step=step)
    pool.run(work.data_of_job(tmp_path, parallel=after, train=saving))
    assert f"checkpoint-{step}" in pool.log
    work.assert_matches(tmp_path / "out")
