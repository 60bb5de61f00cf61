"""Context parallelism trains what one stock process trains, on 2 hosts x 2 ranks."""

import pytest

from tests.support import experts, families
from tests.support.preferences import Preferences
from tests.support.workload import Workload

EVAL = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
PACKING = {"packing": True, "max_length": 37}
TP_AND_CP = {"tp": 2, "cp": 2}
SPLIT = {**TP_AND_CP, "sequence_parallel": True}
FSDP2 = {"engine": "fsdp2"}


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def metrics(folder):
    from mnlaunch.verify.parity import read_metrics

    return read_metrics(folder)


@pytest.mark.parametrize(
    ("parallel", "batch"),
    [
        ({"cp": 4}, {}),  # more ranks than KV heads
        (SPLIT | FSDP2, {"micro": None}),
        ({"cp": 2, "zero_stage": 1}, {"balance": "off"}),
        swept({"cp": 2} | FSDP2, {}),
        swept({"cp": 4, "shard_nodes": 1} | FSDP2, {}),
        swept(SPLIT | {"mlp_tiles": 3}, {}),
        swept(TP_AND_CP | {"zero_stage": 0}, {}),
        swept({"cp": 2, "zero_stage": 2, "offload": "optimizer"}, {"micro": 1}),
    ],
    ids=str,
)
def test_layouts(pool, workload, tmp_path, parallel, batch):
    pool.run(workload.data_of_job(tmp_path, parallel=parallel, batch=batch, train=EVAL))

    workload.assert_matches(tmp_path / "out", **EVAL)
    ours, stock = metrics(tmp_path / "out"), metrics(workload.reference(**EVAL))
    for name in ("num_tokens", "entropy", "mean_token_accuracy"):
        assert [line[name] for line in ours] == pytest.approx([line[name] for line in stock], abs=1e-4)
    for step in (2, 5):
        assert ours[step]["eval_loss"] == pytest.approx(stock[step]["eval_loss"], abs=1e-4)


# These have 6 heads and 3 KV heads. At cp 4, two ranks divide the heads, with copied KV heads, and two the queries.
@pytest.mark.parametrize(
    ("family", "parallel", "train"),
    [
        ("gemma3_text", {"cp": 4}, PACKING),  # a sliding and a full layer
        ("mistral", TP_AND_CP, families.ALL_LINEAR),
        swept("gpt2-small-vocabulary", {"cp": 4}, {}),  # 3 heads, so only the queries are divided
        swept("llama", {"cp": 4} | FSDP2, families.ALL_LINEAR | {"padding_free": True}),
        swept("qwen2", {"cp": 4}, {"attn_implementation": "eager", "loss_type": "dft"}),
        swept("qwen3", {"cp": 4}, {"activation_checkpointing": False}),
        swept("phi3", SPLIT, PACKING),
        swept("olmo3", TP_AND_CP, {}),
        swept("ministral3", {"cp": 4}, {}),
        swept("gemma3", TP_AND_CP, {}),
        swept("mistral3", {"cp": 4} | FSDP2, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_families(pool, tmp_path, family, parallel, train):
    work = families.workload_of(family, tmp_path, **train)
    pool.run(work.data_of_job(tmp_path, parallel=parallel))
    work.assert_matches(tmp_path / "out")


@pytest.mark.sweep
def test_rotary_frequencies_follow_the_longest_row_on_any_rank(pool, tmp_path):
    from mnlaunch.verify import tiny

    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    work = Workload(tmp_path, tiny.llama(rope_parameters=rope, max_position_embeddings=64), micro=2)
    pool.run(work.data_of_job(tmp_path, parallel={"cp": 4}))
    work.assert_matches(tmp_path / "out")


@pytest.mark.sweep
@pytest.mark.parametrize(("form", "train"), [("completion", {}), ("text", {"max_length": 3})], ids=["prompts", "short"])
def test_ranks_without_a_label_or_a_token(pool, tmp_path, form, train):
    work = Workload(tmp_path, form=form, **train)
    pool.run(work.data_of_job(tmp_path, parallel=SPLIT, batch={"micro": 1}))
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize("parallel", [TP_AND_CP, swept({"cp": 2} | FSDP2)], ids=str)
def test_the_routers_loss_and_load_are_over_all_tokens(pool, tmp_path, parallel):
    work = experts.workload_of("qwen3_moe", tmp_path)
    pool.run(work.data_of_job(tmp_path, parallel=parallel))
    work.assert_matches(tmp_path / "out")

    pool.run(work.data_of_job(tmp_path / "plain", train={"max_steps": 1}))
    (plain,) = metrics(tmp_path / "plain/out")
    assert metrics(tmp_path / "out")[0]["expert_load_max"] == pytest.approx(plain["expert_load_max"])


@pytest.mark.parametrize(
    ("parallel", "train"),
    [
        ({"cp": 2}, EVAL),
        swept(SPLIT | FSDP2, EVAL),
        swept({"cp": 4}, families.ALL_LINEAR),
        swept({"cp": 2} | FSDP2, {"precompute_ref_log_probs": True}),
        swept(TP_AND_CP, {"loss_type": ["ipo", "hinge"], "use_weighting": True}),
    ],
    ids=["plain", "fsdp2", "lora", "precomputed", "weighted"],
)
def test_dpo(pool, tmp_path, parallel, train):
    work = Preferences(tmp_path, rows=21, max_steps=4, **train)
    pool.run(work.data_of_job(tmp_path, parallel=parallel))
    work.assert_matches(tmp_path / "out")


@pytest.mark.parametrize(
    ("before", "after"),
    [({"cp": 4}, {"tp": 2}), swept({}, TP_AND_CP), swept(FSDP2 | TP_AND_CP, FSDP2 | {"cp": 2}), swept(SPLIT, SPLIT)],
    ids=str,
)
def test_resuming(pool, workload, tmp_path, before, after):
    import shutil

    saves = {"save_strategy": "steps", "save_steps": 3}
    pool.run(workload.data_of_job(tmp_path, parallel=before, train=saves))
    shutil.rmtree(tmp_path / "out/checkpoint-6")
    (tmp_path / "out/model.safetensors").unlink()

    pool.run(workload.data_of_job(tmp_path, parallel=after, train=saves))

    assert "checkpoint-3" in pool.log
    workload.assert_matches(tmp_path / "out")
