"""New tokens, frozen layers, samples and early stopping train over NCCL what one stock process trains on the CPU."""

import json

import pytest

from mnlaunch.artifacts import results
from tests.support.everyday import EVAL, TOKENS, assert_same, train_stock, with_new_tokens
from tests.support.workload import Workload

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_matches_one_cpu_process(ranks, tmp_path, engine):
    from mnlaunch.verify import tiny

    work = Workload(tmp_path, tiny.llama(), rows=21, max_steps=4, **EVAL)
    changes = with_new_tokens(work)
    resize = changes.pop("change_model")

    def resize_and_freeze(model):
        resize(model)
        model.model.layers[0].requires_grad_(False)

    train_stock(work, tmp_path / "stock", resize_and_freeze, **changes)
    train = {
        "special_tokens": TOKENS,
        "freeze": ["model.layers.0"],
        "sample_prompts": ["<tool>"],
        "early_stopping_patience": 3,
    }
    parallel = {"engine": engine, "tp": 2}
    ranks.run(work.data_of_job(tmp_path, cluster=ranks.machine.cluster(4), parallel=parallel, train=train))
    assert_same(tmp_path / "out", tmp_path / "stock")
    samples = (tmp_path / "out" / results.SAMPLES).read_text().splitlines()
    assert [json.loads(line)["step"] for line in samples] == [2, 4]
