"""Cases of scripts/any_trainer.py, and their comparison with one stock process."""

from unittest import mock

import pytest

from tests.support.scripts import SCRIPTS, as_script, logged
from tests.support.workload import GLOBAL_BATCH, Workload

SCRIPT = str(SCRIPTS / "any_trainer.py")
MICRO_BATCH = 2
SAMPLES = {"max_completion_length": 6, "temperature": 0.8}
GROUPS = SAMPLES | {"num_generations": 4, "num_generations_eval": 2}
OPTIONS = {"grpo": GROUPS, "rloo": GROUPS, "distillation": SAMPLES}
# An online trainer logs these as means over its micro-batches, in one process too.
BY_MICRO_BATCH = ("kl", "clip_ratio", "policy_loss", "entropy")


def workload_with_second_models(folder):
    """11 rows, so that an epoch of pairs ends on a short step; a teacher; and a reward model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    work = Workload(folder, rows=11, max_steps=3, warmup_steps=0)
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    torch.manual_seed(1)
    judge = AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1)
    judge.config.pad_token_id = tokenizer.pad_token_id
    teacher = AutoModelForCausalLM.from_pretrained(work.model)
    teacher.lm_head.weight.data.normal_(std=0.3)
    for name, model in {"judge": judge, "teacher": teacher}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return work


def options_of(kind, **train):
    evaluation = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4, "save_strategy": "no"}
    return {"kind": kind, **evaluation, **OPTIONS.get(kind, {}), **train}


def run_on(pool, work, folder, train, **sections):
    pool.run(work.data_of_job(folder, script=SCRIPT, train=train, **sections), as_script, path=SCRIPT)


def run_in_one_process(work, folder, train, micro=GLOBAL_BATCH):
    import runpy
    import sys

    from transformers import Trainer

    from mnlaunch.training.sampling import sample_by_row

    options = work.train | train | {"use_cpu": True, "bf16": False, "output_dir": folder}
    options |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": GLOBAL_BATCH // micro}
    flags = [f"--{name}={value}" for name, value in options.items()]
    sample_by_row()
    try:
        with mock.patch.object(sys, "argv", [SCRIPT, *flags]):
            runpy.run_path(SCRIPT, run_name="__main__")
    finally:
        Trainer.__new__ = staticmethod(lambda kind, *_, **__: object.__new__(kind))


def assert_same_run(folder, expected_folder, kind):
    import torch

    from mnlaunch.verify.parity import read_weights

    expected, ours = logged(expected_folder), logged(folder)
    assert {("grad_norm", 2), ("eval_loss", 3)} <= expected.keys()
    assert expected["grad_norm", 2] > 0
    if kind in OPTIONS:
        expected = {key: value for key, value in expected.items() if not key[0].startswith(BY_MICRO_BATCH)}
    # The first is of the steps since the start, or since a resume.
    expected = {key: value for key, value in expected.items() if key[0] not in ("train_loss", "peak_memory_gib")}
    differing = {
        key: (ours.get(key), value)
        for key, value in expected.items()
        if ours.get(key) != pytest.approx(value, rel=1e-4, abs=1e-5)
    }
    assert not differing, differing
    torch.testing.assert_close(read_weights(folder), read_weights(expected_folder), atol=1e-4, rtol=0)


def assert_matches_one_process(pool, work, folder, train, **sections):
    """KTO's loss depends on the micro-batch, so its one process has the same."""
    kind = train["kind"]
    run_in_one_process(work, folder / "stock", train, MICRO_BATCH if kind == "kto" else GLOBAL_BATCH)
    run_on(pool, work, folder, train, **sections)
    assert_same_run(folder / "out", folder / "stock", kind)
