"""A script's losses, evaluation metrics and predictions are those of one process, also where the rows run out."""

import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest

from mnlaunch.findings import Failure
from tests.support.scripts import SCRIPTS, as_script
from tests.support.workload import GLOBAL_BATCH, Workload

SCRIPT = str(SCRIPTS / "ordinary.py")
# Times; and two of TRL's training metrics, which are means over micro-batches in one process too.
NOT_COMPARED = ("runtime", "second", "flos", "preparation_time", "epoch")
BY_MICRO_BATCH = ("entropy", "mean_token_accuracy")

DP4 = {"zero_stage": 2}
TP2 = {"tp": 2}
FSDP2 = {"engine": "fsdp2"}
CASES = {
    "sft-stream": ("sft", TP2 | FSDP2, {"streams": True}),
    "sft": ("sft", DP4, {}),
    "sft-drop-last": ("sft", DP4, {"dataloader_drop_last": True}),
    "sft-stream-drop-last": ("sft", TP2, {"streams": True, "dataloader_drop_last": True}),
    "smoothing": ("language", TP2, {"label_smoothing_factor": 0.1}),
    "language-stream": ("language", DP4, {"streams": True}),
    "regression": ("regression", FSDP2, {}),
    "several-labels": ("several-labels", DP4, {}),
    "tokens": ("tokens", FSDP2, {}),
    "own-sgd-zero2": ("sft", DP4, {"own_optimizer": "SGD"}),
    "own-adam-tp-zero3": ("sft", TP2, {"own_optimizer": "AdamW"}),
    "own-adam-fsdp2": ("sft", TP2 | FSDP2, {"own_optimizer": "AdamW"}),
    "classes": ("classes", DP4, {}),
}


@pytest.fixture(scope="module")
def short_epochs(tmp_path_factory):
    """An epoch's second step has 3 rows: at dp 4, one full micro-batch, a short one, and two ranks with none."""
    return Workload(tmp_path_factory.mktemp("short-epochs"), rows=11, max_steps=3, warmup_steps=0)


def run_in_one_process(options, folder):
    options = options | {"per_device_train_batch_size": GLOBAL_BATCH, "use_cpu": True, "bf16": False}
    flags = [f"--{name}={value}" for name, value in (options | {"output_dir": folder}).items()]
    with mock.patch.object(sys, "argv", [SCRIPT, *flags]):
        runpy.run_path(SCRIPT, run_name="__main__")


def logged(folder):
    values = {}
    for line in json.loads((folder / "history.json").read_text()):
        for name, value in line.items():
            if name not in BY_MICRO_BATCH and not any(word in name for word in NOT_COMPARED):
                values[name, line["step"]] = value
    return values


@pytest.mark.parametrize(("kind", "parallel", "train"), CASES.values(), ids=CASES)
def test_matches_one_process(pool, short_epochs, tmp_path, kind, parallel, train):
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 3, "save_strategy": "no"}
    train = {"kind": kind, **evaluation, **train}
    run_in_one_process(short_epochs.train | train, tmp_path / "stock")
    pool.run(short_epochs.data_of_job(tmp_path, script=SCRIPT, parallel=parallel, train=train), as_script, path=SCRIPT)

    expected, ours = logged(tmp_path / "stock"), logged(tmp_path / "out")
    assert {("loss", 2), ("eval_loss", 3)} <= expected.keys()
    assert {key: ours.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    if kind != "sft":
        stock, predicted = (np.load(tmp_path / folder / "predictions.npy") for folder in ("stock", "out"))
        np.testing.assert_allclose(predicted, stock, atol=1e-4)


@pytest.mark.parametrize("parallel", [DP4, FSDP2], ids=["deepspeed", "fsdp2"])
def test_an_optimizer_of_full_matrices_is_refused_as_an_object_too(pool, short_epochs, tmp_path, parallel):
    train = {"kind": "sft", "own_optimizer": "Adafactor"}
    job = short_epochs.data_of_job(tmp_path, script=SCRIPT, parallel=parallel, train=train)
    with pytest.raises(Failure, match="optimizer-unsupported"):
        pool.run(job, as_script, path=SCRIPT)
    assert not (tmp_path / "out/metrics.jsonl").exists()
