"""Balanced steps train what one process trains, in fewer passes and without padding."""

import json
import random

import pytest
import transformers as hf

from mnlaunch.verify import tiny
from mnlaunch.verify.parity import Differences
from tests.support import experts, families
from tests.support.interruptions import stop_after
from tests.support.preferences import Preferences
from tests.support.workload import Workload

EVAL = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
BY_MEMORY = {"micro": None}
LONGEST = 61  # with the end-of-text token


def unequal_rows(folder, config=None, **train):
    """Prompts and completions, of which a few are ten times as long as most."""
    work = Workload(folder, config, form="completion", max_steps=3, **train)
    rng = random.Random(0)
    lengths = [LONGEST - 1, *rng.choices([4, 5, 6, 7, 9, 12, 40], k=20)]
    with (work.data / "train.jsonl").open("w") as file:
        for length in lengths:
            words = [f" w{rng.randrange(5, 100)}" for _ in range(length)]
            print(json.dumps({"prompt": "".join(words[:2]), "completion": "".join(words[2:])}), file=file)
    return work


def train_and_note_passes(argv):
    """Runs on each rank. Returns, for each step, the shape of the tokens in each of the policy's training passes."""
    import torch

    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    steps = {}

    def note(_embedding, inputs):
        if trainer.model.training and torch.is_grad_enabled():
            steps.setdefault(trainer.state.global_step, []).append(list(inputs[0].shape))

    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    trainer.train()
    trainer.save_model()
    return list(steps.values())


def passes_of(pool, work, folder, **sections):
    """By rank and step, for a run that has matched one process."""
    by_rank = pool.run(work.data_of_job(folder, **sections), train_and_note_passes)
    work.assert_matches(folder / "out", **sections.get("train", {}))
    return by_rank


def shapes_in(by_rank):
    return [shape for steps in by_rank for passes in steps for shape in passes]


@pytest.mark.parametrize(
    ("parallel", "train"),
    [
        pytest.param({"engine": "fsdp2"}, {}, id="fsdp2"),
        pytest.param({"zero_stage": 2}, {"dataset_streaming": True}, id="stream"),
        pytest.param({"tp": 2, "sequence_parallel": True}, families.ALL_LINEAR, id="sequence-parallel-lora"),
        pytest.param({"tp": 2}, {}, id="tp2"),
    ],
)
def test_by_default_a_step_is_one_pass_without_padding(pool, tmp_path, parallel, train):
    work = unequal_rows(tmp_path, **train)
    by_rank = passes_of(pool, work, tmp_path, parallel=parallel, batch=BY_MEMORY, train=EVAL)

    assert all(len(passes) == 1 for steps in by_rank for passes in steps)
    assert {lines for lines, _ in shapes_in(by_rank)} == {1}
    first_step = [steps[0][0][1] for steps in by_rank[:: parallel.get("tp", 1)]]
    logged = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[0])
    assert sum(first_step) == logged["num_tokens"]


def test_a_set_micro_batch_bounds_the_tokens_of_a_pass(pool, tmp_path):
    by_rank = passes_of(pool, unequal_rows(tmp_path), tmp_path, parallel={"tp": 2}, batch={"micro": 1})

    assert max(lines * tokens for lines, tokens in shapes_in(by_rank)) == LONGEST
    assert max(len(passes) for steps in by_rank for passes in steps) < 4, "the loader has 4 for each rank"


def test_off_keeps_the_loaders_micro_batches(pool, tmp_path):
    batch = {"micro": 2, "balance": "off"}
    by_rank = passes_of(pool, unequal_rows(tmp_path), tmp_path, parallel={"tp": 2}, batch=batch)
    assert [lines for lines, _ in by_rank[0][0]] == [2, 2]


@pytest.mark.parametrize("train", [{}, {"precompute_ref_log_probs": True}], ids=["reference", "precomputed"])
def test_a_step_of_pairs_is_one_pass(pool, tmp_path, train):
    work = Preferences(tmp_path, rows=21, max_steps=3, **train)
    by_rank = passes_of(pool, work, tmp_path, parallel={"tp": 2}, batch=BY_MEMORY)

    assert all(len(passes) == 1 for steps in by_rank for passes in steps)
    assert {lines for lines, _ in shapes_in(by_rank)} == {1}


def test_rows_that_would_see_each_other_are_dealt_but_not_joined(pool, tmp_path):
    config = hf.BloomConfig(vocab_size=101, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.2)
    by_rank = passes_of(pool, unequal_rows(tmp_path, config), tmp_path, batch=BY_MEMORY)

    assert "Rows are padded, and not joined: a bloom model" in pool.log
    assert max(lines for lines, _ in shapes_in(by_rank)) > 1


def test_gpt2s_loss_is_divided_by_the_labels_that_trainer_counts(pool, tmp_path):
    passes_of(pool, families.workload_of("gpt2-small-vocabulary", tmp_path), tmp_path, batch=BY_MEMORY)


def test_a_routers_loss_keeps_its_micro_batches(pool, tmp_path):
    by_rank = passes_of(pool, experts.workload_of("qwen3_moe", tmp_path), tmp_path, parallel={"tp": 2})

    assert "Rows stay in their micro-batches" in pool.log
    assert len(by_rank[0][0]) == 2


def test_a_step_past_the_length_at_which_rope_changes_keeps_its_micro_batches(pool, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    work = unequal_rows(tmp_path, tiny.llama(max_position_embeddings=16, rope_parameters=rope), max_length=LONGEST)
    outputs = {}
    for balance in ("auto", "off"):
        pool.run(work.data_of_job(tmp_path / balance, parallel={"tp": 2}, batch={"balance": balance}))
        outputs[balance] = tmp_path / balance / "out"

    assert not Differences.between(outputs["auto"], outputs["off"]).beyond_limits()


def test_a_run_without_balancing_resumes_with_it(pool, tmp_path):
    work = unequal_rows(tmp_path)
    saving = {"save_steps": 1}
    pool.run(work.data_of_job(tmp_path, batch={"balance": "off"}, train=saving), stop_after, step=1)
    pool.run(work.data_of_job(tmp_path, batch=BY_MEMORY, train=saving))
    work.assert_matches(tmp_path / "out")
