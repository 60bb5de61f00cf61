"""Runs a user's script on the pool's ranks, and compares it with one process."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.workload import GLOBAL_BATCH, Workload

SCRIPTS = Path(__file__).parents[1] / "training/scripts"
ORDINARY = str(SCRIPTS / "ordinary.py")
SAVING = str(SCRIPTS / "saving.py")
NOT_COMPARED = ("runtime", "second", "flos", "preparation_time", "step_time", "epoch")


def as_script(argv, path):
    """What a rank does for `script:`, undone afterwards because the pool's ranks live on."""
    from deepspeed import DeepSpeedEngine
    from transformers import Trainer

    from mnlaunch.training import hub_access, user_script

    partition, before = DeepSpeedEngine._apply_autotp_partitioning, (sys.argv, list(sys.path))
    hub_access.make_kernels_opt_in()
    try:
        with mock.patch("torch.distributed.destroy_process_group", autospec=True):  # TRL's scripts end with it
            user_script.run(path, argv)
    finally:
        Trainer.__new__ = staticmethod(lambda kind, *_, **__: object.__new__(kind))
        DeepSpeedEngine._apply_autotp_partitioning = partition
        sys.argv, sys.path = before


def as_script_of_large_models(argv, path):
    """`as_script`, with every model taken for too large for each rank to hold a copy."""
    with mock.patch("mnlaunch.training.script_model.loading.SMALL_MODEL", 0):
        as_script(argv, path)


def short_epochs_in(folder):
    """An epoch's second step has 3 rows: at dp 4, one full micro-batch, a short one, and two ranks with none."""
    return Workload(folder, rows=11, max_steps=3, warmup_steps=0)


def run_in_one_process(options, folder, script=ORDINARY, batch=GLOBAL_BATCH):
    options = options | {"per_device_train_batch_size": batch, "use_cpu": True, "bf16": False}
    flags = [f"--{name}={value}" for name, value in (options | {"output_dir": folder}).items()]
    with mock.patch.object(sys, "argv", [script, *flags]):
        runpy.run_path(script, run_name="__main__")


def logged(folder):
    values = {}
    for line in json.loads((folder / "history.json").read_text()):
        for name, value in line.items():
            if not any(word in name for word in NOT_COMPARED):
                values[name, line["step"]] = value
    return values


def assert_ordinary_script_matches(pool, work, folder, train, **sections):
    """Everything that ordinary.py logs and predicts."""
    import numpy as np

    train = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 3, "save_strategy": "no", **train}
    run_in_one_process(work.train | train, folder / "stock")
    pool.run(work.data_of_job(folder, script=ORDINARY, train=train, **sections), as_script, path=ORDINARY)

    expected, ours = logged(folder / "stock"), logged(folder / "out")
    assert {("loss", 2), ("eval_loss", 3)} <= expected.keys()
    assert {key: ours.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    if train["kind"] != "sft":
        stock, predicted = (np.load(folder / name / "predictions.npy") for name in ("stock", "out"))
        np.testing.assert_allclose(predicted, stock, atol=1e-4)


def run_saving_script(pool, work, folder, kind, **sections):
    train = {"kind": kind, "save_strategy": "steps", "save_steps": 2}
    pool.run(work.data_of_job(folder, script=SAVING, train=train, **sections), as_script, path=SAVING)


def assert_saved_as_one_process(work, folder, kind):
    """Every file of weights that saving.py writes."""
    import torch
    from safetensors.torch import load_file

    stock = folder / "stock"
    run_in_one_process(work.train | {"kind": kind, "save_strategy": "no"}, stock, SAVING)
    files = [file.relative_to(stock) for file in stock.rglob("*.safetensors")]
    assert len(files) == (6 if kind in ("lora", "resized") else 4)
    expected = {str(file): load_file(stock / file) for file in files}
    ours = {str(file): load_file(folder / "out" / file) for file in files}
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
