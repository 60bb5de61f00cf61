"""How two runs of a script are compared."""

import math

import pytest
import torch
from safetensors.torch import save_file

from mnlaunch.verify.script.comparison import Comparison
from mnlaunch.verify.script.plan import Logged, Plan, Record

STEP = {"loss": 2.0, "grad_norm": 0.5, "learning_rate": 1e-3, "reward": 0.3, "entropy": 4.0}
EVALUATION = {"eval_loss": 2.0, "eval_perplexity": 5e4, "eval_accuracy": 0.5, "eval_runtime": 1.0}
EVALUATION |= {"eval_entropy": 3.0, "eval_cross_entropy": 2.0}
WEIGHTS = {"head": torch.ones(2, 3), "norm": torch.ones(3)}


def run_in(folder, step=None, evaluation=None, weights=WEIGHTS, steps=2):
    plan = Plan.model_construct(folder=folder)
    logs = [Logged(trainer=1, step=1, values=STEP)]
    logs += [Logged(trainer=1, step=number, values=STEP | (step or {})) for number in range(2, steps + 1)]
    logs += [Logged(trainer=1, step=2, values=EVALUATION | changes) for changes in ({}, evaluation or {})]
    for not_compared in ("out/checkpoint-2", f"out/mnlaunch/replaced-{folder.name}"):
        (plan.files / not_compared).mkdir(parents=True)
        save_file({"head": torch.rand(1)}, plan.files / not_compared / "model.safetensors")
    Record(logs=logs, trainers=1).write(plan)
    if weights:
        save_file(weights, plan.files / "out/model.safetensors")
    return plan


def first_difference(folder, **changes):
    gap = Comparison.between(run_in(folder / "layout", **changes), run_in(folder / "reference")).first_difference
    return gap and gap.description


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"step": {"loss": 2.01}, "weights": None}, "loss at step 2 is 2 in one process, and 2.01 here"),
        ({"step": {"loss": 2.01, "reward": 0.4}}, "reward at step 2"),
        ({"step": {"grad_norm": math.nan}}, "grad_norm at step 2"),
        ({"step": {"learning_rate": 1.01e-3}}, "learning_rate at step 2"),
        ({"steps": 1}, "is not logged here"),
        ({"steps": 3}, "one process does not take that step"),
        ({"evaluation": {"eval_accuracy": 0.6}}, "eval_accuracy at step 2"),
        ({"evaluation": {"eval_cross_entropy": 2.1}}, "eval_cross_entropy at step 2"),
        ({"weights": None}, "/out is saved only in one process"),
        ({"weights": {"head": WEIGHTS["head"]}}, "norm in /out is saved only in one process"),
        ({"weights": WEIGHTS | {"head": torch.ones(0)}}, "has the shape [2, 3] in one process, and [0] here"),
        ({"weights": WEIGHTS | {"norm": torch.ones(3) + 1e-3}}, "norm in /out differs by 1.0e-03"),
    ],
)
def test_the_first_difference_is_named(tmp_path, changes, named):
    assert named in first_difference(tmp_path, **changes)


def test_rounding_times_checkpoints_and_replaced_models_are_no_difference(tmp_path):
    evaluation = {"eval_perplexity": 50_001.0, "eval_runtime": 9.0, "eval_entropy": 3.1}
    assert first_difference(tmp_path, step={"loss": 2.00001, "entropy": 5.0}, evaluation=evaluation) is None
