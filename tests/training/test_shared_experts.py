"""Mixtures with shared experts, dense layers, sigmoid routers and latent attention, against one stock process."""

from functools import partial

import pytest
import torch
import transformers as hf

from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.config import read_config
from mnlaunch.families.experts import ROUTER_BIAS
from mnlaunch.job.load import job_from
from mnlaunch.training.model.tensor_parallel.plan import plan_modules
from mnlaunch.validation.model import tp_findings
from mnlaunch.verify import tiny
from mnlaunch.verify.parity import read_metrics, read_weights
from mnlaunch.verify.shrinking import shrink
from tests.support.experts import EXPERT_LORA, FURTHER_CONFIGS, cases, workload_of
from tests.support.exports import edit_json, edit_weights, export
from tests.support.families import ALL_LINEAR, LORA
from tests.support.interruptions import stop_after
from tests.support.preferences import Preferences
from tests.support.scripts import SCRIPTS, as_script
from tests.support.workload import merged

LAYOUTS = {
    "zero3": {"tp": 2, "zero_stage": 3},
    "zero3-sp": {"tp": 2, "zero_stage": 3, "sequence_parallel": True},
    "zero1-tp4": {"tp": 4, "zero_stage": 1},
    "zero3-dp4": {"tp": 1, "zero_stage": 3},
    "zero3-sp-cp": {"tp": 2, "cp": 2, "zero_stage": 3, "sequence_parallel": True},
    "fsdp2": {"tp": 2, "engine": "fsdp2"},
    "fsdp2-sp": {"tp": 2, "engine": "fsdp2", "sequence_parallel": True},
}
_AROUND_EXPERTS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
_AROUND_EXPERTS += ["shared_experts.gate_proj", "shared_experts.up_proj", "shared_experts.down_proj"]
OPTIONS = {
    "full": {},
    "all-linear": ALL_LINEAR,
    "expert-lora": EXPERT_LORA,
    "dora": {**LORA, "use_dora": True, "lora_target_modules": _AROUND_EXPERTS},
    "saved-router": {**LORA, "lora_target_modules": ["o_proj"], "lora_modules_to_save": ["gate"]},
    "auxiliary-loss": {"router_aux_loss_coef": 0.1},  # a sigmoid router's config has none
    "packing": {"packing": True, "max_length": 31},
    "no-checkpointing": {"activation_checkpointing": False},
}
CHANGES = {
    "": {},
    "no-query-latent": {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False},
    "no-shared-expert": {"n_shared_experts": 0},
    "one-group": {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "first_k_dense_replace": 0},
    "window": {"use_sliding_window": True, "sliding_window": 8},
    "clipped": {"clip_qkv": 1.0},
}


def router_biases(folder):
    return {name: value for name, value in read_weights(folder).items() if name.endswith(ROUTER_BIAS)}


def assert_has_router_biases_of(model, folder):
    expected, found = router_biases(model), router_biases(folder)
    assert expected
    assert all(bias.any() for bias in expected.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # and so in fp32


@pytest.mark.parametrize(
    ("family", "changes", "layout", "options"),
    cases(
        [("deepseek_v3", "", "zero3-sp", "full"), ("qwen3_5_moe", "", "fsdp2", "all-linear")],
        [
            ("deepseek_v3", "", "fsdp2", "auxiliary-loss"),
            ("deepseek_v3", "", "fsdp2-sp", "all-linear"),
            ("deepseek_v3", "", "zero3", "all-linear"),
            ("deepseek_v3", "", "zero3", "dora"),
            ("deepseek_v3", "", "zero3-sp", "packing"),
            ("deepseek_v3", "no-query-latent", "zero1-tp4", "no-checkpointing"),
            ("deepseek_v3", "no-query-latent", "zero3-sp", "expert-lora"),
            ("deepseek_v3", "", "zero3-sp-cp", "auxiliary-loss"),
            ("glm4_moe", "", "zero3-sp-cp", "full"),
            ("qwen2_moe", "window", "zero3-sp-cp", "full"),
            ("olmoe", "", "zero3-sp-cp", "full"),
            ("glm4_moe", "", "zero3-sp", "auxiliary-loss"),
            ("glm4_moe", "", "zero3", "saved-router"),
            ("glm4_moe", "", "zero1-tp4", "all-linear"),
            ("glm4_moe", "one-group", "fsdp2", "full"),
            ("glm4_moe", "no-shared-expert", "zero3", "full"),
            ("qwen2_moe", "", "zero3-sp", "full"),
            ("qwen2_moe", "", "zero3", "all-linear"),
            ("qwen2_moe", "window", "fsdp2", "packing"),
            ("qwen3_5_moe", "", "zero3-sp", "full"),
            ("qwen3_5_moe_text", "", "fsdp2-sp", "full"),
            ("qwen3_5_moe_text", "", "zero1-tp4", "expert-lora"),
            ("olmoe", "", "zero3-sp", "full"),
            ("olmoe", "", "fsdp2", "all-linear"),
            ("olmoe", "clipped", "zero3", "full"),
            ("olmoe", "clipped", "zero1-tp4", "full"),
        ],
    ),
)
def test_matches_one_process(pool, tmp_path, family, changes, layout, options):
    work = workload_of(family, tmp_path, CHANGES[changes], **OPTIONS[options])
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS[layout]))

    work.assert_matches(tmp_path / "out")
    full_steps = [read_metrics(output)[:2] for output in (tmp_path / "out", work.reference())]
    for ours, theirs in zip(*full_steps, strict=True):
        assert ours.get("aux_loss") == pytest.approx(theirs.get("aux_loss"), abs=1e-4)


