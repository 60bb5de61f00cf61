"""The figures on each logged step."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from mnlaunch.compat.trl.peak_flops import peak_flops
from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import ModelConfig
from mnlaunch.job.layout import Layout
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.monitoring import speed
from mnlaunch.verify import tiny


def test_flops_are_those_that_torch_counts():
    config = tiny.llama()
    model, rows = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), torch.ones(2, 16).long()
    with FlopCounterMode(display=False) as counter:
        model(rows).logits.sum().backward()
    # Eager attention also computes the masked half, as a causal kernel would on rows twice as long.
    counted = rows.numel() * speed.flops_per_token(shape_of(ModelConfig(config.to_dict())), 2 * 16, frozen=False)
    assert counted == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_step_leaves_out_saves_and_mfu_is_of_all_gpus(monkeypatch):
    clock, tokens, config = mock.Mock(), mock.Mock(return_value=5000), tiny.llama()
    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 3 << 30)
    args = SimpleNamespace(bf16=True, per_device_train_batch_size=2, gradient_accumulation_steps=1)
    state, device = SimpleNamespace(global_step=12, max_steps=20), torch.device("cuda", 0)
    meter = speed.SpeedMeter(Mesh(device, Layout(1, 4, tp=2)), config, False, tokens)
    for clock.return_value, event in ((0, "train_begin"), (1, "step_end"), (50, "save"), (53, "step_end")):
        getattr(meter, f"on_{event}")(args, state, None)
    tokens.return_value += 800

    flops = 800 * speed.flops_per_token(shape_of(ModelConfig(config.to_dict())), 100, False)
    assert peak_flops(device, torch.bfloat16) == pytest.approx(989e12, rel=1e-3)
    assert meter.report(args, state) == {
        "step_time": 2,
        "tokens_per_second": 200,
        "mfu": pytest.approx(flops / 4 / (4 * peak_flops(device, torch.bfloat16))),
        "peak_memory_gib": 3,
        "seconds_left": 16,
    }


@pytest.mark.slow
def test_every_line_of_a_run_has_them(pool, workload, tmp_path):
    pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}))
    lines, stock = (
        [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        for folder in (tmp_path / "out", workload.reference())
    )
    tokens = sum(line["step_time"] * line["tokens_per_second"] for line in lines)
    assert tokens == pytest.approx(stock[-1]["num_tokens"])
    assert all(line["peak_memory_gib"] > 0 and "mfu" not in line for line in lines) and lines[-1]["seconds_left"] == 0
