"""Fused, swapped and compiled layers train what one stock process trains."""

from types import MethodType
from unittest import mock

import pytest
import torch

from mnlaunch.findings import Failure
from tests.support.families import ALL_LINEAR, workload_of
from tests.support.workload import Workload

PACKING = {"packing": True, "max_length": 32}


def train_and_count_graphs(argv):
    from torch._dynamo.utils import counters

    from mnlaunch.training import sft
    from mnlaunch.training.model.kernels.compiler import Kernel

    trainer = sft.prepare(argv)
    checked = counters["stats"]["unique_graphs"]
    trainer.train()
    trainer.save_model()
    return {"compiles": Kernel.compiles, "unchecked_graphs": counters["stats"]["unique_graphs"] - checked}


@pytest.mark.parametrize(
    ("sections", "options"),
    [
        ({"kernels": "on", "parallel": {"tp": 2, "engine": "fsdp2"}}, {}),
        ({"kernels": "on", "parallel": {"tp": 2, "zero_stage": 1}}, ALL_LINEAR),
        ({"kernels": "on", "parallel": {"tp": 1}}, {"activation_checkpointing": False}),
        ({"parallel": {"tp": 2, "sequence_parallel": True}, "train": {"torch_compile": True}}, PACKING),
    ],
    ids=["fsdp2", "lora", "dp4", "torch-compile-sequence-packing"],
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_fused_kernels_match_one_process(pool, tmp_path, sections, options):
    work = Workload(tmp_path, max_steps=4, **options)
    ranks = pool.run(work.data_of_job(tmp_path, **sections), train_and_count_graphs, timeout=600)

    assert "Fused kernels match eager code" in pool.log
    assert ranks == [{"compiles": True, "unchecked_graphs": 0}] * 4
    work.assert_matches(tmp_path / "out")


def patch_as_liger_does(model, config):
    """Liger's kernels need a GPU. It binds a new `forward` to each module like this, when training starts."""
    assert config["fused_linear_cross_entropy"] is False

    def swiglu(self, x):
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))

    for module in model.modules():
        if hasattr(module, "gate_proj"):
            module.forward = MethodType(swiglu, module)
        elif type(module).__name__.endswith(("RMSNorm", "Experts")):
            module.forward = MethodType(type(module).forward, module)


def with_swapped_forwards(argv, swap):
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    for module in trainer.model.modules():
        if swap == "every":  # what hub kernels do to a module for which they have none
            if module is not trainer.model:
                module.forward = MethodType(type(module).forward, module)
        elif swap == "compiled" and hasattr(module, "o_proj"):
            module.forward = torch.compile(module.forward, backend="eager")
        elif swap == "bypass" and hasattr(module, "down_proj"):
            module.forward = lambda x: x
    with mock.patch("transformers.trainer.apply_liger_kernel", patch_as_liger_does):
        trainer.train()
    trainer.save_model()


@pytest.mark.parametrize(
    ("swap", "train"),
    [
        ("compiled", {}),
        (None, {"use_liger_kernel": True}),
        ("every", {"use_liger_kernel": True, "model_init_kwargs": {"use_kernels": True}}),
    ],
    ids=["compiled", "liger", "liger-and-hub-kernels"],
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_swapped_forward_keeps_its_collectives(pool, tmp_path, swap, train):
    work = workload_of("llama", tmp_path)  # with biases, which only one rank may add
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}, train=train), with_swapped_forwards, swap=swap)
    work.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_a_forward_that_skips_the_sum_is_named(pool, workload, tmp_path):
    with pytest.raises(Failure, match="LlamaMLP was replaced by one that does not call down_proj"):
        pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}), with_swapped_forwards, swap="bypass")