@pytest.mark.sweep
def test_without_an_auxiliary_loss_a_multimodal_class_matches_the_step_as_one_micro_batch(pool, tmp_path):
    """With several micro-batches, the reference must be told to weigh tokens equally. Here it is told nothing."""
    work = workload_of("qwen3_5_moe", tmp_path, micro=None, router_aux_loss_coef=0.0)
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS["zero3"]))
    work.assert_matches(tmp_path / "out")


@pytest.mark.sweep
def test_a_checkpoint_as_deepseek_publishes_it(pool, tmp_path):
    """It has an extra layer, for multi-token prediction, which transformers leaves out. It also names its own code."""
    yarn = {"type": "yarn", "factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 1024}
    work = workload_of("deepseek_v3", tmp_path, {"rope_scaling": yarn})

    def add_layer(weights):
        last = {name: value for name, value in weights.items() if ".layers.2." in name}
        weights.update({name.replace(".2.", ".61.", 1): value.clone() for name, value in last.items()})

    edit_weights(work.model / "model.safetensors", add_layer)
    edit_json(work.model / "config.json", auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"})
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS["zero3-sp"]))
    work.assert_matches(tmp_path / "out")


@pytest.mark.sweep
def test_a_users_script_matches_one_process(pool, tmp_path):
    work = workload_of("glm4_moe", tmp_path)
    path = str(SCRIPTS / "trl_sft.py")
    pool.run(work.data_of_job(tmp_path, script=path, parallel=LAYOUTS["zero3-sp"]), as_script, path=path)
    work.assert_matches(tmp_path / "out")
    assert_has_router_biases_of(work.model, tmp_path / "out")


@pytest.mark.sweep
def test_dpo_matches_one_process(pool, tmp_path):
    work = Preferences(tmp_path, FURTHER_CONFIGS["deepseek_v3"](), rows=21, max_steps=3)
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS["zero3-sp"]))
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "options", "layouts"),
    cases(
        [],
        [
            ("deepseek_v3", "full", ("zero3-dp4", "zero3-sp", "zero1-tp4")),
            ("glm4_moe", "all-linear", ("zero1-tp4", "zero3")),
            ("qwen3_5_moe_text", "full", ("zero3", "zero1-tp4")),
            ("qwen2_moe", "full", ("fsdp2", "fsdp2-tp4")),
            ("olmoe", "full", ("zero3", "zero3-dp4")),
        ],
    ),
)
def test_resumes_on_another_layout_and_exports(pool, tmp_path, family, options, layouts):
    known = LAYOUTS | {"fsdp2-tp4": {"tp": 4, "engine": "fsdp2"}}
    work = workload_of(family, tmp_path, save_steps=1, **OPTIONS[options])
    jobs = [work.data_of_job(tmp_path, parallel=known[layout]) for layout in layouts]
    for step, job in enumerate(jobs[:-1], 1):
        pool.run(job, stop_after, step=step)
    pool.run(jobs[-1])
    assert f"checkpoint-{len(jobs) - 1}, at step" in pool.log
    work.assert_matches(tmp_path / "out")

    export(tmp_path / "out", "--out", tmp_path / "exported", "--dtype=bfloat16")
    auto = tiny.auto_class(hf.AutoConfig.from_pretrained(work.model))
    _, report = auto.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not any(report.values()), report
    if router_biases(work.model):
        assert_has_router_biases_of(work.model, tmp_path / "exported")


@pytest.mark.parametrize(
    ("first", "second"), cases([("zero3-sp", "zero1-tp4")], [("zero3-dp4", "zero3"), ("fsdp2", "fsdp2-sp")])
)
def test_in_bf16_the_routers_bias_stays_exact_through_a_resume(pool, tmp_path, first, second):
    work = workload_of("deepseek_v3", tmp_path, save_steps=1, max_steps=2)
    hf.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.bfloat16).save_pretrained(work.model)
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS[first], precision="bf16"), stop_after, step=1)
    pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS[second], precision="bf16"))

    assert_has_router_biases_of(work.model, tmp_path / "out/checkpoint-1")
    assert_has_router_biases_of(work.model, tmp_path / "out")
    for ours, theirs in zip(read_metrics(tmp_path / "out"), read_metrics(work.reference()), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.1)  # rounding sends some tokens to other experts
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.1)


