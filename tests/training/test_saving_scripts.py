"""Whichever way a script saves or merges its model, the files are those of one process."""

import json
import shutil

import pytest

from mnlaunch.findings import Failure
from tests.support.scripts import SAVING, assert_saved_as_one_process, run_saving_script, short_epochs_in

ZERO3 = {"zero_stage": 3}
TP2 = {"tp": 2}
FSDP2 = {"engine": "fsdp2"}
CASES = {
    "full-zero3": ("full", ZERO3),
    "full-tp": ("full", TP2),
    "resized-tp": ("resized", TP2),
    "resized-tp-fsdp2": ("resized", TP2 | FSDP2),
    "lora-zero3": ("lora", ZERO3),
    "late-hook-fsdp2": ("late-hook", FSDP2),
    "same-model-zero2": ("same-model", {"zero_stage": 2}),
    "same-model-zero3": ("same-model", ZERO3),
    "same-trainer-fsdp2": ("same-trainer", FSDP2),
    "second-model-tp": ("second-model", TP2),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return short_epochs_in(tmp_path_factory.mktemp("saving"))


@pytest.mark.parametrize(("kind", "parallel"), CASES.values(), ids=CASES)
def test_every_saved_file_matches(pool, work, tmp_path, kind, parallel):
    run_saving_script(pool, work, tmp_path, kind, parallel=parallel)
    assert_saved_as_one_process(work, tmp_path, kind)


def test_a_restart_resumes_each_training_from_its_own_checkpoint(pool, work, tmp_path):
    first, second = tmp_path / "out", tmp_path / "out/training-2"
    run_saving_script(pool, work, tmp_path, "second-model", parallel=FSDP2)
    shutil.rmtree(second / "checkpoint-3")
    written = (second / "checkpoint-2").stat().st_ino

    run_saving_script(pool, work, tmp_path, "second-model", parallel=FSDP2)

    assert_saved_as_one_process(work, tmp_path, "second-model")
    assert (second / "checkpoint-2").stat().st_ino == written
    assert json.loads((second / "checkpoint-3/trainer_state.json").read_text())["global_step"] == 3

    shutil.rmtree(first / "checkpoint-3")  # the first training now runs a step, so the second must start again
    run_saving_script(pool, work, tmp_path, "second-model", parallel=FSDP2)
    assert (second / "checkpoint-2").stat().st_ino != written


def test_a_gradient_hook_on_a_split_weight_is_stopped_at_its_line(pool, work, tmp_path):
    with pytest.raises(Failure, match="only this rank's part of the gradient") as failure:
        run_saving_script(pool, work, tmp_path, "hook", parallel=TP2)
    assert failure.value.findings[0].file == SAVING and failure.value.findings[0].line
