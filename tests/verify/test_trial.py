"""`mnlaunch verify` passes on a sound layout and fails on planted faults."""

import json
from unittest import mock

import pytest
import transformers as hf

from mnlaunch.job.load import job_from
from mnlaunch.verify.shrinking import shrink
from mnlaunch.verify.trial import Trial
from tests.support.hosts import MNLAUNCH, Process

QWEN3 = {"hidden_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 128}
QWEN3 |= {"intermediate_size": 3071, "vocab_size": 151_937, "tie_word_embeddings": True, "attention_bias": True}


def job_data(folder, **train):
    hf.Qwen3Config(**QWEN3).save_pretrained(folder / "config-only")
    paths = {"model_name_or_path": str(folder / "config-only"), "dataset_name": "unused.jsonl"}
    return {"cluster": {"nodes": 4, "procs_per_node": 8}, "parallel": {"tp": 2}, "train": paths | train}


def test_shrinking_keeps_what_is_hard_to_split():
    small = shrink(hf.Qwen3Config(**QWEN3), tp=2)
    assert (small.num_attention_heads, small.num_key_value_heads, small.tie_word_embeddings) == (6, 3, True)
    assert (small.vocab_size, small.intermediate_size, small.num_hidden_layers) == (129, 67, 2)
    assert small.head_dim * 6 != small.hidden_size
    gpt2, t5 = shrink(hf.GPT2Config(), tp=2), shrink(hf.T5Config(), tp=4)
    assert (gpt2.vocab_size % 2, gpt2.n_head, gpt2.n_embd, gpt2.resid_pdrop) == (1, 12, 96, 0)
    assert (t5.num_decoder_layers, t5.d_ff, t5.d_kv, t5.dropout_rate) == (2, 64, 8, 0)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    trial = Trial.of(job_from(job_data(folder)), folder)
    trial.train_reference()
    return trial


def with_planted(argv, fault):
    import torch

    from mnlaunch.training.model.tensor_parallel import parallelize
    from tests.support.pool_rank import train
    from tests.support.unpatched import with_trl_kernel

    if fault == "half-vocabulary":
        return with_trl_kernel(argv)
    plants = {
        "none": mock.patch.dict({}),
        "bias-twice": mock.patch.object(
            parallelize, "_bias_once", lambda layer, _, x: torch.nn.functional.linear(x, layer.weight, layer.bias)
        ),
        "norm-of-one-rank": mock.patch("deepspeed.runtime.zero.stage3.is_model_parallel_parameter", lambda _: False),
    }
    with plants[fault]:
        return train(argv)


@pytest.mark.parametrize(
    ("fault", "caught"),
    [("none", None), ("half-vocabulary", "loss"), ("bias-twice", "loss"), ("norm-of-one-rank", "grad_norm")],
)
@pytest.mark.slow
def test_planted_faults(pool, trial, fault, caught):
    job = trial.job | {"cluster": {"device": "cpu"}}
    pool.run(job, with_planted, fault=fault)
    differences, findings = trial.compare()
    assert [finding.code for finding in findings] == ["verify-mismatch"] * bool(caught), differences
    assert not caught or f"{caught} by" in findings[0].message


@pytest.mark.slow
def test_the_command_needs_no_weights(tmp_path):
    job = job_data(tmp_path, use_peft=True, lora_target_modules=["all-linear"])
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    command = [*MNLAUNCH, "verify", tmp_path / "job.yaml", "--json", "--set", "parallel.sequence_parallel=true"]
    result = Process(command).wait()

    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True), result.output
    assert report["layout"] == "tp 2 x dp 2, ZeRO-3, sequence parallel, LoRA"
    assert 0 < report["differences"]["weights"] < 1e-4
