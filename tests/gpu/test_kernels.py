"""The fused kernels, the fused loss and variable-length attention pass their checks on the device, and train."""

import warnings
from pathlib import Path

import pytest

from tests.support.workload import Workload

pytestmark = pytest.mark.gpu

PACKING = {"packing": True, "max_length": 32}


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
    """For each step, the files of ours that made the host wait for the GPU."""
    import torch
    from transformers import TrainerCallback

    import mnlaunch
    from mnlaunch.training import sft

    trainer, by_step, package = sft.prepare(argv), [], Path(mnlaunch.__file__).parent

    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            files = [Path(each.filename) for each in caught if "synchronizing CUDA" in str(each.message)]
            by_step.append([file.name for file in files if file.is_relative_to(package)])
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


@pytest.mark.parametrize("window", [None, pytest.param(8, marks=pytest.mark.gpu_sample)])
def test_bf16_uses_the_devices_attention_and_waits_once_a_step(ranks, tmp_path, window):
    from transformers import MistralConfig

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(**sizes, num_hidden_layers=2, vocab_size=101, initializer_range=0.1, sliding_window=window)
    work = Workload(tmp_path, config, rows=200, **PACKING)
    job = job_of(work, ranks, tmp_path, {"tp": 2}, precision="bf16")
    waits = ranks.run(job, train_and_note_waits, timeout=600)

    assert "kernels-fallback" not in ranks.log
    assert ("variable-length attention of" in ranks.log) == bool(ranks.machine.gpus)
    assert all(len(step) <= 1 for rank in waits for step in rank[1:]), waits
    differences = work.differences(tmp_path / "out")
    assert differences.loss < 10 * 2**-8
    assert differences.grad_norm < 8 * 2**-8
