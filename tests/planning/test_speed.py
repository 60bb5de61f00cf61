"""The estimate of a step's time."""

import json
from pathlib import Path

import pytest

from mnlaunch.planning.hardware import GPU
from mnlaunch.planning.speed import host_seconds, step_seconds
from tests.planning.jobs import setup_of

LLAMA_8B = json.loads((Path(__file__).parent / "configs/llama-8b.json").read_text())


def at_tp_8(folder, max_length, engine="deepspeed", checkpointing=False):
    """Four micro-batches of one row, whose weights are gathered each time."""
    train = {"max_length": max_length, "activation_checkpointing": checkpointing}
    batch = {"micro": 1, "global": 8, "balance": "off"}
    return setup_of(folder, LLAMA_8B, parallel={"tp": 8, "zero_stage": 3, "engine": engine}, batch=batch, train=train)


@pytest.mark.parametrize(("engine", "measured"), [("deepspeed", 0.106), ("fsdp2", 0.077)])
def test_the_hosts_time_is_what_the_benchmark_measured_for_32_layers(tmp_path, engine, measured):
    assert host_seconds(at_tp_8(tmp_path, 64, engine)) == pytest.approx(measured, rel=0.05)


def test_a_small_micro_batch_takes_the_hosts_time_and_a_large_one_the_devices(tmp_path):
    tiny, small, large = (at_tp_8(tmp_path, length) for length in (64, 1024, 32768))
    seconds = [step_seconds(setup, GPU).compute for setup in (tiny, small, large)]
    assert seconds[0] == seconds[1] >= 4 * host_seconds(small)
    assert seconds[2] > 2 * seconds[1]


def test_recomputing_costs_the_host_too(tmp_path):
    assert host_seconds(at_tp_8(tmp_path, 64, checkpointing=True)) > 1.3 * host_seconds(at_tp_8(tmp_path, 64))
