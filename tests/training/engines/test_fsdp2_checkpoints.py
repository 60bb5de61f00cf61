"""FSDP2's checkpoints are torch's distributed ones, and resume on any layout."""

import random

import pytest
import torch

from mnlaunch.findings import Failure
from mnlaunch.training.engines.fsdp2.blocks import ShardExtent
from mnlaunch.training.engines.fsdp2.sharding import rows_by_rank
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.verify.parity import read_metrics, read_weights
from tests.support import experts, families
from tests.support.interruptions import stop_after

FSDP2 = {"engine": "fsdp2"}


@pytest.mark.parametrize("seed", range(5))
def test_the_ranks_blocks_tile_the_whole_tensor(seed):
    rng = random.Random(seed)
    for _ in range(40):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
        tp, shards, dim = rng.randint(1, 4), rng.randint(1, 7), rng.randrange(len(shape))
        sizes = [rng.randint(1, 3) for _ in range(tp)]
        ratios = rng.choice([[1], [1, 1, 1], [3, 1, 1]])
        split = Split.of_widths(dim, [[size * ratio for size in sizes] for ratio in ratios])
        shape[dim] = sum(sizes) * sum(ratios)
        whole = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
        tiled = torch.zeros_like(whole)
        for tp_rank in range(tp):
            part = split.take(whole, tp_rank)
            counts = rows_by_rank(len(part), shards)
            assert [count for count in counts if count] == [len(chunk) for chunk in part.chunk(shards)]
            for rank, rows in enumerate(part.split(counts)):
                for place, block in ShardExtent(part.shape, sum(counts[:rank]), split, tp_rank).blocks("w", rows):
                    assert place.full_shape == whole.shape
                    box = tuple(slice(at, at + size) for at, size in zip(place.offsets, block.shape, strict=True))
                    tiled[box] += block
        assert tiled.equal(whole)


@pytest.mark.slow
def test_resumes_on_other_layouts_and_torch_reads_it(pool, tmp_path):
    """GPT-2 has a fused projection, uneven heads and a tied head."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    work = families.workload_of("gpt2-small-vocabulary", tmp_path, save_steps=1)

    def job(**parallel):
        return work.data_of_job(tmp_path, parallel=FSDP2 | parallel, batch={"micro": parallel.get("tp", 1)})

    pool.run(job(tp=2), stop_after, step=2)
    pool.run(job(shard_nodes=1, zero_stage=2), stop_after, step=3)
    assert "Resharding" in pool.log
    pool.run(job(tp=2))

    assert "checkpoint-3, at step 3 of 4" in pool.log
    work.assert_matches(tmp_path / "out")
    dcp_to_torch_save(tmp_path / "out/checkpoint-4/fsdp2", tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt")
    for name, weight in read_weights(tmp_path / "out").items():
        assert saved[f"model.{name}"].equal(weight)
        assert saved[f"optimizer.{name}.exp_avg"].shape == weight.shape


@pytest.mark.sweep
def test_adapters_on_experts_resume(pool, tmp_path):
    work = experts.workload_of("mixtral", tmp_path, **experts.EXPERT_LORA, save_steps=2)
    pool.run(work.data_of_job(tmp_path, parallel=FSDP2 | {"tp": 2}), stop_after, step=2)
    pool.run(work.data_of_job(tmp_path, parallel=FSDP2))
    work.assert_matches(tmp_path / "out")


@pytest.mark.sweep
def test_another_optimizer_resumes_on_its_own_layout(pool, workload, tmp_path):
    train = {"optim": "adagrad", "save_steps": 3}
    job = workload.data_of_job(tmp_path, parallel=FSDP2 | {"tp": 2}, train=train)
    pool.run(job, stop_after, step=3)
    with pytest.raises(Failure, match="needs an Adam optimizer"):
        pool.run(job | {"parallel": FSDP2})
    pool.run(job)
    assert workload.differences(tmp_path / "out", **train).loss < 1e-4


@pytest.mark.sweep
def test_best_model_is_loaded_and_the_other_engine_refuses(pool, workload, tmp_path):
    out = tmp_path / "out"
    train = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "eval_on_start": True}
    train |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # the first
    job = workload.data_of_job(tmp_path, parallel=FSDP2 | {"tp": 2, "zero_stage": 2}, train=train)
    pool.run(job)

    best = read_weights(out / "checkpoint-2")
    assert all(tensor.equal(best[name]) for name, tensor in read_weights(out).items())
    stock = read_metrics(workload.reference())
    assert [line["loss"] for line in read_metrics(out)] == pytest.approx([line["loss"] for line in stock], abs=1e-4)
    with pytest.raises(Failure, match=r"(?s)set parallel\.engine to fsdp2.*model_name_or_path"):
        pool.run(job | {"parallel": {"tp": 2}})
