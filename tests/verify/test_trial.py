"""`mnlaunch verify` passes on a sound layout and fails on planted faults."""

import json
from unittest import mock

import pytest
import transformers as hf

from mnlaunch.cluster.gpus import Gpu
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.verify.devices import emptiest_gpu
from mnlaunch.verify.shrinking import shrink
from mnlaunch.verify.trial import Trial
from tests.support.gpus import fake_driver, fake_gpus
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


def test_on_a_gpu_each_rank_is_a_node_and_the_jobs_kernels_are_kept(tmp_path):
    data = job_data(tmp_path) | {"parallel": {"tp": 2, "engine": "fsdp2", "shard_nodes": 2}, "kernels": "off"}
    trial = Trial.of(job_from(data), tmp_path, Gpu("GPU-a", "A100", 40 << 30, 0))
    cluster = trial.job["cluster"]
    assert (cluster["nodes"], cluster["procs_per_node"], cluster["device"]) == (8, 1, "cuda")
    assert (trial.job["parallel"]["shard_nodes"], trial.job["kernels"]) == (4, "off")


def test_the_gpu_with_the_most_free_memory_is_chosen():
    gpus = [{"uuid": f"GPU-{used}", "name": "A100", "total": 40 << 30, "used": used << 30} for used in (30, 2, 9)]
    assert emptiest_gpu(fake_driver(gpus=gpus)).uuid == "GPU-2"
    assert emptiest_gpu(fake_driver(gpus=gpus) | {"CUDA_VISIBLE_DEVICES": ""}) is None


@pytest.mark.parametrize(
    ("total_gib", "used_gib", "problem"),
    [(40, 38, "is busy: 2.0 GiB of 40.0 GiB are free"), (4, 0, "has only 4.0 GiB")],
)
def test_a_busy_or_small_gpu_is_refused_before_anything_is_written(tmp_path, total_gib, used_gib, problem):
    gpu = Gpu("GPU-a", "A100", total_gib << 30, used_gib << 30)
    with pytest.raises(Failure) as caught:
        Trial.of(job_from(job_data(tmp_path)), tmp_path / "trial", gpu)
    (finding,) = caught.value.findings
    assert finding.code == "gpu-unavailable" and problem in finding.message and "--cpu" in finding.fix
    assert not (tmp_path / "trial").exists()


def test_a_broken_driver_is_named():
    with pytest.raises(Failure) as caught:
        emptiest_gpu(fake_driver(gpus=[], error=18))
    assert "--cpu" in caught.value.findings[0].fix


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
        "norm-of-one-rank": mock.patch("mnlaunch.compat.deepspeed.waits.is_model_parallel_parameter", lambda _: False),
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
def test_the_command_needs_no_weights_and_can_leave_a_gpu_alone(tmp_path):
    job = job_data(tmp_path, use_peft=True, lora_target_modules=["all-linear"])
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    command = [*MNLAUNCH, "verify", tmp_path / "job.yaml", "--json", "--set", "parallel.sequence_parallel=true"]
    result = Process([*command, "--cpu"], fake_gpus(1)).wait()

    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True), result.output
    assert report["layout"] == "tp 2 x dp 2, ZeRO-3, sequence parallel, LoRA"
    assert (report["device"], report["device_name"]) == ("cpu", "CPU")
    assert "is not used" not in result.stderr  # as it says of a GPU that torch cannot use
    assert 0 < report["differences"]["weights"] < 1e-4