@pytest.mark.parametrize("family", FURTHER_CONFIGS)
@pytest.mark.sweep
def test_verify_on_the_published_sizes(pool, tmp_path, family):
    from mnlaunch.verify.trial import Trial

    hf.AutoConfig.for_model(family).save_pretrained(tmp_path / "config-only")
    train = {"model_name_or_path": str(tmp_path / "config-only"), "dataset_name": "unused.jsonl"}
    job = {"cluster": {"nodes": 4, "procs_per_node": 8}, "parallel": LAYOUTS["zero3-sp"], "train": train}
    trial = Trial.of(job_from(job), tmp_path)
    trial.train_reference()
    pool.run(trial.job | {"cluster": {"device": "cpu"}})
    differences, findings = trial.compare()
    assert not findings, differences


@pytest.mark.parametrize(
    ("changes", "tp"), [({}, 3), ({"q_lora_rank": None}, 8), ({"n_routed_experts": 45, "n_group": 9}, 2), ({}, 64)]
)
def test_verifys_twin_of_deepseek_keeps_what_is_hard_to_split(changes, tp):
    real = hf.DeepseekV3Config(**changes)
    small = shrink(real, tp)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(small)

    assert [hasattr(layer.mlp, "shared_experts") for layer in model.model.layers] == [False, True]
    assert small.n_routed_experts % tp == real.n_routed_experts % tp
    assert small.n_routed_experts % small.n_group == 0
    assert 0 < small.topk_group < small.n_group
    assert small.v_head_dim < small.qk_head_dim
    assert (small.q_lora_rank is None) == (real.q_lora_rank is None)
    assert model.num_parameters() < 671e9 / 10_000
    plan_modules(model, tp)


@pytest.mark.parametrize(
    ("family", "changes", "train", "reason"),
    [
        ("deepseek_v3", {"num_attention_heads": 3, "num_key_value_heads": 3}, {}, "only 3 attention heads"),
        ("glm4_moe", {"n_routed_experts": 3, "n_group": 1}, {}, "only 3 experts"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 3}, {}, "shared expert has a width of only 3"),
        ("qwen3_5_moe", {"linear_num_key_heads": 2}, {}, "only 2 KV heads"),
        ("qwen2_moe", {}, {"lora_modules_to_save": ["shared_expert"]}, "modules_to_save has"),
    ],
)
def test_refused_before_the_queue_and_by_the_ranks(tmp_path, family, changes, train, reason):
    import peft

    config = FURTHER_CONFIGS[family](**changes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny.auto_class(config).from_config(config)
    if train:
        adapter = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=train["lora_modules_to_save"])
        model = peft.get_peft_model(model, adapter)
        train = {**LORA, **train}

    (early,) = tp_findings(job_from({"parallel": {"tp": 4}, "train": train}, trains=False), read_config(tmp_path))
    assert reason in early.message
    with pytest.raises(Unsplittable, match=reason):
        plan_modules(model, 4)


def dropout_masks(argv):
    """Trains, and returns the start of the last mask of each adapter's dropout in a layer with experts."""
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    masks = {}

    def note(projection, _module, _inputs, outputs):
        masks[projection] = (outputs.flatten()[:64] == 0).tolist()

    for name, module in trainer.model.get_base_model().model.layers[1].named_modules():
        if name.endswith("lora_dropout.default"):
            module.register_forward_hook(partial(note, name.split(".")[-3]))
    trainer.train()
    return masks


@pytest.mark.sweep
def test_peers_draw_the_same_dropout_exactly_where_they_have_the_same_input(pool, tmp_path):
    lora = {**LORA, "lora_target_modules": _AROUND_EXPERTS, "lora_dropout": 0.5}
    work = workload_of("deepseek_v3", tmp_path, max_steps=1, **lora)
    first, second, *_ = pool.run(work.data_of_job(tmp_path, parallel=LAYOUTS["zero3-sp"]), dropout_masks)
    assert len(first) == len(_AROUND_EXPERTS)
    assert {name for name in first if first[name] != second[name]} == {"o_proj", "down_proj"}


_GATHERS_AGAIN = {"zero_optimization": {"stage3_max_live_parameters": 1000, "stage3_max_reuse_distance": 0}}


@pytest.mark.parametrize(
    ("options", "sections"),
    [
        ("full", {"deepspeed": _GATHERS_AGAIN}),
        ("all-linear", {"deepspeed": _GATHERS_AGAIN}),
        ("dora", {}),
        ("saved-router", {}),
        ("full", {"parallel": {"offload": "optimizer"}}),
    ],
    ids=["gathers-again", "lora", "frozen-router", "saved-router", "offload"],
)
@pytest.mark.sweep
def test_in_bf16_zero3_trains_with_the_routers_that_it_keeps_in_fp32(pool, tmp_path, options, sections):
    """Each token uses all experts, so rounding changes no routing."""
    every_expert = {"num_experts_per_tok": 9, "topk_group": 3}
    work = workload_of("deepseek_v3", tmp_path, every_expert, max_steps=3, warmup_steps=0, **OPTIONS[options])
    pool.run(merged(work.data_of_job(tmp_path, parallel=LAYOUTS["zero3-sp"], precision="bf16"), sections))
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8
