"""`mnlaunch verify` trains on images when the job does, with a model that is shrunken from the real sizes."""

import pytest
import transformers as hf

from mnlaunch.job.load import job_from
from mnlaunch.verify.trial import Trial
from tests.support.data import chat, write_rows


def trial_of(folder, config, rows, parallel=None, **train):
    config.save_pretrained(folder / "config-only")
    train |= {
        "model_name_or_path": str(folder / "config-only"),
        "dataset_name": write_rows(folder / "rows.jsonl", rows),
    }
    job = {"cluster": {"nodes": 2, "procs_per_node": 2}, "parallel": parallel or {}, "train": train}
    return Trial.of(job_from(job), folder)


@pytest.mark.sweep
def test_rows_of_text_are_verified_as_text(tmp_path):
    assert "images" not in str(trial_of(tmp_path, hf.Gemma3Config(), [chat(1)]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "engine", "train", "label"),
    [
        (hf.Qwen3_5Config, "deepspeed", {}, "images"),
        (hf.Gemma3Config, "fsdp2", {"freeze_vision_tower": True}, "images with a frozen tower"),
    ],
)
def test_a_job_with_images_is_verified_on_images(tmp_path, config, engine, train, label):
    rows = [chat(1), chat(2) | {"image": "elsewhere.png"}]
    trial = trial_of(tmp_path, config(), rows, {"tp": 2, "engine": engine}, **train)
    assert str(trial).endswith(label)
    trial.train_both()
    assert trial.compare()[1] == []
    assert "The rows have images" in (tmp_path / "layout.log").read_text()
