"""The upstream behaviour behind each unit of mnlaunch/compat. When a test here fails, its unit can go."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from mnlaunch.findings import Failure
from tests.support.unpatched import trained, with_trl_kernel

pytestmark = pytest.mark.slow


def test_trl_scores_only_its_own_part_of_a_split_head(pool, workload, tmp_path):
    pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}), with_trl_kernel)
    assert workload.differences(tmp_path / "out").loss > 0.1
    with pytest.raises(Failure, match="replica-drift"):
        pool.run(workload.data_of_job(tmp_path / "guarded", parallel={"tp": 2}), with_trl_kernel, guarded=True)


def load_as_stock(argv):
    import transformers
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    from mnlaunch.training import sft

    _, args, model = sft.parse_options(argv)
    with (
        mock.patch("transformers.modeling_utils.is_deepspeed_zero3_enabled", is_deepspeed_zero3_enabled),
        pytest.raises(NotImplementedError) as refusal,
    ):
        transformers.AutoModelForCausalLM.from_pretrained(model.model_name_or_path)
    return [str(refusal.value), args.world_size]


def test_from_pretrained_refuses_tp_with_zero3(pool, workload, tmp_path):
    message, _ = pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}), load_as_stock)[0]
    assert "Tensor Parallelism" in message


def without_zero0(argv):
    trained(argv, without="mnlaunch.compat.deepspeed.engine.fix_stage_0")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deepspeed_has_no_right_norm_without_zero(pool, workload, tmp_path, precision):
    job = workload.data_of_job(tmp_path, parallel={"tp": 2, "zero_stage": 0}, precision=precision)
    pool.run(job, without_zero0)
    assert workload.differences(tmp_path / "out").grad_norm > 0.1


def load_with_only_its_own_files(argv):
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    trainer.train()
    folder = f"{trainer.args.output_dir}/copy-{trainer.mesh.rank}"
    others = shutil.ignore_patterns(f"zero_pp_rank_{1 - trainer.mesh.shard.rank}_*")
    shutil.copytree(f"{trainer.args.output_dir}/checkpoint-1", folder, ignore=others)
    with pytest.raises(Exception, match="Unable to load ZeRO checkpoint") as refusal:
        trainer.deepspeed.load_checkpoint(folder)
    return refusal.typename


def test_deepspeed_wants_files_that_it_does_not_read(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train={"max_steps": 1})
    assert pool.run(job, load_with_only_its_own_files) == ["ZeRORuntimeException"] * 4


def bytes_of_a_reduce_scatter(argv):
    import psutil
    import torch
    import torch.distributed as dist

    from mnlaunch.compat.cpu import reduce_scatter
    from mnlaunch.compat.torch.distributed import reduce_scatter_single
    from mnlaunch.training import sft
    from mnlaunch.training.context import RankContext

    mesh, sent = RankContext.create(sft.parse_options(argv)[1]).mesh, []
    for collective in (reduce_scatter_single, reduce_scatter):
        mesh.barrier()
        before, part = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent, torch.empty(1 << 20)
        mesh.barrier()
        collective(part, torch.arange(2.0).repeat_interleave(1 << 20), dist.ReduceOp.SUM, mesh.shard.group, False)
        assert part.unique().tolist() == [2.0 * mesh.shard.rank]
        mesh.barrier()
        sent.append(psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before)
    return sent


def test_gloo_sends_a_reduce_scatter_twice(pool, workload, tmp_path):
    stock, ours = pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}), bytes_of_a_reduce_scatter)[0]
    assert stock == pytest.approx(2 * ours, rel=0.05)


def test_t5_takes_the_token_count_and_ignores_it():
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, vocab_size=9, decoder_start_token_id=0)
    model, ids = T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4]])
    assert getattr(model, "accepts_loss_kwargs", True)
    assert model(ids, labels=ids, num_items_in_batch=100).loss == model(ids, labels=ids).loss


def test_trl_cannot_restore_checkpointing_of_some_layers():
    import torch
    from transformers import LlamaForCausalLM
    from trl.models.utils import disable_gradient_checkpointing

    from mnlaunch.verify import tiny

    model = LlamaForCausalLM(tiny.llama()).train()
    model.gradient_checkpointing_enable()
    with disable_gradient_checkpointing(model, {"every_n_layers": 2}):
        pass
    with pytest.raises((TypeError, ValueError), match="every_n_layers"):
        model(torch.tensor([[3, 4]]))


CPU_PROBE = """
from accelerate import PartialState
from transformers import TrainingArguments
print(PartialState._prepare_backend(None)[0])
try:
    TrainingArguments(bf16=True)
except ValueError as refusal:
    print(refusal)
"""


def test_without_a_gpu_accelerate_has_no_backend_and_transformers_no_bf16():
    env = {**os.environ, "LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run([sys.executable, "-c", CPU_PROBE], env=env, capture_output=True, text=True, timeout=120)
    assert said.stdout.splitlines()[0] == "None", said.stderr
    assert "doesn't support bf16" in said.stdout
