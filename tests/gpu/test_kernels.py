"""The fused kernels, the fused loss and variable-length attention pass their checks on the device, and train."""

import warnings

import pytest

from tests.support.preferences import Preferences
from tests.support.workload import Workload

pytestmark = pytest.mark.gpu

PACKING = {"packing": True, "max_length": 32}
MOST_WAITS = 5


def job_of(work, ranks, folder, parallel, **sections):
    cluster, batch = ranks.machine.cluster(4), {"micro": 2 * parallel.get("tp", 1)}
    return work.data_of_job(folder, cluster=cluster, parallel=parallel, batch=batch, kernels="on", **sections)


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"tp": 1}], ids=str)
def test_fp32_matches_one_cpu_process(ranks, tmp_path, parallel):
    work = Workload(tmp_path, **PACKING)
    ranks.run(job_of(work, ranks, tmp_path, parallel), timeout=600)

    assert "Fused kernels match eager code" in ranks.log
    assert "kernels-fallback" not in ranks.log
    work.assert_matches(tmp_path / "out")


def train_and_note_waits(argv):
    """For each step, the lines that made the host wait for the GPU, in any library."""
    import torch
    from transformers import TrainerCallback

    from mnlaunch.training import sft

    trainer, by_step = sft.prepare(argv), []

    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            waits = [each for each in caught if "synchronizing CUDA" in str(each.message)]
            by_step.append([f"{each.filename}:{each.lineno}" for each in waits])
            caught.clear()

    trainer.add_callback(Steps)
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else str
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        trainer.train()
        set_mode("default")
    trainer.save_model()
    return by_step


def assert_few_waits(by_rank):
    """The first step also checks the kernels and sizes the micro-batches."""
    most = max((step for steps in by_rank for step in steps[1:]), key=len)
    assert len(most) <= MOST_WAITS, "\n".join(most)


@pytest.mark.parametrize(
    ("parallel", "batch"),
    [
        pytest.param({}, {"micro": None}, id="default", marks=pytest.mark.gpu_sample),
        pytest.param({"tp": 2}, {"micro": 1}, id="accumulating"),
        pytest.param({"tp": 2, "engine": "fsdp2"}, {"micro": 1}, id="accumulating-fsdp2"),
        pytest.param({"zero_stage": 2}, {"micro": 1}, id="zero2"),
        pytest.param({"tp": 2, "sequence_parallel": True}, {"micro": 4}, id="sequence-parallel"),
    ],
)
def test_a_step_that_logs_seldom_waits_for_the_device(ranks, tmp_path, parallel, batch):
    work = Workload(tmp_path, form="completion", rows=200, max_steps=3)
    sections = {"cluster": ranks.machine.cluster(4), "parallel": parallel, "batch": batch, "precision": "bf16"}
    waits = ranks.run(work.data_of_job(tmp_path, **sections), train_and_note_waits, timeout=600)

    assert_few_waits(waits)
    assert bool(waits[0][-1]) == bool(ranks.machine.gpus), "the loss is read once a step"
    assert work.differences(tmp_path / "out").loss < 10 * 2**-8


@pytest.mark.parametrize("train", [{}, {"use_peft": True, "lora_dropout": 0.0}], ids=["full", "lora"])
def test_a_step_of_dpo_seldom_waits_for_the_device(ranks, tmp_path, train):
    work = Preferences(tmp_path, max_steps=3, **train)
    sections = {"cluster": ranks.machine.cluster(4), "parallel": {"tp": 2}, "batch": {"micro": 1}, "precision": "bf16"}
    assert_few_waits(ranks.run(work.data_of_job(tmp_path, **sections), train_and_note_waits, timeout=600))


@pytest.mark.parametrize("window", [None, pytest.param(8, marks=pytest.mark.gpu_sample)])
def test_bf16_uses_the_devices_attention(ranks, tmp_path, window):
    from transformers import MistralConfig

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(**sizes, num_hidden_layers=2, vocab_size=101, initializer_range=0.1, sliding_window=window)
    work = Workload(tmp_path, config, rows=200, **PACKING)
    job = job_of(work, ranks, tmp_path, {"tp": 2}, precision="bf16")
    waits = ranks.run(job, train_and_note_waits, timeout=600)

    assert "kernels-fallback" not in ranks.log
    assert ("variable-length attention of" in ranks.log) == bool(ranks.machine.gpus)
    assert_few_waits(waits)
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8
