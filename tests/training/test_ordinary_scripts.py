"""A script's losses, evaluation metrics and predictions are those of one process, also where the rows run out."""

import pytest

from mnlaunch.findings import Failure
from tests.support.scripts import ORDINARY, as_script, assert_ordinary_script_matches, short_epochs_in

DP4 = {"zero_stage": 2}
TP2 = {"tp": 2}
FSDP2 = {"engine": "fsdp2"}
CASES = {
    "sft-stream": ("sft", TP2 | FSDP2, {"streams": True}),
    "sft-evaluated-first": ("sft", DP4, {"evaluates_first": True}),
    "evaluated-first-zero3": ("sft", {"zero_stage": 3}, {"evaluates_first": True}),
    "sft-drop-last": ("sft", DP4, {"dataloader_drop_last": True}),
    "sft-stream-drop-last": ("sft", TP2, {"streams": True, "dataloader_drop_last": True}),
    "smoothing": ("language", TP2, {"label_smoothing_factor": 0.1, "evaluates_first": True}),
    "language-stream": ("language", DP4, {"streams": True}),
    "seq2seq-trainer": ("seq2seq-trainer", TP2, {}),
    "regression": ("regression", FSDP2, {}),
    "several-labels": ("several-labels", DP4, {}),
    "tokens": ("tokens", FSDP2, {"evaluates_first": True}),
    "own-sgd-zero2": ("sft", DP4, {"own_optimizer": "SGD"}),
    "own-adam-tp-zero3": ("sft", TP2, {"own_optimizer": "AdamW"}),
    "own-adam-fsdp2": ("sft", TP2 | FSDP2, {"own_optimizer": "AdamW"}),
    "own-mean": ("classes", DP4, {"own_loss": "method"}),
    "own-function": ("classes", FSDP2, {"own_loss": "function"}),
    "own-loss-around-sfts": ("sft", TP2, {"own_loss": "method"}),
    "classes": ("classes", DP4, {}),
}


@pytest.fixture(scope="module")
def short_epochs(tmp_path_factory):
    return short_epochs_in(tmp_path_factory.mktemp("short-epochs"))


@pytest.mark.parametrize(("kind", "parallel", "train"), CASES.values(), ids=CASES)
def test_matches_one_process(pool, short_epochs, tmp_path, kind, parallel, train):
    assert_ordinary_script_matches(pool, short_epochs, tmp_path, {"kind": kind, **train}, parallel=parallel)


@pytest.mark.parametrize("parallel", [DP4, FSDP2], ids=["deepspeed", "fsdp2"])
def test_an_optimizer_of_full_matrices_is_refused_as_an_object_too(pool, short_epochs, tmp_path, parallel):
    train = {"kind": "sft", "own_optimizer": "Adafactor"}
    job = short_epochs.data_of_job(tmp_path, script=ORDINARY, parallel=parallel, train=train)
    with pytest.raises(Failure, match="optimizer-unsupported"):
        pool.run(job, as_script, path=ORDINARY)
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_lora_options_that_trl_would_ignore_stop_a_script_at_its_line(pool, short_epochs, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text("import trl\n\noptions = trl.ModelConfig(lora_r=4)\ntrl.get_peft_config(options)\n")
    with pytest.raises(Failure, match="lora_r does nothing without use_peft") as stop:
        pool.run(short_epochs.data_of_job(tmp_path, script=str(script)), as_script, path=str(script))
    assert stop.value.findings[0].line == 4
