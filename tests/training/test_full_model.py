"""The stand-in for `save_pretrained`, on one rank of a model that TP has split."""

from types import SimpleNamespace

import pytest
import transformers

from mnlaunch.findings import Failure
from mnlaunch.training.model.full_model import FullModel
from mnlaunch.training.model.tensor_parallel.splits import Split, mark_shard
from mnlaunch.verify import tiny


def test_a_state_dict_of_shards_is_not_written(tmp_path):
    model = transformers.LlamaForCausalLM(tiny.llama())
    full = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weight = model.lm_head.weight
    split = Split(0, (10, len(weight) - 10))
    weight.data = split.take(weight.data, rank=0)
    mark_shard(weight, split, mesh=None)
    FullModel(SimpleNamespace(places_weights=True), SimpleNamespace(should_save=True)).attach(model)

    with pytest.raises(Failure, match=r"shard of lm_head\.weight"):
        model.save_pretrained(tmp_path, state_dict=dict(model.named_parameters()))
    assert not list(tmp_path.iterdir())

    model.save_pretrained(tmp_path, state_dict=dict(full))
    assert transformers.LlamaForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(full["lm_head.weight"])
