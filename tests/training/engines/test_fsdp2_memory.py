"""Without memory to spare, no rank of the FSDP2 engine holds the whole model: not while it loads, trains or saves."""

from pathlib import Path

import pytest
from torch import nn

from mnlaunch.training.engines.layers import layers_of
from mnlaunch.verify import tiny
from tests.support.workload import Workload


def own_bytes(tensors):
    """What is not mapped from a file, whose pages the kernel may drop and a node's ranks share."""
    from mnlaunch.training.engines.fsdp2.sharding import local

    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    files = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[-1][0] in "/("]
    storages = {each.data_ptr(): each.nbytes() for each in (local(tensor).untyped_storage() for tensor in tensors)}
    return sum(size for at, size in storages.items() if not any(start <= at < stop for start, stop in files))


def shares_of_the_model(argv):
    from unittest import mock

    from mnlaunch.training import sft
    from mnlaunch.training.engines.fsdp2 import sharding
    from mnlaunch.training.trainers import trl_inputs

    load, shard, models, loading, training = trl_inputs.load_mapped, sharding.fully_shard, [], [], []

    def watched_load(*arguments, **options):
        models.append(load(*arguments, **options))
        return models[0]

    def watched_shard(*arguments, **options):
        loading.append(own_bytes(models[0].parameters()))
        return shard(*arguments, **options)

    with (
        mock.patch.object(trl_inputs, "load_mapped", watched_load),
        mock.patch.object(sharding, "fully_shard", watched_shard),
    ):
        trainer = sft.prepare(argv)
    model = trainer.model
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: training.append(own_bytes(model.parameters())))
    trainer.train()
    saved = trainer.engine.full_weights(model, keep=True, spill_to=Path(trainer.args.output_dir)).values()
    whole = sum(tensor.nbytes for tensor in saved)
    return [held / whole for held in (max(loading), max(training), own_bytes(saved))]


@pytest.mark.slow
def test_no_rank_holds_the_whole_model(pool, tmp_path):
    work = Workload(tmp_path, tiny.llama(num_hidden_layers=8), max_steps=1, save_strategy="no")
    job = work.data_of_job(tmp_path, parallel={"engine": "fsdp2"}, env={"MNLAUNCH_ONCE_A_STEP": "off"})
    for loading, training, saving in pool.run(job, shares_of_the_model):
        assert 0.25 < loading < 0.6  # a quarter, and the layer or the vocabulary that is being sharded
        assert 0.25 < training < 0.6
        assert saving == 0


def test_a_layer_that_shares_a_weight_stays_with_the_root():
    first, second, third, repeated = (nn.Sequential(nn.ModuleList([nn.Linear(2, 2)])) for _ in range(4))
    second[0][0].weight = first[0][0].weight
    nested = nn.ModuleList([nn.ModuleList([third]), nn.ReLU()])
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleList([first, second, repeated, repeated]), nested)
    assert layers_of(model) == [third]
