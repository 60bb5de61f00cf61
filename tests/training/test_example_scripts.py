"""Scripts in the manner of TRL's, PEFT's and transformers' examples log, see and save what one process does."""

import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from mnlaunch.findings import Failure
from tests.support.families import workload_of
from tests.support.preferences import Preferences
from tests.support.scripts import SCRIPTS, as_script, logged, run_in_one_process
from tests.support.workload import GLOBAL_BATCH, Workload

EXAMPLES = SCRIPTS / "examples"
NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "example_setup")
LAYOUTS = {"zero3": {}, "fsdp2": {"engine": "fsdp2"}, "tp": {"tp": 2}, "tp-fsdp2": {"tp": 2, "engine": "fsdp2"}}
IN_CI = (
    *("run_clm-tp", "own_teacher-zero3", "lora_plus-tp", "layerwise_decay-zero3", "prompt_tuning-fsdp2"),
    *("dpo_from_adapter-fsdp2", "ema_callback-tp-fsdp2", "early_stopping-tp-fsdp2", "ia3-tp"),
)
NOT_UNDER_TP = ("ia3", "prompt_tuning", "own_module")
# Their loss is a mean whose weights vary within a micro-batch, so in one process too it depends on that batch's size.
BY_MICRO_BATCH = ("weighted_classes", "orpo")
# Means over micro-batches, and the mean of all steps.
NOT_COMPARED = ("entropy", "mean_token_accuracy", "train_loss")
TRAIN = {"save_strategy": "no", "per_device_eval_batch_size": 2}
CASES = [
    pytest.param(name, parallel, id=f"{name}-{key}", marks=() if f"{name}-{key}" in IN_CI else pytest.mark.sweep)
    for name in NAMES
    for key, parallel in LAYOUTS.items()
]


@pytest.fixture(scope="module")
def workloads(tmp_path_factory):
    made = {}

    def of_example(name):
        if name not in made:
            made[name] = make_workload(name, tmp_path_factory.mktemp(name))
        return made[name]

    return of_example


def make_workload(name, folder):
    settings = {"rows": 16 if name in BY_MICRO_BATCH else 13, "max_steps": 3, "warmup_steps": 0}
    if name == "summarization":
        return workload_of("t5", folder)
    if name in ("orpo", "dpo_from_adapter"):
        return Preferences(folder, **settings)
    return Workload(folder, form="completion" if name == "formatting_func" else "text", **settings)


def stock_output(work, name):
    output = work.folder / "stock"
    if (output / "seen.json").exists():
        return output
    script = str(EXAMPLES / f"{name}.py")
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        if name in BY_MICRO_BATCH:
            options = work.train | TRAIN | {"gradient_accumulation_steps": GLOBAL_BATCH // 2}
            with mock.patch.object(Trainer, "_get_num_items_in_batch", return_value=None):  # it then averages them
                run_in_one_process(options, output, script, batch=2)
        else:
            run_in_one_process(work.train | TRAIN, output, script)
    return output


def saved_models(folder):
    files = [file for file in folder.rglob("*.safetensors") if "checkpoint-" not in str(file)]
    return {str(file.relative_to(folder)): load_file(file) for file in files}


def seen(folder):
    values = json.loads((folder / "seen.json").read_text())
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


@pytest.mark.parametrize(("name", "parallel"), CASES)
def test_matches_one_process(pool, workloads, tmp_path, name, parallel):
    work, script, out = workloads(name), str(EXAMPLES / f"{name}.py"), tmp_path / "out"
    job = work.data_of_job(tmp_path, method="sft", script=script, train=TRAIN, parallel=parallel)
    if name in NOT_UNDER_TP and "tp" in parallel:
        with pytest.raises(Failure, match="cannot be split"):
            pool.run(job, as_script, path=script)
        return

    pool.run(job, as_script, path=script)

    stock = stock_output(work, name)
    expected = {key: value for key, value in logged(stock).items() if key[0] not in NOT_COMPARED}
    ours = logged(out)
    assert ("loss", 1) in expected and saved_models(stock)
    assert {key: ours.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(saved_models(out), saved_models(stock), atol=1e-4, rtol=0)
    torch.testing.assert_close(seen(out), seen(stock), atol=1e-4, rtol=1e-4)
