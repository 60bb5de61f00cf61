"""TRL's other trainers, and a subclass with its own loss, train and evaluate under TP as they do in one process."""

import shutil
from pathlib import Path

import pytest

from mnlaunch.findings import Failure
from tests.support import any_trainer
from tests.support.any_trainer import assert_matches_one_process, options_of, run_on
from tests.support.scripts import as_script

ZERO3 = {"tp": 2}
ZERO1 = {"tp": 2, "zero_stage": 1}
FSDP2 = {"tp": 2, "engine": "fsdp2"}
KL = {"beta": 0.1}
CASES = {
    "grpo-zero3-reference": ("grpo", ZERO3, KL | {"reward_model": True}),
    "grpo-fsdp2-lora": ("grpo", FSDP2, KL | {"lora": True}),
    "rloo-fsdp2": ("rloo", FSDP2, KL | {"reward_model": True}),
    "distillation-zero3": ("distillation", ZERO3, {}),
    "kto-fsdp2": ("kto", FSDP2, {}),
    "reward-zero3": ("reward", ZERO3, {}),
    "focal-zero3": ("focal", ZERO3, {}),
    "scored-fsdp2": ("scored", FSDP2, {}),
    "grpo-two-steps-a-generation": ("grpo", ZERO1, {"generation_batch_size": 16, "loss_type": "grpo"}),
    "grpo-two-iterations": ("grpo", ZERO3, {"num_iterations": 2, "lora": True, "eval_on_start": True}),
    "grpo-fsdp2-reference": ("grpo", FSDP2 | {"sequence_parallel": True}, KL),
    "grpo-tp4": ("grpo", {"tp": 4}, {}),
    "grpo-dp4": ("grpo", {"zero_stage": 3}, KL),
    "grpo-dp4-fsdp2": ("grpo", {"engine": "fsdp2"}, KL | {"lora": True}),
    "rloo-zero3-lora": ("rloo", ZERO3, KL | {"lora": True}),
    "distillation-fsdp2": ("distillation", FSDP2, {}),
    "distillation-fsdp2-lora": ("distillation", FSDP2, {"lora": True}),
    "distillation-zero1-lora": ("distillation", ZERO1, {"lora": True}),
    "kto-zero3-lora": ("kto", ZERO3, {"lora": True}),
    "kto-precomputed": ("kto", ZERO3, {"precompute_ref_log_probs": True}),
    "kto-dp4": ("kto", {"zero_stage": 2}, {}),
    "reward-fsdp2-lora": ("reward", FSDP2, {"lora": True}),
    "focal-fsdp2-lora": ("focal", FSDP2, {"lora": True}),
    "scored-zero3-lora": ("scored", ZERO3, {"lora": True}),
}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
RESUMED = {
    "grpo-synced": ("grpo", ZERO3, FSDP2 | {"engine": "deepspeed", "tp": 1}, KL | SYNCED | {"num_generations": 2}),
    "rloo": ("rloo", FSDP2, FSDP2, KL | SYNCED),
    "distillation": ("distillation", FSDP2, FSDP2, {}),
    "kto": ("kto", ZERO3, ZERO3, SYNCED),
    "reward": ("reward", FSDP2, FSDP2, {"lora": True}),
    "focal": ("focal", ZERO3, ZERO1, {}),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return any_trainer.workload_with_second_models(tmp_path_factory.mktemp("any-trainer"))


@pytest.mark.sample(8)
@pytest.mark.parametrize(("kind", "parallel", "train"), CASES.values(), ids=CASES)
def test_matches_one_process(pool, work, tmp_path, kind, parallel, train):
    assert_matches_one_process(pool, work, tmp_path, options_of(kind, **train), parallel=parallel)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("kind", "first", "second", "train"), RESUMED.values(), ids=RESUMED)
def test_resumes_to_the_same_result(pool, work, tmp_path, kind, first, second, train):
    """The third step is in the second epoch, whose order of prompts TRL alone would get wrong."""
    train = options_of(kind, **train, save_strategy="steps", save_steps=2)
    run_on(pool, work, tmp_path, train, parallel=first)
    uninterrupted = shutil.move(tmp_path / "out", tmp_path / "uninterrupted")
    run_on(pool, work, tmp_path, train | {"resume_from_checkpoint": f"{uninterrupted}/checkpoint-2"}, parallel=second)
    any_trainer.assert_same_run(tmp_path / "out", uninterrupted, kind)


def test_tp_peers_share_rewards_that_differ_from_call_to_call(pool, work, tmp_path):
    """Otherwise the guard would stop the run: it compares the advantages, and at the end the weights."""
    run_on(pool, work, tmp_path, options_of("grpo", random_rewards=True, eval_strategy="no"), parallel=ZERO1)
    assert any_trainer.logged(tmp_path / "out")["grad_norm", 3] > 0


OVER_ALL_RANKS = "        torch.distributed.all_reduce(torch.ones(1))  # here\n        outputs = model(**inputs)\n"
STOPPED = {
    "collective": ("focal", "        outputs = model(**inputs)\n", OVER_ALL_RANKS, "all_reduce counts every rank"),
    "vllm": (
        "grpo",
        "    trainer = kind(name, rewards",
        "    args.use_vllm = True\n    trainer = kind(  # here\nname, rewards",
        "use_vllm",
    ),
    "rollout": (
        "grpo",
        "kind(name, rewards, args,",
        "kind(  # here\nname, rewards, args, rollout_func=print,",
        "rollout_func",
    ),
}


@pytest.mark.parametrize(("kind", "old", "new", "message"), STOPPED.values(), ids=STOPPED)
def test_is_stopped_at_the_line_under_tp(pool, work, tmp_path, kind, old, new, message):
    script = tmp_path / "mine.py"
    script.write_text(Path(any_trainer.SCRIPT).read_text().replace(old, new))
    job = work.data_of_job(tmp_path, script=str(script), train=options_of(kind), parallel=ZERO1)
    with pytest.raises(Failure, match=message) as stop:
        pool.run(job, as_script, path=str(script))
    assert script.read_text().splitlines()[stop.value.findings[0].line - 1].endswith("# here")


def test_tp_peers_with_different_inputs_are_stopped(pool, work, tmp_path):
    noise = "    def _prepare_inputs(self, batch):\n        return {**batch, 'noise': torch.tensor(os.getpid())}\n\n"
    script = tmp_path / "mine.py"
    script.write_text(Path(any_trainer.SCRIPT).read_text().replace("    splits_head = True\n", noise))
    job = work.data_of_job(tmp_path, script=str(script), train=options_of("scored"), parallel=ZERO1)
    with pytest.raises(Failure, match="tp-batch-mismatch"):
        pool.run(job, as_script, path=str(script))
