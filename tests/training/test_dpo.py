"""DPO on any layout trains, and logs, what stock TRL's DPOTrainer does in one process."""

import shutil

import pytest

from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.verify.parity import read_metrics
from mnlaunch.verify.trial import Trial
from tests.support.preferences import Preferences

LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "down_proj"], "learning_rate": 0.02}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
PRECOMPUTED = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 4}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}
OTHER_LOSS = {"loss_type": ["sigmoid_norm", "ipo"], "loss_weights": [1, 0.01], "use_weighting": True, "ld_alpha": 0.5}


def layout(tp, stage, sequence_parallel=False, **more):
    return {"tp": tp, "zero_stage": stage, "sequence_parallel": sequence_parallel, **more}


def train_and_count(argv):
    """The elements that this rank keeps of the policy and of the reference."""
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    trainer.train()
    trainer.save_model()
    models = [trainer.model, *filter(None, [trainer.ref_model])]
    return [sum(trainer.engine.local_shard(each).numel() for each in model.parameters()) for model in models]


def assert_trains(pool, work, folder, parallel, train):
    held = pool.run(work.data_of_job(folder, parallel=parallel, train=train), train_and_count)
    work.assert_matches(folder / "out", **train)
    has_reference = not (train.get("use_peft") or train.get("precompute_ref_log_probs"))
    for policy, *reference in held:
        assert reference == [policy] * has_reference


def test_the_reference_is_sharded_like_the_policy_and_all_metrics_match(pool, preferences, tmp_path):
    assert_trains(pool, preferences, tmp_path, layout(2, 3, sequence_parallel=True), EVALUATED)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("parallel", "train"),
    [
        (layout(1, 0), EVALUATED),
        (layout(1, 2), LORA),
        (layout(1, 3), EVALUATED),
        (layout(2, 1), {**OTHER_LOSS, "beta": 0.3, "max_length": 6}),
        (layout(2, 0), PRECOMPUTED),
        (layout(2, 2, sequence_parallel=True), SYNCED),
        (layout(4, 1), {"dataset_streaming": True, "max_steps": 2}),
        (layout(1, 3), {**LORA, **PRECOMPUTED, **EVALUATED}),
        (layout(1, 1), {"max_length": 9, "truncation_mode": "keep_end"}),
        (layout(1, 2, engine="fsdp2"), LORA),
        (layout(1, 3, engine="fsdp2"), PRECOMPUTED),
        (layout(2, 3, sequence_parallel=True, engine="fsdp2"), {**SYNCED, **EVALUATED}),
        (layout(2, 1), LORA),
        (layout(2, 3, sequence_parallel=True), LORA),
    ],
    ids=lambda value: ",".join(f"{key}={value[key]}" for key in list(value)[:4]),
)
def test_layouts_match(pool, preferences, tmp_path, parallel, train):
    assert_trains(pool, preferences, tmp_path, parallel, train)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("experts", [False, True])
def test_a_loss_over_a_whole_pass_matches_one_process_with_that_micro_batch(pool, tmp_path, experts):
    from transformers import Qwen3MoeConfig

    from mnlaunch.verify import tiny

    sizes = {name: getattr(tiny.llama(), name) for name in ("hidden_size", "vocab_size", "num_hidden_layers")}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 32, "initializer_range": 0.2}
    config = Qwen3MoeConfig(**sizes, num_experts=3, num_experts_per_tok=2) if experts else None
    work = Preferences(tmp_path, config, rows=21, micro=2, max_steps=3)
    assert_trains(pool, work, tmp_path, layout(2, 3), {} if experts else {"loss_type": ["aot", "sft"]})


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("train", "then"),
    [({}, layout(2, 3)), (PRECOMPUTED, layout(2, 3)), (LORA, layout(1, 2)), (SYNCED, layout(1, 3))],
    ids=["full", "precomputed", "lora", "synced"],
)
def test_a_resumed_run_keeps_its_reference(pool, preferences, tmp_path, train, then):
    saved = {**train, "save_steps": 2}
    pool.run(preferences.data_of_job(tmp_path, parallel=layout(2, 3), train=saved))
    preferences.assert_matches(tmp_path / "out", **train)
    shutil.rmtree(tmp_path / "out/checkpoint-4")

    pool.run(preferences.data_of_job(tmp_path, parallel=then, train=saved))
    assert "at step 2 of 4" in pool.log
    preferences.assert_matches(tmp_path / "out", **train)


@pytest.mark.sweep
@pytest.mark.parametrize("parallel", [layout(2, 1), layout(2, 3, offload="all")], ids=["zero-1", "offloaded"])
def test_in_bf16_the_reference_starts_as_the_policy(pool, preferences, tmp_path, parallel):
    pool.run(preferences.data_of_job(tmp_path, parallel=parallel, precision="bf16"))
    first, *_, last = read_metrics(tmp_path / "out")
    assert (first["rewards/chosen"], first["rewards/rejected"]) == (0, 0)
    assert last["rewards/margins"] > 0


@pytest.mark.slow
def test_verifys_trial_matches_for_a_family_with_its_own_tokenizer(pool, tmp_path):
    from transformers import Qwen2Config

    Qwen2Config(num_attention_heads=4, num_key_value_heads=2).save_pretrained(tmp_path / "qwen")
    train = {"model_name_or_path": str(tmp_path / "qwen"), "dataset_name": "unread", "beta": 0.3, "loss_type": "hinge"}
    trial = Trial.of(job_from({"method": "dpo", "parallel": {"tp": 2}, "train": train}), tmp_path / "trial")
    assert (trial.job["train"]["beta"], str(trial)) == (0.3, "tp 2 x dp 2, ZeRO-3, DPO")
    pool.run({**trial.job, "cluster": {"device": "cpu"}})
    trial.train_reference()
    assert trial.compare()[1] == []


def with_broken_reference(argv):
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    norm = trainer.ref_model.get_parameter("module.model.norm.weight")
    if trainer.mesh.batch.rank == 1:
        norm.data.fill_(float("nan"))
    trainer.train()


@pytest.mark.slow
def test_the_guard_stops_a_run_whose_reference_is_not_finite(pool, preferences, tmp_path):
    with pytest.raises(Failure, match="At step 1, the loss is nan on rank 2, 3"):
        pool.run(preferences.data_of_job(tmp_path, parallel=layout(2, 1)), with_broken_reference)
