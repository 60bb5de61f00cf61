"""Preflight asks room for every checkpoint that the job keeps."""

import pytest

from mnlaunch.job.load import job_from
from mnlaunch.preflight.storage import inputs_of


@pytest.mark.parametrize(
    ("train", "peak"),
    [
        ({"max_steps": 5000}, 1 + 7 * 11),
        ({"max_steps": 5000, "save_total_limit": 2}, 1 + 7 * 4),
        ({"max_steps": 5000, "save_only_model": True}, 11 + 7 * 2),
        ({"max_steps": 5000, "save_strategy": "no"}, 1 + 7),
        ({"save_steps": 0.25}, 1 + 7 * 5),
        ({"save_strategy": "epoch", "num_train_epochs": 4.5}, 1 + 7 * 6),
        ({}, 1 + 7 * 2),
    ],
)
def test_room_for_a_model_of_1_byte_with_checkpoints_of_7(tmp_path, train, peak):
    model, _ = inputs_of(job_from({"train": {"model_name_or_path": str(tmp_path), "dataset_name": "d.jsonl", **train}}))
    assert model.saves.peak_bytes(1, 7) == peak
